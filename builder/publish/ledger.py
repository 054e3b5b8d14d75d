"""All that is attached to one digest, read as one record."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import cached_property

from builder import progress
from builder.errors import EnvironmentFault
from builder.evidence.provenance import Provenance
from builder.evidence.record import Evidence
from builder.judge.facts import AuditFindings
from builder.judge.order import UNATTACHED, Arrival
from builder.judge.status import TargetStatus
from builder.judge.withdrawal import Withdrawal, in_force
from builder.oci.reference import Reference
from builder.publish.attestation import Attestation, PublishedPolicy, PublishedWaiver, attached, evidence_in
from builder.rules.findings import Finding
from builder.transports import open_store

# Release 0.1.0 stored findings with the waivers applied, in these words.
_WAIVED = re.compile(r"(.*?) (?:Waived until (\d{4}-\d\d-\d\d): (.*)|Its waiver expired on [\d-]+\.)", re.DOTALL)
_LONG_AGO = datetime.fromtimestamp(0, timezone.utc)


@dataclass(frozen=True)
class Ledger:
    # The oldest comes first. Two that racing publishers wrote can share a sequence.
    attestations: Sequence[Attestation] = ()
    # Where only what is signed counts, this is all that is attached. A withdrawal needs no signature.
    unsigned: Sequence[Attestation] = ()
    # This is true while a step weighs moving tags back to the image, before any attestation says that it did.
    is_rolling_back: bool = False

    def __bool__(self) -> bool:
        return bool(self.attestations)

    @property
    def latest(self) -> Attestation:
        return self.attestations[-1]

    @property
    def published(self) -> datetime:
        """When the image was first published. Release 0.1.0 did not say, so its last run by then stands in."""
        first = self.attestations[0]
        return first.written or max((run.finished for run in first.runs), default=_LONG_AGO)

    @property
    def provenance(self) -> Provenance | None:
        return next((it.provenance for it in reversed(self.attestations) if it.provenance), None)

    @cached_property
    def withdrawals(self) -> list[Withdrawal]:
        """Those in force, the newest first."""
        return in_force((each for it in (*self.attestations, *self.unsigned) for each in it.withdrawals), self.undone)

    @property
    def withdrawal(self) -> Withdrawal | None:
        return next(iter(self.withdrawals), None)

    @cached_property
    def undone(self) -> tuple[str, ...]:
        return tuple(sorted({name for it in self.attestations for name in it.undone}))

    @property
    def is_rollback(self) -> bool:
        """Whether the tags that last came to the image came back to it."""
        return self.is_rolling_back or next((it.rollback for it in self._tagged), False)

    @property
    def checks_when_tagged(self) -> tuple[PublishedPolicy, datetime]:
        """What it last earned tags under, and when. A publish that refused it since then does not count."""
        for it in self._tagged:
            if it.policy and it.written and not it.rollback:
                return it.policy, it.written
        return PublishedPolicy(), self.published

    @cached_property
    def runs(self) -> list[Evidence]:
        return evidence_in(self.attestations)

    def arrivals(self, now: datetime) -> dict[str, Arrival]:
        return {
            run.id: Arrival(attestation.sequence, attestation.written or now)
            for attestation in reversed(self.attestations)
            for run in attestation.runs
        }

    @property
    def fields(self) -> dict[str, str]:
        """The placeholders of the cell that the image was published as, or else of its latest --name."""
        named = [attestation.fields for attestation in reversed(self.attestations)]
        return next((fields for fields in named if "python" in fields), named[0])

    @property
    def cell(self) -> str:
        return next(filter(None, (it.cell for it in reversed(self.attestations))), self.fields["cell"])

    @property
    def has_only_conclusions(self) -> bool:
        return bool(self) and not self._with_facts

    @property
    def concluded(self) -> tuple[TargetStatus, ...]:
        return next((it.targets for it in reversed(self.attestations) if it.written is None and not it.policy), ())

    @property
    def audit(self) -> AuditFindings:
        stored = self._with_facts[-1].audit if self._with_facts else None
        return stored or AuditFindings(everywhere=tuple(_unwaived(found)[0] for found in self._first_findings))

    @property
    def policy(self) -> PublishedPolicy:
        stored = self._with_facts[-1].policy if self._with_facts else None
        waivers = (_unwaived(found)[1] for found in self._first_findings)
        return stored or PublishedPolicy(waivers=tuple(filter(None, waivers)))

    @property
    def veto(self) -> str | None:
        """Where two publishers raced, either one's veto holds."""
        return next((it.veto for it in self._heads if it.veto), None)

    def pool_of_tag(self, tag: str) -> str | None:
        """Release 0.1.0 did not record its tags, so for its images the default template is assumed."""
        usual = {f"{self.fields['cell']}-{status.pool}": status.pool for status in self.concluded}
        return next((it.pool_tags[tag] for it in reversed(self.attestations) if tag in it.pool_tags), usual.get(tag))

    @property
    def head_ids(self) -> tuple[str, ...]:
        """What the next attestation comes after. The last one of release 0.1.0 holds all that the others did."""
        last = [it for it in self.attestations if not it.is_notice][-1:]
        return tuple(sorted(it.id for it in self._heads or last))

    @cached_property
    def lost(self) -> tuple[str, ...]:
        named = {name for attestation in self.attestations for name in attestation.after}
        return tuple(sorted(named - {attestation.id for attestation in self.attestations})) if named else ()

    @property
    def loss_seen_at(self) -> int:
        def first_seen(name: str) -> int:
            return next((it.sequence for it in self.attestations if name in it.lost), UNATTACHED)

        return max(map(first_seen, self.lost), default=0)

    @property
    def _first_findings(self) -> tuple[Finding, ...]:
        """They are all that release 0.1.0 kept of its audit."""
        return next((it.findings for it in reversed(self.attestations) if not it.is_notice), ())

    @property
    def _tagged(self) -> list[Attestation]:
        """The newest comes first."""
        return [it for it in reversed(self.attestations) if it.moving_tags]

    @cached_property
    def _with_facts(self) -> list[Attestation]:
        return [attestation for attestation in self.attestations if attestation.policy]

    @cached_property
    def _heads(self) -> list[Attestation]:
        named = {name for attestation in self.attestations for name in attestation.after}
        return [it for it in self._with_facts if not named or it.id not in named]


