"""Candidates: built images that wait for their tags. One file a cell, so that parallel jobs' folders merge."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from builder.cache import cache_dir
from builder.documents import Document
from builder.errors import InputError
from builder.evidence.provenance import Provenance
from builder.files import write_atomically
from builder.hashing import fingerprint
from builder.matrix.cells import Cell
from builder.oci.image import Image, copy_image
from builder.oci.manifest import Digest
from builder.oci.reference import Reference
from builder.transports import open_store
from builder.workspace import Workspace


class Candidate(Document):
    OMITTED_WHEN_EMPTY = ("recipe", "provenance")

    cell: str
    digest: Digest
    lock_hash: str
    # The store that holds it: the cache's own, or the staging repository.
    location: str
    # This has a hash for each setting that it was built from. Release 0.1.0 stored none.
    recipe: dict[str, str] = {}
    provenance: Provenance | None = None


def begin_build(workspace: Workspace, cell: Cell) -> None:
    """The earlier candidate stays until a new one replaces it. Meanwhile a mark says that it is not this build's."""
    if has_candidate(workspace, cell):
        write_atomically(_mark(workspace, cell.name), "")


def save_candidate(workspace: Workspace, candidate: Candidate) -> None:
    write_atomically(_projects() / fingerprint(str(workspace.path.resolve())), os.fsencode(workspace.path.resolve()))
    candidate.write(_path(workspace, candidate.cell))
    _mark(workspace, candidate.cell).unlink(missing_ok=True)


def last_build_is_unfinished(workspace: Workspace, cell: Cell) -> bool:
    return _mark(workspace, cell.name).exists()


def known_workspaces() -> list[Workspace]:
    """The projects that have built with this cache."""
    return [Workspace(Path(os.fsdecode(path.read_bytes()))) for path in sorted(_projects().glob("[0-9a-f]*"))]


def candidate_files(workspace: Workspace) -> list[Path]:
    return sorted(_path(workspace, "*").parent.glob("*.json"))


def provenance_of(workspace: Workspace, cells: Iterable[Cell], digest: str) -> Provenance | None:
    """It is known for a candidate, whether that is named by its cell or by its digest."""
    for cell in cells:
        # Another cell's candidate may be missing or damaged, which is no concern of this one.
        with suppress(InputError):
            if (candidate := read_candidate(workspace, cell)).digest == digest:
                return candidate.provenance
    return None


def stage_candidate(image: Image, staging: Reference) -> None:
    # The tag lets a lifecycle rule tell candidates apart; they travel by digest.
    copy_image(image, open_store(staging), f"candidate-{image.descriptor.hex[:12]}")


def has_candidate(workspace: Workspace, cell: Cell) -> bool:
    return _path(workspace, cell.name).exists()


def read_candidate(workspace: Workspace, cell: Cell) -> Candidate:
    if not has_candidate(workspace, cell):
        raise InputError(f"{cell.name} is not built. Run: build-images build --only {cell.name}")
    return Candidate.read(_path(workspace, cell.name))


def _path(workspace: Workspace, cell_name: str) -> Path:
    return workspace.work_folder / "candidates" / f"{cell_name}.json"


def _mark(workspace: Workspace, cell_name: str) -> Path:
    return _path(workspace, cell_name).with_suffix(".building")


def _projects() -> Path:
    return cache_dir() / "projects"
