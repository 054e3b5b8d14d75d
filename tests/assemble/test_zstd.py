"""compression = "zstd", and the launchers that cannot read it."""

import random
import shutil

import pytest
import zstandard

from builder.oci import recompress
from builder.oci.layout import Layout
from builder.oci.manifest import GZIP_LAYER, ZSTD_LAYER
from builder.oci.recompress import as_zstd, without_zstd
from builder.oci.reference import parse_reference
from builder.transports import open_image
from tests.stack.helpers import shell
from tests.support.layers import image_of, tar_bytes
from tests.support.projects import CELL
from tests.support.small_images import small_image

H100 = {"gpu": "H100", "driver": "580.95.05"}


def media_types(image):
    return {blob.media_type for blob in image.manifest.layers}


def test_only_the_compression_changes_and_the_zstd_program_reads_it(tool, cache, tmp_path):
    far_apart = random.Random(0).randbytes(1 << 20)
    plain = small_image({"/a": far_apart, "/b": far_apart}, {"/c": "text"}, {"/c": "text"})
    packed = as_zstd(plain)
    assert media_types(packed) == {ZSTD_LAYER} and packed.manifest.config == plain.manifest.config
    assert packed.size < 0.6 * plain.size
    for old, new in zip(plain.layers, packed.layers, strict=True):
        path = Layout(cache / "store").path_of(new.blob.digest)
        # enroot calls it with no option for a larger window.
        tool("zstd", "--decompress", "--force", path, "-o", tmp_path / "layer.tar")
        assert (tmp_path / "layer.tar").read_bytes() == tar_bytes(plain, old)
        assert zstandard.get_frame_parameters(path.read_bytes()).window_size <= 1 << 27
    assert as_zstd(packed).digest == packed.digest and without_zstd(packed).digest == plain.digest


def test_the_digest_depends_on_neither_the_cache_nor_the_cores(cache, monkeypatch):
    files, digests = {f"/{n}": random.Random(n).randbytes(1 << 16) * 40 for n in range(3)}, set()
    for cores in (1, 16):
        monkeypatch.setattr(recompress, "cores", lambda cores=cores: cores)
        shutil.rmtree(cache / "memos", ignore_errors=True)
        digests.add(as_zstd(small_image(files, {"/c": "text"})).digest)
    assert len(digests) == 1


def test_an_exported_archive_has_gzip_layers_on_a_machine_that_did_not_build_it(cli, tmp_path):
    packed = image_of(tmp_path / "image", {"/a": "one"}, {"/b": "two"}, compression="zstd")
    path = cli("export", "oci:image", "--format", "docker-archive", "--json").json["path"]
    exported = open_image(parse_reference(f"docker-archive:{path}"))
    assert media_types(exported) == {GZIP_LAYER} and exported.manifest.config == packed.manifest.config
    assert [tar_bytes(exported, layer) for layer in exported.layers] == [
        tar_bytes(packed, each) for each in packed.layers
    ]


def test_plan_names_the_pools_that_cannot_pull_it(cli, project):
    pools = {
        "eks": {"launcher": "kubernetes"},
        "ancient": {"launcher": "kubernetes", "launcher_version": "1.4.13"},
        "desk": {},
        "old-desk": {"launcher_version": "20.10.24"},
        "new-desk": {"launcher_version": "23"},
        "files": {"launcher": "enroot", "launcher_version": "3.4.1"},
        "pyxis": {"launcher": "enroot", "slurm": {"pull": True}},
        "new-pyxis": {"launcher": "enroot", "launcher_version": "4.0.1", "slurm": {"pull": True}},
        "sif": {"launcher": "apptainer", "launcher_version": "1.2"},
    }
    blocks = [{"torch": "2.14.1", "cuda": "13.0"} | own for own in ({}, {"suffix": "z", "compression": "zstd"})]
    project.write(matrix=blocks, pools={name: H100 | pool for name, pool in pools.items()})
    verdicts = cli("plan", "--json").json["verdicts"]
    assert {
        (each["cell"], each["pool"]): note["severity"]
        for each in verdicts
        for note in each["notes"]
        if note["rule"] == "image-pull"
    } == {
        (f"{CELL}-z", pool): "warning" if pool == "desk" else "error"
        for pool in ("ancient", "desk", "old-desk", "pyxis")
    }
    printed = " ".join(cli("plan").out.split())
    assert "old-desk has Docker 20.10.24 and cannot pull zstd layers, which need Docker 23.0." in printed
    assert "build-images export IMAGE --pool old-desk" in printed


@pytest.mark.engine
def test_a_zstd_cell_is_compressed_once_and_is_tested_and_published_as_it_is(
    cli, buildable, engine, registry, tmp_path
):
    settings = {"packages": ["stand-in-suite"]}
    buildable.write(settings)
    cli("build")
    plain = buildable.image()
    buildable.write(settings | {"compression": "zstd"}, publish={"repository": f"{registry}/team"})
    assert "compression changed" in cli("publish", "--cpu", expect=1).err
    assert "with zstd" in cli("build", "--output", f"{registry}/early:1").err
    packed = buildable.image()
    assert media_types(packed) == {ZSTD_LAYER} and packed.manifest.config == plain.manifest.config
    sent = {path.parent.name for path in tmp_path.glob("registry/**/early/_layers/sha256/*/link")}
    assert sent == {blob.hex for blob in (packed.manifest.config, *packed.manifest.layers)}
    assert "with zstd" not in cli("release", "--cpu").err
    assert open_image(parse_reference(f"{registry}/team@{packed.digest}")).layers == packed.layers
    assert shell(engine, packed, "python -c 'import torch; print(torch.__name__)'") == ["torch"]
