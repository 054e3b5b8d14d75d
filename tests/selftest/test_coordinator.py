"""The coordinator against scripted agents, which can play GPUs and whole clusters."""

import socket
import threading
import time
from dataclasses import asdict, replace

import pytest

from gpu_selftest.catalogue import BY_NAME, CHECKS
from gpu_selftest.channel import Channel
from gpu_selftest.result import Gpu, RankInfo, Result, Software, failed, not_applicable, passed
from gpu_selftest.rules import Failure, Rule
from gpu_selftest.supervisor import coordinator
from gpu_selftest.supervisor.blame import Round, judge
from gpu_selftest.supervisor.meeting import Member
from gpu_selftest.supervisor.team import Team


def play_agent(channel, index, answer):
    for message in channel:
        if message["kind"] == "start":
            device, sizes = message["device"], message["sizes"]
            ranks = range(sum(sizes[:index]), sum(sizes[: index + 1]))
            for rank in ranks:
                gpu = Gpu("A10G", f"GPU-{0 if message['shares_gpu'] else rank}", "8.6") if device == "cuda" else None
                info = RankInfo(rank, f"node{index}", f"boot{index}", None, gpu)
                channel.send("ready", rank=rank, info=asdict(info), ports=[1])
        elif message["kind"] == "check":
            for rank in ranks:
                if outcome := answer(device, message["name"], rank):
                    channel.send("outcome", rank=rank, outcome=asdict(outcome), software=asdict(Software()))
        else:
            channel.send({"stacks": "stack", "stop": "stopped"}[message["kind"]], stacks={})
    channel.close()


def coordinate(gpus_by_node, answer=lambda *_: passed("fine")):
    members = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        for index, gpus in enumerate(gpus_by_node):
            theirs = Channel(socket.create_connection(server.getsockname()))
            threading.Thread(target=play_agent, args=(theirs, index, answer), daemon=True).start()
            members.append(Member(index, Channel(server.accept()[0]), f"node{index}", gpus))
    runs = coordinator.Coordinator(Team(members), list(BY_NAME), time.monotonic() + 600).run("cuda")
    for member in members:
        member.channel.close()
    return Result("self", 0, runs)


def outcomes(run):
    return {check.name: check.outcome for check in run.checks}


def refusing_a_second_rank(device, name, rank):
    return failed(Failure(Rule.GPU_BINDING, "Duplicate GPU")) if (device, rank) == ("cuda", 1) else passed("fine")


def test_two_ranks_share_the_only_gpu():
    result = coordinate([1])
    assert (result.passed, result.level, [len(run.ranks) for run in result.runs]) == (True, "gpu", [2])


def test_a_fault_that_only_two_ranks_show_is_not_hidden_by_falling_back_to_one():
    broken = failed(Failure(Rule.BAD_VARIABLE, "NCCL_ALGO was set to Tree"))
    assert not coordinate([1], lambda device, _, rank: broken if (device, rank) == ("cuda", 1) else passed("")).passed


def test_a_gpu_that_takes_one_rank_is_joined_by_two_gloo_ranks_and_recorded_apart():
    result = coordinate([1], refusing_a_second_rank)
    assert (result.passed, result.level) == (True, "gpu")
    assert [(run.device, len(run.ranks)) for run in result.runs] == [("cuda", 1), ("cpu", 2)]
    ran = [name for name, outcome in outcomes(result.runs[1]).items() if outcome.status == "passed"]
    assert ran == ["collectives", "fsdp", "sampler", "eval"]


def test_a_failure_of_the_gloo_ranks_fails_the_run_on_one_gpu():
    broken = failed(Failure(Rule.FSDP_MISMATCH, "no"))
    result = coordinate([1], lambda device, *rest: broken if device == "cpu" else refusing_a_second_rank(device, *rest))
    assert not result.passed


@pytest.mark.parametrize(("gpus", "level"), [([2], "multi-gpu"), ([1, 1], "multi-node"), ([8] * 16, "multi-node")])
def test_the_level_is_what_the_ranks_saw(gpus, level):
    result = coordinate(gpus)
    assert (result.passed, result.level, len(result.runs)) == (True, level, 1)
    assert [rank.rank for rank in result.runs[0].ranks] == list(range(sum(gpus)))


def test_a_check_that_one_rank_could_not_apply_has_not_passed():
    result = coordinate([2], lambda _, name, rank: not_applicable("no") if rank else passed("fine"))
    assert not result.passed


def test_each_check_has_a_deadline_of_its_own(monkeypatch):
    hasty = [replace(check, deadline=1) if check.name == "fsdp" else check for check in CHECKS]
    monkeypatch.setattr(coordinator, "CHECKS", hasty)
    result = coordinate([2, 2], lambda _, name, rank: None if (name, rank) == ("fsdp", 3) else passed("fine"))
    seen = outcomes(result.runs[0])
    assert seen["fsdp"].detail == "still waiting for rank 3 on node1 at its deadline of 1 s"
    assert [seen[name].status for name in ("mpi", "fsdp", "sampler")] == ["passed", "failed", "skipped"]


def stack(*files):
    frames = "".join(f'  File "{file}", line 1 in f\n' for file in files)
    helper = 'Thread 0x01 (most recent call first):\n  File "threading.py", line 1 in wait\n'
    return f"{helper}\nCurrent thread 0x02 (most recent call first):\n{frames}"


IN_COLLECTIVE = stack("torch/distributed/distributed_c10d.py", "train.py")
READING_RESULT = stack("training.py")
LOADING = stack("dataloader.py")


@pytest.mark.parametrize(
    ("stacks", "missing"),
    [
        ([IN_COLLECTIVE, LOADING, LOADING], [1, 2]),
        ([READING_RESULT, READING_RESULT, LOADING], [2]),
        ([IN_COLLECTIVE, "", LOADING], [1]),
        ([READING_RESULT, LOADING], [0, 1]),
        ([IN_COLLECTIVE, IN_COLLECTIVE], [0, 1]),
    ],
)
def test_the_stacks_tell_who_is_waited_for(stacks, missing):
    outcome = judge(Round(["node"] * len(stacks), stacks=dict(enumerate(stacks))), "the deadline")
    assert (outcome.rule, outcome.data["missing"]) == ("rank-desync-timeout", missing)


def test_a_hang_in_a_checkpoint_has_its_own_rule():
    saving = stack("torch/distributed/distributed_c10d.py", "torch/distributed/checkpoint/utils.py")
    outcome = judge(Round(["node"] * 2, stacks={0: saving, 1: IN_COLLECTIVE}), "the deadline")
    assert outcome.rule == "fsdp-checkpoint-hang"


def test_the_cause_wins_over_an_echo_that_arrived_earlier():
    echo = failed(Failure(Rule.SELFTEST_ERROR, "RuntimeError: Connection closed by peer"))
    cause = failed(Failure(Rule.GPU_FAULT, "CUDA out of memory"))
    answers = Round(["a", "b"], replies={0: {"outcome": asdict(echo)}, 1: {"outcome": asdict(cause)}})
    assert judge(answers, "the deadline").detail == "rank 1 on b: CUDA out of memory"
