"""One inflation of a wheel gives its layer, its unpacked copy and the audit's facts."""

import zipfile
from pathlib import Path

import pytest

from builder.loader.contents import read_contents
from builder.oci import entries, unpacked
from builder.oci.image import ImageConfig, make_image
from builder.oci.layout import LocalStore
from builder.oci.recompress import as_zstd
from builder.wheels.splice import LayerFile, splice_layer
from builder.wheels.zips import BadWheel, ZipArchive
from tests.support.libraries import gcc


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/liba.so", gcc("int a;", "-shared", "-fPIC", "-Wl,-soname,liba.so.1"))
        archive.writestr("a/deep/é.bin", bytes(range(256)) * 5000)
        archive.writestr("a/empty", b"")
        archive.writestr("a-1.dist-info/METADATA", "Name: a\n\nREADME", zipfile.ZIP_STORED)
    return path


def image_from(wheel, unpack):
    files = [LayerFile(f"/opt/{name}", member) for name, member in ZipArchive(wheel).members.items()]
    layer = splice_layer(LocalStore(), [*files, LayerFile("/opt/bin/run", b"#!", executable=True)], unpack=unpack)
    return make_image(LocalStore(), ImageConfig(), [layer])


def all_that_is_read_from(image):
    def described(path):
        return Path(path).read_bytes(), Path(path).stat().st_mode, Path(path).stat().st_mtime

    facts = read_contents(image).layers
    return image.digest, facts, [(entry, path and described(path)) for entry, path in unpacked.unpack_image(image)[0]]


@pytest.mark.parametrize("compress", [lambda image: image, as_zstd], ids=["gzip", "zstd"])
def test_it_gives_what_three_passes_give(wheel, tmp_path, monkeypatch, compress):
    expected = all_that_is_read_from(compress(image_from(wheel, unpack=False)))
    assert "liba.so.1" in repr(expected[1])
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(tmp_path / "other"))
    for reader in (entries, unpacked):
        monkeypatch.setattr(reader, "read_tar", lambda *_: pytest.fail("The layer was inflated again."))
    assert all_that_is_read_from(compress(image_from(wheel, unpack=True))) == expected


def test_a_damaged_wheel_leaves_no_copy(wheel, cache):
    wheel.write_bytes(wheel.read_bytes().replace(b"Name: a", b"Name: b"))
    with pytest.raises(BadWheel):
        image_from(wheel, unpack=True)
    assert not list(cache.glob("unpacked/*")) and not list(cache.glob(".partial-*"))
