"""Choose a cell's wheels: first torch, in the right CUDA variant, and then everything around it."""

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.downloads import CachedFile
from builder.errors import EnvironmentFault, InputError
from builder.matrix.recipe import Recipe
from builder.matrix.requests import PackageRequest
from builder.matrix.requirements import PackageRequests
from builder.network import is_offline
from builder.rules.versions import cuda_tag, major_minor, numbers
from builder.wheels.binaries import cuda_of, read_binaries
from builder.wheels.direct import fetch_direct
from builder.wheels.environments import BuildEnvironment
from builder.wheels.fetch import fetch_offer
from builder.wheels.lockfile import NCCL_PACKAGE, Binaries, Lock, LockedSource, LockedWheel
from builder.wheels.sources import Metadata
from builder.wheels.uv import NoSolution, Offer, Resolved, Resolver

# pip makes the image a normal environment. torch.compile imports setuptools, which older torch releases do not
# require. The self-test reads GPUs through nvidia-ml-py.
_ALWAYS = ("pip", "setuptools", "nvidia-ml-py")
# Built against one CUDA, though their requirements do not say so.
_COMPANIONS = ("torchvision", "torchaudio")
_MAX_COMPANION_RELEASES = 6
# Of the packages that torch needs, those that make the cell what its name says.
_THE_CELL_ITSELF = re.compile(r"torch|(pytorch-)?triton|(nvidia|cuda)-.*")
_ONLY_SOURCE = re.compile(r"Wheels are required for `([\w.-]+)`")


@dataclass(frozen=True)
class Keep:
    """The pins that stay unless something forces a change: the lock's, except those of the packages to upgrade."""

    lock: Lock | None = None
    upgrade: Collection[str] = ()
    # Where the tools of this source package are resolved, the pins that stay are its tools' and torch's.
    tools_of: LockedSource | None = None

    @property
    def versions(self) -> dict[str, str]:
        return {wheel.name: wheel.version for wheel in self._wheels}

    def sha256_for(self, request: PackageRequest) -> str | None:
        """What lies at an address can change, so a request that has not changed keeps its file."""
        if not (self.lock and self.lock.inputs.has(request) and request.location):
            return None
        return next((wheel.sha256 for wheel in self._wheels if wheel.file == request.location.file), None)

    @property
    def _wheels(self) -> list[LockedWheel]:
        if self.lock is None:
            return []
        pinned = BuildEnvironment.of(self.lock, self.tools_of).installed if self.tools_of else self.lock
        return [wheel for wheel in pinned.wheels if wheel.name not in self.upgrade]


def resolve_cell(
    recipe: Recipe,
    resolver: Resolver,
    requests: PackageRequests,
    keep: Keep,
    sources: Mapping[str, Metadata] | None = None,
) -> tuple[list[LockedWheel], Binaries]:
    """The wheels to install. `sources` are built later, so only their dependencies are among them."""
    sources = sources or {}
    resolution = _Resolution(recipe, resolver, requests, keep.versions)
    core = resolution.torch_alone()
    _refuse_replacing(core, recipe, requests)
    with tempfile.TemporaryDirectory() as folder:
        files = {name: metadata.write_stand_in(Path(folder)) for name, metadata in sources.items()}
        for request in requests.wanted:
            if request.location and request.location.is_wheel:
                files[request.name] = fetch_direct(request, resolver.indexes, keep.sha256_for(request)).path
        solution = resolution.everything(core, files)
    packages = {name: resolution.within_hashes(package) for name, package in solution.items() if name not in sources}
    nccl = next((package for name, package in packages.items() if name in core and NCCL_PACKAGE.fullmatch(name)), None)
    binaries = read_binaries(resolution.fetch(packages["torch"]), resolution.fetch(nccl) if nccl else None)
    if nccl and binaries.nccl and numbers(binaries.nccl) != numbers(nccl.version)[:3]:
        raise InputError(f"{nccl.offers[0].file} holds NCCL {binaries.nccl}, not {nccl.version}.")
    if nccl and not binaries.nccl:
        raise InputError(f"The libnccl.so.2 in {nccl.offers[0].file} does not say which NCCL it is.")
    return [resolution.pin(package, name in core) for name, package in sorted(packages.items())], binaries