def ledger_if_reachable(repository: Reference, digest: str) -> Ledger:
    """For a step that only gains from the attachments, and must work without the repository too."""
    try:
        return Ledger(attached(open_store(repository), digest))
    except EnvironmentFault as error:
        progress.warn(f"What is attached in {repository} is left out, since it cannot be read: {error}")
        return Ledger()


def ledger_that_withdraws(digest: str, places: Iterable[Reference], *, apart_from: Reference) -> Ledger | None:
    """Evidence counts only where it is attached, but a copy of an image is no better than the one that is withdrawn."""
    ledgers = (ledger_if_reachable(place, digest) for place in distinct_repositories([apart_from, *places])[1:])
    return next((ledger for ledger in ledgers if ledger.withdrawal), None)


def distinct_repositories(names: Iterable[Reference]) -> list[Reference]:
    """The repositories that hold these, in their order. A layout can be spelled in many ways."""
    found: dict[str, Reference] = {}
    for name in names:
        found.setdefault(os.path.realpath(name.location) if name.transport == "oci" else name.location, name.repository)
    return list(found.values())


def _unwaived(found: Finding) -> tuple[Finding, PublishedWaiver | None]:
    if not (match := _WAIVED.fullmatch(found.message)):
        return found, None
    message, expires, reason = match.groups()
    waiver = PublishedWaiver(rule=found.rule, reason=reason, expires=date.fromisoformat(expires)) if expires else None
    return found.model_copy(update={"severity": "error", "message": message}), waiver
