"""Pin a cell's source packages: the archive or commit, the dependencies, and the tools that build it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.assemble.source_builds import Workshop
from builder.assemble.toolchain import tools_for
from builder.engine.connect import Engine
from builder.errors import InputError
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.requests import PackageRequest
from builder.matrix.requirements import PackageRequests, requests_of
from builder.wheels.lockfile import Inputs, Lock, LockedBase, LockedSource
from builder.wheels.resolve import Keep, resolve_cell, resolver_for
from builder.wheels.sources import Metadata, fetch_source


@dataclass(frozen=True)
class SourcePinner:
    matrix: Matrix
    cell: Cell
    base: LockedBase
    engine: Engine
    # The lock whose pins stay, except those of the packages in `upgrade`.
    kept: Lock | None
    upgrade: Collection[str]

    def pin(self, name: str, requests: Sequence[PackageRequest]) -> tuple[LockedSource, Metadata]:
        """The pin's `tools` are its whole build environment, torch included."""
        resolver = resolver_for(self.matrix, self.cell, self.base)
        earlier = self.kept.source_of(name) if self.kept and name not in self.upgrade else None
        is_unchanged = self.kept and all(map(self.kept.inputs.has, requests))
        same_kind = earlier and bool(earlier.commit) == bool(requests[0].location and requests[0].location.is_git)
        pinned = earlier if is_unchanged and same_kind else None
        source = fetch_source(requests, resolver, pinned, earlier.version if earlier else None)
        own = requests_of(self.cell).build_packages
        tools = PackageRequests(packages=[*tools_for(source, name, self.matrix, self.cell, self.base), *own])
        keep = Keep(self.kept.for_building(earlier) if self.kept and earlier else self.kept, self.upgrade)
        try:
            wheels, binaries = resolve_cell(self.cell, resolver, tools, keep)
        except InputError as error:
            raise InputError(f"The tools that build {name} cannot be locked. {error}") from None
        environment = Lock(inputs=Inputs.of(self.cell), base=self.base, binaries=binaries, wheels=tuple(wheels))
        metadata = source.metadata or Workshop(self.matrix, self.cell, environment, self.engine).metadata(name, source)
        pin = LockedSource(
            name=name,
            version=_checked_version(metadata, requests[0]),
            file=None if source.commit else source.archive.name,
            sha256=None if source.commit else source.archive.parent.name,
            commit=source.commit,
            tools=environment.wheels,
        )
        return pin, metadata


def _checked_version(metadata: Metadata, request: PackageRequest) -> str:
    if canonicalize_name(metadata.name) != request.name:
        raise InputError(
            f"{request.origin}: that is the package {metadata.name}, not {request.name}. "
            f"Write {metadata.name} @ ADDRESS."
        )
    try:
        return str(Version(metadata.version))
    except InvalidVersion:
        raise InputError(f"{request.origin}: {request.name} gives its version as '{metadata.version}'.") from None
