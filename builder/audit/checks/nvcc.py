"""Packages that compile CUDA code while a job runs, and the nvcc that they would find."""

import posixpath
import re
from collections.abc import Iterator

from builder.audit.inventory import Inventory
from builder.loader.python import which
from builder.rules.findings import Finding, Severity, finding
from builder.rules.versions import is_older, major, major_minor

# These releases of DeepSpeed run nvcc when they are imported on a GPU, and let its failure through.
_DEEPSPEED_PROBES_FROM, _DEEPSPEED_PROBES_BEFORE = "0.14.1", "0.19.5"
_FIX = (
    "Add the nvcc of the image's CUDA: the package nvidia-cuda-nvcc for CUDA 13, or else a -devel base. "
    "CUDA_HOME must name its folder."
)


def check_nvcc(inventory: Inventory) -> Iterator[Finding]:
    if not (inventory.torch and inventory.torch.cuda):
        return
    home = _cuda_home(inventory)
    has_nvcc = inventory.files.find(f"{home}/bin/nvcc") is not None
    problem = _why_unusable(inventory, home) if has_nvcc else _why_absent(inventory, home)
    if problem is None:
        return

    def report(package: str, effect: str, severity: Severity) -> Finding:
        return finding("jit-toolchain", f"{effect}, and {problem}.", severity=severity, fix=_FIX).about(package)

    if deepspeed := inventory.distribution("deepspeed"):
        if not has_nvcc and _probes_on_import(inventory, deepspeed.version):
            yield report("deepspeed", f"On a GPU, {deepspeed} runs nvcc as it is imported", "error")
        elif not inventory.files.glob(f"{deepspeed.site}/deepspeed/ops/*/*_op*.so"):
            yield report("deepspeed", f"{deepspeed} compiles operators such as FusedAdam at their first use", "warning")
    if (flashinfer := inventory.distribution("flashinfer-python")) and not inventory.distribution(
        "flashinfer-jit-cache"
    ):
        # As a mere dependency, it is one backend among several.
        severity: Severity = "warning" if inventory.dependents_of(flashinfer.name) else "error"
        yield report(flashinfer.name, f"{flashinfer} compiles its kernels at their first use", severity)


def _probes_on_import(inventory: Inventory, version: str) -> bool:
    if inventory.env.get("DS_IGNORE_CUDA_DETECTION"):
        return False
    return not is_older(version, _DEEPSPEED_PROBES_FROM) and is_older(version, _DEEPSPEED_PROBES_BEFORE)


def _cuda_home(inventory: Inventory) -> str:
    """Both packages look where torch.utils.cpp_extension does."""
    env, on_path = inventory.env, which(inventory.files, inventory.env, "nvcc")
    above_nvcc = on_path and posixpath.dirname(posixpath.dirname(on_path))
    return env.get("CUDA_HOME") or env.get("CUDA_PATH") or above_nvcc or "/usr/local/cuda"


def _why_absent(inventory: Inventory, home: str) -> str:
    places = ["/usr/local/cuda*/bin/nvcc", *(f"{site}/nvidia/*/bin/nvcc" for site in inventory.python.sites)]
    if unused := [path for pattern in places for path in inventory.files.glob(pattern)]:
        if problem := _why_unusable(inventory, unused[-1].removesuffix("/bin/nvcc")):
            return f"the image's nvcc is not in {home}/bin and would not do: {problem}"
        return f"it looks for nvcc in {home}/bin, not at {unused[-1]}"
    return f"there is no nvcc in {home}/bin"


def _why_unusable(inventory: Inventory, home: str) -> str | None:
    files = inventory.files
    nvcc = files.real_path(f"{home}/bin/nvcc")
    wheel = inventory.distribution("nvidia-cuda-nvcc") if inventory.site_of(nvcc) else None
    in_path = re.search(r"/cuda-(\d+\.\d+)/", nvcc)
    version = major_minor(wheel.version) if wheel else in_path and in_path[1]
    if version and major(version) != major(inventory.cuda or ""):
        return f"{nvcc} is of CUDA {version}, while torch is built for {inventory.cuda}"
    # The wheels share one include folder, and CCCL refuses a compiler of another release than the headers.
    runtime = inventory.distribution("nvidia-cuda-runtime")
    if wheel and runtime and major_minor(runtime.version) != version:
        return f"{wheel} does not match the headers of {runtime}"
    if not any(files.glob(f"{home}/{folder}/cuda_runtime.h") for folder in ("include", "targets/*/include")):
        return f"nvcc has no cuda_runtime.h in {home}/include"
    if not which(files, inventory.env, *inventory.env.get("CXX", "").split()[:1], "g++", "c++"):
        return "nvcc finds no C++ compiler on PATH"
    return None
