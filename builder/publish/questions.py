"""The questions that `verify` takes, and what counts as a good answer to each."""

from collections.abc import Sequence
from dataclasses import dataclass

from builder.errors import did_you_mean
from builder.judge.outlook import Outlook
from builder.judge.status import why_not_validated
from builder.matrix.model import Matrix
from builder.oci.reference import Reference
from builder.publish.tags import CPU_SUFFIX
from builder.publish.verify import Verification, verify_image, verify_repository
from builder.rules.hardware import Node


@dataclass(frozen=True)
class Answer:
    """What holds for one image: on the pool or the node that was asked about, or else for the tag that names it."""

    verification: Verification
    pool: str | None = None
    outlook: Outlook | None = None

    @property
    def is_validated(self) -> bool | None:
        """This is None unless the question was about a pool."""
        return self.verification.is_validated_for(self.pool) if self.pool else None

    def complaint(self, image: str) -> str | None:
        """Why the answer is no, for the image as the user named it, or None if it is yes."""
        found = self.verification
        if self.outlook:
            return f"{image} would break there: {self.outlook.reason}" if self.outlook.state == "breaks" else None
        tag = found.tags[0] if found.tags else None
        if pool := self.pool or (tag and found.ledger.pool_of_tag(tag)):
            known = {status.pool for status in found.targets}
            if pool not in known:
                return f"{image} is not validated for {pool}. {did_you_mean(pool, known)}"
            return why_not_validated(image, pool, found.targets)
        refusals = found.standing.refusals(cpu=tag.endswith(CPU_SUFFIX) if tag else self._has_only_cpu_runs())
        return "\n  ".join([f"{image} is refused.", *refusals]) if refusals else None

    def _has_only_cpu_runs(self) -> bool:
        history = self.verification.history
        runs = [*history.passes, *history.failures, *(run for run, _ in history.refused)]
        return bool(runs) and all(run.on_cpu for run in runs)


@dataclass(frozen=True)
class Survey:
    """The outlook of each tag in a repository, on one node."""

    outlooks: dict[str, Outlook]
    has_evidence: bool

    def complaint(self, repository: str) -> str | None:
        if not self.has_evidence:
            return f"No tag of {repository} has evidence."
        broken = sum(outlook.state == "breaks" for outlook in self.outlooks.values())
        return f"{broken} of the {len(self.outlooks)} tags of {repository} would break there." if broken else None


def ask(
    matrix: Matrix, reference: Reference, pool: str | None, node: Node | None, cosign_arguments: Sequence[str] = ()
) -> Answer | Survey:
    """A node and a repository without a tag ask about every tag in it."""
    arch = next((it.arch for it in matrix.pools if it.name == pool), None) or (node and node.arch) or "amd64"
    if node is None or reference.tag or reference.digest:
        found = verify_image(matrix, reference, cosign_arguments, arch)
        return Answer(found, pool, found.outlook(node, matrix.tables) if node else None)
    by_tag = verify_repository(matrix, reference, cosign_arguments, arch)
    no_evidence = Outlook("unknown", f"no evidence {'with that signature ' if cosign_arguments else ''}is attached")
    outlooks = {tag: each.outlook(node, matrix.tables) if each else no_evidence for tag, each in by_tag.items()}
    return Survey(outlooks, has_evidence=any(by_tag.values()))
