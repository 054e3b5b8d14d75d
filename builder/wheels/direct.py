"""Wheels and source archives that a requirement names by address or by path."""

from builder.downloads import CachedFile
from builder.errors import EnvironmentFault
from builder.matrix.requests import PackageRequest, expand_variables, hide_variables
from builder.wheels.indexes import Indexes


def fetch_direct(request: PackageRequest, indexes: Indexes, sha256: str | None = None) -> CachedFile:
    """The file in the cache. `sha256` is the lock's, where there is one."""
    location = request.location
    assert location
    for known in [sha256] if sha256 else sorted(request.hashes):
        if (file := CachedFile(known, location.file)).exists():
            return file
    url = location.path.resolve().as_uri() if location.path else expand_variables(location.address, request.origin)
    try:
        file = indexes.fetch(url, location.file, sha256)
    except EnvironmentFault as error:
        raise EnvironmentFault(f"{request.origin}: {hide_variables(str(error), location.address)}") from None
    request.refuse_unless_allowed(location.file, file.sha256)
    return file
