"""The evidence in the work folder. Each run is a file of its own, so that the folders of parallel jobs merge."""

from pathlib import Path

from builder.evidence.record import Evidence
from builder.oci.manifest import hex_of
from builder.workspace import Workspace


def evidence_path(workspace: Workspace, evidence: Evidence) -> Path:
    return workspace.work_folder / "evidence" / f"{hex_of(evidence.digest)[:12]}-{evidence.id}.json"


def local_evidence(workspace: Workspace, digest: str) -> list[Evidence]:
    paths = sorted((workspace.work_folder / "evidence").glob(f"{hex_of(digest)[:12]}-*.json"))
    return [evidence for evidence in map(Evidence.read, paths) if evidence.digest == digest]
