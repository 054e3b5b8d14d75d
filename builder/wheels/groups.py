"""Which wheels share a layer, and in what order.

A node reuses a layer only when all below it match, so what changes least goes lowest.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum

from builder.wheels.lockfile import NCCL_PACKAGE, LockedWheel

_OWN_LAYER_BYTES = 30_000_000
# Docker's classic store stops at 125 layers, and the base has some too.
_MAX_OWN_LAYERS_PER_TIER = 32


class Tier(IntEnum):
    CUDA = 0
    CUDNN = 1
    TRITON = 2
    TORCH = 3
    NCCL = 4
    PACKAGES = 5


def tier_of(wheel: LockedWheel) -> Tier:
    if not wheel.for_torch:
        return Tier.PACKAGES
    if NCCL_PACKAGE.fullmatch(wheel.name):
        return Tier.NCCL
    if wheel.name.startswith("nvidia-"):
        return Tier.CUDNN if "cudnn" in wheel.name else Tier.CUDA
    return Tier.TRITON if "triton" in wheel.name else Tier.TORCH


def lowest_first(wheels: Iterable[LockedWheel]) -> list[LockedWheel]:
    """Of two wheels that write one file, the image has the later one's."""
    return [wheel for group in layer_groups(wheels, list(Tier)) for wheel in group]


def layer_groups(wheels: Iterable[LockedWheel], tiers: Sequence[Tier]) -> list[tuple[LockedWheel, ...]]:
    """In each tier, a layer for each large wheel and then one for all the small ones."""
    by_name = sorted(wheels, key=lambda wheel: wheel.name)
    groups: list[tuple[LockedWheel, ...]] = []
    for tier in tiers:
        members = [wheel for wheel in by_name if tier_of(wheel) == tier]
        largest = sorted(members, key=lambda wheel: -wheel.size)[:_MAX_OWN_LAYERS_PER_TIER]
        large = [wheel for wheel in members if wheel in largest and wheel.size >= _OWN_LAYER_BYTES]
        groups += [(wheel,) for wheel in large]
        if small := tuple(wheel for wheel in members if wheel not in large):
            groups.append(small)
    return groups
