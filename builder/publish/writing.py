"""Attach statements to a published image, signed where matrix.toml asks for that."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from builder.cache import cache_dir
from builder.evidence.provenance import Provenance
from builder.files import exclusive
from builder.hashing import fingerprint
from builder.matrix.model import Matrix
from builder.oci.image import Image
from builder.oci.reference import Reference
from builder.oci.referrers import attach
from builder.oci.store import Store
from builder.publish import cosign
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, Attestation, statement_about
from builder.publish.slsa import SLSA_PREDICATE_TYPE, slsa_predicate


def taking_turns(repository: Reference) -> AbstractContextManager[object]:
    """Publishers on one machine take turns, so that the second one sees what the first has attached."""
    return exclusive(cache_dir() / "locks" / f"publish-{fingerprint(str(repository))[:16]}")


@dataclass(frozen=True)
class StatementWriter:
    matrix: Matrix
    repository: Reference
    store: Store
    image: Image

    def attach_evidence(self, attestation: Attestation) -> None:
        # The plain copy goes last, since a rerun takes it to mean that all of this is done.
        if attestation.signed:
            arguments = self.matrix.config.publish.sign or ()
            cosign.sign(self.repository.at(self.image.digest), attestation, arguments, self.matrix.workspace.folder)
        self._attach(attestation.statement(self._name(attestation.fields["cell"]), self.image.digest))

    def attach_provenance(self, provenance: Provenance, cell: str) -> None:
        digest, predicate = self.image.digest, slsa_predicate(provenance, cell)
        if (arguments := self.matrix.config.publish.sign) is not None:
            folder = self.matrix.workspace.folder
            cosign.attest(self.repository.at(digest), SLSA_PREDICATE_TYPE, predicate, arguments, folder)
        self._attach(statement_about(self._name(cell), digest, SLSA_PREDICATE_TYPE, predicate))

    def _name(self, cell: str) -> str:
        """A layout's path means nothing on another machine."""
        return self.repository.location if self.repository.transport == "registry" else cell

    def _attach(self, statement: bytes) -> None:
        attach(self.store, self.image, STATEMENT_MEDIA_TYPE, statement, pinned=True)
