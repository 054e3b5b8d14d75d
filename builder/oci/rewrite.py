"""Change files in an image: inside the layer that holds them, or with a small layer on top."""

import hashlib
import io
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from builder import __version__
from builder.oci.entries import TarEntry, open_layer
from builder.oci.filesystem import WHITEOUT, FileSystem
from builder.oci.image import Layer
from builder.oci.layer import END_OF_ARCHIVE, FILE_TIME, tar_member, write_layer
from builder.oci.layer_memo import LayerMemo
from builder.oci.layout import LocalStore
from builder.oci.store import BlobSource


@dataclass(frozen=True)
class Removed:
    pass


@dataclass(frozen=True)
class Relinked:
    target: str


# Bytes are a file's new content.
Edit = Removed | Relinked | bytes


def rewrite_layer(source: BlobSource, layer: Layer, entries: Sequence[TarEntry], changes: Mapping[str, Edit]) -> Layer:
    """The layer with `changes` made. All else keeps its order, owner, mode, time and attributes."""
    described = {
        path: hashlib.sha256(change).hexdigest() if isinstance(change, bytes) else repr(change)
        for path, change in changes.items()
    }
    memo = LayerMemo("rewritten-layers", layer.blob.digest, described, __version__)
    return memo.get_or_make(lambda: write_layer(LocalStore(), _rewritten(source, layer, entries, changes)))


def patch_layer(files: FileSystem[Any], changes: Mapping[str, Edit]) -> Layer:
    """A layer that makes `changes` when it is laid over `files`."""
    # Without its own entry, a folder would lose its owner and mode.
    folders = {folder for path in changes for folder in _ancestors(path)}
    tar = bytearray()
    for path in sorted({*folders, *changes}):
        if any(changes.get(folder) == Removed() for folder in _ancestors(path)):
            continue
        header, content = tarfile.TarInfo(path[1:]), None
        header.mtime = FILE_TIME
        if (change := changes.get(path)) == Removed():
            header.name = posixpath.join(posixpath.dirname(header.name), WHITEOUT + posixpath.basename(path))
        elif inode := files.find(path, follow=False):
            header.mode, header.uid, header.gid = inode.entry.mode, inode.entry.uid, inode.entry.gid
            header.type = tarfile.DIRTYPE
            content = _apply(change, header) if change is not None else None
        tar += b"".join(tar_member(header, content))
    return write_layer(LocalStore(), [bytes(tar), END_OF_ARCHIVE])


def _rewritten(
    source: BlobSource, layer: Layer, entries: Sequence[TarEntry], changes: Mapping[str, Edit]
) -> Iterator[bytes]:
    # When a removed file has a hard link that stays, the first such link takes over its content.
    heirs = {
        entry.target: entry.path
        for entry in reversed(entries)
        if entry.kind == "hardlink" and changes.get(entry.target) == Removed() and entry.path not in changes
    }
    inherited: set[str] = set()
    with open_layer(source, layer.blob) as members:
        for entry, header, content in members:
            change = changes.get(entry.path)
            if entry.path in heirs:
                header.name = heirs[entry.path][1:]
                header.pax_headers = _without(header.pax_headers, "path")
                inherited.add(heirs[entry.path])
            elif change == Removed() or entry.path in inherited:
                continue
            elif change is not None:
                content = _apply(change, header)
            elif entry.kind == "hardlink" and heirs.get(entry.target) in inherited:
                header.linkname = heirs[entry.target][1:]
                header.pax_headers = _without(header.pax_headers, "linkpath")
            if header.issparse():
                # tarfile reads the holes as zeros, and cannot write them.
                header.type, header.pax_headers = tarfile.REGTYPE, _without(header.pax_headers, "GNU.sparse")
            yield from tar_member(header, content)
    yield END_OF_ARCHIVE


def _apply(change: Edit, header: tarfile.TarInfo) -> io.BytesIO | None:
    header.pax_headers = _without(header.pax_headers, "size", "linkpath")
    if isinstance(change, bytes):
        header.type, header.linkname, header.size = tarfile.REGTYPE, "", len(change)
        return io.BytesIO(change)
    if isinstance(change, Relinked):
        header.type, header.linkname, header.size = tarfile.SYMTYPE, change.target, 0
    return None


def _without(pax_headers: Mapping[str, str], *prefixes: str) -> dict[str, str]:
    return {key: value for key, value in pax_headers.items() if not key.startswith(prefixes)}


def _ancestors(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)) != "/":
        yield path
