"""All that is attached to one digest, read as one record."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property

from builder import progress
from builder.errors import EnvironmentFault
from builder.evidence.record import Evidence
from builder.judge.facts import AuditFindings
from builder.judge.order import UNATTACHED, Arrival
from builder.judge.status import TargetStatus
from builder.oci.reference import Reference
from builder.publish.attestation import Attestation, PublishedPolicy, PublishedWaiver, attached, evidence_in
from builder.rules.findings import Finding
from builder.transports import open_store

# Release 0.1.0 stored findings with the waivers applied, in these words.
_WAIVED = re.compile(r"(.*?) (?:Waived until (\d{4}-\d\d-\d\d): (.*)|Its waiver expired on [\d-]+\.)", re.DOTALL)


@dataclass(frozen=True)
class Ledger:
    # The oldest comes first. Two that racing publishers wrote can share a sequence.
    attestations: Sequence[Attestation] = ()

    def __bool__(self) -> bool:
        return bool(self.attestations)

    @property
    def latest(self) -> Attestation:
        return self.attestations[-1]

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
        return next((it.targets for it in reversed(self.attestations) if it.policy is None), ())

    @property
    def audit(self) -> AuditFindings:
        stored = self._with_facts[-1].audit if self._with_facts else None
        return stored or AuditFindings(everywhere=tuple(_unwaived(found)[0] for found in self.latest.findings))

    @property
    def policy(self) -> PublishedPolicy:
        stored = self._with_facts[-1].policy if self._with_facts else None
        waivers = (_unwaived(found)[1] for found in (self.latest.findings if self else ()))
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
        return tuple(sorted(it.id for it in self._heads or self.attestations[-1:]))

    @cached_property
    def lost(self) -> tuple[str, ...]:
        named = {name for attestation in self.attestations for name in attestation.after}
        return tuple(sorted(named - {attestation.id for attestation in self.attestations})) if named else ()

    @property
    def loss_seen_at(self) -> int:
        def first_seen(name: str) -> int:
            return next((it.sequence for it in self.attestations if name in it.lost), UNATTACHED)

        return max(map(first_seen, self.lost), default=0)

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


def _unwaived(found: Finding) -> tuple[Finding, PublishedWaiver | None]:
    if not (match := _WAIVED.fullmatch(found.message)):
        return found, None
    message, expires, reason = match.groups()
    waiver = PublishedWaiver(rule=found.rule, reason=reason, expires=date.fromisoformat(expires)) if expires else None
    return found.model_copy(update={"severity": "error", "message": message}), waiver
