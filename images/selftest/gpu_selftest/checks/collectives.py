"""Collectives give the right values, through the right NCCL, over the right network, fast enough."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_selftest.checks.exchange import require_correct_exchange
from gpu_selftest.checks.links import node_speeds, slow_nodes
from gpu_selftest.network import node_name
from gpu_selftest.nvidia.transport import Transport
from gpu_selftest.options import NETWORK_NAMES
from gpu_selftest.rank.context import Context
from gpu_selftest.rank.software import observe_software
from gpu_selftest.rank.world import World
from gpu_selftest.report import name_nodes
from gpu_selftest.result import Outcome, passed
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
    # A wrong value stops only the rank that got it, so every other exchange comes first.
    speeds = node_speeds(world, world.gather("node", node_name())) if bandwidth is not None else {}
    require_correct_exchange(_TorchCommunicator(world), world.device)
    if world.size == 1:
        detail = "values correct; a single rank has no transport and no bandwidth"
        return passed(detail, busbw_gb_per_s=None, transport="none")

    transport = Transport.from_log(context.nccl_log()) if world.device.type == "cuda" else None
    links = str(transport or "gloo")
    if bandwidth is None:
        detail = f"values correct over {links}; ranks that share a GPU have no bandwidth"
        return passed(detail, busbw_gb_per_s=None, transport=links)
    try:
        if options.network and transport and len({peer.machine for peer in context.peers}) > 1:
            require_network(transport, options.network, options.adapters)
        detail = require_speed(f"bus bandwidth over {links}", bandwidth, options.min_busbw, speeds)
    except Failure as failure:
        failure.data.update(busbw_gb_per_s=round(bandwidth, 3), transport=links)
        raise
    slow = {"slow_nodes": names} if (names := slow_nodes(speeds)) else {}
    return passed(f"values correct; {detail}", busbw_gb_per_s=round(bandwidth, 3), transport=links, **slow)


def require_network(transport: Transport, network: str, adapters: int | None) -> None:
    if not transport.uses(network):
        raise transport.fallback(network)
    if adapters and (found := transport.adapters[network]) < adapters:
        detail = f"NCCL finds {found} of the {adapters} {NETWORK_NAMES[network]} adapters that each node should have"
        raise Failure(Rule.MISSING_ADAPTER, detail)


def require_speed(what: str, bandwidth: float, floor: float | None, speeds: Mapping[str, float]) -> str:
    """Returns the speed in words. A slow node is always named, and fails the run only where there is a floor."""
    is_too_low = floor is not None and bandwidth < floor
    detail = f"{bandwidth:.2f} GB/s {what}" + (f", below the floor of {floor:g}" if is_too_low else "")
    if slow := slow_nodes(speeds):
        best, usual = max(speeds[node] for node in slow), statistics.median(speeds.values())
        detail += f"; slow: {name_nodes(slow)}, with at most {best:.3g} GB/s to a neighbour where {usual:.3g} is usual"
    if is_too_low:
        raise Failure(Rule.SLOW_NODE if slow else Rule.LOW_BANDWIDTH, detail)
    return detail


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
