"""The state of an image on each target."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from builder.evidence.record import Evidence
from builder.judge.advice import Options, command_for, tests_elsewhere, tests_for
from builder.judge.counting import describe_pass, fills_its_nodes, why_short
from builder.judge.facts import Facts, has_compat
from builder.judge.history import History, OpenFailure
from builder.judge.prediction import predict, why_ruled_out
from builder.judge.sites import Site
from builder.judge.status import State, TargetStatus
from builder.judge.waivers import after_waivers
from builder.rules.findings import Finding, errors_among
from builder.rules.hardware import Gpu
from builder.rules.policy import Place, Policy, not_meant_for


@dataclass(frozen=True)
class Targets:
    facts: Facts
    history: History
    policy: Policy
    today: date

    @cached_property
    def places(self) -> list[Place]:
        """The places of the pools in matrix.toml, where the user can test."""
        return [place for place in self.all_places if place.pool not in self.policy.remembered_pools]

    @property
    def all_places(self) -> tuple[Place, ...]:
        return self.policy.places(has_compat(self.facts.stack))

    @cached_property
    def findings(self) -> list[Finding]:
        """The findings that hold on every node, under today's waivers."""
        return after_waivers(self.facts.audit.everywhere, self.policy.waivers, self.today)

    @cached_property
    def bars(self) -> list[str]:
        """Why the image may be used nowhere, whatever has run."""
        if self.facts.withdrawal:
            return self.facts.objections
        return [*map(_describe, errors_among(self.findings)), *self.facts.objections]

    def status_at(self, place: Place) -> TargetStatus:
        predicted = predict(self.facts.stack, place.nodes[0], self.policy.tables).outcome

        def status(state: State, reason: str, run: Evidence | None = None, command: str | None = None) -> TargetStatus:
            if state in ("untested", "failed") and command is None:
                first = tests_elsewhere(place, self.failures_at(place), self.places, self.policy.tables)
                command = " && ".join(command_for(self.facts.name, it) for it in (*first, *self.tests_at(place)))
            return TargetStatus(
                pool=place.pool,
                driver=place.driver,
                capability=place.gpu.capability,
                state=state,
                reason=reason,
                predicted=predicted,
                run=run.id if run else None,
                command=command,
            )

        if place.pool in self.policy.excluded_pools:
            return status("cannot-serve", not_meant_for(place.pool))
        for node in place.nodes:
            if reason := why_ruled_out(self.facts.stack, node, self.policy, self.today):
                return status("cannot-serve", reason)
        if reason := next(self._blocks(place), None):
            return status("blocked", reason)
        if failures := self.failures_at(place):
            return status("failed", failures[0].run.describe_failure())
        passes = [run for run in self.history.passes if self._ran_at(run, place)]
        counting = [run for run in passes if not why_short(run, place)]
        if run := max(counting, key=lambda run: fills_its_nodes(run, place), default=None):
            if self._is_audited(place, run):
                return status("tested", describe_pass(run, place), run)
            again = shlex.join(["build-images", "publish", self.facts.name])
            return status("untested", "it passed there, but no audit of it covers this pool as it is now", None, again)
        if passes:
            return status("untested", f"the run on this hardware does not count: {why_short(passes[0], place)}")
        if reason := next((reason for run, reason in self.history.refused if self._ran_at(run, place)), None):
            return status("untested", f"the run on this hardware is {reason}")
        return status("untested", f"no run on {place.gpu} with driver {place.driver}; predicted {predicted}")

    def tests_at(self, place: Place) -> tuple[Options, ...]:
        return tests_for(place, self.failures_at(place))

    def carried(self, status: TargetStatus) -> TargetStatus:
        """A target that no policy describes stays as release 0.1.0 recorded it, unless something has made it worse."""

        def now(state: State, reason: str) -> TargetStatus:
            return status.model_copy(update={"state": state, "reason": reason, "run": None})

        if self.bars and status.state != "cannot-serve":
            return now("blocked", self.bars[0])
        if status.state != "tested":
            return status
        sites = self.history.sites.get(status.run or "", ())
        for failure in self.history.open_failures:
            if not failure.site.is_nowhere and any(failure.site.includes(it, self.policy.tables) for it in sites):
                return now("failed", failure.run.describe_failure())
        counts = any(status.run == run.id for run in self.history.passes)
        return status if counts else now("untested", "its run no longer counts")

    def failures_on(self, gpu: Gpu | None, driver: str) -> list[OpenFailure]:
        """The failures on this hardware under any launcher, newest first."""
        return self._failures_where({it for it in self._failed_sites if it.implicates(gpu, driver, self.policy.tables)})

    def failures_at(self, place: Place) -> list[OpenFailure]:
        return self._failures_where({it for it in self._failed_sites if it.counts_against(place, self.policy.tables)})

    @cached_property
    def _failed_sites(self) -> set[Site]:
        return {failure.site for failure in self.history.open_failures}

    def _failures_where(self, sites: set[Site]) -> list[OpenFailure]:
        return [failure for failure in self.history.open_failures if failure.site in sites]

    def _ran_at(self, run: Evidence, place: Place) -> bool:
        site = self.history.only_site(run)
        return site is not None and site.vouches_for(place.gpu, place.driver, self.policy.tables)

    def _blocks(self, place: Place) -> Iterator[str]:
        yield from self.bars
        found = after_waivers(self.facts.audit.at(place) or (), self.policy.waivers, self.today)
        yield from map(_describe, errors_among(found))
        for status in self.facts.concluded if self.facts.has_only_conclusions else ():
            # A pool that is gone may have been renamed to this one.
            is_renamed = status.pool not in self.policy.own_pools and status.capability == place.gpu.capability
            if (
                status.state == "blocked"
                and status.driver == place.driver
                and (status.pool == place.pool or is_renamed)
            ):
                yield status.reason

    def _is_audited(self, place: Place, run: Evidence) -> bool:
        if self.facts.has_only_conclusions:
            # Those conclusions may rest on a waiver that has expired since.
            return not any(run.finished.date() <= it.expires < self.today for it in self.policy.waivers)
        return self.facts.audit.at(place) is not None


def _describe(error: Finding) -> str:
    return f"{error.rule}: {error.message}"
