"""What an agent tells a rank about itself."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from gpu_selftest.result import Device

_OUTPUT_BYTES = 6000


@dataclass(frozen=True)
class Assignment:
    rank: int
    world_size: int
    local_rank: int
    device: Device
    lead_address: str
    in_mpi_job: bool
    # The folder that the agent made for this run, and removes after it.
    task_scratch: str
    # Whether this is one of two ranks on a node's only GPU.
    shares_gpu: bool = False

    @property
    def scratch(self) -> str:
        return f"{self.task_scratch}/{self.rank}"

    @property
    def stack_file(self) -> Path:
        return Path(self.scratch, "stack.txt")

    @property
    def nccl_log(self) -> Path:
        return Path(self.scratch, "nccl.log")

    @property
    def output_file(self) -> Path:
        return Path(self.scratch, "output.txt")

    def last_output(self) -> str:
        """The end of what the rank's latest command printed."""
        if not self.output_file.exists():
            return ""
        with self.output_file.open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            return output.read().decode(errors="replace").strip()
