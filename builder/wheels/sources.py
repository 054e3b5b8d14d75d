"""Source packages: fetch one, and read what it says of itself. Nothing of it runs on this machine."""

import ast
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version
from pydantic import ValidationError

from builder import toml
from builder.cache import Memo
from builder.documents import Record, first_problem
from builder.downloads import CachedFile
from builder.errors import EnvironmentFault, InputError
from builder.matrix.requests import PackageRequest
from builder.wheels.direct import fetch_direct
from builder.wheels.fetch import fetch_offer
from builder.wheels.git import fetch_revision
from builder.wheels.lockfile import LockedSource
from builder.wheels.uv import Resolved, Resolver
from builder.wheels.uv_process import NoSolution

# This is raised whenever the same archive would be read differently.
_READING = 1
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".rs", ".go", ".f", ".f90")
_IMPORTS_TORCH = re.compile(r"^\s*(import|from)\s+torch\b", re.MULTILINE)
# These backends ask for programs only once they run, which they never do before the build if the metadata is static.
_BACKEND_TOOLS = {"scikit_build_core.build": ("cmake", "ninja"), "mesonpy": ("ninja", "patchelf")}


class Metadata(Record):
    """What resolving needs to know of a package."""

    name: str
    version: str
    requires_dist: tuple[str, ...] = ()
    provides_extra: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Metadata":
        fields = HeaderParser().parsestr(text)
        return cls(
            name=fields.get("Name", ""),
            version=fields.get("Version", ""),
            requires_dist=tuple(fields.get_all("Requires-Dist", [])),
            provides_extra=tuple(fields.get_all("Provides-Extra", [])),
        )

    def declared_as(self, release: Resolved) -> dict[str, object]:
        """An entry of uv's dependency-metadata."""
        return {
            "name": release.name,
            "version": release.version,
            "requires-dist": list(self.requires_dist),
            "provides-extras": list(self.provides_extra),
        }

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


class Source(Record):
    archive: CachedFile
    # This is None unless the package came from git.
    commit: str | None
    # This is the package's folder in the archive.
    root: str
    backend: str
    backend_path: tuple[str, ...]
    build_requires: tuple[str, ...]
    has_cuda: bool
    # A pure package has nothing to compile, so it gives the same wheel on every system.
    is_pure: bool
    uses_torch: bool
    # This is None where only running the package's build can tell.
    metadata: Metadata | None
    # A project's archive has no .git, so its build is told the version that it would have read there.
    git_version: str | None = None

    def requiring(self, tools: Sequence[str]) -> "Source":
        return self.model_copy(update={"build_requires": (*self.build_requires, *tools)})


def fetch_source(requests: Sequence[PackageRequest], resolver: Resolver, pinned: LockedSource | None) -> Source:
    """The source at the first request's address: as it was pinned, or else as it is today."""
    request, commit = requests[0], None
    assert request.location
    if request.location.is_git:
        commit, archive = fetch_revision(request, pinned.commit if pinned else None)
    else:
        archive = fetch_direct(request, resolver.indexes, pinned.sha256 if pinned else None)
    for other in requests:
        other.refuse_unless_allowed(archive.name, archive.sha256)
    return read_source(archive, f"{request.origin}: {request.location}", request.location.subdirectory, commit)


def pinned_sdist(pinned: LockedSource, resolver: Resolver) -> CachedFile:
    assert pinned.file and pinned.sha256
    if (file := CachedFile(pinned.sha256, pinned.file)).exists():
        return file
    try:
        offer = resolver.find_sdist(pinned.name, Version(pinned.version).public).offers[0]
    except NoSolution as error:
        raise EnvironmentFault(f"Your package indexes lack {pinned.file}. uv says: {error}") from None
    return fetch_offer(offer.pinned_to(pinned.sha256), resolver.indexes)


def read_source(archive: CachedFile, label: str, subdirectory: str = "", commit: str | None = None) -> Source:
    memo = Memo("sources", _READING, archive.sha256, archive.name, subdirectory, commit)
    if known := memo.get():
        return Source.model_validate(known)
    try:
        source = _read(archive, label, subdirectory, commit)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"{label} is not a valid archive: {error}") from None
    except toml.TOMLDecodeError as error:
        raise InputError(f"{label} has a pyproject.toml that is not valid: {error}") from None
    except ValidationError as error:
        raise InputError(f"{label} has a pyproject.toml that is not valid: {first_problem(error)}") from None
    memo.set(source.model_dump(mode="json"))
    return source


