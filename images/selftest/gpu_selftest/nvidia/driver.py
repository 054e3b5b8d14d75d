"""Observes the driver from inside a rank, and decides whether it can serve torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from gpu_selftest.nvidia import nvml
from gpu_selftest.nvidia.health import Health
from gpu_selftest.nvidia.libcuda import CudaError, Libcuda, mapped_libcuda
from gpu_selftest.result import Gpu
from gpu_selftest.rules import Failure, Rule

_NO_DEVICE = 100
_SYSTEM_DRIVER_MISMATCH = 803
_RULE_FOR_CODE = {
    34: Rule.STUB_LIBCUDA,
    35: Rule.DRIVER_TOO_OLD,
    36: Rule.DRIVER_TOO_OLD,
    _NO_DEVICE: Rule.GPU_NOT_INJECTED,
    101: Rule.GPU_BINDING,
    802: Rule.FABRIC_MANAGER,
    _SYSTEM_DRIVER_MISMATCH: Rule.CUDA_COMPAT,
    804: Rule.CUDA_COMPAT,
}


@dataclass
class Driver:
    """As much as could be learned before the first error."""

    kernel_version: str | None
    libcuda_path: str | None = None
    cuda_version: str | None = None
    ordinal: int = 0
    gpu: Gpu | None = None
    error: OSError | CudaError | Failure | None = None
    health: Health = field(default_factory=Health)

    @property
    def libcuda_version(self) -> str | None:
        found = re.search(r"\.so\.(\d+(?:\.\d+)+)$", self.libcuda_path or "")
        return found[1] if found else None

    @property
    def is_compat(self) -> bool:
        """Some runtimes mount cuda-compat among the host's libraries. A higher version gives it away."""
        if re.search(r"/(cuda-)?compat\b", self.libcuda_path or ""):
            return True
        if not (self.libcuda_version and self.kernel_version):
            return False
        return _numbers(self.libcuda_version) > _numbers(self.kernel_version)

    def facts(self) -> dict[str, Any]:
        return {
            "libcuda": self.libcuda_path,
            "libcuda_version": self.libcuda_version,
            "kernel_module": self.kernel_version,
            "driver_cuda": self.cuda_version,
            "error_code": self.error.code if isinstance(self.error, CudaError) else None,
        }

    def __str__(self) -> str:
        return f"{self.libcuda_path} on kernel module {self.kernel_version or '(none found)'}"


def observe_driver(local_rank: int) -> Driver:
    driver = Driver(nvml.kernel_version())
    try:
        libcuda = Libcuda()
        driver.libcuda_path = mapped_libcuda()
        libcuda.init()
        driver.cuda_version = libcuda.cuda_version
        # A launcher shows each rank either all GPUs of the node, or only its own. With too few,
        # ranks share one, and the `devices` check says which.
        driver.ordinal = local_rank % max(libcuda.gpu_count, 1)
        name, uuid = nvml.identify(libcuda.uuid(driver.ordinal))
        driver.gpu = Gpu(name, uuid, libcuda.capability(driver.ordinal))
        driver.health = nvml.health(uuid)
    except (OSError, CudaError, Failure) as error:
        driver.error = error
    return driver


def find_fault(driver: Driver, torch_cuda: str | None, neighbour_has_gpu: bool) -> Failure | None:
    error = driver.error
    if isinstance(error, OSError):
        return Failure(Rule.GPU_NOT_INJECTED, f"no driver library: {error}", **driver.facts())
    if isinstance(error, CudaError):
        return Failure(_rule(driver, error.code, neighbour_has_gpu), f"{error}: {driver}", **driver.facts())
    if error:
        return Failure(error.rule, f"{error.detail}: {driver}", **driver.facts())
    # Within one major version, a newer toolkit runs on an older driver.
    if torch_cuda and driver.cuda_version and _numbers(torch_cuda)[0] > _numbers(driver.cuda_version)[0]:
        detail = f"torch needs CUDA {torch_cuda}, but the driver stops at {driver.cuda_version}: {driver}"
        return Failure(Rule.DRIVER_TOO_OLD, detail, **driver.facts())
    return None


def _rule(driver: Driver, code: int, neighbour_has_gpu: bool) -> Rule:
    if code == _NO_DEVICE and neighbour_has_gpu:
        return Rule.GPU_BINDING
    if "/stubs/" in (driver.libcuda_path or ""):
        return Rule.STUB_LIBCUDA
    if code == _SYSTEM_DRIVER_MISMATCH and not driver.is_compat:
        return Rule.DRIVER_LIBS_IN_IMAGE
    return _RULE_FOR_CODE.get(code, Rule.GPU_FAULT)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))
