"""The checks, in the order that they run. The code of each is `gpu_selftest.checks.<name>.run`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from gpu_selftest.rules import Rule


@dataclass(frozen=True)
class Check:
    name: str
    # Seconds. A hang detector with room for a cold network file system, and no measure of speed.
    deadline: float
    # The rule for an exception that `diagnose` does not know.
    default_rule: Rule = Rule.SELFTEST_ERROR
    # When a prerequisite fails, the later checks could only repeat its error.
    prerequisite: bool = False
    # With a single rank nothing is exchanged, so a second rank joins it, or else two gloo ranks repeat the check.
    needs_peers: bool = False
    runs_on: Literal["every rank", "every GPU", "rank 0"] = "every rank"
    # The team's code may need a GPU to itself, so it gets ranks that have not yet used one.
    needs_fresh_ranks: bool = False


CHECKS = (
    Check("driver", 180, prerequisite=True),
    Check("devices", 300, prerequisite=True),
    Check("collectives", 300, needs_peers=True),
    Check("mpi", 120, runs_on="every GPU"),
    Check("fsdp", 300, needs_peers=True),
    Check("sampler", 120, Rule.SAMPLER, needs_peers=True),
    Check("eval", 600, needs_peers=True),
    Check("compile", 600, Rule.JIT_TOOLCHAIN),
    Check("libraries", 300, Rule.LIBRARY_FAULT, runs_on="every GPU"),
    Check("throughput", 300, Rule.LIBRARY_FAULT, runs_on="every GPU"),
    Check("imports", 600, Rule.PACKAGE_IMPORT, runs_on="rank 0", needs_fresh_ranks=True),
    # Only the team knows how long its commands take, so the run's deadline is theirs.
    Check("user", math.inf, Rule.USER_CHECK, needs_fresh_ranks=True),
)
BY_NAME = {check.name: check for check in CHECKS}
