"""Decides, from what NVML shows, when a failure is the node's and says nothing about the image."""

from __future__ import annotations

from dataclasses import dataclass

from gpu_selftest.network import node_name
from gpu_selftest.rules import Failure, Rule

# Two ranks need this much for their CUDA contexts, NCCL's buffers and the largest message.
_NEEDED_MIB = 4096
_BUSY_PERCENT = 10


@dataclass(frozen=True)
class Health:
    """A GPU's state at one moment. What NVML does not know keeps its default."""

    total_mib: int = 0
    free_mib: int = 0
    utilization_percent: int = 0
    is_exclusive: bool = False
    # Each is a few words on something that a reset or a repair must cure.
    ailments: tuple[str, ...] = ()

    @property
    def is_occupied(self) -> bool:
        """The driver keeps some hundred MiB for itself, and a desktop takes a little more."""
        return self.total_mib - self.free_mib > max(self.total_mib / 10, 1024)

    @property
    def is_working(self) -> bool:
        return self.utilization_percent > _BUSY_PERCENT


def node_fault(uuid: str, health: Health, symptom: Rule | None = None) -> Failure | None:
    """`symptom` is the cause that a failed check named, which a neighbour on the GPU may explain."""
    gpu = f"{uuid} of node {node_name()}"
    if health.ailments:
        return Failure(Rule.GPU_UNHEALTHY, f"{gpu} {', and '.join(health.ailments)}")
    if health.is_occupied and (health.free_mib < _NEEDED_MIB or symptom is Rule.GPU_OUT_OF_MEMORY):
        detail = f"other processes leave {health.free_mib} of {health.total_mib} MiB free on {gpu}"
        return Failure(Rule.GPU_BUSY, detail)
    if symptom is Rule.LOW_BANDWIDTH and health.is_occupied and health.is_working:
        return Failure(Rule.GPU_BUSY, f"bandwidth was low while other processes were computing on {gpu}")
    return None


def refusal(uuid: str) -> Failure:
    return Failure(Rule.GPU_BUSY, f"{uuid} of node {node_name()} is in an exclusive compute mode, and was not free")
