"""Which network NCCL uses, how many adapters it has, and which node is slow or silent."""

import pytest

from gpu_selftest.checks.collectives import require_network, require_speed
from gpu_selftest.checks.links import rounds
from gpu_selftest.nvidia.transport import Transport
from gpu_selftest.rules import NODE_FAULTS, Failure
from gpu_selftest.supervisor.blame import Round, judge
from tests.selftest.harness import Started, only, pod, selftest
from tests.support.nccl_logs import (
    EFA_LOG,
    IB_LOG,
    NO_DEVICE_LOG,
    NO_LIBRARY_LOG,
    OLD_EFA_LOG,
    OLD_NO_LIBRARY_LOG,
    SOCKET_LOG,
    log_of,
    over,
    using,
)
from tests.support.registry import free_port

ROCE_LOG = IB_LOG.replace("1/IB", "1/RoCE")


def failure_of(check, *arguments):
    with pytest.raises(Failure) as raised:
        check(*arguments)
    return raised.value


@pytest.mark.parametrize(
    ("log", "links"),
    [
        (EFA_LOG, "NET/Libfabric (efa), P2P"),
        (OLD_EFA_LOG, "NET/AWS Libfabric (efa)"),
        (IB_LOG, "NET/IB"),
        (SOCKET_LOG, "NET/Socket, SHM"),
        ("", "unknown"),
    ],
)
def test_the_transport_comes_from_nccls_log(log, links):
    assert str(Transport.from_log(log)) == links


@pytest.mark.parametrize(
    ("log", "network", "adapters"),
    [
        (EFA_LOG, "efa", 32),
        (OLD_EFA_LOG, "efa", 4),
        (IB_LOG, "infiniband", 2),
        (IB_LOG * 2, "infiniband", 2),
        (ROCE_LOG, "roce", 2),
        (log_of(using("mlx5_0:1:0:1/RoCE", "mlx5_1:1::1/RoCE", "mlx5_1:2:3/RoCE"), *over("IB")), "roce", 3),
        (log_of(using("mlx5_0:1/IB", "mlx5_0_dma:1/IB", "mlx5_2:1/RoCE"), *over("IB")), "infiniband", 1),
        (log_of(using("mlx5_0:1/IB/SHARP"), *over("IBext_v8")), "infiniband", 1),
    ],
)
def test_a_node_needs_all_of_its_adapters(log, network, adapters):
    transport = Transport.from_log(log)
    require_network(transport, network, None)
    require_network(transport, network, adapters)
    failure = failure_of(require_network, transport, network, adapters + 1)
    assert (failure.rule, failure.rule in NODE_FAULTS) == ("missing-adapter", True)
    assert f"finds {adapters} of the {adapters + 1}" in failure.detail


@pytest.mark.parametrize(
    ("log", "network", "rule", "ending"),
    [
        (SOCKET_LOG, "efa", "efa-fallback", "uses Socket, and not EFA (libfabric provider: none)"),
        (EFA_LOG.replace("is efa,", "is tcp,"), "efa", "efa-fallback", "(libfabric provider: tcp)"),
        (
            EFA_LOG.replace("Libfabric", "Socket"),
            "efa",
            "efa-fallback",
            "Socket, and not EFA (libfabric provider: efa)",
        ),
        (NO_DEVICE_LOG, "infiniband", "ib-fallback", "no device with a provider and an active port"),
        (NO_LIBRARY_LOG, "roce", "ib-fallback", "and not RoCE: it cannot open libibverbs.so.1"),
        (OLD_NO_LIBRARY_LOG, "infiniband", "ib-fallback", "it cannot open libibverbs.so.1"),
        (log_of(using("mlx5_0:1/IB"), *over("Socket")), "infiniband", "ib-fallback", "Socket, and not InfiniBand"),
        (ROCE_LOG, "infiniband", "ib-fallback", "its adapters are on RoCE"),
        (EFA_LOG, "infiniband", "ib-fallback", "its adapters are on EFA"),
        (log_of("NCCL_IB_DISABLE set by environment to 1."), "roce", "ib-fallback", "NCCL_IB_DISABLE is set"),
        ("", "roce", "ib-fallback", "has no network, and not RoCE"),
    ],
)
def test_any_other_network_fails_with_the_reason(log, network, rule, ending):
    failure = failure_of(require_network, Transport.from_log(log), network, None)
    assert failure.rule == rule and failure.detail.endswith(ending)


def test_a_network_that_does_not_start_is_the_one_that_was_asked_for():
    run = selftest("--cpu", "--network=roce", *only("collectives"), faults=["broken_group"])
    assert "not RoCE" in run.failure("collectives", "ib-fallback")["detail"]


@pytest.mark.parametrize("count", range(3, 8))
def test_every_node_has_two_links_and_never_both_at_once(count):
    nodes = [f"n{number}" for number in range(count)]
    ends = [[node for pair in pairs for node in pair] for pairs in rounds(nodes)]
    assert all(len(set(busy)) == len(busy) for busy in ends)
    assert sorted(node for busy in ends for node in busy) == sorted(nodes * 2)


def test_a_slow_node_is_named_and_fails_only_below_the_floor():
    even, uneven = {"a": 40, "b": 48, "c": 25}, {"a": 40, "b": 48, "c": 4}
    assert require_speed("over IB", 5, None, even) == "5.00 GB/s over IB"
    assert "slow: c, with at most 4 GB/s to a neighbour where 40 is usual" in require_speed("", 5, 5, uneven)
    assert failure_of(require_speed, "", 5, 6, uneven).rule == "slow-node"
    assert {failure_of(require_speed, "", 5, 6, speeds).rule for speeds in (even, {})} == {"low-bandwidth"}


@pytest.mark.cluster
def test_real_ranks_find_the_node_whose_links_are_slow():
    port, arguments = free_port(), ("--cpu", "--nodes=3", "--min-busbw=9999", *only("collectives"))
    tasks = [
        Started(*arguments, env=pod(index, port) | {"GPU_SELFTEST_NODE": f"gpu-{index}"}, faults=["slow_link"])
        for index in range(3)
    ]
    runs = [task.finish() for task in tasks]
    check = runs[0].check("collectives")
    assert check["rule"] == "slow-node" and "slow: gpu-2," in check["detail"], runs[0].stderr
    assert [run.status for run in runs] == [3, 3, 3]


def test_the_nodes_that_stay_silent_in_a_check_are_named():
    answers = Round([f"gpu-{rank // 2}" for rank in range(6)], replies={0: {}, 1: {}})
    assert "still waiting for ranks 2-5 on gpu-1, gpu-2" in judge(answers, "the deadline").detail


def test_a_node_of_a_slurm_job_that_never_arrives_is_named():
    step = {"SLURM_STEP_ID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 3, "SLURM_STEP_NODELIST": "gpu-[08-10]"}
    place = {"SLURM_PROCID": 0, "SLURMD_NODENAME": "gpu-08", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    run = selftest("--cpu", "--deadline=0.2", *only("devices"), env=step | place)
    assert "nothing came from gpu-09, gpu-10" in run.failure("devices", "rank-desync-timeout")["detail"]
