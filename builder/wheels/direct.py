"""Wheels and source archives that a requirement names by address or by path."""

from pathlib import Path

from builder.downloads import cached_path
from builder.errors import EnvironmentFault
from builder.matrix.requests import PackageRequest, expand_variables, hide_variables
from builder.wheels.indexes import Indexes


def fetch_direct(request: PackageRequest, indexes: Indexes, sha256: str | None = None) -> Path:
    """The file in the cache. `sha256` is the lock's, where there is one."""
    location = request.location
    assert location
    for known in [sha256] if sha256 else sorted(request.hashes):
        if (path := cached_path(known, location.file)).exists():
            return path
    url = location.path.resolve().as_uri() if location.path else expand_variables(location.address, request.origin)
    try:
        path = indexes.fetch(url, location.file, sha256)
    except EnvironmentFault as error:
        raise EnvironmentFault(f"{request.origin}: {hide_variables(str(error), location.address)}") from None
    request.refuse_unless_allowed(location.file, path.parent.name)
    return path
