"""Six ways to exchange data, with the values that each must give. NCCL, gloo and MPI all take it."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from gpu_selftest.rules import Failure, Rule

# Libraries change protocol with the size of a message. MPI shares GPU memory only for large ones.
_LENGTHS = (3, 1 << 18)
# A release of the EFA plugin hangs only on a broadcast of many MiB, such as a model's weights.
_LARGE_BROADCAST_MIB = {"cuda": 256, "cpu": 16}


class Communicator(Protocol):
    """Each method writes its result into its first argument."""

    rank: int
    size: int

    def all_reduce(self, buffer: Tensor) -> None: ...
    def all_gather(self, everything: Tensor, part: Tensor) -> None: ...
    def reduce_scatter(self, part: Tensor, everything: Tensor) -> None: ...
    def broadcast(self, buffer: Tensor, root: int) -> None: ...
    def all_to_all(self, received: Tensor, sent: Tensor) -> None: ...
    def shift(self, received: Tensor, sent: Tensor, source: int, destination: int) -> None: ...


def require_correct_exchange(communicator: Communicator, device: torch.device) -> None:
    wrong = [
        f"{name} of {len(expected)} values"
        for length in _LENGTHS
        for name, (got, expected) in _exchange(communicator, device, length).items()
        if not torch.equal(got, expected)
    ]
    if communicator.size > 1 and not _large_broadcast_is_exact(communicator, device):
        wrong.append(f"broadcast of {_LARGE_BROADCAST_MIB[device.type]} MiB")
    if wrong:
        raise Failure(Rule.COLLECTIVE_MISMATCH, f"wrong result from {', '.join(wrong)}")


def _large_broadcast_is_exact(communicator: Communicator, device: torch.device) -> bool:
    # Each MiB holds the same ramp, raised by its own number, so a piece that is lost or misplaced shows.
    ramp, numbers = (
        torch.arange(count, device=device).float() for count in (1 << 18, _LARGE_BROADCAST_MIB[device.type])
    )
    expected = (numbers[:, None] + ramp).flatten()
    buffer = expected.clone() if communicator.rank == 0 else torch.full_like(expected, -1)
    communicator.broadcast(buffer, root=0)
    return torch.equal(buffer, expected)


def _exchange(communicator: Communicator, device: torch.device, length: int) -> dict[str, tuple[Tensor, Tensor]]:
    rank, size = communicator.rank, communicator.size
    share = max(length // size, 1)
    mine = slice(rank * share, (rank + 1) * share)
    # Whole numbers that differ by rank and by position, and whose sums are exact in float32.
    positions = (torch.arange(share * size, device=device) % 251).float()

    def values_of(owner: int) -> Tensor:
        return positions + (owner + 1)

    def blank(count: int) -> Tensor:
        return torch.full((count,), -1.0, device=device)

    total = positions * size + size * (size + 1) // 2
    owners = torch.arange(size, device=device).repeat_interleave(share)
    summed, gathered, scattered, copied = values_of(rank), blank(share * size), blank(share), values_of(rank)
    communicator.all_reduce(summed)
    communicator.all_gather(gathered, values_of(rank)[mine].clone())
    communicator.reduce_scatter(scattered, values_of(rank))
    communicator.broadcast(copied, root=size - 1)
    results = {
        "all-reduce": (summed, total),
        "all-gather": (gathered, positions + owners + 1),
        "reduce-scatter": (scattered, total[mine]),
        "broadcast": (copied, values_of(size - 1)),
    }
    if size > 1:
        received, source = blank(share * size), (rank - 1) % size
        communicator.shift(received, values_of(rank), source, destination=(rank + 1) % size)
        results["send/receive"] = (received, values_of(source))
        dealt = blank(share * size)
        # Sender and position must not add up alike, or a rank that kept its own values would pass.
        communicator.all_to_all(dealt, positions + 256 * rank)
        results["all-to-all"] = (dealt, positions[mine].repeat(size) + 256 * owners)
    return results
