"""Reads from the environment who started this process, and where it stands among its peers."""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_selftest.options import UsageError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
# Slurm numbers its batch, extern and interactive steps from here. None of them is a task of srun.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Task:
    """One copy of the self-test: a rank of a launcher, a pod, or the only one."""

    started_by: str
    index: int = 0
    count: int = 1
    # None when the task has its node to itself, and starts one rank for each GPU.
    local_rank: int | None = None
    # Where task 0 is.
    host: str = LOOPBACK
    port: int = DEFAULT_PORT
    # These are the names of the job's nodes, where the launcher gives them.
    nodes: tuple[str, ...] = ()


def find_task(env: Mapping[str, str], nodes: int | None) -> Task:
    # Launchers nest (torchrun or mpirun inside srun), so the innermost is tried first.
    if nodes is not None:
        index = _number(env, "JOB_COMPLETION_INDEX", default=0 if nodes == 1 else None)
        return _task(env, "kubernetes", index, nodes, None, one_node=nodes == 1)
    if "TORCHELASTIC_RUN_ID" in env:
        return _torchrun(env)
    if "OMPI_COMM_WORLD_RANK" in env:
        return _mpirun(env, "OMPI_COMM_WORLD_", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    # srun sets PMI_RANK too; only the mpirun of MPICH and Intel MPI adds MPI_LOCALRANKID.
    if "MPI_LOCALRANKID" not in env and _is_srun_task(env):
        return _srun(env)
    if "PMI_RANK" in env:
        return _mpirun(env, "PMI_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        return _torchrun(env)
    return Task("self")


def host_names(node_list: str) -> list[str]:
    """The names in a Slurm host list, such as `gpu-[07-09,12],login`. An image has no scontrol."""
    names = []
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,])+", node_list):
        parts = re.split(r"\[([\d,-]+)\]", entry)
        choices = (_numbers_in(part) if index % 2 else [part] for index, part in enumerate(parts))
        names += ["".join(words) for words in itertools.product(*choices)]
    return names


def _numbers_in(ranges: str) -> list[str]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [str(n).zfill(len(first)) for first, last in spans for n in range(int(first), int(last or first) + 1)]


def _torchrun(env: Mapping[str, str]) -> Task:
    rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    one_node = _number(env, "LOCAL_WORLD_SIZE", default=1) == size
    return _task(env, "torchrun", rank, size, _number(env, "LOCAL_RANK"), one_node)


def _mpirun(env: Mapping[str, str], prefix: str, local_rank: str, local_size: str) -> Task:
    rank, size = _number(env, f"{prefix}RANK"), _number(env, f"{prefix}SIZE")
    one_node = _number(env, local_size, default=1) == size
    job = env.get("PMIX_NAMESPACE")
    return _task(env, "mpirun", rank, size, _number(env, local_rank, default=rank), one_node, job=job)


def _is_srun_task(env: Mapping[str, str]) -> bool:
    step = env.get("SLURM_STEP_ID", "")
    return "SLURM_PROCID" in env and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _srun(env: Mapping[str, str]) -> Task:
    size = _number(env, "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS")
    return _task(
        env,
        "srun",
        _number(env, "SLURM_PROCID"),
        size,
        _number(env, "SLURM_LOCALID"),
        one_node=size == 1 or env.get("SLURM_STEP_NUM_NODES") == "1",
        nodes=tuple(host_names(env.get("SLURM_STEP_NODELIST", ""))),
        job=f"{env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}",
    )


def _task(
    env: Mapping[str, str],
    launcher: str,
    index: int,
    count: int,
    local_rank: int | None,
    one_node: bool,
    nodes: tuple[str, ...] = (),
    job: str | None = None,
) -> Task:
    if index >= count:
        raise UsageError(f"{launcher} gave this task the index {index}, but there are only {count}")
    host = LOOPBACK if one_node else env.get("MASTER_ADDR") or next(iter(nodes), None)
    if not host:
        raise UsageError(f"{launcher} spans several nodes: set MASTER_ADDR to the node of rank 0")
    # Jobs that share a node need different ports. These lie below the kernel's ephemeral range.
    default_port = 20000 + zlib.crc32(job.encode()) % 10000 if job else DEFAULT_PORT
    port = _number(env, "MASTER_PORT", default_port)
    if count > 1 and not 0 < port < 65536:
        raise UsageError(f"MASTER_PORT must be between 1 and 65535, not {port}")
    return Task(launcher, index, count, local_rank, host, port, nodes)


def _number(env: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = env.get(name)
    if not text:
        if default is None:
            raise UsageError(f"{name} is not set")
        return default
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}")
    return int(text)
