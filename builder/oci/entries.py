"""The members of a layer as plain data, within limits that no real image comes near."""

import tarfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Literal, NamedTuple

from builder.errors import InputError
from builder.oci.layer import read_tar, tar_members
from builder.oci.manifest import DamagedBlob, Descriptor
from builder.oci.store import BlobSource
from builder.progress import human_size

MAX_FILES = 1_000_000
MAX_UNPACKED_BYTES = 200 * 10**9
MAX_PATH_LENGTH = 4096

Kind = Literal["file", "folder", "symlink", "hardlink", "device"]


class TarEntry(NamedTuple):
    # Absolute and normalised.
    path: str
    kind: Kind
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    size: int = 0
    # What a symbolic link says, or the absolute path that a hard link shares its content with.
    target: str = ""


class TarMember(NamedTuple):
    entry: TarEntry
    header: tarfile.TarInfo
    # For a file, and only until the next member is taken.
    content: IO[bytes] | None


class RefusedArchive(InputError):
    """Members that are over a limit, or that would leave the folder they are unpacked in."""


@contextmanager
def open_layer(
    source: BlobSource, blob: Descriptor, tar: Iterable[bytes] | None = None
) -> Iterator[Iterator[TarMember]]:
    """The members in order. Take them all: the digest is checked after the last.

    `tar` is the blob's content, from a caller that reads it in its own way.
    """
    try:
        yield checked_members(tar or read_tar(source, blob))
    except (tarfile.TarError, DamagedBlob, RefusedArchive) as error:
        if blob.digest in str(error):
            raise
        if not isinstance(error, RefusedArchive):
            # A wrong digest is the better explanation.
            deque(source.read(blob), maxlen=0)
        problem = str(error).removeprefix("A layer is ").rstrip(".")
        raise DamagedBlob(f"Layer {blob.digest} in {source} is refused: {problem}.") from None


def checked_members(tar: Iterable[bytes]) -> Iterator[TarMember]:
    claimed = 0
    for count, (header, content) in enumerate(tar_members(_within_size(tar)), 1):
        if count > MAX_FILES:
            raise RefusedArchive(f"it has more than {MAX_FILES} files")
        if header.size < 0:
            raise RefusedArchive(f"{header.name} claims a negative size")
        claimed += header.size
        _check_size(claimed)
        yield TarMember(_entry(header), header, content)


def _within_size(tar: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in tar:
        size += len(chunk)
        _check_size(size)
        yield chunk


def _check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise RefusedArchive(f"it unpacks to more than {human_size(MAX_UNPACKED_BYTES)}")


def _entry(header: tarfile.TarInfo) -> TarEntry:
    if max(len(header.name), len(header.linkname)) > MAX_PATH_LENGTH:
        raise RefusedArchive(f"{header.name[:80]} has a path or link of over {MAX_PATH_LENGTH} characters")
    kind: Kind = "file" if header.isreg() else "folder" if header.isdir() else "device"
    target = ""
    if header.issym():
        kind, target = "symlink", header.linkname
    elif header.islnk():
        kind, target = "hardlink", _absolute(header.linkname)
    return TarEntry(_absolute(header.name), kind, header.mode, header.uid, header.gid, header.size, target)


def _absolute(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise RefusedArchive(f"the path {name} contains '..'")
    return "/" + "/".join(parts)
