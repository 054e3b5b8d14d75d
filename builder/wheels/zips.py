"""Zip archives, whose members can be read in their compressed form."""

import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from builder.errors import InputError
from builder.files import CHUNK_SIZE

MAX_MEMBERS = 500_000
MAX_UNPACKED_BYTES = 64 << 30

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x1
# bz2 reports bad data as an OSError, and zipfile reports encryption as a RuntimeError.
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


class BadWheel(InputError):
    pass


class ZipArchive:
    """Safe to read from several threads."""

    def __init__(self, path: Path, label: str = "", content: IO[bytes] | None = None) -> None:
        """With `content`, the path only names the archive, and its members cannot be spliced."""
        self.path, self.label = path, label or path.name
        try:
            self._zip = zipfile.ZipFile(content or path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise self.damaged(str(error)) from None
        entries = self._zip.infolist()
        if len(entries) > MAX_MEMBERS or sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
            raise BadWheel(f"{self.label} is over the limit of {MAX_MEMBERS} files or 64 GiB unpacked.")
        self.members = {entry.filename: Member(self, entry) for entry in entries if not entry.is_dir()}

    def damaged(self, cause: str) -> BadWheel:
        return BadWheel(f"{self.label} is not a valid wheel: {cause}.")

    def open(self, entry: zipfile.ZipInfo) -> IO[bytes]:
        return self._zip.open(entry)

    def read_at(self, offset: int, size: int) -> bytes:
        assert self._zip.fp is not None
        content = os.pread(self._zip.fp.fileno(), size, offset) if offset >= 0 else b""
        if len(content) != size:
            raise self.damaged("it ends early")
        return content


@dataclass(frozen=True, slots=True)
class Member:
    archive: ZipArchive
    entry: zipfile.ZipInfo

    @property
    def is_spliceable(self) -> bool:
        entry = self.entry
        # Some tools write no deflate data at all for an empty file.
        return entry.compress_type == zipfile.ZIP_DEFLATED and entry.file_size > 0 and not entry.flag_bits & _ENCRYPTED

    def damaged(self, cause: str) -> BadWheel:
        return self.archive.damaged(f"{self.entry.filename}: {cause}")

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        size = 0
        try:
            with self.archive.open(self.entry) as file:
                while chunk := file.read(CHUNK_SIZE):
                    size += len(chunk)
                    yield chunk
        except _READ_ERRORS as error:
            raise self.damaged(str(error)) from None
        if size != self.entry.file_size:
            raise self.damaged("its size is not what the archive says")

    def compressed_chunks(self) -> Iterator[bytes]:
        offset = self.entry.header_offset
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(self.archive.read_at(offset, _LOCAL_HEADER.size))
        name = self.archive.read_at(offset + _LOCAL_HEADER.size, name_size)
        if magic != b"PK\x03\x04" or self.entry.orig_filename not in (
            name.decode("utf-8", "replace"),
            name.decode("cp437"),
        ):
            raise self.damaged("its header does not match the archive's directory")
        start = offset + _LOCAL_HEADER.size + name_size + extra_size
        end = start + self.entry.compress_size
        for position in range(start, end, CHUNK_SIZE):
            yield self.archive.read_at(position, min(CHUNK_SIZE, end - position))
