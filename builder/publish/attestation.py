"""What was known of an image when it was published, attached to its digest as an in-toto statement."""

import json
from collections.abc import Iterable

from builder.documents import Document
from builder.evidence.record import Evidence
from builder.judge.facts import AuditFindings
from builder.judge.status import TargetStatus
from builder.oci.manifest import canonical_json, hex_of
from builder.oci.referrers import attachments
from builder.oci.store import Store
from builder.rules.findings import Finding
from builder.rules.verdict import Stack

STATEMENT_MEDIA_TYPE = "application/vnd.in-toto+json"
PREDICATE_TYPE = "urn:build-images:evidence:v1"


class Attestation(Document):
    OMITTED_WHEN_EMPTY = ("audit",)

    # This counts up for one digest, since a registry keeps attachments in no order.
    sequence: int
    # These are the values of the tag placeholders, so that a rollback moves the same tags.
    fields: dict[str, str]
    signed: bool
    stack: Stack | None
    # The findings that hold on every node and the targets are conclusions, made with the waivers of that day.
    findings: tuple[Finding, ...]
    targets: tuple[TargetStatus, ...]
    evidence: tuple[Evidence, ...]
    # This is what the audit found before any waiver. Release 0.1.0 did not store it.
    audit: AuditFindings | None = None

    def statement(self, repository: str, digest: str) -> bytes:
        subject = {"name": repository, "digest": {"sha256": hex_of(digest)}}
        return canonical_json(
            {
                "_type": "https://in-toto.io/Statement/v1",
                "subject": [subject],
                "predicateType": PREDICATE_TYPE,
                "predicate": self.to_json(),
            }
        )


def attached(store: Store, digest: str) -> list[Attestation]:
    return attestations_in(attachments(store, digest, STATEMENT_MEDIA_TYPE), digest)


def attestations_in(statements: Iterable[bytes], digest: str) -> list[Attestation]:
    """Pick out our statements about this digest, oldest first, since other tools attach in-toto statements too."""
    found = []
    for text in statements:
        try:
            statement = json.loads(text)
            is_ours = statement["predicateType"] == PREDICATE_TYPE
            is_about_it = any(subject["digest"]["sha256"] == hex_of(digest) for subject in statement["subject"])
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
        if is_ours and is_about_it:
            found.append(Attestation.from_json(statement.get("predicate"), f"The evidence attached to {digest}"))
    return sorted(found, key=lambda attestation: attestation.sequence)


def evidence_in(attestations: Iterable[Attestation]) -> list[Evidence]:
    return [run for attestation in attestations for run in attestation.evidence]
