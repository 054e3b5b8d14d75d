"""Candidates: built images that wait for their tags. One file a cell, so that parallel jobs' folders merge."""

from pathlib import Path

from builder.documents import Document
from builder.errors import InputError
from builder.matrix.cells import Cell
from builder.oci.image import Image, copy_image
from builder.oci.manifest import Digest
from builder.oci.reference import Reference
from builder.transports import open_store
from builder.workspace import Workspace


class Candidate(Document):
    cell: str
    digest: Digest
    lock_hash: str
    # The store that holds it: the cache's own, or the staging repository.
    location: str


def save_candidate(workspace: Workspace, candidate: Candidate) -> None:
    candidate.write(_path(workspace, candidate.cell))


def stage_candidate(image: Image, staging: Reference) -> None:
    # The tag lets a lifecycle rule tell candidates apart; they travel by digest.
    copy_image(image, open_store(staging), f"candidate-{image.descriptor.hex[:12]}")


def drop_candidate(workspace: Workspace, cell: Cell) -> None:
    _path(workspace, cell.name).unlink(missing_ok=True)


def has_candidate(workspace: Workspace, cell: Cell) -> bool:
    return _path(workspace, cell.name).exists()


def read_candidate(workspace: Workspace, cell: Cell) -> Candidate:
    if not has_candidate(workspace, cell):
        raise InputError(f"{cell.name} is not built. Run: build-images build --only {cell.name}")
    return Candidate.read(_path(workspace, cell.name))


def _path(workspace: Workspace, cell_name: str) -> Path:
    return workspace.work_folder / "candidates" / f"{cell_name}.json"
