"""The real thing. These need a driver, a GPU and a CUDA build of torch."""

import sys

import pytest
import torch

from tests.selftest.harness import MODULE, MPIRUN, only, selftest

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="torch sees no GPU")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
REQUIRED = ("driver", "devices", "collectives", "fsdp", "sampler", "eval", "compile", "libraries")


def on_the_first_gpu(*arguments, **variables):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    return selftest(*arguments, env={"CUDA_VISIBLE_DEVICES": uuid, **variables})


def test_two_ranks_pass_on_one_gpu():
    script = "import torch, torch.distributed as d; d.init_process_group('nccl'); d.all_reduce(torch.ones(1).cuda())"
    run = on_the_first_gpu("--command", f'{sys.executable} -c "{script}"', NCCL_SOCKET_IFNAME="^docker,lo,veth")
    run.assert_passed(*REQUIRED, "user")
    [cuda] = run.result["runs"]
    first, second = (rank["gpu"] for rank in cuda["ranks"])
    assert (run.result["level"], first, bool(run.result["nccl"])) == ("gpu", second, True)
    assert first["capability"] == "{}.{}".format(*torch.cuda.get_device_capability(0))
    assert run.check("collectives")["data"] == {"busbw_gb_per_s": None, "transport": "NET/Socket"}


def test_an_algorithm_that_lacks_a_collective():
    on_the_first_gpu(*only("collectives"), NCCL_ALGO="Tree").failure("collectives", "bad-variable")


def test_throughput_notices_an_allocator_without_its_cache():
    runs = (on_the_first_gpu(*only("throughput"), **env) for env in ({}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}))
    healthy, slow = (run.check("throughput")["data"]["tokens_per_second"] for run in runs)
    assert slow < 0.9 * healthy


def test_two_ranks_on_one_real_gpu():
    run = selftest(command=[*MPIRUN, "-n", str(GPUS + 1), *MODULE])
    run.failure("devices", "gpu-binding")


@needs_two
def test_all_gpus_pass():
    run = selftest()
    run.assert_passed(*REQUIRED)
    assert (run.result["level"], len(run.result["runs"][0]["ranks"])) == ("multi-gpu", GPUS)
    assert any(link in run.check("collectives")["data"]["transport"] for link in ("P2P", "SHM"))


@needs_two
def test_the_log_shows_a_fallback_to_sockets():
    env = {"NCCL_P2P_DISABLE": 1, "NCCL_SHM_DISABLE": 1, "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
    assert selftest(*only("collectives"), env=env).check("collectives")["data"]["transport"] == "NET/Socket"


@needs_two
def test_mpi_on_gpus():
    selftest(*only("mpi"), command=[*MPIRUN, "-n", "2", *MODULE]).assert_passed("mpi")


@needs_two
def test_a_wrong_gradient_reduction_over_nccl():
    selftest(*only("fsdp"), faults=["gradients_are_summed"]).failure("fsdp", "fsdp-mismatch")
