"""Hold torch, CUDA and NCCL to the cell. This is the one way in which a lock differs from what plain uv would pick."""

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from builder.errors import InputError
from builder.matrix.recipe import Recipe
from builder.matrix.requests import PackageRequest
from builder.matrix.requirements import PackageRequests
from builder.rules.versions import cuda_tag, major
from builder.wheels.core import THE_CELL_ITSELF, Core
from builder.wheels.toolchain import FIRST_CUDA_WITH_NVCC_WHEEL, NVCC, NVCC_WHEELS

# These are built against one CUDA, though their requirements do not say so.
COMPANIONS = ("torchvision", "torchaudio")


def as_line(request: PackageRequest, recipe: Recipe) -> str:
    """The requirement for uv. `pip freeze` writes +cu130 after a torch that the default index serves without it."""
    requirement = Requirement(str(request.requirement))
    if request.name in ("torch", *COMPANIONS):
        requirement.specifier = SpecifierSet(re.sub(rf"\+{cuda_tag(recipe.cuda)}\b", "", str(requirement.specifier)))
    return str(requirement)


def refuse_replacing(core: Core, recipe: Recipe, requests: PackageRequests) -> None:
    itself = set(filter(THE_CELL_ITSELF.fullmatch, core.packages))
    for request in (request for request in requests.wanted if request.name in itself):
        is_another = request.location and request.location.file != core.packages[request.name].offers[0].file
        if is_another or request in requests.source or request in requests.no_deps:
            raise InputError(
                f"{request.origin} asks for another {request.name}, but that is part of torch {recipe.torch} "
                f"for CUDA {recipe.cuda}. Set torch, cuda or nccl in the matrix instead."
            )
    if needed := sorted(core.packages.keys() & set(recipe.exclude)):
        raise InputError(f"exclude lists {needed[0]}, which torch needs.")


def refuse_overriding(recipe: Recipe) -> None:
    for request in recipe.requests.overrides:
        allowed = Requirement(as_line(request, recipe)).specifier
        if request.name == "torch" and not allowed.contains(recipe.torch, prereleases=True):
            raise InputError(f"overrides has {request.requirement}, but this cell sets torch = {recipe.torch}.")
        if request.name.startswith(("nvidia-nccl", "nvidia-cuda-runtime", "cuda-toolkit")):
            raise InputError(f"overrides cannot change {request.name}. Set nccl or cuda in the matrix instead.")


def nccl_override(core: Core, recipe: Recipe, requests: PackageRequests) -> list[str]:
    if recipe.nccl is None:
        return []
    if core.nccl is None:
        raise InputError(f"torch {recipe.torch} has NCCL built in, so nccl cannot replace it.")
    for request in [*requests.wanted, *requests.constraints]:
        if request.name == core.nccl and Version(recipe.nccl) not in request.requirement.specifier:
            raise InputError(
                f"{request.origin} asks for {request.requirement}, but this cell sets nccl = {recipe.nccl}."
            )
    return [f"{core.nccl}=={recipe.nccl}"]


def nvcc_constraints(recipe: Recipe) -> list[str]:
    """A newer nvcc compiles nothing against the cell's headers, and its wheels do not pin each other."""
    if major(recipe.cuda) < FIRST_CUDA_WITH_NVCC_WHEEL:
        return [f"{NVCC}-cu{major(recipe.cuda)}=={recipe.cuda}.*"]
    return [f"{wheel}=={recipe.cuda}.*" for wheel in NVCC_WHEELS]


def nvcc_helpers(recipe: Recipe, requests: PackageRequests) -> Iterator[str]:
    """Whoever asks for nvcc needs these too: torch's headers include CCCL's, and `cpp_extension` runs ninja."""
    if request := next((request for request in requests.wanted if request.name == NVCC), None):
        if major(recipe.cuda) < FIRST_CUDA_WITH_NVCC_WHEEL:
            raise InputError(
                f"{request.origin} asks for {NVCC}, but no wheel has nvcc for CUDA {recipe.cuda}. "
                "Use a base that has it, such as nvidia/cuda -devel."
            )
        yield from (*NVCC_WHEELS, "ninja")