def _read(archive: CachedFile, label: str, subdirectory: str, commit: str | None) -> Source:
    files = dict(_files_in(archive.path, depth=len(Path(subdirectory).parts) + 1))
    tops = {name.partition("/")[0] if "/" in name else "" for name in files}
    root = posixpath.normpath(posixpath.join(tops.pop() if len(tops) == 1 else "", subdirectory))
    own = {posixpath.basename(name): text for name, text in files.items() if (posixpath.dirname(name) or ".") == root}
    if not own.keys() & {"pyproject.toml", "setup.py"}:
        raise InputError(f"{label} has no pyproject.toml or setup.py in {subdirectory or 'its top folder'}.")
    project = toml.loads(own.get("pyproject.toml", ""))
    system = project.get("build-system", {})
    backend = system.get("build-backend", "setuptools.build_meta:__legacy__")
    has_cuda = any(name.endswith(".cu") for name in files)
    # A backend that the package brings along is build code, just as setup.py is.
    scripts = (own.get(name, "") for name in ("setup.py", f"{backend.partition(':')[0]}.py"))
    return Source(
        archive=archive,
        commit=commit,
        root=root,
        backend=backend,
        backend_path=system.get("backend-path", ()),
        build_requires=(
            *system.get("requires", ["setuptools", "wheel"]),
            *_BACKEND_TOOLS.get(backend, ()),
            *_setup_requires(own.get("setup.py", "")),
        ),
        has_cuda=has_cuda,
        is_pure=not any(name.lower().endswith(_COMPILED) for name in files),
        uses_torch=has_cuda or any(map(_IMPORTS_TORCH.search, scripts)),
        metadata=_from_pkg_info(own.get("PKG-INFO", "")) or _from_project(project.get("project", {})),
    )


def _files_in(archive: Path, depth: int) -> Iterator[tuple[str, str]]:
    """Each file's name, with the text of those near the top that can describe a package."""

    def describes(name: str) -> bool:
        return posixpath.normpath(name).count("/") <= depth and name.endswith(("pyproject.toml", ".py", "PKG-INFO"))

    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for name in (name for name in zipped.namelist() if not name.endswith("/")):
                yield posixpath.normpath(name), zipped.read(name).decode(errors="replace") if describes(name) else ""
        return
    with tarfile.open(archive) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            file = tar.extractfile(member) if describes(member.name) else None
            yield posixpath.normpath(member.name), file.read().decode(errors="replace") if file else ""


def _setup_requires(setup_py: str) -> list[str]:
    """The tools that setup.py spells out. setuptools would download them, and the build has no network."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(setup_py)) if "setup_requires" in setup_py else ():
            if isinstance(node, ast.keyword) and node.arg == "setup_requires":
                tools = ast.literal_eval(node.value)
                return [tools] if isinstance(tools, str) else list(tools or ())
    return []


def _from_pkg_info(text: str) -> Metadata | None:
    """From metadata 2.2, a wheel must repeat each field that its sdist does not call dynamic (PEP 643)."""
    fields = HeaderParser().parsestr(text)
    dynamic = {name.lower() for name in fields.get_all("Dynamic", [])}
    is_static = fields.get("Metadata-Version", "1.0") >= "2.2" and not dynamic & {"requires-dist", "provides-extra"}
    return Metadata.parse(text) if is_static else None


def _from_project(project: Mapping[str, Any]) -> Metadata | None:
    """A build must repeat each field of [project] that it does not call dynamic (PEP 621)."""
    if "version" not in project or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())):
        return None
    extras = project.get("optional-dependencies", {})
    lines = list(project.get("dependencies", ()))
    try:
        lines += [_under_extra(line, extra) for extra in extras for line in extras[extra]]
    except InvalidRequirement:
        # The backend may understand it, and otherwise says what is wrong.
        return None
    return Metadata(
        name=project.get("name", ""),
        version=project["version"],
        requires_dist=tuple(lines),
        provides_extra=tuple(extras),
    )


def _under_extra(line: str, extra: str) -> str:
    requirement = Requirement(line)
    condition = f"({requirement.marker}) and " if requirement.marker else ""
    requirement.marker = None
    return f'{requirement} ; {condition}extra == "{extra}"'
