"""Read layers of any compression, and write gzip layers."""

import gzip
import hashlib
import io
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import zstandard
from zlib_ng import gzip_ng, zlib_ng

from builder.files import CHUNK_SIZE, as_stream
from builder.oci.deflate import gzip_in_parallel
from builder.oci.image import Layer
from builder.oci.layout import Layout
from builder.oci.manifest import GZIP_LAYER, PLAIN_LAYER, ZSTD_LAYER, DamagedBlob, Descriptor
from builder.oci.store import BlobSource

Gzip = Callable[[Iterable[bytes]], Iterable[bytes]]

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
# Not zero, because zip, and so `pip wheel`, cannot store a date before 1980.
FILE_TIME = 946684800

# PAX and GNU headers that carry long names, and that tarfile reads into memory.
_EXTENDED_HEADERS = (b"x", b"X", b"g", b"L", b"K")
_HEADER_ERRORS: tuple[Any, ...] = (
    tarfile.InvalidHeaderError,  # type: ignore[attr-defined]
    tarfile.TruncatedHeaderError,  # type: ignore[attr-defined]
    ValueError,
    RecursionError,
)
_DECOMPRESSION_ERRORS: tuple[Any, ...] = (EOFError, gzip.BadGzipFile, zlib_ng.error, zstandard.ZstdError)


def sniff_media_type(start: bytes) -> str:
    if start.startswith(b"\x1f\x8b"):
        return GZIP_LAYER
    return ZSTD_LAYER if start.startswith(b"\x28\xb5\x2f\xfd") else PLAIN_LAYER


def read_tar(source: BlobSource, blob: Descriptor) -> Iterator[bytes]:
    """The layer's tar bytes in chunks. Read to the end: that is where the digest is checked."""
    packed = as_stream(source.read(blob))
    try:
        unpacked = _decompressor(packed)
        while chunk := unpacked.read(CHUNK_SIZE):
            yield chunk
    except _DECOMPRESSION_ERRORS as error:
        # A wrong digest is the better explanation, and reading on finds it.
        while packed.read(CHUNK_SIZE):
            pass
        raise DamagedBlob(f"Layer {blob.digest} in {source} cannot be decompressed: {error}") from None


def _decompressor(packed: io.BufferedReader) -> IO[bytes] | io.BufferedIOBase:
    # Media types lie often enough that engines go by the first bytes too.
    media_type = sniff_media_type(packed.peek(4))
    if media_type == GZIP_LAYER:
        return gzip_ng.GzipNGFile(fileobj=packed)  # type: ignore[no-untyped-call]
    if media_type == ZSTD_LAYER:
        return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
    return packed


def write_layer(store: Layout, tar: Iterable[bytes], compress: Gzip = gzip_in_parallel) -> Layer:
    diff_id = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in tar:
            diff_id.update(chunk)
            yield chunk

    blob = store.add_blob(compress(hashed()), GZIP_LAYER)
    return Layer(blob, f"sha256:{diff_id.hexdigest()}")


def tar_header(path: str, *, size: int = 0, mode: int = 0o644, kind: bytes = tarfile.REGTYPE) -> bytes:
    """A header that depends on nothing but its arguments."""
    member = tarfile.TarInfo(path.lstrip("/"))
    member.size, member.mode, member.type, member.mtime = size, mode, kind, FILE_TIME
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def tar_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def tar_file(path: str, content: bytes, mode: int = 0o644) -> bytes:
    return tar_header(path, size=len(content), mode=mode) + content + tar_padding(len(content))


def tar_member(member: tarfile.TarInfo, content: IO[bytes] | None) -> Iterator[bytes]:
    """An existing member, written out again."""
    yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    if content:
        while chunk := content.read(CHUNK_SIZE):
            yield chunk
        yield tar_padding(member.size)


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive, and believes any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_CheckedHeader":
        try:
            return super().fromtarfile(archive)
        except _HEADER_ERRORS as error:
            raise tarfile.ReadError(f"no valid header at byte {archive.offset} ({error})") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENDED_HEADERS and self.size > CHUNK_SIZE):
            raise tarfile.ReadError(f"the header at byte {archive.offset} claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def tar_members(tar: Iterable[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member of a streamed tar with, for a regular file, its content until the next is taken."""
    stream = as_stream(tar)
    try:
        if stream.peek(1):
            with tarfile.open(
                fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=_CheckedHeader, encoding="utf-8"
            ) as archive:
                for member in archive:
                    # tarfile remembers every member, which a stream has no use for.
                    archive.members.clear()  # type: ignore[attr-defined]
                    yield member, archive.extractfile(member) if member.isreg() else None
    except tarfile.TarError as error:
        raise DamagedBlob(f"A layer is not a valid tar archive: {error}") from None
    while stream.read(CHUNK_SIZE):
        pass
