import gzip
import random
import zlib

import pytest

from builder.oci import deflate
from builder.oci.deflate import gzip_in_one_pass, gzip_in_parallel

WORDS = [random.Random(n).randbytes(9) for n in range(500)]


def text(size):
    return b"".join(random.Random(size).choices(WORDS, k=size // 9 + 1))[:size]


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (1 << 20) + 1, 5_000_000])
def test_it_is_one_gzip_member_whatever_the_cores_and_the_chunks(size, monkeypatch):
    content, results = text(size), set()
    for cores, step in ((1, 1 << 23), (16, 70_001)):
        monkeypatch.setattr(deflate, "cores", lambda cores=cores: cores)
        results.add(b"".join(gzip_in_parallel(content[start : start + step] for start in range(0, size, step))))
    [packed] = results
    reader = zlib.decompressobj(31)
    assert reader.decompress(packed) == content == gzip.decompress(packed) and reader.eof and not reader.unused_data


def test_it_is_hardly_larger_than_one_pass():
    content = [text(5_000_000)]
    assert len(b"".join(gzip_in_parallel(content))) < 1.002 * len(b"".join(gzip_in_one_pass(content)))
