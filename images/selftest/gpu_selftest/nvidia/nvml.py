"""The kernel module's version and a GPU's name and health, through NVML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_selftest.network import node_name
from gpu_selftest.nvidia.health import Health
from gpu_selftest.rules import Failure, Rule

_MIB = 1 << 20
# The hardware cuts the clock to a half or less for these. Capped power and an idle clock are normal.
_SLOWDOWNS = {0x40: "is slowed down by overheating", 0x80: "is slowed down by its power supply"}


def kernel_version() -> str | None:
    try:
        # NVML starts only on a kernel module of its own version, and works where /proc is masked.
        with _nvml() as nvml:
            return _text(nvml.nvmlSystemGetDriverVersion())
    except Failure:
        try:
            return parse_kernel_version(Path("/proc/driver/nvidia/version").read_text())
        except OSError:
            return None


def parse_kernel_version(text: str) -> str | None:
    """Reads both forms: `Kernel Module  550.127.05` and `Open Kernel Module for x86_64  580.95.05`."""
    found = re.search(r"Kernel Module(?: for \S+)?\s+(\d+(?:\.\d+)+)", text)
    return found[1] if found else None


def identify(uuid: str) -> tuple[str, str]:
    """The name and full UUID of a CUDA device. NVML numbers devices differently, so no index will do."""
    with _nvml() as nvml:
        for full_uuid in (f"GPU-{uuid}", f"MIG-{uuid}"):
            try:
                handle = nvml.nvmlDeviceGetHandleByUUID(full_uuid.encode())
            except nvml.NVMLError_NotFound:
                continue
            return _text(nvml.nvmlDeviceGetName(handle)), full_uuid
    raise Failure(Rule.GPU_BINDING, f"CUDA gave this rank the GPU {uuid}, which NVML does not see")


def health(uuid: str) -> Health:
    with _nvml() as nvml:
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid.encode())

        def ask(query: str, *arguments: int) -> Any:
            """Few GPUs answer every query, and an image's own pynvml may be too old to have one."""
            try:
                return getattr(nvml, f"nvmlDeviceGet{query}")(gpu, *arguments)
            except AttributeError:
                return None
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                    raise
                return None

        memory, utilization = ask("MemoryInfo"), ask("UtilizationRates")
        errors = ask("TotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        _, _, remap_is_pending, remap_failed = ask("RemappedRows") or (0, 0, 0, 0)
        events = ask("CurrentClocksEventReasons") or ask("CurrentClocksThrottleReasons") or 0
        symptoms = {
            f"has had {errors} uncorrected memory error(s) since its last reset": errors,
            "waits for a reset to replace faulty memory": remap_is_pending,
            "could not replace faulty memory": remap_failed,
            **{text: events & bit for bit, text in _SLOWDOWNS.items()},
        }
        return Health(
            total_mib=memory.total // _MIB if memory else 0,
            free_mib=memory.free // _MIB if memory else 0,
            utilization_percent=utilization.gpu if utilization else 0,
            is_exclusive=ask("ComputeMode") not in (None, nvml.NVML_COMPUTEMODE_DEFAULT),
            ailments=tuple(text for text, is_seen in symptoms.items() if is_seen),
        )


@contextmanager
def _nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise Failure(Rule.MISSING_LIBRARY, "pynvml is missing: install nvidia-ml-py") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise Failure(Rule.GPU_UNHEALTHY, f"a GPU of node {node_name()} has fallen off the bus") from None
        rules = {
            pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Rule.DRIVER_LIBS_IN_IMAGE,
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: Rule.GPU_NOT_INJECTED,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Rule.GPU_NOT_INJECTED,
            pynvml.NVML_ERROR_NO_PERMISSION: Rule.GPU_NOT_INJECTED,
        }
        raise Failure(rules.get(error.value, Rule.GPU_FAULT), f"NVML: {error}") from None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value  # Older pynvml returns bytes.
