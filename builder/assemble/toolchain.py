"""What a source package is built with: its tools, its variables and its commands."""

from collections.abc import Sequence

from builder.assemble.base import base_image
from builder.loader.contents import read_contents
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.requests import PackageRequest, parse_request
from builder.matrix.requirements import applies_to
from builder.oci.layer import FILE_TIME
from builder.rules.kernels import has_cubin_for
from builder.rules.versions import major, numbers
from builder.wheels.lockfile import Binaries, LockedBase
from builder.wheels.sources import Source

PIP_OPTIONS = "--no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check"
# Before this, NVIDIA's nvcc wheel holds only ptxas.
FIRST_CUDA_WITH_NVCC_WHEEL = 13
_NVCC_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-nvvm")
# The setup.py of a CUDA extension tends to import these without declaring them.
_EXTENSION_TOOLS = ("ninja", "packaging", "psutil")
# GPUs that an older nvcc does not know, although its code for their family runs on them.
_NEWER_THAN_THEIR_FAMILY = {"10.3": "12.9", "12.1": "12.9"}


def tools_for(source: Source, name: str, matrix: Matrix, cell: Cell, base: LockedBase) -> list[PackageRequest]:
    lines = [*source.build_requires, *(_EXTENSION_TOOLS if source.has_cuda else ())]
    if source.has_cuda and major(cell.cuda) >= FIRST_CUDA_WITH_NVCC_WHEEL and not _has_nvcc(matrix, cell, base):
        lines += [f"{wheel}=={cell.cuda}.*" for wheel in _NVCC_WHEELS]
    requests = (parse_request(line, f"the build requirements of {name}", cell.folder) for line in lines)
    return [request for request in requests if applies_to(cell, request)]


def build_env(cell: Cell, binaries: Binaries) -> dict[str, str]:
    ours = {
        "TORCH_CUDA_ARCH_LIST": _arch_list(cell, binaries.kernels or ()),
        # Without a GPU in sight, many packages would quietly build for the CPU alone.
        "FORCE_CUDA": "1",
        "SOURCE_DATE_EPOCH": str(FILE_TIME),
    }
    return ours | cell.image.build_env


def _has_nvcc(matrix: Matrix, cell: Cell, base: LockedBase) -> bool:
    return bool(base.digest and read_contents(base_image(matrix, cell, base)).files.find("/usr/local/cuda/bin/nvcc"))


def _arch_list(cell: Cell, kernels: Sequence[str]) -> str:
    """The pools' GPUs that this torch runs on; without any, all that torch itself is built for."""
    capabilities = {
        capability
        if numbers(cell.cuda) >= numbers(_NEWER_THAN_THEIR_FAMILY.get(capability, "0"))
        else f"{major(capability)}.0"
        for capability in cell.capabilities
        if not kernels or has_cubin_for(capability, kernels)
    }
    torchs = {f"{code[3:-1]}.{code[-1]}" for code in kernels if code.startswith("sm_") and code[-1].isdigit()}
    return ";".join(sorted(capabilities or torchs, key=numbers))
