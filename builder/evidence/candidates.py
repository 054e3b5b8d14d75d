"""Candidates: built images that wait for their tags. One file a cell, so that parallel jobs' folders merge."""

from pathlib import Path

from builder.documents import Document
from builder.errors import InputError
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.oci.image import Image, copy_image
from builder.oci.manifest import Digest
from builder.oci.reference import Reference
from builder.transports import open_store


class Candidate(Document):
    cell: str
    digest: Digest
    lock_hash: str
    # The store that holds it: the cache's own, or the staging repository.
    location: str


def save_candidate(matrix: Matrix, candidate: Candidate) -> None:
    candidate.write(_path(matrix, candidate.cell))


def stage_candidate(image: Image, staging: Reference) -> None:
    # The tag lets a lifecycle rule tell candidates apart; they travel by digest.
    copy_image(image, open_store(staging), f"candidate-{image.descriptor.hex[:12]}")


def drop_candidate(matrix: Matrix, cell: Cell) -> None:
    _path(matrix, cell.name).unlink(missing_ok=True)


def has_candidate(matrix: Matrix, cell: Cell) -> bool:
    return _path(matrix, cell.name).exists()


def read_candidate(matrix: Matrix, cell: Cell) -> Candidate:
    if not has_candidate(matrix, cell):
        raise InputError(f"{cell.name} is not built. Run: build-images build --only {cell.name}")
    return Candidate.read(_path(matrix, cell.name))


def _path(matrix: Matrix, cell_name: str) -> Path:
    return matrix.workspace.work_folder / "candidates" / f"{cell_name}.json"
