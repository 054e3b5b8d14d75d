"""Gather an image's facts and runs, and put them before the judge. No other module calls it.

The facts come from the image's files, from its attachments, or for a cell that is not built from the plan.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from builder.audit import Audit, audit_image
from builder.evidence.folder import local_evidence
from builder.evidence.record import Evidence
from builder.evidence.subjects import Subject
from builder.judge.facts import AuditFindings, Conclusions, Facts, NodeFindings
from builder.judge.standing import Standing, standing_of
from builder.publish.attestation import Attestation, evidence_in
from builder.rules.policy import Policy
from builder.rules.verdict import Stack
from builder.workspace import Workspace


@dataclass(frozen=True)
class Assessment:
    """An image that was judged from its files, with all that went into the answer."""

    # No waiver has been applied to this audit, and `findings` holds what it found in the form that is stored.
    audit: Audit
    findings: AuditFindings
    evidence: tuple[Evidence, ...]
    standing: Standing


def assess(
    workspace: Workspace, policy: Policy, subject: Subject, attestations: Sequence[Attestation] = ()
) -> Assessment:
    """Audit the image, and merge the work folder's evidence with what is already attached to it."""
    digest, audit = subject.image.digest, audit_image(subject.image, policy.nodes, policy.tables)
    on_nodes = (NodeFindings(node=node, findings=tuple(found)) for node, found in audit.on_node.items())
    findings = AuditFindings(everywhere=tuple(audit.everywhere), on_nodes=tuple(on_nodes))
    facts = Facts(subject.name, digest, audit.stack, findings, _conclusions(attestations))
    runs = _runs(attestations, local_evidence(workspace, digest))
    return Assessment(audit, findings, runs, _judged(facts, runs, policy))


def recorded_standing(
    policy: Policy, name: str, digest: str, attestations: Sequence[Attestation], local: Sequence[Evidence] = ()
) -> Standing:
    """Judge a published image without reading a layer. `local` adds runs that may not be attached yet."""
    facts = Facts(name, digest, attestations[-1].stack, earlier=_conclusions(attestations))
    return _judged(facts, _runs(attestations, local), policy)


def planned_standing(policy: Policy, name: str, stack: Stack) -> Standing:
    """Judge a cell that is not built, of which only the stack is known."""
    return _judged(Facts(name, None, stack), (), policy)


def _judged(facts: Facts, runs: Sequence[Evidence], policy: Policy) -> Standing:
    return standing_of(facts, runs, policy, date.today())


def _conclusions(attestations: Sequence[Attestation]) -> Conclusions:
    return Conclusions(attestations[-1].findings, attestations[-1].targets) if attestations else Conclusions()


def _runs(attestations: Sequence[Attestation], local: Sequence[Evidence]) -> tuple[Evidence, ...]:
    """Each run appears once, and the oldest comes first."""
    by_id = {run.id: run for run in (*evidence_in(attestations), *local)}
    return tuple(by_id[key] for key in sorted(by_id, key=lambda key: (by_id[key].finished, key)))
