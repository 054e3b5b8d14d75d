"""Describe this node, from NVML and the container tools that it has."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pynvml

from builder.engine.machine import machine_arch
from builder.errors import EnvironmentFault
from builder.rules.hardware import Node, find_gpu
from builder.rules.spellings import Launcher
from builder.rules.tables import Tables

_LAUNCHER_PROGRAMS: dict[str, Launcher] = {
    "kubelet": "kubernetes",
    "enroot": "enroot",
    "apptainer": "apptainer",
    "docker": "docker",
}
_TOOLKIT_PROGRAMS = ("nvidia-ctk", "nvidia-container-cli")


@dataclass(frozen=True)
class Probed:
    node: Node
    gpus: int


def probe_node(tables: Tables) -> list[Probed]:
    """One entry for each GPU model in the machine."""
    try:
        pynvml.nvmlInit()
        try:
            driver = pynvml.nvmlSystemGetDriverVersion()
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            models = [
                (pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlDeviceGetCudaComputeCapability(gpu)) for gpu in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise EnvironmentFault(f"This machine has no working NVIDIA driver. NVML says: {error}.") from None
    if not models:
        raise EnvironmentFault(f"Driver {driver} is loaded, but NVML sees no GPU.")
    launcher: Launcher = next(
        (launcher for program, launcher in _LAUNCHER_PROGRAMS.items() if shutil.which(program)), "docker"
    )
    arch, efa, toolkit = machine_arch(), _has_efa(), _toolkit_version()
    return [
        Probed(
            Node(driver, find_gpu(name, tables, f"{major}.{minor}"), launcher, arch, efa, toolkit),
            models.count((name, (major, minor))),
        )
        for name, (major, minor) in dict.fromkeys(models)
    ]


def _has_efa() -> bool:
    return any(driver.resolve().name == "efa" for driver in Path("/sys/class/infiniband").glob("*/device/driver"))


def _toolkit_version() -> str | None:
    for program in filter(shutil.which, _TOOLKIT_PROGRAMS):
        answer = subprocess.run([program, "--version"], capture_output=True, text=True)
        if version := re.search(r"\d+\.\d+\.\d+", answer.stdout):
            return version[0]
    return None
