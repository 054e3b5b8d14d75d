import os
import subprocess
import sys

import pytest

from builder.engine.docker.images import load_image
from builder.oci.layout import Layout, LocalStore
from tests.support.small_images import small_image

USE_AND_WAIT = """
import sys
from builder.oci.layout import LocalStore
print(LocalStore().path_of(sys.argv[1]), flush=True)
sys.stdin.read()
"""
WORK_AND_WAIT = """
import sys
from builder.cache import scratch_folder
with scratch_folder() as scratch:
    (scratch / "unpacked").write_bytes(bytes(1000))
    print(scratch, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def blobs():
    """Three of a megabyte each, oldest first."""
    paths = [LocalStore().path_of(LocalStore().add_blob([bytes([n]) * 10**6], "x").digest) for n in range(3)]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    return paths


def test_the_least_recently_used_goes_first_and_strangers_stay(cli, cache, blobs):
    (cache / "thesis.tex").write_text("mine")
    assert cli("clean", "--max-size", "2.5 MB", "--json").json["freed"] == 10**6
    assert [path.exists() for path in blobs] == [False, True, True]
    cli("clean", "--max-size", "0")
    assert (cache / "thesis.tex").exists() and not blobs[2].exists()
    assert "is not a size" in cli("clean", "--max-size", "20", expect=2).err


def test_what_a_running_command_uses_is_spared(cli, blobs):
    command = [sys.executable, "-c", USE_AND_WAIT, blobs[0].name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        assert "running commands use it" in cli("clean", "--max-size", "0").out
        assert [path.exists() for path in blobs] == [True, False, False]
    cli("clean", "--max-size", "0")
    assert not blobs[0].exists()


def test_a_blob_that_is_linked_in_from_an_old_layout_counts_as_just_used(tmp_path):
    source = Layout(tmp_path / "old")
    blob = source.add_blob([b"layer"], "x")
    os.utime(source.path_of(blob.digest), (0, 0))
    LocalStore().put_blob(blob, source)
    assert Layout(LocalStore().root).path_of(blob.digest).stat().st_mtime > 0


def test_docker_is_left_alone_while_another_command_runs(cli, blobs):
    command = [sys.executable, "-c", USE_AND_WAIT, blobs[0].name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        assert "Docker's images stay" in cli("clean", "--docker").err


def test_scratch_work_stays_while_its_command_runs_and_goes_once_that_is_killed(cli, cache):
    command = [sys.executable, "-c", WORK_AND_WAIT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
        scratch = cache / running.stdout.readline().strip()
        cli("clean", "--max-size", "0")
        assert (scratch / "unpacked").exists()
        running.kill()
    assert cli("clean", "--json").json["freed"] == 1000 and not scratch.exists()


def test_a_half_written_index_of_the_store_goes(cli, cache, blobs):
    (cache / "store" / ".partial-0").write_text("{")
    cli("clean")
    assert [path.name for path in (cache / "store").iterdir()] == ["blobs"] and blobs[0].exists()


@pytest.mark.engine
def test_docker_loses_our_names_and_keeps_the_users(cli, engine, monkeypatch):
    monkeypatch.setattr("builder.engine.docker.images.REPOSITORY", "build-images-test-clean")
    load_image(engine, small_image({"/ours": b""}))
    kept = load_image(engine, small_image({"/theirs": b""}), "build-images-test-theirs:1")
    assert cli("clean", "--docker", "--json").json["docker_images"] == 2
    assert engine.api.images("build-images-test-clean") == []
    assert {"Deleted": kept} in engine.api.remove_image("build-images-test-theirs:1")
