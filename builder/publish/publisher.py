"""The publish step. It writes blobs, manifest, attachments and then tags, so a tag never precedes its proof."""

from dataclasses import dataclass, field, replace

from builder import progress
from builder.cache import cache_dir
from builder.errors import CheckFailed, InputError
from builder.evidence.candidates import has_candidate
from builder.evidence.record import Evidence
from builder.evidence.subjects import Subject, subjects
from builder.files import exclusive
from builder.hashing import fingerprint
from builder.judge.advice import Remedy
from builder.judge.standing import Standing
from builder.judge.status import TargetStatus, complete_pools
from builder.matrix.model import Matrix
from builder.oci.image import Image, copy_image
from builder.oci.reference import Reference
from builder.oci.referrers import attach
from builder.oci.store import Store
from builder.outcomes import Outcomes, for_each
from builder.publish import cosign
from builder.publish.assessment import Assessment, assess, has_settings
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, attached
from builder.publish.attesting import new_attestations
from builder.publish.ledger import Ledger
from builder.publish.listing import attach_listing
from builder.publish.moves import Move, MoveGuard
from builder.publish.sbom import SBOM_MEDIA_TYPE, sbom
from builder.publish.tags import Tag, cell_fields, check_templates, earned_tags
from builder.publish.veto import veto
from builder.rules.verdict import Stack
from builder.transports import open_store


@dataclass(frozen=True)
class Publication:
    image: Reference
    # These are the reasons why it earns no tag at all.
    refusals: list[str]
    run: Evidence | None
    failed_runs: list[Evidence]
    targets: list[TargetStatus]
    moves: list[Move] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)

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

    def __post_init__(self) -> None:
        check_templates(self.matrix)
        if self.matrix.config.publish.sign is not None:
            cosign.require_cosign(self.repository)
        self._store = open_store(self.repository)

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
        # Publishers on one machine take turns, so that the second one sees what the first has attached.
        with exclusive(cache_dir() / "locks" / f"publish-{fingerprint(str(self.repository))[:16]}"):
            return self._publish(subject, name)

    def _publish(self, subject: Subject, name: str | None) -> Publication:
        digest, settings = subject.image.digest, self.matrix.config.publish
        # Only the destination's attachments count: anyone can write evidence into a registry of their own.
        ledger = Ledger(attached(self._store, digest))
        assessment = assess(self.matrix, subject, ledger)
        standing = self._with_veto(assessment.standing, subject)
        fields = self._fields(subject, name, ledger, standing.facts.stack)
        refusals, pools = standing.refusals(self.cpu), complete_pools(standing.targets)
        tags = [] if refusals else earned_tags(self.matrix.workspace, settings.tags, fields, digest, pools, self.cpu)
        guard = MoveGuard(self.matrix, self._store, standing, cpu=self.cpu, allow_narrowing=self.allow_narrowing)
        moves = [guard.move(tag) for tag in tags]
        # News about an image that is already out is attached even when it is bad.
        if not self.dry_run and (moves or ledger):
            progress.say(f"Publishing {subject.name}")
            copy_image(subject.image, self._store)
            # Being stale is a fact of the candidate in this folder, and not of the digest.
            of_digest = standing.given(veto=standing.facts.veto, stale=None)
            self._attach(subject.image, replace(assessment, standing=of_digest), ledger, fields, tags)
            for move in moves:
                if move.action in ("create", "move"):
                    self._store.put_manifest(subject.image.manifest_bytes, move.tag.name)
            if (cell := self.matrix.cell_named(subject.name)) and any(move.tag.pool for move in moves):
                # Imported here because it loads the Docker SDK, which most publishing has no use for.
                from builder.shared_system import share_system

                share_system(self.matrix, cell, subject.image, self._store)
        if standing.facts.stale:
            raise CheckFailed(standing.facts.stale)
        run, failures = standing.earning_run(self.cpu), list(standing.history.failures)
        image = self.repository.at(digest)
        return Publication(image, refusals, run, failures, standing.all_targets, moves, standing.remedies)

    def _with_veto(self, standing: Standing, subject: Subject) -> Standing:
        """A scan is slow, so it runs only where its answer could matter. Without matrix.toml, the last one holds."""
        matters = standing.facts.veto or not standing.refusals(self.cpu)
        if not (matters and has_settings(self.matrix)):
            return standing
        answer = veto(self.matrix.workspace, self.matrix.config.publish.veto, subject)
        return standing.given(veto=answer, stale=standing.facts.stale)

    def _fields(self, subject: Subject, name: str | None, ledger: Ledger, stack: Stack | None) -> dict[str, str]:
        # They never come from labels: an image built FROM one of ours inherits those, and must not take its tags.
        if name is None:
            if (cell := self.matrix.cell_named(subject.name)) and has_candidate(self.matrix.workspace, cell):
                return cell_fields(cell)
            if ledger:
                return ledger.fields
            raise InputError("This image is no candidate, so say what its tags should be called: --name NAME")
        versions = {"torch": stack.torch, "cuda": stack.cuda, "nccl": stack.nccl} if stack else {}
        return {"cell": name} | {key: value.partition("+")[0] for key, value in versions.items() if value}

    def _attach(
        self, image: Image, assessment: Assessment, ledger: Ledger, fields: dict[str, str], tags: list[Tag]
    ) -> None:
        signing, pool_tags = self.matrix.config.publish.sign, {tag.name: tag.pool for tag in tags if tag.pool}
        repository = self.repository.location if self.repository.transport == "registry" else fields["cell"]
        attach(self._store, image, SBOM_MEDIA_TYPE, sbom(fields["cell"], image.digest, assessment.audit))
        attach_listing(self._store, image)
        for attestation in new_attestations(assessment, ledger, fields, pool_tags, signed=signing is not None):
            # The plain copy goes last, since a rerun takes it to mean that all of this is done.
            if signing is not None:
                cosign.sign(self.repository.at(image.digest), attestation, signing, self.matrix.workspace.folder)
            statement = attestation.statement(repository, image.digest)
            attach(self._store, image, STATEMENT_MEDIA_TYPE, statement, pinned=True)
