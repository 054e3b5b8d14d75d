"""Ask Docker for GPUs, and say why it cannot give them."""

import re

from builder.engine.protocol import Gpus

# RDMA pins memory, so a container with GPUs asks to lock any amount of it.
UNLIMITED_MEMLOCK = {"Name": "memlock", "Soft": -1, "Hard": -1}

_NO_GPU_SUPPORT = re.compile(
    r"could not select device driver|CDI device|failed to discover GPU|nvml error|load library", re.I
)


def device_request(gpus: Gpus) -> dict[str, object]:
    if gpus.cdi_devices:
        return {"Driver": "cdi", "DeviceIDs": list(gpus.cdi_devices)}
    if isinstance(wanted := gpus.wanted, tuple):
        return {"DeviceIDs": list(wanted), "Capabilities": [["gpu"]]}
    return {"Count": wanted or -1, "Capabilities": [["gpu"]]}


def missing_support(reason: str) -> str | None:
    """What to tell the user, if Docker's reason for a refusal is that it has no way to give GPUs."""
    if not _NO_GPU_SUPPORT.search(reason):
        return None
    return (
        f"Docker cannot give the container a GPU: {reason}\n"
        "Install the NVIDIA Container Toolkit and restart Docker. Without a GPU, test with --cpu."
    )
