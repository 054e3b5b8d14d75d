"""Attestations that tell of a withdrawal, its undoing or a rollback. They are written without reading a layer."""

from dataclasses import replace
from datetime import timezone

from builder.publish.assessment import now, recorded_standing
from builder.publish.attestation import Attestation
from builder.publish.attesting import visible_part, with_conclusions
from builder.publish.ledger import Ledger
from builder.publish.writing import StatementWriter


def attach_notice(writer: StatementWriter, ledger: Ledger, *, signed: bool, **news: object) -> Ledger:
    """`news` are fields of an attestation. It returns the ledger with the notice in it."""
    notice = Attestation(
        sequence=ledger.latest.sequence + 1,
        fields=ledger.latest.fields,
        signed=signed,
        stack=ledger.latest.stack,
        findings=(),
        targets=(),
        evidence=(),
        written=now().astimezone(timezone.utc),
        withdrawals=tuple(ledger.withdrawals),
        undone=ledger.undone,
    ).model_copy(update=news)
    visible = visible_part(ledger, signed=signed)
    after = replace(visible, attestations=[*visible.attestations, notice])
    digest = writer.image.digest
    standing = recorded_standing(writer.matrix, digest, digest, after, local_runs=False)
    notice = with_conclusions(notice, standing, after)
    writer.attach_evidence(notice)
    return Ledger([*ledger.attestations, notice])
