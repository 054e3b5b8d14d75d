"""The gate's settings as plain values. `builder.matrix.policy` makes them from matrix.toml."""

from dataclasses import dataclass
from datetime import date
from typing import Protocol

from builder.rules.hardware import Gpu, Node
from builder.rules.spellings import Launcher, Level
from builder.rules.suites import MINIMUM_SUITE_VERSION
from builder.rules.tables import Tables


class WaiverTerms(Protocol):
    """What the judge reads of a waiver. It is told the date, so it does not ask the waiver whether it holds."""

    @property
    def rule(self) -> str: ...

    @property
    def package(self) -> str | None: ...

    @property
    def reason(self) -> str: ...

    @property
    def expires(self) -> date: ...


@dataclass(frozen=True)
class Place:
    """A target as the judge sees it: the hardware, driver and launcher, and what a run must show to count there."""

    pool: str
    # This is a branch, or for an image with cuda-compat a whole version.
    driver: str
    gpu: Gpu
    launcher: Launcher
    # There is one node for each of the pool's versions of that driver.
    nodes: tuple[Node, ...]
    level: Level
    needs_efa: bool = False
    accepts_docker: bool = False
    min_bandwidth: float | None = None

    def __str__(self) -> str:
        return f"{self.pool}@{self.driver}"


@dataclass(frozen=True)
class Policy:
    tables: Tables
    # Both hold every pool. An image with cuda-compat is judged on each driver version, and any other on each branch.
    places_by_branch: tuple[Place, ...] = ()
    places_by_version: tuple[Place, ...] = ()
    waivers: tuple[WaiverTerms, ...] = ()
    # These are the hashes of the team's own checks, all of which a pass must have run.
    user_checks: tuple[str, ...] = ()
    min_suite: int = MINIMUM_SUITE_VERSION

    @property
    def pools(self) -> list[str]:
        return list(dict.fromkeys(place.pool for place in self.places_by_branch))

    @property
    def nodes(self) -> list[Node]:
        return [node for place in self.places_by_branch for node in place.nodes]

    def places(self, compat: bool) -> tuple[Place, ...]:
        return self.places_by_version if compat else self.places_by_branch
