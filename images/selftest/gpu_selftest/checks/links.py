"""The speed of the network between each node and its two neighbours, which shows a slow one among them."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from gpu_selftest.rank.world import World

_BYTES = {"cuda": 128 << 20, "cpu": 4 << 20}
_REPEATS = 3
# A link has two ends, so it takes a third node to tell which of them is slow.
_LEAST_NODES = 3
# A node is slow below this share of the median. Switches alone make smaller differences.
_SLOW_SHARE = 0.5


def node_speeds(world: World, node_of_rank: Sequence[str]) -> dict[str, float]:
    """GB/s that each node sends over the better of its two links. A slow neighbour spoils only one of them."""
    ranks_of = defaultdict(list)
    for rank, node in enumerate(node_of_rank):
        ranks_of[node].append(rank)
    if len(ranks_of) < _LEAST_NODES:
        return {}
    own_seconds: list[float | None] = []
    for pairs in rounds(list(ranks_of)):
        # All ranks of a node send at once, so that every adapter is used.
        partners = {a: b for one, other in pairs for a, b in zip(ranks_of[one], ranks_of[other])}  # noqa: B905
        partner = (partners | {b: a for a, b in partners.items()}).get(world.rank)
        world.synchronize()
        own_seconds.append(None if partner is None else _exchange_seconds(world, partner))
    seconds = world.gather("link seconds", own_seconds)
    speeds = {}
    for node, ranks in ranks_of.items():
        links = (list(filter(None, times)) for times in zip(*(seconds[rank] for rank in ranks)))  # noqa: B905
        speeds[node] = max(len(times) * _BYTES[world.device.type] / max(times) / 1e9 for times in links if times)
    return speeds


def rounds(nodes: list[str]) -> list[list[tuple[str, str]]]:
    """The links of a ring, in rounds in which no node has two."""
    links = [(node, nodes[(index + 1) % len(nodes)]) for index, node in enumerate(nodes)]
    even = len(links) - len(links) % 2
    return [pairs for pairs in (links[0:even:2], links[1:even:2], links[even:]) if pairs]


def slow_nodes(speeds: Mapping[str, float]) -> list[str]:
    usual = statistics.median(speeds.values()) if speeds else 0
    return [node for node, speed in speeds.items() if speed < usual * _SLOW_SHARE]


def _exchange_seconds(world: World, partner: int) -> float:
    """The best of a few, since the first sets up the connection."""
    sent, received = torch.zeros(2, _BYTES[world.device.type] // 4, device=world.device)
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        operations = [dist.P2POp(dist.isend, sent, partner), dist.P2POp(dist.irecv, received, partner)]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        received[0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - started)
    return min(seconds)
