"""The audit step. A cell on the matrix's own pools is put before the judge, so that `audit` agrees with `publish`."""

from collections.abc import Sequence
from dataclasses import dataclass

from builder.audit.report import AuditedNode, AuditReport, report_of, report_on
from builder.evidence.subjects import Subject
from builder.judge.standing import Standing
from builder.matrix.model import Matrix
from builder.matrix.policy import policy_of
from builder.publish.assessment import assess
from builder.publish.ledger import ledger_if_reachable


@dataclass(frozen=True)
class Audited:
    subject: Subject
    report: AuditReport
    # This is None for an image that is no cell, and where the user chose the nodes.
    standing: Standing | None = None

    @property
    def is_success(self) -> bool:
        """An error on a pool that the plan rules out is expected, since the cell is not meant for it."""
        if self.standing is None:
            return self.report.is_success
        return not self.standing.bars and all(status.state != "blocked" for status in self.standing.targets)


def audit_subject(matrix: Matrix, subject: Subject, places: Sequence[AuditedNode], *, on_own_pools: bool) -> Audited:
    if not (on_own_pools and matrix.cell_named(subject.name)):
        return Audited(subject, report_on(subject.image, places, policy_of(matrix)))
    ledger = ledger_if_reachable(matrix.workspace.repository(matrix.config.publish.repository), subject.image.digest)
    assessment = assess(matrix, subject, ledger, [place.node for place in places])
    standing = assessment.standing
    places = [place for place in places if place.pool not in standing.policy.excluded_pools]
    return Audited(subject, report_of(assessment.audit.under(standing.policy.waivers), places), standing)
