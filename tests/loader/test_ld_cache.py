import random
import struct

import pytest

from builder.loader.abi import abi_of
from builder.loader.contents import read_contents
from builder.loader.ld_cache import cache_without, read_cache
from tests.support.layers import image_of
from tests.support.libraries import library

FOLDERS = ("/compat", "/other")


@pytest.fixture(params=["new", "compat"])
def real_cache(request, tmp_path, tool):
    """What the host's ldconfig writes, today and as it did before glibc 2.32."""
    root = tmp_path / "root"
    for folder in (*FOLDERS, "/etc"):
        (root / folder[1:]).mkdir(parents=True)
    for path in ("compat/libcuda.so.1", "compat/libjit.so.1", "other/libcuda.so.1", "other/libz.so.1"):
        (root / path).write_bytes(library(path.partition("/")[2], needs=["libc.so.6"]))
    (root / "etc/ld.so.conf").write_text("\n".join(FOLDERS))
    tool("/sbin/ldconfig", "-r", root, "-c", request.param)
    return (root / "etc/ld.so.cache").read_bytes()


def paths_in(data, folder):
    files = read_contents(image_of(folder, {"/etc/ld.so.cache": data})).files
    return read_cache(files, abi_of(files, "amd64"))


def test_the_first_folder_wins(real_cache, tmp_path):
    assert paths_in(real_cache, tmp_path / "image") == {
        "libcuda.so.1": "/compat/libcuda.so.1",
        "libjit.so.1": "/compat/libjit.so.1",
        "libz.so.1": "/other/libz.so.1",
    }


def test_ldconfig_reads_the_edited_cache(real_cache, tmp_path, tool):
    edited = cache_without(real_cache, lambda path: path.startswith("/compat/"))
    (tmp_path / "edited").write_bytes(edited)
    listing = tool("/sbin/ldconfig", "-p", "-C", tmp_path / "edited")
    rows = [(line.split()[0], line.split()[-1]) for line in listing.splitlines() if "=>" in line]
    assert rows == [("libz.so.1", "/other/libz.so.1"), ("libcuda.so.1", "/other/libcuda.so.1")]
    assert b"compat" not in edited
    assert cache_without(edited, lambda path: path.startswith("/compat/")) == edited


def test_editing_a_damaged_cache_never_grows_it(real_cache):
    rng = random.Random(2)
    for _ in range(1000):
        data = bytearray(real_cache)
        struct.pack_into("<I", data, rng.randrange(len(data) - 4), rng.choice([0, 7, 2**31, 2**32 - 1]))
        data = bytes(data[: rng.choice([None, rng.randrange(len(data))])])
        assert len(cache_without(data, lambda path: "compat" in path)) <= len(data)
