"""Trim the cache, least recently used first, and spare candidates and what a running command uses."""

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from builder import progress
from builder.cache import CachedFolder, cache_dir, cached_folders, oldest_running_start
from builder.engine.docker.private import discard_private_images, private_home
from builder.engine.protocol import Engine
from builder.engine.sandbox.merging import roots_home
from builder.errors import BuildImagesError
from builder.evidence.candidates import Candidate, candidate_files, known_workspaces
from builder.files import PARTIAL_PREFIX
from builder.oci.image import find_image
from builder.oci.layout import Layout, LocalStore
from builder.oci.reference import parse_reference
from builder.oci.unpacked import unpacked_home
from builder.workspace import Workspace

# Named, so that a cache pointed at some other folder by mistake costs none of its files.
_TRIMMED = ("downloads", "memos", "saved", "store/blobs")


@dataclass(frozen=True)
class Trimmed:
    freed: int
    remaining: int
    # So many of the remaining bytes belong to candidates, which these projects have.
    in_candidates: int = 0
    projects: tuple[Path, ...] = ()
    # So many of the remaining bytes are the sandbox's unpacked layers.
    unpacked: int = 0


@dataclass(frozen=True, order=True)
class _Entry:
    used: float
    size: int
    path: Path


def trim_cache(max_bytes: int, workspaces: Sequence[Workspace] = ()) -> Trimmed:
    """The candidates of these projects stay, like those of every project that was built with this cache."""
    # A build that ends while this runs has a candidate that the next lines do not see.
    spared_since = min(oldest_running_start(), time.time())
    held = {each.folder.resolve(): set(_candidates_blobs(each)) for each in (*known_workspaces(), *workspaces)}
    spared = set().union(*held.values())
    entries = sorted(_entries())
    total = remaining = sum(entry.size for entry in entries)
    for entry in (entry for entry in entries if entry.path not in spared):
        is_leftover = entry.path.name.startswith(PARTIAL_PREFIX)
        if (is_leftover or remaining > max_bytes) and _remove(entry.path, spared_since):
            remaining -= entry.size
    if any(entry.path.parent == unpacked_home() and not entry.path.exists() for entry in entries):
        # A layer's files leave the disk only with the last root that links to them.
        roots = [entry for entry in entries if entry.path.parent == roots_home() and entry.path.exists()]
        remaining -= sum(root.size for root in roots if _remove(root.path, spared_since))
    in_candidates = sum(entry.size for entry in entries if entry.path in spared)
    unpacked = sum(entry.size for entry in entries if entry.path.parent == unpacked_home() and entry.path.exists())
    projects = tuple(folder for folder in held if held[folder])
    return Trimmed(total - remaining, remaining, in_candidates, projects, unpacked)


def _candidates_blobs(workspace: Workspace) -> Iterator[Path]:
    # Unlike the local store, a plain layout does not mark what it reads as used.
    store = Layout(LocalStore().root)
    for path in candidate_files(workspace):
        try:
            candidate = Candidate.read(path)
            # One that was staged needs nothing from here.
            is_elsewhere = Path(parse_reference(candidate.location).location) != store.root
            image = None if is_elsewhere else find_image(store, candidate.digest, "")
            blobs = (image.descriptor, image.manifest.config, *image.manifest.layers) if image else ()
        except (BuildImagesError, OSError) as error:
            progress.warn(f"The layers of {path} are not spared, because it cannot be read. {error}")
            continue
        yield from (store.path_of(blob.digest) for blob in blobs)


def remove_from_engine(engine: Engine) -> int:
    """Drop our names for the images that tests loaded, and containers that killed runs left. Returns how many."""
    if oldest_running_start() < math.inf:
        progress.warn("Another command is running and may be about to use them, so Docker's images stay.")
        return 0
    return engine.prune()


def _entries() -> Iterator[_Entry]:
    for name in _TRIMMED:
        yield from (entry for entry in _files_in(cache_dir() / name) if entry.path.suffix != ".lock")
    for folder in (cache_dir(), cache_dir() / "store"):
        yield from _leftovers_in(folder)
    yield from _sandbox_folders()
    if engine_files := list(_files_in(private_home() / "data")):
        yield _Entry(max(engine_files).used, sum(entry.size for entry in engine_files), private_home())


def _sandbox_folders() -> Iterator[_Entry]:
    for layer in cached_folders(unpacked_home()):
        with suppress(FileNotFoundError):
            yield _Entry(layer.path.stat().st_mtime, sum(entry.size for entry in _files_in(layer.path)), layer.path)
    for root in cached_folders(roots_home()):
        # Its files are its layers' own, so only its folders take room.
        with suppress(FileNotFoundError):
            size = sum(Path(parent).stat().st_size for parent, _, _ in os.walk(root.path))
            yield _Entry(root.path.stat().st_mtime, size, root.path)


def _leftovers_in(folder: Path) -> Iterator[_Entry]:
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(FileNotFoundError):
            status = path.lstat()
            size = sum(entry.size for entry in _files_in(path)) if path.is_dir() else status.st_size
            yield _Entry(status.st_mtime, size, path)


def _files_in(folder: Path) -> Iterator[_Entry]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = Path(parent, name).lstat()
                yield _Entry(status.st_mtime, status.st_size, Path(parent, name))


def _remove(path: Path, spared_since: float) -> bool:
    if path == private_home():
        return discard_private_images()
    if path.parent in (unpacked_home(), roots_home()):
        return CachedFolder(path).discard_unless_used_since(lambda: min(spared_since, oldest_running_start()))
    with suppress(FileNotFoundError):
        # Both are read anew for each file, because a build can start while this runs.
        if min(spared_since, oldest_running_start()) <= path.stat().st_mtime:
            return False
        if path.is_dir():
            _remove_folder(path)
        else:
            path.unlink()
    if path.parent.parent.name == "downloads":
        with suppress(OSError):
            path.parent.rmdir()
    return not path.exists()


def _remove_folder(folder: Path) -> None:
    # An image that was being unpacked has folders that even their owner cannot write to.
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            if not inner.is_symlink():
                with suppress(OSError):
                    inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
