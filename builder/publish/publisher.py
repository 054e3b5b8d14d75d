"""The publish step. It writes blobs, manifest, attachments and then tags, so a tag never precedes its proof."""

from dataclasses import dataclass, field
from typing import Literal

from builder import progress
from builder.cache import cache_dir
from builder.errors import CheckFailed, InputError
from builder.evidence.candidates import has_candidate, read_candidate
from builder.evidence.record import Evidence
from builder.evidence.subjects import Subject, subjects
from builder.files import exclusive
from builder.hashing import fingerprint
from builder.judge.status import TargetStatus, complete_pools
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.policy import policy_of
from builder.matrix.recipe import recipe_of
from builder.oci.image import Image, copy_image
from builder.oci.manifest import digest_of
from builder.oci.reference import Reference
from builder.oci.referrers import attach
from builder.oci.store import Store
from builder.outcomes import Outcomes, for_each
from builder.publish import cosign
from builder.publish.assessment import Assessment, assess, recorded_standing
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, Attestation, attached
from builder.publish.sbom import SBOM_MEDIA_TYPE, sbom
from builder.publish.tags import Tag, cell_fields, check_templates, earned_tags
from builder.publish.veto import veto
from builder.rules.policy import Policy
from builder.rules.verdict import Stack
from builder.transports import open_store
from builder.wheels.lockfile import read_lock


@dataclass(frozen=True)
class Move:
    tag: Tag
    action: Literal["create", "move", "keep", "hold"]
    previous: str | None = None
    # Why the tag is held where it is.
    reason: str | None = None


@dataclass(frozen=True)
class Publication:
    image: Reference
    # These are the reasons why it earns no tag at all.
    refusals: list[str]
    run: Evidence | None
    failed_runs: list[Evidence]
    targets: list[TargetStatus]
    moves: list[Move] = field(default_factory=list)

    @property
    def is_success(self) -> bool:
        return not (self.refusals or self.failed_runs or any(move.action == "hold" for move in self.moves))

    is_clean = is_success


