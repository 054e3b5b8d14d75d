"""Resolve a recipe into pins: first each source package with its tools, and then the wheels around them all.

It builds no image and starts no container. What only those can tell, it asks of the `SourceInspector` that it is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.errors import InputError
from builder.matrix.recipe import Recipe
from builder.matrix.requests import PackageRequest
from builder.matrix.requirements import PackageRequests
from builder.wheels.environments import BuildEnvironment, Installed
from builder.wheels.lockfile import Inputs, Lock, LockedBase, LockedSource
from builder.wheels.resolve import Keep, resolve_cell
from builder.wheels.sources import Metadata, Source, fetch_source
from builder.wheels.toolchain import tools_for
from builder.wheels.uv import Resolver, resolver_for


class SourceInspector(Protocol):
    def base_has_nvcc(self) -> bool: ...

    def metadata(self, name: str, source: Source, environment: BuildEnvironment) -> Metadata:
        """What the package says of itself when its own build code runs in that environment."""


def resolve_lock(recipe: Recipe, base: LockedBase, keep: Keep, inspector: SourceInspector) -> Lock:
    resolver = resolver_for(recipe, base.glibc)
    pinner = SourcePinner(recipe, resolver, keep, inspector)
    pinned = [pinner.pin(name, requests) for name, requests in recipe.requests.to_build.items()]
    described = {pin.name: metadata for pin, metadata in pinned}
    wheels, binaries = resolve_cell(recipe, resolver, recipe.requests, keep, described)
    torchs = {wheel for wheel in wheels if wheel.for_torch}
    sources = tuple(pin.without_tools(torchs) for pin, _ in pinned)
    return Lock(inputs=Inputs.of_recipe(recipe), base=base, binaries=binaries, wheels=tuple(wheels), sources=sources)


@dataclass(frozen=True)
class SourcePinner:
    recipe: Recipe
    resolver: Resolver
    keep: Keep
    inspector: SourceInspector

    def pin(self, name: str, requests: Sequence[PackageRequest]) -> tuple[LockedSource, Metadata]:
        """The pin's `tools` are its whole build environment, torch included."""
        kept = self.keep.lock
        earlier = kept.source_of(name) if kept and name not in self.keep.upgrade else None
        is_unchanged = kept and all(map(kept.inputs.has, requests))
        same_kind = earlier and bool(earlier.commit) == bool(requests[0].location and requests[0].location.is_git)
        pinned = earlier if is_unchanged and same_kind else None
        source = fetch_source(requests, self.resolver, pinned, earlier.version if earlier else None)
        environment = self._environment(name, source, earlier)
        metadata = source.metadata or self.inspector.metadata(name, source, environment)
        pin = LockedSource(
            name=name,
            version=_checked_version(metadata, requests[0]),
            file=None if source.commit else source.archive.name,
            sha256=None if source.commit else source.archive.sha256,
            commit=source.commit,
            tools=environment.installed.wheels,
        )
        return pin, metadata

    def _environment(self, name: str, source: Source, earlier: LockedSource | None) -> BuildEnvironment:
        tools = [*tools_for(source, name, self.recipe, self.inspector.base_has_nvcc), *self.recipe.build_packages]
        keep = replace(self.keep, tools_of=earlier)
        try:
            wheels, binaries = resolve_cell(self.recipe, self.resolver, PackageRequests(packages=tools), keep)
        except InputError as error:
            raise InputError(f"The tools that build {name} cannot be locked. {error}") from None
        return BuildEnvironment(Installed.of(wheels), binaries)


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
