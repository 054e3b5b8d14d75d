"""Gather an image's facts, runs and policy, and put them before the judge. No other module calls it.

The facts come from the image's files, from its attachments, or for a cell that is not built from the plan.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from builder import labels, progress
from builder.audit import Audit, audit_image
from builder.errors import InputError
from builder.evidence.candidates import has_candidate
from builder.evidence.folder import local_evidence
from builder.evidence.record import Evidence
from builder.evidence.subjects import Subject
from builder.judge.facts import AuditFindings, Facts, NodeFindings
from builder.judge.standing import Standing, standing_of
from builder.loader.contents import is_scanned
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.policy import policy_of
from builder.oci.layout import Layout
from builder.plan import known_stack
from builder.publish.ledger import Ledger
from builder.publish.veto import remembered_veto
from builder.rules.hardware import Node, find_gpu
from builder.rules.policy import Policy
from builder.rules.verdict import Stack


@dataclass(frozen=True)
class Assessment:
    """An image that was judged from its files, with all that went into the answer."""

    # No waiver has been applied to this audit.
    audit: Audit
    # This is the cell whose block's checks were applied, if any.
    cell: str | None
    evidence: tuple[Evidence, ...]
    standing: Standing


def assess(matrix: Matrix, subject: Subject, ledger: Ledger, more_nodes: Sequence[Node] = ()) -> Assessment:
    """Audit the image, and merge the work folder's evidence with what is already attached to it."""
    image = subject.image
    # The runners choose a block's checks by the same label. It can only make the gate stricter, so it needs no trust.
    cell = subject.name if matrix.cell_named(subject.name) else image.config.labels.get(labels.CELL)
    cell = cell or (ledger.cell if ledger else None)
    policy, runs = _policy(matrix, subject.name, cell, ledger), _runs(matrix, image.digest, ledger)
    nodes = dict.fromkeys([*policy.nodes, *more_nodes, *_nodes_that_passed(runs, image.config.architecture, policy)])
    audit = audit_image(image, list(nodes), policy.tables)
    on_nodes = (NodeFindings(node=node, findings=tuple(found)) for node, found in audit.on_node.items())
    findings = AuditFindings(everywhere=tuple(audit.everywhere), on_nodes=tuple(on_nodes))
    facts = _facts(matrix, subject.name, image.digest, audit.stack, findings, ledger)
    return Assessment(audit, cell, runs, standing_of(facts, runs, policy, now()))


def recorded_standing(matrix: Matrix, name: str, digest: str, ledger: Ledger, *, local_runs: bool = True) -> Standing:
    """Judge a published image without reading a layer. `local_runs` adds those of the work folder."""
    facts = _facts(matrix, name, digest, ledger.latest.stack, ledger.audit, ledger)
    facts = replace(facts, has_only_conclusions=ledger.has_only_conclusions)
    runs = _runs(matrix, digest, ledger) if local_runs else ledger.runs
    return standing_of(facts, runs, _policy(matrix, name, ledger.cell, ledger), now())


def current_standing(matrix: Matrix, subject: Subject, ledger: Ledger) -> Standing:
    """Judge an image by its attachments, and read its layers only where those leave something open."""
    if not ledger:
        return assess(matrix, subject, ledger).standing
    standing = recorded_standing(matrix, subject.name, subject.image.digest, ledger)
    if matrix.cell_named(subject.name) and any(standing.facts.audit.at(place) is None for place in standing.places):
        try:
            return assess(matrix, subject, ledger).standing
        except InputError as error:
            progress.warn(str(error))
    return standing


def standing_without_pulling(matrix: Matrix, subject: Subject, ledger: Ledger) -> Standing | None:
    """None for an image without runs. If it is neither published nor at hand, only its failures can count."""
    name, image = subject.name, subject.image
    if ledger:
        return recorded_standing(matrix, name, image.digest, ledger)
    if not (runs := local_evidence(matrix.workspace, image.digest)):
        return None
    source = image.source
    if all(
        is_scanned(blob) or (isinstance(source, Layout) and source.has_blob(blob)) for blob in image.manifest.layers
    ):
        return assess(matrix, subject, ledger).standing
    return standing_of(
        _facts(matrix, name, image.digest, None, AuditFindings(), ledger), runs, policy_of(matrix), now()
    )


