"""Leads all ranks through the checks in step, each check under its own deadline."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from gpu_selftest.catalogue import BY_NAME, CHECKS, Check
from gpu_selftest.report import progress
from gpu_selftest.result import (
    CheckResult,
    Device,
    Outcome,
    RankInfo,
    Run,
    Software,
    failed,
    not_applicable,
    skipped,
)
from gpu_selftest.rules import NODE_FAULTS, Failure, Rule
from gpu_selftest.supervisor.blame import Round, judge
from gpu_selftest.supervisor.team import Team

# After one rank has failed, the others are probably waiting for it. They get this long to finish.
_GRACE_SECONDS = 5.0
_STACKS_SECONDS = 5.0
_STOP_SECONDS = 15.0
_NOT_SELECTED = skipped("not selected with --only")
_SHARED = "two ranks shared one GPU over sockets, which tests NCCL's kernels and says nothing about the node's links"
# A GPU in exclusive mode refuses a second process, an NCCL may refuse a second rank, and a small GPU has room for one.
_REFUSALS = (Rule.GPU_BINDING, Rule.GPU_OUT_OF_MEMORY)


def uncoordinated(device: Device, selected: Sequence[str], failure: Failure) -> Run:
    """The run of a task that never met its peers, or lost task 0: the check it had reached fails."""
    reached = failure.data.get("during") or next(name for name in BY_NAME if name in selected)
    outcomes = dict.fromkeys(selected, skipped("this task has no result")) | {reached: failed(failure)}
    return Run(device, [], [CheckResult(name, outcomes.get(name, _NOT_SELECTED)) for name in BY_NAME])


class Coordinator:
    def __init__(self, team: Team, selected: Sequence[str], deadline: float) -> None:
        self._team = team
        self._selected = selected
        self._deadline = deadline

    def run(self, device: Device) -> list[Run]:
        left_out = {name: _NOT_SELECTED for name in BY_NAME if name not in self._selected}
        sizes = [member.ranks for member in self._team.members]
        if sum(sizes) > 1 or not any(BY_NAME[name].needs_peers for name in self._selected):
            return [_Run(self._team, device, sizes, self._deadline).run(left_out)]

        # A single rank shards and exchanges nothing. So a second one shares its GPU, or else two gloo ranks follow it.
        refusal = None
        if device == "cuda":
            shared = _Run(self._team, device, [2], self._deadline, shares_gpu=True).run(left_out)
            # Ranks that see no GPU count as one GPU each, so no pass on this node could clear a failure of two.
            if shared.ranks and not any(rank.gpu for rank in shared.ranks):
                return [_Run(self._team, device, sizes, self._deadline).run(left_out)]
            if not (refusal := _why_refused(shared)):
                return [shared]
        first = _Run(self._team, device, sizes, self._deadline).run(left_out)
        if refusal:
            first.notes.append(f"the GPU did not take a second rank, so NCCL exchanged nothing ({refusal})")
        if first.first_failure:
            return [first]
        if device == "cuda":
            covered = not_applicable("the CUDA rank covers it")
            left_out = {check.name: covered for check in CHECKS if not check.needs_peers} | left_out
        return [first, _Run(self._team, "cpu", [2], self._deadline, companion=True).run(left_out)]


def _why_refused(shared: Run) -> str | None:
    """Why two ranks could not share the GPU, where that is no fault of the image."""
    failure = shared.first_failure
    if failure is None:
        return None
    is_mig = any(rank.gpu and rank.gpu.uuid.startswith("MIG-") for rank in shared.ranks)
    # NCCL's support of MIG is partial, and how it declines there is not known.
    by_nccl_on_mig = is_mig and failure.name == "collectives" and failure.outcome.rule == Rule.SELFTEST_ERROR
    return failure.outcome.detail if failure.outcome.rule in _REFUSALS or by_nccl_on_mig else None


@dataclass
class _Run:
    """One set of ranks, from their start to their end."""

    team: Team
    device: Device
    sizes: list[int]
    deadline: float
    companion: bool = False
    shares_gpu: bool = False

    def __post_init__(self) -> None:
        self._task_of = [member for member, size in zip(self.team.members, self.sizes) for _ in range(size)]  # noqa: B905
        self._ranks: list[RankInfo] = []
        self._ports: list[int] = []
        self._software = Software()
        self._halted: Outcome | None = None
        # This is the check that the living ranks ran last.
        self._previous: Check | None = None

    def run(self, left_out: dict[str, Outcome]) -> Run:
        progress(f"starting {len(self._task_of)} {self.device} rank(s)")
        results = []
        for check in CHECKS:
            not_run = left_out.get(check.name) or self._halted
            results.append(CheckResult(check.name, not_run) if not_run else self._timed(check))
        self._stop()
        return Run(self.device, self._ranks, results, self._software, [_SHARED] if self.shares_gpu else [])

    def _stop(self) -> None:
        list(self.team.ask("stop", "stopped", _STOP_SECONDS))
        self._previous = None

    def _timed(self, check: Check) -> CheckResult:
        started = time.monotonic()
        deadline = min(started + check.deadline, self.deadline)
        if check.needs_fresh_ranks and self._previous and not self._previous.needs_fresh_ranks:
            self._stop()
        # The first check pays for the start of the ranks, and fails if they do not start.
        answers = None if self._previous else self._start(deadline)
        self._previous = check
        if answers is None or answers.complete:
            answers = self._check(check, deadline)
        seconds = time.monotonic() - started
        if not answers.complete:
            for message in self.team.ask("stacks", "stack", _STACKS_SECONDS):
                answers.stacks.update({int(rank): stack for rank, stack in message["stacks"].items()})
        limit = "the run's deadline" if deadline == self.deadline else f"its deadline of {check.deadline:g} s"
        outcome = judge(answers, limit)
        spoils_the_rest = check.prerequisite or not answers.complete or answers.lost_group
        ends_the_run = outcome.rule in NODE_FAULTS or (self.shares_gpu and outcome.rule in _REFUSALS)
        if outcome.status == "failed" and (spoils_the_rest or ends_the_run):
            self._halted = skipped(f"{check.name} failed")
        progress(f"{check.name}: {outcome.status}")
        return CheckResult(check.name, outcome, seconds)

    def _start(self, deadline: float) -> Round:
        self.team.send(
            "start",
            device=self.device,
            sizes=self.sizes,
            lead_address=self.team.lead_address,
            companion=self.companion,
            shares_gpu=self.shares_gpu,
        )
        answers = self._collect("ready", deadline)
        ranks = [RankInfo.from_json(ready["info"]) for _, ready in sorted(answers.replies.items())]
        self._ranks = self._ranks or ranks
        if 0 in answers.replies:
            self._ports = answers.replies[0]["ports"]
        return answers

    def _check(self, check: Check, deadline: float) -> Round:
        peers = [asdict(rank) for rank in self._ranks]
        self.team.send("check", name=check.name, peers=peers, ports=self._ports)
        answers = self._collect("outcome", deadline)
        # Fresh ranks have loaded no NCCL, and must not make the run forget the one that it saw.
        if 0 in answers.replies and not self._software.nccl:
            self._software = Software(**answers.replies[0]["software"])
        return answers

    def _collect(self, kind: str, deadline: float) -> Round:
        answers = Round(hosts=[member.host for member in self._task_of])
        while answers.silent and not answers.aborted and (message := self.team.receive(deadline)):
            if message["kind"] == kind:
                answers.replies[message["rank"]] = message
            elif message["kind"] == "died":
                answers.deaths.setdefault(message["rank"], message["how"])
            elif message["kind"] == "lost":
                for rank, member in enumerate(self._task_of):
                    if member.index == message["task"]:
                        answers.deaths.setdefault(rank, "vanished with its task")
            elif message["kind"] == "aborted":
                answers.aborted = Outcome(**message["outcome"])
            if answers.deaths or answers.failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return answers
