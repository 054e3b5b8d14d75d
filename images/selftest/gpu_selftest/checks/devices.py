"""Each rank has a healthy GPU of its own that computes correctly, and the limits that NCCL needs."""

from __future__ import annotations

import os
import re
import resource
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu_selftest.options import NETWORK_NAMES
from gpu_selftest.rank.context import Context
from gpu_selftest.report import name_ranks
from gpu_selftest.result import Outcome, RankInfo, passed
from gpu_selftest.rules import Failure, Rule

_MIB = 1 << 20
# A container's default of 64 MiB is too small for NCCL, but enough for a run on the CPU.
_LEAST_SHM_MIB = {"cuda": 128, "cpu": 8}
_LEAST_NETWORK_MEMLOCK_MIB = 1024
_CAP_IPC_LOCK = 14
_ALLOCATION_MIB = 64
_MATRIX_SIZE = 256


@dataclass(frozen=True)
class Limits:
    shm_free_mib: int
    # None when there is no limit.
    memlock_mib: int | None


def run(context: Context) -> Outcome:
    context.require_healthy_gpu()
    if not context.assignment.shares_gpu:
        _require_own_gpus(context.peers)
    limits = _read_limits()
    _require_limits(limits, context)
    _require_arithmetic(context)
    memlock = "unlimited" if limits.memlock_mib is None else f"{limits.memlock_mib} MiB"
    detail = f"memory and matrix product correct; /dev/shm {limits.shm_free_mib} MiB free, memlock {memlock}"
    return passed(detail, **asdict(limits))


def _require_own_gpus(peers: list[RankInfo]) -> None:
    users = defaultdict(list)
    for peer in peers:
        if peer.gpu:
            users[peer.gpu.uuid].append(peer.rank)
    for uuid, ranks in users.items():
        if len(ranks) > 1:
            raise Failure(Rule.GPU_BINDING, f"{name_ranks(ranks)} share {uuid}")


def _read_limits() -> Limits:
    shm = os.statvfs("/dev/shm") if os.access("/dev/shm", os.W_OK) else None
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return Limits(
        shm_free_mib=shm.f_bavail * shm.f_frsize // _MIB if shm else 0,
        memlock_mib=None if memlock == resource.RLIM_INFINITY or _may_lock_all() else memlock // _MIB,
    )


def _may_lock_all() -> bool:
    """CAP_IPC_LOCK lifts the limit, but not in a user namespace, as under enroot or rootless Docker."""
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    uid_map = Path("/proc/self/uid_map")
    in_namespace = uid_map.exists() and uid_map.read_text().split() != ["0", "0", "4294967295"]
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1) and not in_namespace


def _require_limits(limits: Limits, context: Context) -> None:
    device = context.assignment.device
    if limits.shm_free_mib < _LEAST_SHM_MIB[device]:
        detail = f"/dev/shm has {limits.shm_free_mib} MiB to write to, and needs {_LEAST_SHM_MIB[device]}"
        raise Failure(Rule.SHM_TOO_SMALL, detail, **asdict(limits))
    network = context.options.network if device == "cuda" else None
    if network and limits.memlock_mib is not None and limits.memlock_mib < _LEAST_NETWORK_MEMLOCK_MIB:
        detail = f"locked memory is limited to {limits.memlock_mib} MiB, too little for {NETWORK_NAMES[network]}"
        raise Failure(Rule.MEMLOCK, detail, **asdict(limits))


def _require_arithmetic(context: Context) -> None:
    import torch  # Late, so that the faults above are named even where torch cannot be imported.

    device = context.device
    pattern = torch.arange(_ALLOCATION_MIB * _MIB // 4, dtype=torch.int32)
    if not torch.equal((pattern.to(device) + 1).cpu(), pattern + 1):
        raise Failure(Rule.GPU_FAULT, f"{_ALLOCATION_MIB} MiB written to {device} came back changed")

    # Small whole numbers: the product is exact in any order of summation, and even in TF32.
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-4, 5, (2, _MATRIX_SIZE, _MATRIX_SIZE), generator=generator)
    product = torch.matmul(left.to(device, torch.float32), right.to(device, torch.float32))
    if wrong := int((product.cpu() != left @ right).sum()):
        raise Failure(Rule.GPU_FAULT, f"{wrong} elements of a matrix product on {device} are wrong")
