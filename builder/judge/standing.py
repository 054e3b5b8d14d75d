"""Where an image stands: which of its runs count, what it is on each target, and whether it earns any tag."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property

from builder.evidence.record import Evidence
from builder.judge.advice import Options, Remedy, command_for, remedies
from builder.judge.facts import Facts, has_compat
from builder.judge.history import history_of
from builder.judge.order import Timeline
from builder.judge.sites import driver_key
from builder.judge.status import TargetStatus, complete_pools
from builder.judge.targets import Targets
from builder.rules.findings import Finding, errors_among
from builder.rules.hardware import Node
from builder.rules.policy import Policy
from builder.rules.spellings import Launcher


@dataclass(frozen=True)
class Standing(Targets):
    @cached_property
    def targets(self) -> Sequence[TargetStatus]:
        return [self.status_at(place) for place in self.places]

    @cached_property
    def all_targets(self) -> list[TargetStatus]:
        """It adds the pools that only the attachments know, for which no command would work here."""
        remembered = (place for place in self.all_places if place.pool in self.policy.remembered_pools)
        return [
            *self.targets,
            *(self.status_at(place).model_copy(update={"command": None}) for place in remembered),
            *(self.carried(status) for status in self.facts.concluded if status.pool not in self.policy.pools),
        ]

    @property
    def errors(self) -> list[Finding]:
        return errors_among(self.findings)

    @cached_property
    def remedies(self) -> list[Remedy]:
        return remedies(self.facts.name, self.history, self.places, self.policy.tables)

    @property
    def rollback_note(self) -> str | None:
        """Whoever shows this standing must say so, where it is not judged by today's checks."""
        if (then := self.facts.checks_as_of) is None:
            return None
        return f"the checks that applied when it was published, on {then.astimezone(timezone.utc):%Y-%m-%d}"

    def why_not_earned(self, pool: str | None, cpu: bool) -> str | None:
        """Why the image does not stand for that pool's tag, or without a pool for the cell's. None if it does."""
        if refusals := self.refusals(cpu):
            return refusals[0]
        if pool is None or pool in complete_pools(self.all_targets):
            return None
        gaps = (it.describe() for it in self.all_targets if it.pool == pool and it.state != "tested")
        return next(gaps, f"it was never judged for {pool}")

    def given(self, *, veto: str | None, stale: str | None) -> "Standing":
        """The same standing with other answers to these two, on which no run depends."""
        return replace(self, facts=replace(self.facts, veto=veto, stale=stale))

    def earning_run(self, cpu: bool) -> Evidence | None:
        """The run that earns the build and cell tags."""
        return next((run for run in self.history.passes if run.on_cpu == cpu), None)

    def refusals(self, cpu: bool) -> list[str]:
        """Why the image earns no tag at all. The list is empty if it earns some."""
        return self.bars or ([] if self.earning_run(cpu) else [self._why_none_earns(cpu)])

    def settled_by(self, cpu: bool) -> Evidence | None:
        """The run that makes a test on just any machine needless."""
        return None if any(run.on_cpu == cpu for run in self.history.failures) else self.earning_run(cpu)

    def settled_on(self, node: Node, launcher: Launcher, gpus: int) -> Evidence | None:
        """The run that makes a test on this many of a machine's GPUs needless."""
        driver, tables = self.driver_of(node), self.policy.tables
        for site in (failure.site for failure in self.history.open_failures if not failure.site.on_cpu):
            if site.launcher == launcher and (site.is_nowhere or site.implicates(node.gpu, driver, tables)):
                return None
        return next((run for run in self.passes_on(node) if run.launcher == launcher and run.gpus >= gpus), None)

    def passes_on(self, node: Node) -> list[Evidence]:
        """The passes on the node's GPU and driver, under any launcher."""
        sites = ((run, self.history.only_site(run)) for run in self.history.passes)
        driver = self.driver_of(node)
        return [run for run, site in sites if site and site.vouches_for(node.gpu, driver, self.policy.tables)]

    def driver_of(self, node: Node) -> str:
        return driver_key(node.driver or "", exact=has_compat(self.facts.stack))

    def _why_none_earns(self, cpu: bool) -> str:
        kind = "CPU" if cpu else "GPU"
        options: Options = ("--cpu",) if cpu else ()
        command = command_for(self.facts.name, options)
        if failure := next((run for run in self.history.failures if run.on_cpu == cpu), None):
            cause = f"its {kind} run failed: {'; '.join(failure.shortfalls[:3])}"
            command = next(remedy.command for remedy in self.remedies if failure.id in remedy.runs)
        elif reasons := [reason for run, reason in self.history.refused if run.on_cpu == cpu]:
            cause = f"its {kind} run is {reasons[0]}"
        elif self.facts.loss_seen_at:
            cause = f"an attachment of this image is lost, and no other has {kind} evidence"
        elif (self.history.passes or self.history.refused) and not cpu:
            cause = "it has only CPU evidence, which earns -cpu-tested tags with `publish --cpu`"
        else:
            cause = f"this digest has no {kind} evidence"
        return f"{cause}. Run: {command}"


def standing_of(facts: Facts, runs: Iterable[Evidence], policy: Policy, now: datetime) -> Standing:
    """`now` is in the user's time zone, since a waiver ends with their day."""
    timeline = Timeline((run for run in runs if run.digest == facts.digest), facts.arrivals, now)
    history = history_of(timeline, policy, exact_drivers=has_compat(facts.stack), void_before=facts.loss_seen_at)
    return Standing(facts, history, policy, now.date())
