"""Collectives give the right values, through the right NCCL, over the right network, fast enough."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_selftest.checks.exchange import require_correct_exchange
from gpu_selftest.nvidia.nccl import Transport
from gpu_selftest.rank.context import Context
from gpu_selftest.rank.software import observe_software
from gpu_selftest.rank.world import World
from gpu_selftest.result import Outcome, RankInfo, passed
from gpu_selftest.rules import Failure, Rule

# Large enough that the time is the link's, and not the latency of the call.
_BANDWIDTH_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
_BANDWIDTH_REPEATS = 10

# Newer releases of torch renamed these two, and deprecate the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _TorchCommunicator:
    def __init__(self, world: World) -> None:
        self.rank, self.size = world.rank, world.size

    def all_reduce(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer)

    def all_gather(self, everything: Tensor, part: Tensor) -> None:
        _all_gather(everything, part)

    def reduce_scatter(self, part: Tensor, everything: Tensor) -> None:
        _reduce_scatter(part, everything)

    def broadcast(self, buffer: Tensor, root: int) -> None:
        dist.broadcast(buffer, root)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        dist.all_to_all_single(received, sent)

    def shift(self, received: Tensor, sent: Tensor, source: int, destination: int) -> None:
        # As one batch: a ring in which everyone sends first would deadlock.
        operations = [dist.P2POp(dist.isend, sent, destination), dist.P2POp(dist.irecv, received, source)]
        for request in dist.batch_isend_irecv(operations):
            request.wait()


def run(context: Context) -> Outcome:
    options = context.options
    # Before the group starts, which the wrong NCCL may not survive.
    nccl = observe_software().nccl
    if options.expect_nccl not in (None, nccl):
        raise Failure(Rule.NCCL_SKEW, f"expected NCCL {options.expect_nccl}, but torch loaded {nccl or 'none'}")
    world = context.world
    if len(versions := set(world.gather("nccl", nccl))) > 1:
        raise Failure(Rule.NCCL_SKEW, f"the ranks loaded NCCL {' and '.join(sorted(map(str, versions)))}")

    bandwidth = None if context.assignment.shares_gpu else _bus_bandwidth(world)
    require_correct_exchange(_TorchCommunicator(world), world.device)
    if world.size == 1:
        detail = "values correct; a single rank has no transport and no bandwidth"
        return passed(detail, busbw_gb_per_s=None, transport="none")

    transport = Transport.from_log(context.nccl_log()) if world.device.type == "cuda" else None
    links = str(transport or "gloo")
    if bandwidth is None:
        detail = f"values correct over {links}; ranks that share a GPU have no bandwidth"
        return passed(detail, busbw_gb_per_s=None, transport=links)
    data = {"busbw_gb_per_s": round(bandwidth, 3), "transport": links}
    if options.efa and transport:
        require_efa(transport, context.peers, **data)
    speed = f"{bandwidth:.2f} GB/s bus bandwidth over {links}"
    if options.min_busbw and bandwidth < options.min_busbw:
        raise Failure(Rule.LOW_BANDWIDTH, f"{speed}, below the floor of {options.min_busbw:g}", **data)
    return passed(f"values correct; {speed}", **data)


def require_efa(transport: Transport, peers: list[RankInfo], **data: object) -> None:
    if len({peer.machine for peer in peers}) > 1 and not transport.is_efa:
        network = f"{transport.network or 'a network that its log does not name'}"
        detail = f"between nodes NCCL uses {network} (libfabric provider: {transport.provider or 'none'})"
        raise Failure(Rule.EFA_FALLBACK, detail, **data)


def _bus_bandwidth(world: World) -> float:
    """GB/s of all-reduce as nccl-tests defines it, so that it compares with the speed of a link."""
    size = _BANDWIDTH_BYTES[world.device.type]
    buffer = torch.zeros(size // 4, device=world.device)
    dist.all_reduce(buffer)  # The first call of a size sets up connections.
    world.synchronize()
    started = time.perf_counter()
    for _ in range(_BANDWIDTH_REPEATS):
        dist.all_reduce(buffer)
    buffer[0].item()  # Waits for the device.
    seconds = max(world.gather("all-reduce seconds", time.perf_counter() - started)) / _BANDWIDTH_REPEATS
    return float(size / seconds * 2 * (world.size - 1) / world.size / 1e9)
