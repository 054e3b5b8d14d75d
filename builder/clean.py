"""Trim the cache, least recently used first, and spare what a running command uses."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from builder import progress
from builder.cache import cache_dir, oldest_running_start
from builder.engine.docker.private import discard_private_images, private_home
from builder.engine.protocol import Engine
from builder.files import PARTIAL_PREFIX

# Named, so that a cache pointed at some other folder by mistake costs none of its files.
_TRIMMED = ("downloads", "memos", "saved", "store/blobs")


@dataclass(frozen=True)
class Trimmed:
    freed: int
    remaining: int


@dataclass(frozen=True, order=True)
class _Entry:
    used: float
    size: int
    path: Path


def trim_cache(max_bytes: int) -> Trimmed:
    entries = sorted(_entries())
    total = remaining = sum(entry.size for entry in entries)
    for entry in entries:
        is_leftover = entry.path.name.startswith(PARTIAL_PREFIX)
        if (is_leftover or remaining > max_bytes) and _remove(entry.path):
            remaining -= entry.size
    return Trimmed(total - remaining, remaining)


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
    if engine_files := list(_files_in(private_home() / "data")):
        yield _Entry(max(engine_files).used, sum(entry.size for entry in engine_files), private_home())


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


def _remove(path: Path) -> bool:
    if path == private_home():
        return discard_private_images()
    with suppress(FileNotFoundError):
        # Both are read anew for each file, because a build can start while this runs.
        if oldest_running_start() <= path.stat().st_mtime:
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
