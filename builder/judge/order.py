"""Which passes are later than a failure, when the clocks that dated them may be wrong.

A set of runs is an integer with one bit for each run, so that a failure is compared with every pass in one step.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from graphlib import TopologicalSorter
from sys import maxsize

from builder.evidence.record import Evidence

# Two machines' clocks are trusted to agree within this.
CLOCK_DOUBT = timedelta(minutes=5)
# The runs in a work folder come after all that are attached.
UNATTACHED = maxsize

RunSet = int


@dataclass(frozen=True)
class Arrival:
    """When a run first reached the repository: the attachment's sequence, and the time by the publisher's clock."""

    sequence: int
    at: datetime


def run_set(positions: Iterable[int]) -> RunSet:
    return sum(1 << position for position in positions)


def positions_in(runs: RunSet) -> Iterator[int]:
    return (position for position, bit in enumerate(reversed(f"{runs:b}")) if bit == "1")


class Timeline:
    """The runs of one digest, oldest first as far as their dates can be believed."""

    def __init__(self, runs: Iterable[Evidence], arrivals: Mapping[str, Arrival], now: datetime) -> None:
        by_id = {run.id: run for run in runs}
        self._arrivals = {name: arrivals.get(name) or Arrival(UNATTACHED, now) for name in by_id}
        # The ids break ties, so that the order of the files changes nothing.
        self.runs: Sequence[Evidence] = sorted((by_id[name] for name in sorted(by_id, reverse=True)), key=self._ended)
        self._ends = [self._ended(run) for run in self.runs]
        self._made_before, self._made_after = _order_of_making(self.runs)
        self._attached_before = self._order_of_attaching()

    def is_from_the_future(self, run: Evidence) -> bool:
        return run.finished - self._arrivals[run.id].at > CLOCK_DOUBT

    def sequence_of(self, run: Evidence) -> int:
        return self._arrivals[run.id].sequence

    def later_than(self, position: int) -> RunSet:
        """The runs that are beyond doubt later than this one."""
        first = bisect_right(self._ends, self._ends[position] + CLOCK_DOUBT)
        by_the_clocks = (1 << len(self.runs)) - (1 << first)
        known_earlier = self._made_before[position] | self._attached_before[self.sequence_of(self.runs[position])]
        return self._made_after[position] | (by_the_clocks & ~known_earlier)

    def _ended(self, run: Evidence) -> datetime:
        return self._arrivals[run.id].at if self.is_from_the_future(run) else run.finished

    def _order_of_attaching(self) -> dict[int, RunSet]:
        batches = defaultdict(list)
        for position, run in enumerate(self.runs):
            batches[self.sequence_of(run)].append(position)
        before, so_far = {}, 0
        for sequence in sorted(batches):
            before[sequence] = so_far
            so_far |= run_set(batches[sequence])
        return before


def _order_of_making(runs: Sequence[Evidence]) -> tuple[list[RunSet], list[RunSet]]:
    """For each run, those that it knew of and those that knew of it. An id is a hash, so there is no cycle."""
    positions = {run.id: position for position, run in enumerate(runs)}
    knew = {positions[run.id]: [positions[name] for name in run.follows if name in positions] for run in runs}
    in_order = list(TopologicalSorter(knew).static_order())
    before, after = [0] * len(runs), [0] * len(runs)
    for position in in_order:
        for earlier in knew[position]:
            before[position] |= before[earlier] | 1 << earlier
    for position in reversed(in_order):
        for earlier in knew[position]:
            after[earlier] |= after[position] | 1 << position
    return before, after
