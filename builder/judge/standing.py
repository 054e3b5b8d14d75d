"""Where an image stands: which of its runs count, what it is on each target, and whether it earns any tag."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

from builder.evidence.record import Evidence
from builder.judge.counting import counts_against, ran_on, why_outdated, why_short
from builder.judge.facts import Facts, has_compat
from builder.judge.history import History, history_of
from builder.judge.prediction import predict
from builder.judge.status import State, TargetStatus
from builder.judge.waivers import after_waivers, is_waived
from builder.rules.findings import Finding, errors_among
from builder.rules.policy import Place, Policy
from builder.rules.verdict import Stack


@dataclass(frozen=True)
class Standing:
    name: str
    stack: Stack | None
    # These findings hold on every node, and the waivers have been applied to them.
    findings: Sequence[Finding]
    # The passes in here all count. Those that are outdated are kept apart, each with its reason.
    history: History
    # There is one status for each of the policy's places.
    targets: Sequence[TargetStatus]
    outdated: Sequence[tuple[Evidence, str]] = ()
    # These targets were recorded at publication, for pools that the policy does not know.
    carried: Sequence[TargetStatus] = ()

    @property
    def all_targets(self) -> list[TargetStatus]:
        return [*self.targets, *self.carried]

    @property
    def errors(self) -> list[Finding]:
        return errors_among(self.findings)

    def earning_run(self, cpu: bool) -> Evidence | None:
        """The run that earns the build and cell tags."""
        return next((run for run in self.history.passes if run.on_cpu == cpu), None)

    def refusals(self, cpu: bool) -> list[str]:
        """Why the image earns no tag at all. The list is empty if it earns some."""
        if self.errors:
            return list(map(_describe, self.errors))
        return [] if self.earning_run(cpu) else [self._why_none_earns(cpu)]

    def _why_none_earns(self, cpu: bool) -> str:
        kind, flag = ("CPU", " --cpu") if cpu else ("GPU", "")
        if failures := [run for run in self.history.failures if run.on_cpu == cpu]:
            cause = f"its {kind} run failed: {'; '.join(failures[0].shortfalls[:3])}"
        elif reasons := [reason for run, reason in self.outdated if run.on_cpu == cpu]:
            cause = f"its {kind} run is outdated: {reasons[0]}"
        elif (self.history.passes or self.outdated) and not cpu:
            cause = "it has only CPU evidence, which earns -cpu-tested tags with `publish --cpu`"
        else:
            cause = f"this digest has no {kind} evidence"
        return f"{cause}. Run: build-images test {self.name}{flag}"


def standing_of(facts: Facts, runs: Iterable[Evidence], policy: Policy, today: date) -> Standing:
    compat = has_compat(facts.stack)
    history = history_of(facts.digest, runs, exact_drivers=compat)
    reasons = [(run, why_outdated(run, policy)) for run in history.passes]
    current = History(tuple(run for run, reason in reasons if reason is None), history.failures)
    audit, earlier = facts.audit, facts.earlier
    return Standing(
        name=facts.name,
        stack=facts.stack,
        findings=after_waivers(audit.everywhere, policy.waivers, today) if audit else earlier.findings,
        history=current,
        targets=[_status_at(place, facts, history, policy, today) for place in policy.places(compat)],
        outdated=[(run, reason) for run, reason in reasons if reason],
        carried=[_carried(status, current) for status in earlier.targets if status.pool not in policy.pools],
    )


def _status_at(place: Place, facts: Facts, history: History, policy: Policy, today: date) -> TargetStatus:
    verdicts = [predict(facts.stack, node, policy.tables) for node in place.nodes]

    def status(state: State, reason: str, run: Evidence | None = None) -> TargetStatus:
        command = f"build-images test {facts.name} --pool {place.pool} --driver {place.driver}"
        return TargetStatus(
            pool=place.pool,
            driver=place.driver,
            capability=place.gpu.capability,
            state=state,
            reason=reason,
            predicted=verdicts[0].outcome,
            run=run.id if run else None,
            command=command if state in ("untested", "failed") else None,
        )

    for verdict in verdicts:
        if verdict.rules_out and not is_waived(verdict.rule, policy.waivers, today):
            return status("cannot-serve", verdict.reason)
    if error := _audit_error(place, facts, policy, today):
        return status("blocked", error)
    for run in history.failures:
        if counts_against(run, place, policy.tables):
            return status("failed", f"{run.describe()}: {run.shortfalls[0]}")
    passes = [run for run in history.passes if ran_on(run, place, policy.tables)]
    for run in passes:
        if not why_short(run, place, policy):
            note = "" if run.launcher == place.launcher else ", which the pool accepts in place of its own launcher"
            return status("tested", run.describe() + note, run)
    if passes:
        return status("untested", f"the run on this hardware does not count: {why_short(passes[0], place, policy)}")
    return status("untested", f"no run on {place.gpu} with driver {place.driver}; predicted {verdicts[0].outcome}")


def _audit_error(place: Place, facts: Facts, policy: Policy, today: date) -> str | None:
    if facts.audit is None:
        blocked = {status.target: status.reason for status in facts.earlier.targets if status.state == "blocked"}
        return blocked.get(str(place))
    findings = [*facts.audit.everywhere, *(found for node in place.nodes for found in facts.audit.on(node))]
    return next(map(_describe, errors_among(after_waivers(findings, policy.waivers, today))), None)


def _carried(status: TargetStatus, history: History) -> TargetStatus:
    """A target that the policy cannot judge stays as it was recorded, for as long as its run counts."""
    if status.state == "tested" and not any(status.run == run.id for run in history.passes):
        return status.model_copy(update={"state": "untested", "reason": "its run no longer counts", "run": None})
    return status


def _describe(error: Finding) -> str:
    return f"{error.rule}: {error.message}"
