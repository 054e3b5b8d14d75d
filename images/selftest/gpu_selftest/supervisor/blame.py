"""Turns what each rank said, or failed to say, into one outcome that names the rank at fault."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from gpu_selftest.channel import Message
from gpu_selftest.diagnose import is_echo
from gpu_selftest.report import name_nodes, name_ranks
from gpu_selftest.result import Outcome, failed
from gpu_selftest.rules import NODE_FAULTS, Failure, Rule

_MOST_STACKS = 8
_WAITING_FOR_PEERS = re.compile(r"torch/(distributed|autograd|cuda)/")


@dataclass
class Round:
    """The answers to one request. Dictionaries are keyed by rank, in order of arrival."""

    hosts: list[str]
    replies: dict[int, Message] = field(default_factory=dict)
    deaths: dict[int, str] = field(default_factory=dict)
    stacks: dict[int, str] = field(default_factory=dict)
    # Set when a task gave up: it got a signal, or could not start its ranks.
    aborted: Outcome | None = None

    @property
    def silent(self) -> list[int]:
        return [r for r in range(len(self.hosts)) if r not in self.replies and r not in self.deaths]

    @property
    def complete(self) -> bool:
        return not (self.silent or self.deaths or self.aborted)

    @property
    def outcomes(self) -> dict[int, Outcome]:
        return {rank: Outcome(**m["outcome"]) for rank, m in self.replies.items() if "outcome" in m}

    @property
    def failures(self) -> dict[int, Outcome]:
        return {rank: outcome for rank, outcome in self.outcomes.items() if outcome.status == "failed"}

    @property
    def lost_group(self) -> bool:
        return any(reply.get("lost_group") for reply in self.replies.values())

    def describe(self, ranks: list[int]) -> str:
        return f"{name_ranks(ranks)} on {name_nodes(self.hosts[rank] for rank in ranks)}"


def judge(answers: Round, limit: str) -> Outcome:
    """`limit` names the deadline that a hang ran into."""
    if answers.complete and not answers.failures:
        # A check has passed only if it passed everywhere.
        outcomes = [outcome for _, outcome in sorted(answers.outcomes.items())]
        return next((outcome for outcome in outcomes if outcome.status != "passed"), outcomes[0])
    # A death comes first: it makes the other ranks fail or hang, but no failed check kills a rank.
    # Only a fault of the node comes before it, since that may be what killed the rank.
    if answers.deaths and not any(outcome.rule in NODE_FAULTS for outcome in answers.failures.values()):
        outcome = _first_death(answers)
    elif answers.failures:
        outcome = _first_failure(answers)
    else:
        outcome = answers.aborted or _hang(answers, limit)
    return replace(outcome, data={**outcome.data, "stacks": _distinct_stacks(answers)})


def _first_death(answers: Round) -> Outcome:
    rank, how = next(iter(answers.deaths.items()))
    # A bus error is how a process learns that its shared memory has no pages behind it.
    rule = Rule.SHM_TOO_SMALL if "SIGBUS" in how else Rule.RANK_CRASHED
    return failed(Failure(rule, f"{answers.describe([rank])} died first: it {how}", died=list(answers.deaths)))


def _first_failure(answers: Round) -> Outcome:
    failures = answers.failures
    cause = min(failures.values(), key=lambda outcome: (outcome.rule not in NODE_FAULTS, is_echo(outcome.detail)))
    alike = [rank for rank, other in failures.items() if other.detail == cause.detail]
    data = {**cause.data, "failed": sorted(failures)}
    return replace(cause, detail=f"{answers.describe(alike)}: {cause.detail}", data=data)


def _hang(answers: Round, limit: str) -> Outcome:
    missing = _missing_ranks(answers)
    in_checkpoint = any("/checkpoint" in _main_thread(stack) for stack in answers.stacks.values())
    rule = Rule.FSDP_CHECKPOINT_HANG if in_checkpoint else Rule.RANK_DESYNC_TIMEOUT
    detail = f"still waiting for {answers.describe(missing)} at {limit}"
    return failed(Failure(rule, detail, missing=missing))


def _missing_ranks(answers: Round) -> list[int]:
    """In a hang no rank finishes. These are the ones that the others seem to be waiting for."""
    places = {rank: _innermost_frame(answers.stacks.get(rank, "")) for rank in answers.silent}
    usual, crowd = Counter(places.values()).most_common(1)[0]
    frozen = [rank for rank, place in places.items() if not place]
    elsewhere = [rank for rank, place in places.items() if not _WAITING_FOR_PEERS.search(place)]
    # NCCL calls return at once, and a rank then waits wherever it reads the result. So count heads.
    odd = [rank for rank, place in places.items() if place != usual and crowd > len(places) / 2]
    return next((ranks for ranks in (frozen, elsewhere, odd) if 0 < len(ranks) < len(places)), list(places))


def _main_thread(stack: str) -> str:
    return stack.strip().split("\n\n")[-1]  # faulthandler lists the oldest thread last.


def _innermost_frame(stack: str) -> str:
    frame = re.search(r'File ".*', _main_thread(stack))
    return frame[0] if frame else ""


def _distinct_stacks(answers: Round) -> dict[str, str]:
    """Hundreds of ranks stand in a few places. The rarest come first, as they tell the most."""
    tracebacks = {r: m["traceback"] for r, m in answers.replies.items() if m.get("traceback")}
    unfinished = {r: stack for r, stack in answers.stacks.items() if r not in answers.replies}
    ranks_at = defaultdict(list)
    for rank, stack in sorted({**unfinished, **tracebacks}.items()):
        if stack:
            ranks_at[re.sub(r"(?<=hread) 0x[0-9a-f]+", "", stack)].append(rank)
    rarest = sorted(ranks_at, key=lambda stack: len(ranks_at[stack]))[:_MOST_STACKS]
    return {name_ranks(ranks_at[stack]): stack for stack in rarest}
