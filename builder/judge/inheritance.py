"""What an image that was never tested takes over from one that was, and that it only adds Python code to.

An inherited state is no part of a `Standing`, so nothing that hands out tags can mistake it for a test.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from builder.evidence.record import Evidence
from builder.judge.code_only import objections, setting_objections
from builder.judge.makeup import Makeup
from builder.judge.order import CLOCK_DOUBT
from builder.judge.outlook import Outlook, outlook_on
from builder.judge.standing import Standing
from builder.judge.status import TargetStatus
from builder.rules.hardware import Node
from builder.rules.policy import Place
from builder.rules.versions import same_driver

_MOST_OBJECTIONS_SHOWN = 3


@dataclass(frozen=True)
class Relative:
    """An image with runs of its own, which shares layers with the one in question."""

    standing: Standing
    makeup: Makeup
    # This is the image in question, as far as it was read for this comparison.
    heir: Makeup
    # This says why the files were not compared, if they were not.
    unread: str | None = None
    # These are the digests of the layers that only the image in question has.
    added_layers: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return self.standing.facts.name

    @cached_property
    def objections(self) -> list[str]:
        if self.unread:
            return [*setting_objections(self.makeup, self.heir), self.unread]
        return objections(self.makeup, self.heir)


@dataclass(frozen=True)
class Claim:
    """An image's state on one target, with the relative that it has it from."""

    status: TargetStatus
    parent: Relative | None = None
    is_accepted: bool = False


@dataclass(frozen=True)
class Inheritance:
    own: Standing
    # The nearest comes first.
    relatives: Sequence[Relative] = ()

    @cached_property
    def kin(self) -> list[Relative]:
        """The relatives that differ from the image in nothing but code."""
        return [relative for relative in self.relatives if not relative.objections]

    @cached_property
    def withdrawn_parent(self) -> Relative | None:
        """The withdrawn one of its kin that the image must be taken to come from, unless it is tested itself."""
        if self.own.earning_run(cpu=False):
            return None
        withdrawn = (relative for relative in self.kin if relative.standing.facts.withdrawal)
        return next((it for it in withdrawn if not any(_supersedes(other, it) for other in self._sound_kin)), None)

    @property
    def withdrawal_reason(self) -> str | None:
        parent = self.withdrawn_parent
        return f"it inherits from {parent.name}, which was {parent.standing.bars[0]}" if parent else None

    @cached_property
    def _sound_kin(self) -> list[Relative]:
        return [relative for relative in self.kin if not relative.standing.facts.withdrawal]

    @cached_property
    def claims(self) -> list[Claim]:
        return [self._claim(place) for place in self.own.all_places]

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(claim.parent.name for claim in self.claims if claim.parent))

    @property
    def near_miss(self) -> str | None:
        """Why the image does not inherit from its nearest relative, where it has no kin at all."""
        if self.kin or not self.relatives:
            return None
        nearest = self.relatives[0]
        shown, rest = nearest.objections[:_MOST_OBJECTIONS_SHOWN], nearest.objections[_MOST_OBJECTIONS_SHOWN:]
        more = f"; and {len(rest)} more, which `build-images diff` lists" if rest else ""
        return f"It does not inherit from {nearest.name}: {'; '.join(shown)}{more}."

    def claims_on(self, pool: str, driver: str | None = None) -> list[Claim]:
        of_pool = (claim for claim in self.claims if claim.status.pool == pool)
        return [claim for claim in of_pool if not driver or same_driver(claim.status.driver, driver, exact=True)]

    def gaps(self, claims: Sequence[Claim]) -> list[str]:
        """Why a job may not run on these targets. The list is empty if it may."""
        found = [
            claim.status.describe() + (_not_accepted(claim.status.pool) if claim.parent else "")
            for claim in claims
            if not claim.is_accepted
        ]
        return [*found, self.near_miss] if found and self.near_miss else found

    def outlook_on(self, node: Node) -> Outlook:
        """A relative's pass is never this image's, but what breaks the nearest one is taken to break it too."""
        if self.withdrawal_reason:
            return Outlook("breaks", self.withdrawal_reason)
        for nearest in self._sound_kin[:1]:
            if (theirs := outlook_on(node, nearest.standing)).state == "breaks":
                return replace(theirs, reason=f"as for {nearest.name}, {theirs.reason}")
        return outlook_on(node, self.own)

    def _claim(self, place: Place) -> Claim:
        own = self.own.status_at(place)
        if self.withdrawal_reason:
            return Claim(own.model_copy(update={"state": "blocked", "reason": self.withdrawal_reason, "command": None}))
        if own.state != "untested" or not self.kin:
            return Claim(own, is_accepted=own.state == "tested")

        def untested(reason: str) -> Claim:
            return Claim(own.model_copy(update={"reason": f"it inherits nothing, since {reason}"}))

        if self.own.history.failures:
            return untested(f"it has failed itself: {self.own.history.failures[0].describe_failure()}")
        if self.own.facts.loss_seen_at:
            return untested("one of its attachments is lost, and may have held a failure")
        theirs = [(relative, relative.standing.status_at(place)) for relative in self.kin]
        passes = [
            (run, relative, status)
            for relative, status in theirs
            for run in relative.standing.history.passes
            if run.id == status.run
        ]
        if not passes:
            relative, status = theirs[0]
            return untested(f"{relative.name} is {status.state} there: {status.reason}")
        run, parent, status = max(passes, key=lambda found: found[0].finished)
        for relative, _ in theirs:
            if failure := _failure_since(run, relative, place):
                return untested(f"{relative.name} has failed there: {failure.describe_failure()}")
        reason = f"from {parent.name}, which passed: {status.reason}"
        inherited = own.model_copy(update={"state": "inherited", "reason": reason, "command": None})
        return Claim(inherited, parent, place.accepts_inherited)


def _supersedes(other: Relative, withdrawn: Relative) -> bool:
    """An earlier image cannot, since nobody can tell whether the heir's code still has what was wrong."""
    history, run = withdrawn.standing.history, other.standing.earning_run(cpu=False)
    theirs = (*history.passes, *(refused for refused, _ in history.refused))
    has_its_layers = bool(other.added_layers - withdrawn.added_layers)
    return run is not None and not has_its_layers and all(run.finished > it.finished for it in theirs)


def _failure_since(run: Evidence, relative: Relative, place: Place) -> Evidence | None:
    """Kin share all that is tested, so one's failure speaks against another's pass unless that is clearly later."""
    standing = relative.standing
    unplaced = (it for it in standing.history.open_failures if it.site.is_nowhere and not it.site.on_cpu)
    failures = (failure.run for failure in (*standing.failures_at(place), *unplaced))
    return next((failure for failure in failures if run.finished - failure.finished <= CLOCK_DOUBT), None)


def _not_accepted(pool: str) -> str:
    return f". The pool takes only tested images; to take this one, set accept_inherited = true under [pools.{pool}]"