@dataclass
class Publisher:
    matrix: Matrix
    repository: Reference
    cpu: bool = False
    dry_run: bool = False
    allow_narrowing: bool = False
    _store: Store = field(init=False)
    _policy: Policy = field(init=False)

    def __post_init__(self) -> None:
        check_templates(self.matrix)
        if self.matrix.config.publish.sign is not None:
            cosign.require_cosign(self.repository)
        self._store, self._policy = open_store(self.repository), policy_of(self.matrix)

    def publish_all(self, image: str | None = None, name: str | None = None) -> Outcomes[Publication]:
        """Publish the image that is named, or else every candidate."""
        chosen = subjects(self.matrix, image)
        unbuilt = {cell.name for cell in self.matrix.cells} - {subject.name for subject in chosen}
        if image is None and unbuilt:
            progress.warn(f"Not built, so not published: {', '.join(sorted(unbuilt))}")
        return for_each(chosen, lambda subject: self.publish(subject, name))

    def publish(self, subject: Subject, name: str | None = None) -> Publication:
        """`name` stands for {cell} in the tags of an image that is no cell of the matrix."""
        subject = subject.with_manifest()
        # The fallback tag that lists attachments has no compare-and-swap.
        with exclusive(cache_dir() / "locks" / f"publish-{fingerprint(str(self.repository))[:16]}"):
            return self._publish(subject, name)

    def _publish(self, subject: Subject, name: str | None) -> Publication:
        digest = subject.image.digest
        # Only the destination's attachments count: anyone can write evidence into a registry of their own.
        earlier = attached(self._store, digest)
        workspace, settings = self.matrix.workspace, self.matrix.config.publish
        assessment = assess(workspace, self._policy, subject, earlier)
        standing, targets = assessment.standing, assessment.standing.all_targets
        fields = self._fields(subject, name, earlier, standing.stack)
        refusals = standing.refusals(self.cpu)
        if not refusals and (vetoed := veto(workspace, settings.veto, subject)):
            refusals = [vetoed]
        pools = complete_pools(standing.targets)
        tags = [] if refusals else earned_tags(workspace, settings.tags, fields, digest, pools, self.cpu)
        moves = [self._move(tag, digest, targets) for tag in tags]
        # News about an image that is already out is attached even when it is bad.
        if not self.dry_run and (moves or earlier):
            progress.say(f"Publishing {subject.name}")
            copy_image(subject.image, self._store)
            self._attach(subject.image, fields, assessment, earlier)
            for move in moves:
                if move.action in ("create", "move"):
                    self._store.put_manifest(subject.image.manifest_bytes, move.tag.name)
        run, failures = standing.earning_run(self.cpu), list(standing.history.failures)
        return Publication(self.repository.at(digest), refusals, run, failures, targets, moves)

    def _fields(
        self, subject: Subject, name: str | None, earlier: list[Attestation], stack: Stack | None
    ) -> dict[str, str]:
        # They never come from labels: an image built FROM one of ours inherits those, and must not take its tags.
        if name is None:
            for cell in self.matrix.all_cells:
                if cell.name == subject.name and has_candidate(self.matrix.workspace, cell):
                    _refuse_stale_candidate(self.matrix, cell)
                    return cell_fields(cell)
            if earlier:
                return earlier[-1].fields
            raise InputError("This image is no candidate, so say what its tags should be called: --name NAME")
        versions = {"torch": stack.torch, "cuda": stack.cuda, "nccl": stack.nccl} if stack else {}
        return {"cell": name} | {key: value.partition("+")[0] for key, value in versions.items() if value}

    def _move(self, tag: Tag, digest: str, targets: list[TargetStatus]) -> Move:
        current = self._store.get_manifest(tag.name)
        previous = digest_of(current) if current else None
        if previous is None or previous == digest:
            return Move(tag, "keep" if previous else "create")
        if tag.kind == "build":
            raise CheckFailed(f"The build tag {tag.name} already names {previous}, and it never moves.")
        if not self.allow_narrowing and (lost := self._lost_targets(tag, previous, targets)):
            reason = f"it would lose {', '.join(lost)}; test there first, or pass --allow-narrowing"
            return Move(tag, "hold", previous, reason)
        return Move(tag, "move", previous)

    def _lost_targets(self, tag: Tag, previous: str, targets: list[TargetStatus]) -> list[str]:
        attestations = [] if self.cpu else attached(self._store, previous)
        if not attestations:
            return []
        today = recorded_standing(self._policy, tag.name, previous, attestations)
        # What was recorded counts too, since a rule that is stricter today must not hide a loss.
        before = [*attestations[-1].targets, *today.targets]
        had = {status.target for status in before if status.state == "tested" and tag.pool in (None, status.pool)}
        return sorted(had - {status.target for status in targets if status.state == "tested"})

    def _attach(self, image: Image, fields: dict[str, str], assessment: Assessment, earlier: list[Attestation]) -> None:
        standing, signing = assessment.standing, self.matrix.config.publish.sign
        attestation = Attestation(
            sequence=earlier[-1].sequence if earlier else 0,
            fields=fields,
            signed=signing is not None,
            stack=standing.stack,
            findings=tuple(standing.findings),
            targets=tuple(status.model_copy(update={"command": None}) for status in standing.all_targets),
            evidence=assessment.evidence,
            audit=assessment.findings,
        )
        attach(self._store, image, SBOM_MEDIA_TYPE, sbom(fields["cell"], image.digest, assessment.audit))
        if earlier and attestation.to_json() == earlier[-1].to_json():
            return
        attestation = attestation.model_copy(update={"sequence": attestation.sequence + 1})
        # The plain copy goes last, since a rerun takes it to mean that all of this is done.
        if signing is not None:
            cosign.sign(self.repository.at(image.digest), attestation, signing, self.matrix.workspace.folder)
        repository = self.repository.location if self.repository.transport == "registry" else fields["cell"]
        attach(self._store, image, STATEMENT_MEDIA_TYPE, attestation.statement(repository, image.digest))


def _refuse_stale_candidate(matrix: Matrix, cell: Cell) -> None:
    lock = read_lock(matrix.workspace, cell)
    if lock and (lock.stale_settings(recipe_of(cell)) or lock.hash != read_candidate(matrix.workspace, cell).lock_hash):
        raise CheckFailed(f"It was built from an older lock. Run: build-images build --only {cell.name}")
