"""A cell's lock. It names files and never hosts, so one lock serves every mirror."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from builder.documents import Document, Record, SparseRecord
from builder.errors import InputError
from builder.hashing import fingerprint
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.requests import PackageRequest
from builder.matrix.requirements import requests_of
from builder.oci.manifest import Digest
from builder.rules.compat import CompatLibrary
from builder.rules.verdict import Stack

NCCL_PACKAGE = re.compile(r"nvidia-nccl(-cu\d+)?")

_Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")]
_Version = Annotated[str, Field(pattern=r"^[\w.+!-]+$")]
_Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class LockedWheel(Record):
    name: _Name
    version: _Version
    file: Annotated[str, Field(pattern=r"^\w[\w.+!-]*\.whl$")]
    size: int
    sha256: _Sha256
    # Whether it is torch or something that torch needs, which puts it in the lower layers.
    for_torch: bool = False


class LockedSource(SparseRecord):
    """A package that each machine builds for itself, from an archive with this hash or from this commit."""

    OMITTED_WHEN_EMPTY = ("file", "sha256", "commit")

    name: _Name
    version: _Version
    file: Annotated[str, Field(pattern=r"^\w[^/]*$")] | None = None
    sha256: _Sha256 | None = None
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")] | None = None
    # What its build has besides torch and the wheels that torch needs.
    tools: tuple[LockedWheel, ...]

    def without_tools(self, wheels: Collection[LockedWheel]) -> "LockedSource":
        return self.model_copy(update={"tools": tuple(tool for tool in self.tools if tool not in wheels)})


class Inputs(SparseRecord):
    """The settings that a lock was made from. It is stale when matrix.toml says otherwise."""

    OMITTED_WHEN_EMPTY = ("efa", "efa_installer", "requirements", "source", "build_packages", "build_env")

    torch: str
    cuda: str
    nccl: str | None
    python: str
    arch: str
    base: str
    apt: tuple[str, ...]
    packages: tuple[str, ...]
    exclude: tuple[str, ...]
    compat: str | None
    efa: str | None = None
    efa_installer: str | None = None
    # The lines of the requirements files, so that a comment or a line ending changes nothing.
    requirements: tuple[str, ...] = ()
    source: tuple[str, ...] = ()
    build_packages: tuple[str, ...] = ()
    # A source package's dependencies can depend on it.
    build_env: dict[str, str] = {}

    @classmethod
    def of(cls, cell: Cell) -> "Inputs":
        package, requests = cell.compat_package, requests_of(cell)
        return cls(
            torch=cell.torch,
            cuda=cell.cuda,
            nccl=cell.nccl,
            python=cell.python,
            arch=cell.image.arch,
            base=cell.image.base,
            apt=tuple(sorted(set(cell.image.apt))),
            packages=_summaries(requests.packages),
            exclude=tuple(sorted(set(cell.image.exclude))),
            compat=(package.sha256 if package else "base") if cell.compat else None,
            efa=cell.image.efa,
            efa_installer=cell.image.efa_installer.sha256 if cell.image.efa and cell.image.efa_installer else None,
            requirements=(*_summaries(requests.listed), *(f"-c {line}" for line in _summaries(requests.constraints))),
            source=_summaries(requests.source),
            build_packages=_summaries(requests.build_packages),
            build_env=dict(sorted(cell.image.build_env.items())),
        )

    def has(self, request: PackageRequest) -> bool:
        lines = (*self.packages, *self.requirements, *self.source, *self.build_packages)
        return request.summary in (line.removeprefix("-c ") for line in lines)


def _summaries(requests: Iterable[PackageRequest]) -> tuple[str, ...]:
    return tuple(sorted({request.summary for request in requests}))


class LockedBase(SparseRecord):
    OMITTED_WHEN_EMPTY = ("efa_installer",)

    # None for a base that is bootstrapped.
    digest: Digest | None = None
    glibc: str
    # Its PATH and LD_LIBRARY_PATH, which the image extends.
    search_paths: dict[str, str] = {}
    # The SHA-256 of the EFA installer that runs on it.
    efa_installer: _Sha256 | None = None


class Binaries(Record):
    """What the locked binaries say about themselves."""

    kernels: tuple[str, ...] | None
    nccl: str | None
    missing_nccl_symbols: tuple[str, ...]


class Lock(Document):
    OMITTED_WHEN_EMPTY = ("sources",)

    inputs: Inputs
    base: LockedBase
    binaries: Binaries
    compat: CompatLibrary | None = None
    wheels: tuple[LockedWheel, ...]
    sources: tuple[LockedSource, ...] = ()

    @property
    def hash(self) -> str:
        return f"sha256:{fingerprint(self.to_json())}"

    @property
    def nccl_wheel(self) -> LockedWheel | None:
        return next((wheel for wheel in self.wheels if wheel.for_torch and NCCL_PACKAGE.fullmatch(wheel.name)), None)

    @property
    def versions(self) -> dict[str, str]:
        """Of every package in the image."""
        return {wheel.name: wheel.version for wheel in self.wheels} | {pin.name: pin.version for pin in self.sources}

    def version_of(self, package: str) -> str | None:
        return self.versions.get(package)

    def source_of(self, package: str) -> LockedSource | None:
        return next((source for source in self.sources if source.name == package), None)

    def with_wheels(self, wheels: Iterable[LockedWheel]) -> "Lock":
        """The lock of an environment that holds just these. Of two with one name, the later stays."""
        by_name = {wheel.name: wheel for wheel in wheels}
        return self.model_copy(update={"wheels": tuple(by_name[name] for name in sorted(by_name)), "sources": ()})

    def for_building(self, source: LockedSource) -> "Lock":
        return self.with_wheels([*(wheel for wheel in self.wheels if wheel.for_torch), *source.tools])

    def changed_settings(self, cell: Cell) -> list[str]:
        now = Inputs.of(cell)
        return [key for key in Inputs.model_fields if getattr(now, key) != getattr(self.inputs, key)]


def stack_of(cell: Cell, lock: Lock) -> Stack:
    return Stack(
        torch=cell.torch,
        cuda=cell.cuda,
        arch=cell.image.arch,
        kernels=lock.binaries.kernels,
        nccl=lock.binaries.nccl,
        missing_nccl_symbols=lock.binaries.missing_nccl_symbols,
        numpy=lock.version_of("numpy"),
        compat=lock.compat,
        efa=cell.image.efa,
    )


def lock_path(matrix: Matrix, cell: Cell) -> Path:
    return matrix.workspace.cell_folder(cell) / "lock.json"


def read_lock(matrix: Matrix, cell: Cell) -> Lock | None:
    """The cell's lock, stale or not."""
    path = lock_path(matrix, cell)
    if not path.exists():
        return None
    content = path.read_bytes()
    if b"\n<<<<<<<" in content:
        raise InputError(f"{path} has a merge conflict. Take either side whole, and run `build-images lock`.")
    return Lock.parse(content, str(path))


def current_lock(matrix: Matrix, cell: Cell) -> Lock:
    lock = read_lock(matrix, cell)
    if lock is None:
        raise InputError(f"{cell.name} has no lock. Run `build-images lock` and commit the result.")
    if changed := lock.changed_settings(cell):
        raise InputError(
            f"The lock of {cell.name} is stale: {matrix.path} changed {', '.join(changed)}. "
            "Run `build-images lock` and commit the result."
        )
    return lock
