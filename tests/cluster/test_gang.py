"""The program that keeps a Job's pods together, in a network of its own with a process for each pod."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from builder.jobs import gang
from tests.cluster.beds.waiting import wait_for

pytestmark = pytest.mark.engine

# Each node's launcher says what it was told, and then ends with the status that the test leaves for it.
LAUNCHER = 'i=$JOB_COMPLETION_INDEX; echo "$@" > told-$i; until [ -s end-$i ]; do sleep 0.05; done; exit $(cat end-$i)'


@pytest.fixture
def start(tmp_path):
    with ExitStack() as cleanup:

        def spawn(*command, **options):
            process = cleanup.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **options))
            cleanup.callback(process.terminate)
            return process

        network = spawn("unshare", "--net", "sh", "-c", "ip link set lo up; touch up; exec sleep 3600")
        wait_for((tmp_path / "up").exists, network)

        def pod(index):
            env = os.environ | {"JOB_COMPLETION_INDEX": str(index), "MASTER_ADDR": "localhost", "MASTER_PORT": "20000"}
            launcher = ("sh", "-c", LAUNCHER, "-", "--master-addr=localhost", "--own=localhost")
            inside = ("nsenter", f"--target={network.pid}", "--net", sys.executable, "-I", gang.__file__)
            process = spawn(*inside, "3", *launcher, env=env, stderr=subprocess.PIPE)
            assert "waits for the others" in process.stderr.readline()
            return process

        yield pod


def started(tmp_path):
    return [text for file in tmp_path.glob("told-*") if (text := file.read_text())]


def test_none_starts_before_all_are_there_and_none_succeeds_before_all_have(start, tmp_path):
    pods = [start(0), start(1)]
    assert started(tmp_path) == []
    pods.append(start(2))
    wait_for(lambda: len(started(tmp_path)) == 3, *pods)
    assert set(started(tmp_path)) <= {f"--master-addr={ip} --own=localhost\n" for ip in ("127.0.0.1", "::1")}
    for index in range(3):
        (tmp_path / f"end-{index}").write_text("0")
    assert [pod.wait() for pod in pods] == [0, 0, 0]


@pytest.mark.parametrize("lost", [0, 2])
def test_a_failure_ends_every_pod_even_one_that_has_finished(start, tmp_path, lost):
    pods = [start(index) for index in range(3)]
    (tmp_path / "end-1").write_text("0")
    wait_for(lambda: len(started(tmp_path)) == 3, *pods)
    (tmp_path / f"end-{lost}").write_text("7")
    assert [pod.wait() for pod in pods] == [7 if index == lost else 1 for index in range(3)]
    assert f"pod {lost} is gone" in pods[2 - lost].stderr.read()


def test_a_replacement_waits_for_the_next_run(start, tmp_path):
    old = [start(index) for index in range(3)]
    wait_for(lambda: len(started(tmp_path)) == 3, *old)
    early = start(2)
    old[2].terminate()
    assert [pod.wait() for pod in old] == [1, 1, 143]
    new = [start(0), start(1), early]
    for index in range(3):
        (tmp_path / f"end-{index}").write_text("0")
    assert [pod.wait() for pod in new] == [0, 0, 0]