def standing_beside(matrix: Matrix, name: str, digest: str, relative: Standing, *, is_kin: bool) -> Standing:
    """Judge an image that was never audited. One that differs from its relative only in code has that one's facts."""
    stack, audit = (relative.facts.stack, relative.facts.audit) if is_kin else (None, AuditFindings())
    facts = _facts(matrix, name, digest, stack, audit, Ledger())
    return standing_of(facts, _runs(matrix, digest, Ledger()), relative.policy, now())


def planned_standing(matrix: Matrix, cell: Cell) -> Standing:
    """Judge a cell that is not built, of which only the stack is known."""
    return standing_of(Facts(cell.name, None, known_stack(matrix, cell)[0]), (), policy_of(matrix, cell.name), now())


def policy_for(matrix: Matrix, cell: str | None, ledger: Ledger) -> Policy:
    """matrix.toml decides. What the image was published under fills in the pools that it lacks, or else all."""
    own, published = policy_of(matrix, cell), ledger.policy
    if not has_settings(matrix):
        own = replace(
            own,
            waivers=published.waivers,
            user_checks=published.user_checks,
            min_suite=published.min_suite,
            max_slowdown=published.max_slowdown,
        )
    remembered = tuple(place for place in published.places if place.pool not in own.pools)
    # matrix.toml has no word on a cell or a pool that it lacks.
    excluded = set(published.excluded_pools).difference(own.pools if matrix.cell_named(cell) else ())
    return replace(
        own,
        places_by_branch=own.places_by_branch + remembered,
        places_by_version=own.places_by_version + remembered,
        remembered_pools=frozenset(place.pool for place in remembered),
        excluded_pools=own.excluded_pools | excluded,
    )


def has_settings(matrix: Matrix) -> bool:
    """A command that finds no matrix.toml works with an empty one."""
    return bool(matrix.config.model_fields_set)


def why_stale(matrix: Matrix, name: str) -> str | None:
    """Only a candidate can be stale, so this is None for an image that is not named by its cell."""
    cell = matrix.cell_named(name)
    if cell is None or not has_candidate(matrix.workspace, cell):
        return None
    # Imported here because it loads the Docker SDK, which `verify` has no use for.
    from builder import staleness

    return staleness.why_stale(matrix.workspace, cell)


def now() -> datetime:
    return datetime.now().astimezone()


def _facts(matrix: Matrix, name: str, digest: str, stack: Stack | None, audit: AuditFindings, ledger: Ledger) -> Facts:
    return Facts(
        name,
        digest,
        stack,
        audit,
        concluded=ledger.concluded,
        arrivals=ledger.arrivals(now()),
        loss_seen_at=ledger.loss_seen_at,
        veto=remembered_veto(matrix.workspace, digest) or ledger.veto,
        stale=why_stale(matrix, name),
        withdrawal=ledger.withdrawal,
        checks_as_of=ledger.checks_when_tagged[1] if _is_rollback(matrix, name, ledger) else None,
    )


def _policy(matrix: Matrix, name: str, cell: str | None, ledger: Ledger) -> Policy:
    """A bad release may have brought checks of its own, which the image before it cannot pass."""
    policy = policy_for(matrix, cell, ledger)
    if not _is_rollback(matrix, name, ledger):
        return policy
    then, _ = ledger.checks_when_tagged
    return replace(policy, user_checks=then.user_checks, min_suite=then.min_suite)


def _is_rollback(matrix: Matrix, name: str, ledger: Ledger) -> bool:
    """A candidate is today's release, even where it has the digest of an earlier one."""
    return ledger.is_rollback and not matrix.cell_named(name)


def _runs(matrix: Matrix, digest: str, ledger: Ledger) -> tuple[Evidence, ...]:
    """Each run appears once, and the oldest comes first."""
    by_id = {run.id: run for run in (*ledger.runs, *local_evidence(matrix.workspace, digest))}
    return tuple(sorted(by_id.values(), key=lambda run: (run.finished, run.id)))


def _nodes_that_passed(runs: Sequence[Evidence], architecture: str, policy: Policy) -> Iterable[Node]:
    """These are audited too, so that a pool which is added for them later can be judged without the layers."""
    seen = {
        (rank.driver or "", rank.gpu.name, rank.gpu.capability, run.launcher, run.required_network)
        for run in runs
        for rank in run.ranks
        if rank.gpu and run.passed
    }
    for driver, name, capability, launcher, network in sorted(seen, key=str):
        gpu = find_gpu(name, policy.tables, capability)
        yield Node(driver, gpu, launcher, "arm64" if architecture == "arm64" else "amd64").on_network(network)
