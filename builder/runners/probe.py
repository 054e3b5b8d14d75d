"""Describe this node, from NVML and the container tools that it has."""

import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml

from builder.engine.machine import machine_arch
from builder.errors import EnvironmentFault
from builder.rules.hardware import Node, find_gpu
from builder.rules.spellings import Launcher, Network
from builder.rules.tables import Tables

RDMA_DEVICES = Path("/sys/class/infiniband")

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
    arch, network, toolkit = machine_arch(), _network(), _toolkit_version()
    docker = _docker_version() if launcher == "docker" else None
    node = Node(driver, None, launcher, arch, toolkit=toolkit, docker=docker).on_network(network)
    return [
        Probed(
            replace(node, gpu=find_gpu(name, tables, f"{major}.{minor}")),
            models.count((name, (major, minor))),
        )
        for name, (major, minor) in dict.fromkeys(models)
    ]


def _network() -> Network | None:
    """RoCE is never guessed, since many Ethernet adapters offer it on networks that are not set up for it."""
    if any(driver.resolve().name == "efa" for driver in RDMA_DEVICES.glob("*/device/driver")):
        return "efa"
    active = (state.parent for state in RDMA_DEVICES.glob("*/ports/*/state") if "ACTIVE" in state.read_text())
    return "infiniband" if any((port / "link_layer").read_text().strip() == "InfiniBand" for port in active) else None


def _toolkit_version() -> str | None:
    return next(filter(None, map(_version_of, filter(shutil.which, _TOOLKIT_PROGRAMS))), None)


def _docker_version() -> str | None:
    """The daemon's counts, and not the client's."""
    return _version_of("dockerd") if shutil.which("dockerd") else None


def _version_of(program: str) -> str | None:
    answer = subprocess.run([program, "--version"], capture_output=True, text=True)
    version = re.search(r"\d+\.\d+\.\d+", answer.stdout)
    return version[0] if version else None
