"""Compare versions. Those of drivers, CUDA and NCCL are all dotted numbers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache


@cache
def numbers(version: str) -> tuple[int, ...]:
    """'550.127.05' as (550, 127, 5). A suffix such as '+cu130' or '.post1' is ignored."""
    leading = re.match(r"\d+(?:\.\d+)*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


@cache
def major(version: str) -> int:
    """The first number, which for a driver is its branch."""
    return next(iter(numbers(version)), 0)


def major_minor(version: str) -> str:
    return ".".join(map(str, numbers(version)[:2]))


def is_older(version: str, other: str) -> bool:
    """Compares only the numbers that both have, so a branch is not older than its own releases."""
    shared = min(len(numbers(version)), len(numbers(other)))
    return numbers(version)[:shared] < numbers(other)[:shared]


def is_within(version: str, series: str) -> bool:
    """Whether the version starts with the numbers of the series, as 580.95.05 does with 580 and with itself."""
    return numbers(version)[: len(numbers(series))] == numbers(series)


def same_driver(one: str, other: str, exact: bool) -> bool:
    """Of one branch, or with `exact` of one version as far as both say."""
    return not (is_older(one, other) or is_older(other, one)) if exact else major(one) == major(other)


def cuda_tag(cuda: str) -> str:
    """'12.8' as 'cu128'."""
    return "cu" + cuda.replace(".", "")


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None


def changes_between(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> list[Change]:
    """Both map names to versions."""
    changes = (Change(name, old.get(name), new.get(name)) for name in sorted({*old, *new}))
    return [change for change in changes if change.old != change.new]
