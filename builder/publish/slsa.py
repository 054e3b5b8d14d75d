"""An image's provenance in the form of SLSA 1, for other tools. Ours read the copy in the evidence."""

from datetime import timezone

from builder.documents import Json
from builder.evidence.provenance import Provenance

SLSA_PREDICATE_TYPE = "https://slsa.dev/provenance/v1"


def slsa_predicate(provenance: Provenance, cell: str) -> Json:
    source = _known(
        name="source",
        uri=provenance.repository and f"git+{provenance.repository}",
        digest={"gitCommit": provenance.commit},
        annotations={"clean": provenance.is_clean},
    )
    started = f"{provenance.built.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    return {
        "buildDefinition": {
            "buildType": "urn:build-images:build:v1",
            "externalParameters": _known(repository=provenance.repository, matrix=provenance.matrix, cell=cell),
            "resolvedDependencies": [source] if provenance.commit else [],
        },
        "runDetails": {
            "builder": {"id": "urn:build-images:builder", "version": {"build-images": provenance.builder}},
            "metadata": _known(invocationId=provenance.run, startedOn=started),
        },
    }


def _known(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
