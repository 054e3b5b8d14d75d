"""Runs the team's code in processes of its own, so that it can neither disturb a rank nor crash it."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping

from gpu_selftest.rank.context import Context
from gpu_selftest.report import describe_exit

# MPI lets only one process take each rank, and torchrun's store is not ours to share.
_OF_OUR_LAUNCHER = ("OMPI_", "PMIX_", "PMI_", "TORCHELASTIC_")
_NO_DRIVER = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid)\.so\S*:? (cannot|not found)|NVML Shared Library Not Found"
    r"|Found no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device|CUDA driver version is insufficient"
    r"|0 active drivers|Torch not compiled with CUDA"
)


def child_environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    ours = ("NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS", *without)
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(_OF_OUR_LAUNCHER) and name not in ours
    }
    # NCCL gives its reasons only in warnings, which belong in the child's own output.
    return env | {"NCCL_DEBUG": "WARN"}


def execute(context: Context, arguments: list[str], env: Mapping[str, str]) -> tuple[str | None, str]:
    """How it failed, or None if it did not, and the end of its output."""
    # A pipe would stay open for as long as anything left in the background lives. A file also outlasts a hang.
    file = context.assignment.output_file
    file.unlink(missing_ok=True)
    with file.open("wb") as log:
        status = subprocess.call(arguments, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return describe_exit(status) if status else None, context.assignment.last_output()


def only_lacks_driver(context: Context, output: str) -> bool:
    """On the CPU, an import that fails for this reason says nothing against the image."""
    return context.assignment.device == "cpu" and bool(_NO_DRIVER.search(output))
