"""The questions that `verify` takes, and what counts as a good answer to each."""

from collections.abc import Sequence
from dataclasses import dataclass

from builder.errors import did_you_mean
from builder.judge.outlook import Outlook
from builder.matrix.model import Matrix
from builder.oci.reference import Reference
from builder.publish.verify import Verification, verify_image, verify_repository
from builder.rules.hardware import Node


@dataclass(frozen=True)
class Answer:
    """What holds for one image: on the pool or the node that was asked about, or else anywhere."""

    verification: Verification
    pool: str | None = None
    outlook: Outlook | None = None

    @property
    def is_validated(self) -> bool | None:
        """This is None unless the question was about a pool."""
        return self.verification.is_validated_for(self.pool) if self.pool else None

    @property
    def is_success(self) -> bool:
        if self.pool:
            return bool(self.is_validated)
        return self.outlook.state != "breaks" if self.outlook else bool(self.verification.history.passes)

    def complaint(self, image: str) -> str | None:
        """The sentence for a pool that the image, as the user named it, is not validated for."""
        if not self.pool or self.is_validated:
            return None
        known = {status.pool for status in self.verification.targets}
        advice = "" if self.pool in known else f" {did_you_mean(self.pool, known)}"
        return f"{image} is not validated for {self.pool}.{advice}"


@dataclass(frozen=True)
class Survey:
    """The outlook of each tag in a repository, on one node."""

    outlooks: dict[str, Outlook]
    has_evidence: bool

    @property
    def is_success(self) -> bool:
        return self.has_evidence and all(outlook.state != "breaks" for outlook in self.outlooks.values())


def ask(
    matrix: Matrix, reference: Reference, pool: str | None, node: Node | None, cosign_arguments: Sequence[str] = ()
) -> Answer | Survey:
    """A node and a repository without a tag ask about every tag in it."""
    if node is None or reference.tag or reference.digest:
        found = verify_image(matrix, reference, cosign_arguments)
        return Answer(found, pool, found.outlook(node, matrix.tables) if node else None)
    by_tag = verify_repository(matrix, reference, cosign_arguments)
    no_evidence = Outlook("unknown", f"no evidence {'with that signature ' if cosign_arguments else ''}is attached")
    outlooks = {tag: each.outlook(node, matrix.tables) if each else no_evidence for tag, each in by_tag.items()}
    return Survey(outlooks, has_evidence=any(by_tag.values()))
