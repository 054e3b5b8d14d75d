"""A node with one GPU, and a GPU that is busy or sick. The driver and NVML are stand-ins, and the CPU computes."""

import json

import pytest

from builder.evidence.result import Result
from tests.selftest.harness import only, selftest

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
NCCL_OUT_OF_MEMORY = "NCCL WARN Cuda failure 2 'out of memory'"


def test_two_ranks_share_it_and_pass_for_two_hosts(node, tmp_path):
    command = f'python -c "import os, json; print(json.dumps(dict(os.environ)))" > {tmp_path}/$RANK'
    run = selftest(
        *(*only("devices", "collectives", "throughput", "user"), "--command", command, "--min-busbw", 1000),
        env=node(gpus=1) | {"NCCL_NET": "IB"},
        faults=["cpu_plays_the_gpu"],
    )
    run.assert_passed("devices", "collectives", "throughput", "user")
    result = Result.from_json(run.result, "the result")
    assert (result.level, result.shares_gpu, len(result.runs), result.bus_bandwidth) == ("gpu", True, 1, None)
    assert "two ranks shared one GPU" in result.remarks()[0]
    assert (result.throughput.gpu, result.throughput.tokens_per_second > 0) == ("Stand-in GPU", True)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE", "NCCL_SOCKET_IFNAME", "NCCL_NET")
    assert [second[name] for name in names] == ["0", "1", "1", "2", "lo", "Socket"]


def test_where_a_second_process_is_refused_gloo_ranks_follow_and_the_result_says_so(node):
    env = node(gpus=1, compute_mode=3, utilization=90) | {"TAKEN": 1, "REFUSAL": BUSY}
    run = selftest(*only("devices", "collectives", "throughput"), env=env, faults=["cpu_plays_the_gpu", "gpu_refuses"])
    run.assert_passed("devices", "collectives")
    cuda, cpu = run.result["runs"]
    assert (len(cuda["ranks"]), cpu["device"], len(cpu["ranks"])) == (1, "cpu", 2)
    assert "did not take a second rank" in cuda["notes"][0] and BUSY in cuda["notes"][0]
    assert run.check("throughput")["detail"] == "another process is computing on the GPU"


@pytest.mark.parametrize(
    ("state", "error", "rule", "words"),
    [
        ({"free_mib": 300}, "", "gpu-busy", "leave 300 of 81559 MiB free"),
        ({"free_mib": 1200}, "", "gpu-busy", "leave 1200 of"),
        ({"free_mib": 9000}, NCCL_OUT_OF_MEMORY, "gpu-busy", "leave 9000 of"),
        ({"compute_mode": 3}, BUSY, "gpu-busy", "exclusive compute mode"),
        ({"ecc": 2}, "", "gpu-unhealthy", "2 uncorrected memory error(s)"),
        ({"remap_pending": 1}, "", "gpu-unhealthy", "waits for a reset"),
        ({"remap_failed": 1}, "", "gpu-unhealthy", "could not replace"),
        ({"clock_events": 0x48}, "", "gpu-unhealthy", "overheating"),
        ({"query": 15}, "", "gpu-unhealthy", "fallen off the bus"),
    ],
)
def test_a_busy_or_sick_gpu_is_the_fault_of_its_node(node, state, error, rule, words):
    env = node(gpus=1, **state) | {"GPU_SELFTEST_NODE": "gpu-07", "TAKEN": 0 if error else 2, "REFUSAL": error}
    run = selftest(env=env, faults=["gpu_refuses"])
    fault = Result.from_json(run.result, "the result").node_fault
    assert (run.status, fault.rule) == (3, rule), run.stderr
    assert words in fault.detail and "node gpu-07" in fault.detail
    assert run.check("collectives")["status"] == "skipped"


@pytest.mark.parametrize(
    "state",
    [{"query": 3}, {"clock_events": 0x24}, {"free_mib": 20000}, {"total_mib": 4096, "free_mib": 3700}],
    ids=["nothing is supported", "capped power", "a neighbour that leaves room", "a small GPU"],
)
def test_a_gpu_that_is_neither(node, state):
    selftest(*only("devices"), env=node(gpus=1, **state) | {"TAKEN": 2}, faults=["gpu_refuses"]).assert_passed(
        "devices"
    )
