"""A hang or a crash names its check and its rank. The harness checks that no process survives."""

import signal
import socket
from pathlib import Path

import pytest

from tests.selftest.harness import Started, only, pod, selftest, wait_until
from tests.support.registry import free_port


def test_a_killed_rank_is_blamed_and_not_the_one_that_lost_it():
    run = selftest("--cpu", *only("collectives", "fsdp"), faults=["killed_rank"])
    check = run.failure("collectives", "rank-crashed")
    assert check["detail"] == f"rank 1 on {socket.gethostname()} died first: it was killed by SIGKILL"
    assert (run.check("fsdp")["status"], run.check("fsdp")["detail"]) == ("skipped", "collectives failed")


def test_a_stalled_rank_is_told_from_the_one_that_waits_for_it():
    run = selftest("--cpu", "--deadline", "25", *only("collectives"), faults=["stalled_rank"])
    data = run.failure("collectives", "rank-desync-timeout")["data"]
    assert data["missing"] == [1]
    assert " in stall\n" in data["stacks"]["rank 1"]
    assert "distributed_c10d.py" in data["stacks"]["rank 0"]
    assert " in stall\n" in run.stderr


def on_rank_1(command):
    return ["--cpu", *only("user"), "--command", f'if [ "$RANK" = 1 ]; then {command}; fi']


def test_a_segmentation_fault_leaves_its_stack():
    check = selftest(*on_rank_1("kill -SEGV $PPID")).failure("user", "rank-crashed")
    assert "SIGSEGV" in check["detail"]
    assert "checks/user.py" in check["data"]["stacks"]["rank 1"]


def test_a_frozen_rank():
    run = selftest("--deadline", "6", *on_rank_1("kill -STOP $PPID"))
    assert run.failure("user", "rank-desync-timeout")["data"]["missing"] == [1]


def test_what_a_command_leaves_running_is_ended():
    selftest(*on_rank_1("sleep 3600 & true")).assert_passed("user")


class BusyJob:
    """Two pods whose ranks are all in the middle of a check."""

    def __init__(self, folder):
        port = free_port()
        command = f'echo "$TMPDIR" > {folder}/$RANK.new; mv {folder}/$RANK.new {folder}/$RANK; sleep 3600'
        arguments = ["--cpu", "--nodes", 2, *only("driver", "user"), "--command", command]
        self.pods = [Started(*arguments, env=pod(index, port)) for index in range(2)]
        notes = [folder / "0", folder / "1"]
        wait_until(lambda: all(note.exists() for note in notes))
        self.scratch = [Path(note.read_text().strip()).parent for note in notes]

    def end(self, index, number):
        self.pods[index].process.send_signal(number)
        finished = [started.finish() for started in self.pods]
        wait_until(lambda: not any(folder.exists() for folder in self.scratch), seconds=10)
        return finished


@pytest.mark.parametrize("index", [0, 1])
def test_sigterm_to_any_task_still_gives_a_result_with_stacks(tmp_path, index):
    lead, follower = BusyJob(tmp_path).end(index, signal.SIGTERM)
    check = lead.failure("user", "rank-crashed")
    assert check["detail"] == f"task {index} on {socket.gethostname()} got SIGTERM"
    assert list(check["data"]["stacks"]) == ["ranks 0-1"]
    assert (follower.status, follower.results) == (1, [])


def test_a_task_that_is_killed_takes_its_ranks_along(tmp_path):
    lead, _ = BusyJob(tmp_path).end(1, signal.SIGKILL)
    assert lead.failure("user", "rank-crashed")["data"]["died"] == [1]


def test_a_task_that_loses_rank_0_reports_for_itself(tmp_path):
    _, follower = BusyJob(tmp_path).end(0, signal.SIGKILL)
    assert "lost its connection to rank 0" in follower.failure("user", "rank-crashed")["detail"]


@pytest.mark.parametrize(("index", "missing"), [(0, [1, 2]), (2, [0])])
def test_pods_that_never_start(index, missing):
    run = selftest("--cpu", "--nodes", 3, "--deadline", 1, env=pod(index, free_port()))
    assert run.failure("driver", "rank-desync-timeout")["data"]["missing"] == missing


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        run = selftest("--cpu", "--nodes", 2, env=pod(0, other.getsockname()[1]))
    assert "cannot listen" in run.failure("driver", "port-in-use")["detail"]
