"""The self-test finds its rank under each launcher."""

import socket
import sys

import pytest

from gpu_selftest.launchers import Task, find_task, host_names
from gpu_selftest.options import UsageError
from tests.selftest.harness import MODULE, MPIRUN, Started, only, pod, selftest, wait_until
from tests.support.registry import free_port

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu-[07-08]",
}
MASTER = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", **MASTER}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": n for name, n in (("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "1"))}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


def ranks_of(run):
    return [[rank["rank"] for rank in one["ranks"]] for one in run.result["runs"]]


def test_under_torchrun():
    # torchrun has no option to listen on loopback only, so it gets a network of its own.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = selftest("--cpu", *only("collectives"), command=[*isolated, *torchrun, "-m", "gpu_selftest"])
    run.assert_passed("collectives")
    assert (run.result["started_by"], ranks_of(run)) == ("torchrun", [[0, 1]])


def test_under_mpirun():
    arguments = ["--cpu", *only("collectives", "mpi", "user"), "--import", "mpi4py.MPI"]
    run = selftest(*arguments, command=[*MPIRUN, "-n", "2", *MODULE])
    run.assert_passed("collectives", "mpi", "user")
    assert (run.result["started_by"], ranks_of(run)) == ("mpirun", [[0, 1]])


def test_with_the_variables_of_srun():
    step = {**SRUN, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    arguments = ["--cpu", *only("user"), "--command", 'test "$RANK $LOCAL_RANK" = "$SLURM_PROCID $SLURM_LOCALID"']
    tasks = [Started(*arguments, env={**step, "SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in range(2)]
    lead, follower = (task.finish() for task in tasks)
    lead.assert_passed("user")
    assert (lead.result["started_by"], follower.status, follower.stdout) == ("srun", 0, "")


@pytest.mark.cluster
def test_three_pods_with_uneven_shards():
    port = free_port()
    arguments = ["--cpu", "--nodes", 3, *only("collectives", "fsdp", "sampler", "eval")]
    pods = [Started(*arguments, env=pod(index, port)) for index in (2, 1, 0)]
    *followers, lead = (started.finish() for started in pods)
    lead.assert_passed("collectives", "fsdp", "sampler", "eval")
    assert (lead.result["started_by"], lead.result["level"], ranks_of(lead)) == ("kubernetes", "cpu", [[0, 1, 2]])
    assert len(set(lead.check("fsdp")["data"]["FSDP2"]["parameters_by_rank"])) > 1
    assert [(follower.status, follower.stdout) for follower in followers] == [(0, "")] * 2


def test_a_single_rank_is_joined_by_a_run_of_two():
    run = selftest("--cpu", "--nodes", 1, *only("collectives"))
    run.assert_passed("collectives")
    assert ranks_of(run) == [[0], [0, 1]]
    assert [run.check("collectives", n)["data"]["transport"] for n in (0, 1)] == ["none", "gloo"]


def test_a_health_probe_does_not_disturb_the_meeting():
    port = free_port()
    arguments = ["--cpu", "--nodes", 2, *only("user"), "--command", "true"]
    lead = Started(*arguments, env=pod(0, port))

    def probe():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0 and client.send(b"GET / HTTP/1.0\r\n\r\n")

    wait_until(probe)
    assert selftest(*arguments, env=pod(1, port)).status == 0
    lead.finish().assert_passed("user")


@pytest.mark.parametrize(
    ("env", "task"),
    [
        ({}, Task("self")),
        (TORCHRUN, Task("torchrun", 5, 8, 1, "head", 1234)),
        ({**SRUN, **TORCHRUN}, Task("torchrun", 5, 8, 1, "head", 1234)),
        ({**SRUN, **MASTER}, Task("srun", 9, 16, 1, "head", 1234, ("gpu-07", "gpu-08"))),
        ({**SRUN, "MASTER_PORT": "1234"}, Task("srun", 9, 16, 1, "gpu-07", 1234, ("gpu-07", "gpu-08"))),
        (
            {**SRUN, **MASTER, "PMI_RANK": "9", "PMI_SIZE": "16"},
            Task("srun", 9, 16, 1, "head", 1234, ("gpu-07", "gpu-08")),
        ),
        # enroot's Slurm hook adds torchrun's variables.
        (
            {**SRUN, **MASTER, "RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16"},
            Task("srun", 9, 16, 1, "head", 1234, ("gpu-07", "gpu-08")),
        ),
        ({**SRUN, **OPEN_MPI, **MASTER}, Task("mpirun", 3, 4, 1, "head", 1234)),
        ({**SRUN, **HYDRA, **MASTER}, Task("mpirun", 3, 4, 1, "head", 1234)),
        ({**HYDRA, "MPI_LOCALNRANKS": "4"}, Task("mpirun", 3, 4, 1, "127.0.0.1", 29500)),
        # A batch script, the shell of salloc, and an init container of a training pod.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, Task("self")),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, Task("self")),
        ({"RANK": "1", "WORLD_SIZE": "2", "JOB_COMPLETION_INDEX": "1", **MASTER}, Task("self")),
    ],
)
def test_the_innermost_launcher_decides(env, task):
    assert find_task(env, nodes=None) == task


def test_the_tasks_of_a_step_agree_on_a_port_that_other_jobs_do_not_use():
    variants = (SRUN, {**SRUN, "SLURM_PROCID": "0"}, {**SRUN, "SLURM_JOB_ID": "8"})
    ours, peers, others = (find_task(env, None).port for env in variants)
    assert ours == peers != others


@pytest.mark.parametrize(
    ("env", "nodes", "complaint"),
    [
        (OPEN_MPI, None, "set MASTER_ADDR"),
        ({"JOB_COMPLETION_INDEX": "0"}, 2, "set MASTER_ADDR"),
        ({"JOB_COMPLETION_INDEX": "2", **MASTER}, 2, "only 2"),
        ({**TORCHRUN, "RANK": "-1"}, None, "RANK must be a whole number"),
        ({**TORCHRUN, "MASTER_PORT": "70000"}, None, "between 1 and 65535"),
    ],
)
def test_variables_that_make_no_sense(env, nodes, complaint):
    with pytest.raises(UsageError, match=complaint):
        find_task(env, nodes)


@pytest.mark.parametrize(
    ("node_list", "hosts"),
    [
        ("", ""),
        ("a,b[9-10]", "a b9 b10"),
        ("gpu-[08-10,12],login", "gpu-08 gpu-09 gpu-10 gpu-12 login"),
        ("r[1,3]n[02-03]-ib", "r1n02-ib r1n03-ib r3n02-ib r3n03-ib"),
    ],
)
def test_the_hosts_of_a_slurm_list(node_list, hosts):
    assert host_names(node_list) == hosts.split()