def _refuse_replacing(core: Collection[str], recipe: Recipe, requests: PackageRequests) -> None:
    for request in requests.wanted:
        is_replaced = request.location or request in requests.source
        if is_replaced and request.name in core and _THE_CELL_ITSELF.fullmatch(request.name):
            raise InputError(
                f"{request.origin} asks for another {request.name}, but that is part of torch {recipe.torch} "
                f"for CUDA {recipe.cuda}. Set torch, cuda or nccl in the matrix instead."
            )


@dataclass
class _Resolution:
    recipe: Recipe
    resolver: Resolver
    requests: PackageRequests
    prefer: Mapping[str, str]
    from_index: dict[str, str] = field(default_factory=dict)

    def torch_alone(self) -> dict[str, Resolved]:
        recipe = self.recipe
        variant = f"torch=={recipe.torch}+{cuda_tag(recipe.cuda)}"
        # With ===, a +cpu build on some index cannot stand in for the default one.
        attempts = [(f"torch==={recipe.torch}", {}), (variant, {}), (variant, {"torch": recipe.variant_index})]
        causes = []
        for requirement, self.from_index in attempts:
            try:
                core = self.resolver.resolve([requirement], from_index=self.from_index, prefer=self.prefer)
            except NoSolution as error:
                causes.append(str(error))
                continue
            except EnvironmentFault as error:
                if not self.from_index or is_offline():
                    raise
                raise EnvironmentFault(f"{causes[0]}\nSo it must come from torch_index. {error}") from None
            if (found := self._cuda_of_torch(core)) == recipe.cuda:
                return core
            build = f"the build for CUDA {found}" if found else "a CPU build"
            causes.append(f"{core['torch'].offers[0].file} is {build}, not for {recipe.cuda}.")
        raise InputError(
            f"There is no torch {recipe.torch} for CUDA {recipe.cuda} and Python {recipe.python} on {recipe.arch}.\n"
            f"In your indexes: {causes[0]}\nIn torch_index: {causes[-1]}"
        )

    def everything(self, core: dict[str, Resolved], files: Mapping[str, Path]) -> dict[str, Resolved]:
        """`files` are the wheels that these packages must come from."""
        if needed := sorted(core.keys() & set(self.recipe.exclude)):
            raise InputError(f"exclude lists {needed[0]}, which torch needs.")
        requirements = [f"torch==={core['torch'].version}", *_ALWAYS, *_as_lines(self.requests.wanted)]
        requirements += [f"{name} @ {path.as_uri()}" for name, path in files.items()]
        constraints = list(_as_lines(self.requests.constraints))
        overrides = self._nccl_override(core)
        rejected: dict[str, list[str]] = {name: [] for name in _COMPANIONS if name not in self.requests.to_build}
        while True:
            try:
                packages = self.resolver.resolve(
                    requirements,
                    constraints=constraints + [f"{name}!={version}" for name in rejected for version in rejected[name]],
                    overrides=overrides,
                    excludes=self.recipe.exclude,
                    prefer=self.prefer,
                    from_index=self.from_index,
                )
            except NoSolution as error:
                if not (exhausted := [name for name in rejected if rejected[name]]):
                    moved = [name for name in _COMPANIONS if name in self.from_index]
                    cause = self._no_companion(moved[0]) if moved else "The packages do not fit together."
                    raise InputError("\n".join([f"{cause} uv says: {error}", *self._advice(str(error))])) from None
            else:
                strays = [name for name in rejected if name in packages and not self._fits(packages[name])]
                if not strays:
                    return packages
                for name in strays:
                    rejected[name].append(packages[name].version)
                exhausted = [
                    name for name in strays if self.from_index or len(rejected[name]) > _MAX_COMPANION_RELEASES
                ]
            for name in exhausted:
                if name in self.from_index or name in files:
                    raise InputError(self._no_companion(name))
                # uv ties only direct requirements to an index.
                requirements.append(name)
                self.from_index[name], rejected[name] = self.recipe.variant_index, []

    def within_hashes(self, package: Resolved) -> Resolved:
        """The package with only the files that its requirements allow."""
        for request in [*self.requests.wanted, *self.requests.constraints]:
            if request.name == package.name and request.hashes:
                offers = [offer.pinned_to(offer.sha256 or self._hash_of(offer)) for offer in package.offers]
                if not (allowed := tuple(offer for offer in offers if offer.sha256 in request.hashes)):
                    request.refuse_unless_allowed(offers[0].file, str(offers[0].sha256))
                package = replace(package, offers=allowed)
        return package

    def pin(self, package: Resolved, for_torch: bool) -> LockedWheel:
        offer = package.offers[0]
        size, sha256 = offer.size, offer.sha256
        if size is None or sha256 is None:
            file = self.fetch(package)
            size, sha256 = file.size, file.sha256
        return LockedWheel(
            name=package.name, version=package.version, file=offer.file, size=size, sha256=sha256, for_torch=for_torch
        )

    def fetch(self, package: Resolved) -> CachedFile:
        return fetch_offer(package.offers[0], self.resolver.indexes)

    def _hash_of(self, offer: Offer) -> str:
        return fetch_offer(offer, self.resolver.indexes).sha256

    def _advice(self, conflict: str) -> Iterator[str]:
        """uv says "you require" of torch and of the user's lines alike, so this says where each came from."""
        named = set(re.findall(r"[\w.-]*\w", conflict))
        for request in [*self.requests.wanted, *self.requests.constraints]:
            if request.name in named:
                yield f"{request.origin} asks for {request.requirement}."
        if self.recipe.nccl in named:
            yield f"The matrix sets nccl = {self.recipe.nccl}."
        elif "torch" in named:
            yield f"The matrix sets torch = {self.recipe.torch}."
        for name in _ONLY_SOURCE.findall(conflict):
            needed = re.search(rf"depends? on ({re.escape(name)}[=<>~!][^\s']*[\w*])", conflict)
            yield (
                f"{name} has no wheel for this cell. To build it from its source package, "
                f'add source = ["{needed[1] if needed else name}"] to matrix.toml.'
            )

    def _cuda_of_torch(self, core: dict[str, Resolved]) -> str | None:
        # The runtime's version rules out a wrong variant without downloading torch.
        runtimes = (package for name, package in core.items() if name.startswith("nvidia-cuda-runtime"))
        if (runtime := next(runtimes, None)) and major_minor(runtime.version) != self.recipe.cuda:
            return major_minor(runtime.version)
        return cuda_of(self.fetch(core["torch"]).path, "torch")

    def _no_companion(self, name: str) -> str:
        return f"No {name} is built for both torch {self.recipe.torch} and CUDA {self.recipe.cuda}."

    def _fits(self, companion: Resolved) -> bool:
        return cuda_of(self.fetch(companion).path, companion.name) == self.recipe.cuda

    def _nccl_override(self, core: dict[str, Resolved]) -> list[str]:
        if self.recipe.nccl is None:
            return []
        name = next(filter(NCCL_PACKAGE.fullmatch, core), None)
        if name is None:
            raise InputError(f"torch {self.recipe.torch} has NCCL built in, so nccl cannot replace it.")
        for request in [*self.requests.wanted, *self.requests.constraints]:
            if request.name == name and self.recipe.nccl not in request.requirement.specifier:
                raise InputError(
                    f"{request.origin} asks for {request.requirement}, but this cell sets nccl = {self.recipe.nccl}."
                )
        return [f"{name}=={self.recipe.nccl}"]


def _as_lines(requests: Sequence[PackageRequest]) -> Iterator[str]:
    return (str(request.requirement) for request in requests)
