"""The evidence in the work folder. Each run is a file of its own, so that the folders of parallel jobs merge."""

from collections.abc import Callable, Sequence
from pathlib import Path

from builder import progress
from builder.documents import Document
from builder.errors import InputError
from builder.evidence.record import Evidence
from builder.oci.manifest import hex_of
from builder.workspace import Workspace


class AttachedRuns(Document):
    """The latest runs that were attached to a digest when a test last looked."""

    ids: tuple[str, ...]


def evidence_path(workspace: Workspace, evidence: Evidence) -> Path:
    return _folder(workspace) / f"{_prefix(evidence.digest)}-{evidence.id}.json"


def local_evidence(workspace: Workspace, digest: str) -> list[Evidence]:
    paths = sorted(_folder(workspace).glob(f"{_prefix(digest)}-*.json"))
    return [evidence for evidence in map(Evidence.read, paths) if evidence.digest == digest]


def digests_with_evidence(workspace: Workspace) -> Callable[[str], bool]:
    """A test for many digests, which lists the folder once."""
    prefixes = {path.name.partition("-")[0] for path in _folder(workspace).glob("*.json")}
    return lambda digest: _prefix(digest) in prefixes


def tested_digests(workspace: Workspace) -> list[str]:
    """A file's name has only the start of its digest, so one file of each image is read."""
    by_prefix = {path.name.partition("-")[0]: path for path in sorted(_folder(workspace).glob("*-*.json"))}
    return [Evidence.read(path).digest for path in by_prefix.values()]


def note_attached_runs(workspace: Workspace, digest: str, runs: Sequence[Evidence]) -> None:
    """Only a failure needs the note, since a run that is attached later is otherwise taken to be later."""
    if not all(run.passed for run in runs):
        AttachedRuns(ids=_latest(runs)).write(_note_path(workspace, digest))


def runs_to_follow(workspace: Workspace, digest: str, *, passed: bool) -> tuple[str, ...]:
    """The ids for a new run's `follows`. Among passes alone the order decides nothing, so it is left out."""
    note = _note_path(workspace, digest)
    try:
        local, attached = local_evidence(workspace, digest), AttachedRuns.read(note).ids if note.exists() else ()
    except InputError as error:
        progress.warn(f"{error} So only its date will order this run.")
        return ()
    if passed and not attached and all(run.passed for run in local):
        return ()
    return _latest(local, attached)


def _latest(runs: Sequence[Evidence], others: Sequence[str] = ()) -> tuple[str, ...]:
    """Those that no other run follows, which between them lead to all the rest."""
    return tuple(sorted({*others, *(run.id for run in runs)} - {name for run in runs for name in run.follows}))


def _folder(workspace: Workspace) -> Path:
    return workspace.work_folder / "evidence"


def _note_path(workspace: Workspace, digest: str) -> Path:
    return workspace.work_folder / "attached" / f"{hex_of(digest)}.json"


def _prefix(digest: str) -> str:
    return hex_of(digest)[:12]
