"""The publish step. It writes blobs, manifest, attachments and then tags, so a tag never precedes its proof."""

from dataclasses import dataclass, field
from typing import Literal

from builder import progress
from builder.cache import cache_dir
from builder.errors import CheckFailed, InputError
from builder.evidence.candidates import has_candidate, read_candidate
from builder.evidence.record import Evidence
from builder.evidence.subjects import Subject
from builder.files import exclusive
from builder.hashing import fingerprint
from builder.matrix.model import Matrix
from builder.matrix.recipe import recipe_of
from builder.oci.image import copy_image
from builder.oci.manifest import digest_of
from builder.oci.reference import Reference
from builder.oci.referrers import attach
from builder.oci.store import Store
from builder.publish import cosign
from builder.publish.assessment import Assessment, assess, recorded_gate
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, Attestation, attached
from builder.publish.gate import TargetStatus, complete_pools
from builder.publish.sbom import SBOM_MEDIA_TYPE, sbom
from builder.publish.tags import Tag, cell_fields, check_templates, earned_tags
from builder.publish.veto import veto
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
    # Why it earns no tag at all.
    refusals: list[str]
    run: Evidence | None
    failed_runs: list[Evidence]
    targets: list[TargetStatus]
    moves: list[Move] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return not (self.refusals or self.failed_runs or any(move.action == "hold" for move in self.moves))


@dataclass
class Publisher:
    matrix: Matrix
    repository: Reference
    cpu: bool = False
    dry_run: bool = False
    allow_narrowing: bool = False
    _store: Store = field(init=False)

    def __post_init__(self) -> None:
        check_templates(self.matrix)
        if self.matrix.config.publish.sign is not None:
            cosign.require_cosign(self.repository)
        self._store = open_store(self.repository)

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
        assessment = assess(self.matrix, subject, earlier)
        gate, fields = assessment.gate, self._fields(subject, name, earlier, assessment)
        run, targets = gate.earning_run(self.cpu), gate.statuses(earlier[-1].targets if earlier else ())
        refusals = [f"{error.rule}: {error.message}" for error in assessment.errors_everywhere]
        if not refusals:
            refusals = list(filter(None, [veto(self.matrix, subject) if run else gate.why_none_earns(self.cpu)]))
        tags = [] if refusals else earned_tags(self.matrix, fields, digest, complete_pools(gate.statuses()), self.cpu)
        moves = [self._move(tag, digest, targets) for tag in tags]
        # News about an image that is already out is attached even when it is bad.
        if not self.dry_run and (moves or earlier):
            progress.say(f"Publishing {subject.name}")
            copy_image(subject.image, self._store)
            self._attach(subject, fields, assessment, targets, earlier)
            for move in moves:
                if move.action in ("create", "move"):
                    self._store.put_manifest(subject.image.manifest_bytes, move.tag.name)
        return Publication(self.repository.at(digest), refusals, run, list(gate.history.failures), targets, moves)

    def _fields(
        self, subject: Subject, name: str | None, earlier: list[Attestation], assessment: Assessment
    ) -> dict[str, str]:
        # Never from labels: an image built FROM one of ours inherits them, and must not take its tags.
        if name is None:
            for cell in self.matrix.all_cells:
                if cell.name == subject.name and has_candidate(self.matrix, cell):
                    lock = read_lock(self.matrix.workspace, cell)
                    if lock and (
                        lock.stale_settings(recipe_of(cell)) or lock.hash != read_candidate(self.matrix, cell).lock_hash
                    ):
                        raise CheckFailed(
                            f"It was built from an older lock. Run: build-images build --only {cell.name}"
                        )
                    return cell_fields(cell)
            if earlier:
                return earlier[-1].fields
            raise InputError("This image is no candidate, so say what its tags should be called: --name NAME")
        stack = assessment.audit.stack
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
        # Both as it was recorded and as it is judged today: a stricter rule must not hide a loss.
        before = [*attestations[-1].targets, *recorded_gate(self.matrix, tag.name, previous, attestations).statuses()]
        had = {status.target for status in before if status.state == "tested" and tag.pool in (None, status.pool)}
        return sorted(had - {status.target for status in targets if status.state == "tested"})

    def _attach(
        self,
        subject: Subject,
        fields: dict[str, str],
        assessment: Assessment,
        targets: list[TargetStatus],
        earlier: list[Attestation],
    ) -> None:
        image, signing = subject.image, self.matrix.config.publish.sign
        attestation = Attestation(
            sequence=earlier[-1].sequence if earlier else 0,
            fields=fields,
            signed=signing is not None,
            stack=assessment.audit.stack,
            findings=tuple(assessment.audit.everywhere),
            targets=tuple(status.model_copy(update={"command": None}) for status in targets),
            evidence=assessment.evidence,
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
