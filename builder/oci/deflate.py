"""One gzip stream from several cores. Its bytes depend on neither their number nor how the input arrives."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from zlib_ng import zlib_ng

from builder.files import as_stream
from builder.parallel import cores, thread_pool

# It names no file, time or system, so that it is the same everywhere.
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_EMPTY_FINAL_BLOCK = b"\x03\0"
_BLOCK_BYTES = 1 << 20
_HISTORY_BYTES = 32 << 10
# The one thread that reads and hashes the input cannot keep more than these busy.
_MAX_WORKERS = 8


def gzip_in_parallel(chunks: Iterable[bytes], level: int = 6) -> Iterator[bytes]:
    stream, workers = as_stream(chunks), min(cores(), _MAX_WORKERS)
    history, checksum, size = b"", 0, 0
    pending: deque[Future[bytes]] = deque()
    yield GZIP_HEADER
    with thread_pool(workers) as pool:
        while block := stream.read(_BLOCK_BYTES):
            pending.append(pool.submit(_deflated, block, history, level))
            history, checksum, size = block[-_HISTORY_BYTES:], zlib_ng.crc32(block, checksum), size + len(block)
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    yield _EMPTY_FINAL_BLOCK + struct.pack("<II", checksum, size % 2**32)


def gzip_in_one_pass(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Evidence and locks name images by digests of these bytes, so they must stay as they are."""
    compressor = zlib_ng.compressobj(6, wbits=16 + zlib_ng.MAX_WBITS)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def _deflated(block: bytes, history: bytes, level: int) -> bytes:
    """A flush ends the block on a whole byte and leaves the stream open, so the next one can follow it."""
    compressor = zlib_ng.compressobj(level, wbits=-zlib_ng.MAX_WBITS, zdict=history)
    return compressor.compress(block) + compressor.flush(zlib_ng.Z_SYNC_FLUSH)
