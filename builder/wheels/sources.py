"""Source packages: fetch one, and read what it says of itself. Nothing of it runs on this machine."""

import posixpath
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.version import Version

from builder import toml
from builder.documents import Record
from builder.downloads import CachedFile
from builder.errors import EnvironmentFault, InputError
from builder.matrix.requests import PackageRequest
from builder.wheels.direct import fetch_direct
from builder.wheels.fetch import fetch_offer
from builder.wheels.git import fetch_revision
from builder.wheels.lockfile import LockedSource
from builder.wheels.uv import NoSolution, Resolver

_DESCRIPTIONS = ("pyproject.toml", "setup.py", "PKG-INFO")


class Metadata(Record):
    """What resolving needs to know of a package. The names are those of pip's installation report."""

    name: str
    version: str
    requires_dist: tuple[str, ...] = ()
    provides_extra: tuple[str, ...] = ()

    def write_stand_in(self, folder: Path) -> Path:
        """A wheel of nothing but this, so that uv resolves the dependencies without building anything."""
        stem = f"{self.name.replace('-', '_')}-{Version(self.version)}"
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Requires-Dist: {line}" for line in self.requires_dist]
        lines += [f"Provides-Extra: {extra}" for extra in self.provides_extra]
        path = folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join([*lines, ""]))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return path


@dataclass(frozen=True)
class Source:
    archive: CachedFile
    # This is None unless the package came from git.
    commit: str | None
    # This is the package's folder in the archive.
    root: str
    build_requires: tuple[str, ...]
    has_cuda: bool
    # This is None where only running the package's build can tell.
    metadata: Metadata | None


def fetch_source(
    requests: Sequence[PackageRequest], resolver: Resolver, pinned: LockedSource | None, prefer: str | None = None
) -> Source:
    """The pinned source, or else the best that meets all `requests`. `prefer` is a version to keep if it can be."""
    request, commit = requests[0], None
    if request.location and request.location.is_git:
        commit, archive = fetch_revision(request, pinned.commit if pinned else None)
    elif request.location:
        archive = fetch_direct(request, resolver.indexes, pinned.sha256 if pinned else None)
    elif pinned:
        archive = _pinned_sdist(pinned, resolver)
    else:
        try:
            offer = resolver.find_sdist(
                [f"{other.name}{other.requirement.specifier}" for other in requests], request.name, prefer
            )
        except NoSolution as error:
            raise InputError(f"{request.origin}: no source package of {request.name} fits. uv says: {error}") from None
        archive = fetch_offer(offer, resolver.indexes)
    for other in requests:
        other.refuse_unless_allowed(archive.name, archive.sha256)
    return _read(archive, commit, request)


def _pinned_sdist(pinned: LockedSource, resolver: Resolver) -> CachedFile:
    assert pinned.file and pinned.sha256
    if (file := CachedFile(pinned.sha256, pinned.file)).exists():
        return file
    try:
        offer = resolver.find_sdist([f"{pinned.name}=={Version(pinned.version).public}"], pinned.name)
    except NoSolution as error:
        raise EnvironmentFault(f"Your package indexes lack {pinned.file}. uv says: {error}") from None
    return fetch_offer(offer.pinned_to(pinned.sha256), resolver.indexes)


def _read(archive: CachedFile, commit: str | None, request: PackageRequest) -> Source:
    label = f"{request.origin}: {request.location or archive.name}"
    try:
        files = {posixpath.normpath(name): text for name, text in _files_in(archive.path)}
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"{label} is not a valid archive: {error}") from None
    tops = {name.partition("/")[0] if "/" in name else "" for name in files}
    subdirectory = request.location.subdirectory if request.location else ""
    root = posixpath.normpath(posixpath.join(tops.pop() if len(tops) == 1 else "", subdirectory))
    project, setup, info = (files.get(posixpath.normpath(f"{root}/{name}")) for name in _DESCRIPTIONS)
    if project is None and setup is None:
        raise InputError(f"{label} has no pyproject.toml or setup.py in {subdirectory or 'its top folder'}.")
    try:
        requires = toml.loads(project or "").get("build-system", {}).get("requires", ["setuptools", "wheel"])
    except toml.TOMLDecodeError as error:
        raise InputError(f"{label} has a pyproject.toml that is not valid: {error}") from None
    has_cuda = any(name.endswith(".cu") for name in files)
    return Source(archive, commit, root, tuple(requires), has_cuda, _static_metadata(info or ""))


def _files_in(archive: Path) -> Iterator[tuple[str, str]]:
    """Each file's name, with the text of those that describe a package."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for name in (name for name in zipped.namelist() if not name.endswith("/")):
                yield name, zipped.read(name).decode(errors="replace") if name.endswith(_DESCRIPTIONS) else ""
        return
    with tarfile.open(archive) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            file = tar.extractfile(member) if member.name.endswith(_DESCRIPTIONS) else None
            yield member.name, file.read().decode(errors="replace") if file else ""


def _static_metadata(pkg_info: str) -> Metadata | None:
    """From metadata 2.2, a wheel must repeat each field that its sdist does not call dynamic (PEP 643)."""
    fields = HeaderParser().parsestr(pkg_info)
    dynamic = {name.lower() for name in fields.get_all("Dynamic", [])}
    if fields.get("Metadata-Version", "1.0") < "2.2" or dynamic & {"requires-dist", "provides-extra"}:
        return None
    return Metadata(
        name=fields.get("Name", ""),
        version=fields.get("Version", ""),
        requires_dist=tuple(fields.get_all("Requires-Dist", [])),
        provides_extra=tuple(fields.get_all("Provides-Extra", [])),
    )
