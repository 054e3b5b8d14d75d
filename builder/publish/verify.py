"""What a published image was tested on, read from its attachments without pulling a layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from builder import progress
from builder.errors import CheckFailed, InputError
from builder.judge.history import History
from builder.judge.outlook import Outlook, outlook_on
from builder.judge.standing import Standing
from builder.judge.status import TargetStatus, complete_pools
from builder.matrix.model import Matrix
from builder.matrix.policy import policy_of
from builder.oci.layout import is_attachment_tag
from builder.oci.manifest import digest_of
from builder.oci.reference import Reference
from builder.parallel import TRANSFERS, parallel_map
from builder.publish import cosign
from builder.publish.assessment import recorded_standing
from builder.publish.attestation import Attestation, attached
from builder.rules.hardware import Node
from builder.rules.policy import Policy
from builder.rules.tables import Tables
from builder.transports import open_image, open_store


@dataclass(frozen=True)
class Verification:
    image: Reference
    tags: tuple[str, ...]
    signature_checked: bool
    attestation: Attestation
    history: History
    targets: list[TargetStatus]

    def is_validated_for(self, pool: str) -> bool:
        return pool in complete_pools(self.targets)

    def outlook(self, node: Node, tables: Tables) -> Outlook:
        stack, findings = self.attestation.stack, self.attestation.findings
        return outlook_on(node, Standing(str(self.image), stack, findings, self.history, self.targets), tables)


def verify_image(matrix: Matrix, reference: Reference, cosign_arguments: Sequence[str] = ()) -> Verification:
    """With `cosign_arguments`, only signed evidence counts."""
    if reference.transport not in ("registry", "oci"):
        raise InputError(f"{reference} cannot carry evidence. Name the image in its registry or OCI layout.")
    digest = reference.digest or open_image(reference).digest
    tags = (reference.tag,) if reference.tag else ()
    found = _verify(policy_of(matrix), reference.at(digest), tags, cosign_arguments)
    if found is None:
        open_image(reference)
        raise CheckFailed(f"{reference} has no evidence attached: build-images did not publish it.")
    return found


def verify_repository(
    matrix: Matrix, repository: Reference, cosign_arguments: Sequence[str] = ()
) -> dict[str, Verification | None]:
    """Every tag, with None for those that have no acceptable evidence."""
    store, policy = open_store(repository), policy_of(matrix)
    tags = [tag for tag in store.tags() if not is_attachment_tag(tag)]
    if not tags:
        raise InputError(f"{repository} has no tags.")
    by_digest: dict[str, list[str]] = {}
    for tag, content in zip(tags, parallel_map(store.get_manifest, tags, TRANSFERS), strict=True):
        if content:
            by_digest.setdefault(digest_of(content), []).append(tag)

    def verify(digest: str) -> Verification | None:
        try:
            return _verify(policy, repository.at(digest), tuple(by_digest[digest]), cosign_arguments)
        except (CheckFailed, InputError) as error:
            progress.warn(str(error))
            return None

    found = dict(zip(by_digest, parallel_map(verify, by_digest, TRANSFERS), strict=True))
    return dict(sorted((tag, found[digest]) for digest, names in by_digest.items() for tag in names))


def _verify(
    policy: Policy, image: Reference, tags: tuple[str, ...], cosign_arguments: Sequence[str]
) -> Verification | None:
    digest = str(image.digest)
    attestations = (
        cosign.signed_attestations(image, cosign_arguments) if cosign_arguments else attached(open_store(image), digest)
    )
    if not attestations:
        return None
    standing = recorded_standing(policy, str(image), digest, attestations)
    return Verification(image, tags, bool(cosign_arguments), attestations[-1], standing.history, standing.all_targets)
