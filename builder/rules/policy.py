"""The gate's settings as plain values. `builder.matrix.policy` makes them from matrix.toml."""

from dataclasses import dataclass
from datetime import date
from typing import Protocol

from builder.rules.hardware import Gpu, Node
from builder.rules.spellings import Launcher, Level, Network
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
    accepts_docker: bool = False
    min_bandwidth: float | None = None
    # This is how many GPUs each node has.
    gpus: int = 1
    accepts_inherited: bool = False
    accepts_sandbox: bool = False

    @property
    def needed_network(self) -> Network | None:
        """A pool that settles for a test on one node cannot ask what the traffic between nodes used."""
        return self.nodes[0].network if self.level == "multi-node" else None

    @property
    def least_nodes(self) -> int:
        return nodes_for(self.level, self.gpus)

    @property
    def test_launcher(self) -> Launcher:
        return usual_test_launcher(self.launcher, self.accepts_docker, self.accepts_sandbox)

    def accepts(self, launcher: Launcher) -> bool:
        return launcher in (self.launcher, self.test_launcher) or (launcher == "sandbox" and self.accepts_sandbox)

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
    # This is the fraction by which an image may be slower than a tag's present one, and still take the tag.
    max_slowdown: float | None = None
    # These pools are not in matrix.toml. They are known from what an image was published under.
    remembered_pools: frozenset[str] = frozenset()
    # The `pools` of the cell's block leave these out.
    excluded_pools: frozenset[str] = frozenset()

    @property
    def pools(self) -> list[str]:
        return list(dict.fromkeys(place.pool for place in self.places_by_branch))

    @property
    def own_pools(self) -> list[str]:
        return [pool for pool in self.pools if pool not in self.remembered_pools]

    @property
    def nodes(self) -> list[Node]:
        return [node for place in self.places_by_branch for node in place.nodes]

    def places(self, compat: bool) -> tuple[Place, ...]:
        return self.places_by_version if compat else self.places_by_branch


def not_meant_for(pool: str) -> str:
    return f"the block's `pools` leave out {pool}"


def usual_test_launcher(launcher: Launcher, accepts_docker: bool, accepts_sandbox: bool) -> Launcher:
    """What `test --pool` starts containers with, unless it is told otherwise."""
    if accepts_docker or launcher == "docker":
        return "docker"
    return "sandbox" if accepts_sandbox else launcher


def nodes_for(level: Level, gpus_per_node: int) -> int:
    """On nodes with one GPU, even multi-gpu takes two of them."""
    return 2 if level == "multi-node" or (level == "multi-gpu" and gpus_per_node == 1) else 1
