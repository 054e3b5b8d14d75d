"""What jobs get on a pool with a fast network."""

import json
import resource
from pathlib import Path

import pytest
import yaml

from tests.support.layers import image_of

ADAPTER = {"rdma/hca_shared_devices_a": "1"}
P5 = {"instance": "p5.48xlarge", "gpu": "H100", "gpus": 8, "network": "efa"}


@pytest.fixture
def deploy(cli, write_pool, tmp_path):
    """It gives the Job's text, its one container and the warnings."""
    image_of(tmp_path / "image", {"/file": "text"})

    def run(pool, *options, **kubernetes):
        write_pool(launcher="kubernetes", kubernetes={"repository": "registry.example/a", **kubernetes}, **pool)
        outcome = cli("deploy", "kubernetes", "oci:image", "--pool=p", "--allow-unvalidated", *options, "--", "a.py")
        job = next(yaml.safe_load_all(outcome.out))
        return job, job["spec"]["template"]["spec"]["containers"][0], outcome.err

    return run


@pytest.mark.parametrize(
    ("settings", "pages"),
    [({}, None), ({"env": {"FI_EFA_USE_HUGE_PAGE": "1"}}, "5120Mi"), ({"huge_pages": "1Gi"}, "1Gi")],
)
def test_pods_ask_for_huge_pages_only_where_they_are_used(deploy, settings, pages):
    limits = deploy(P5, **settings)[1]["resources"]["limits"]
    assert (limits.get("hugepages-2Mi"), limits["vpc.amazonaws.com/efa"]) == (pages, "32")


def test_pods_on_infiniband_may_lock_memory_and_may_not_use_sockets(deploy):
    pool, demand = {"network": "infiniband"}, {"name": "NCCL_NET", "value": "IB"}
    _, container, warnings = deploy(pool, "--nodes=2", resources=ADAPTER)
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}} and demand in container["env"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2", **ADAPTER} and "adapter" not in warnings
    assert "ask for no InfiniBand adapter" in deploy(pool, "--nodes=2")[2]
    assert demand not in deploy(pool)[1]["env"]
    for _, container, _ in (deploy(pool, ipc_lock=False), deploy(pool, "--cpu"), deploy(P5)):
        assert "securityContext" not in container


@pytest.mark.cluster
@pytest.mark.engine
def test_the_api_server_accepts_such_a_job(deploy, kubectl):
    job, container, _ = deploy({"network": "roce"}, "--nodes=2", resources=ADAPTER, host_network=True)
    answer = kubectl("create", "--dry-run=server", "--filename=-", "--output=json", stdin=json.dumps(job))
    [accepted] = json.loads(answer)["spec"]["template"]["spec"]["containers"]
    assert all(accepted[key] == container[key] for key in ("resources", "securityContext"))


@pytest.mark.cluster
@pytest.mark.engine
@pytest.mark.parametrize("network", ["infiniband", None])
def test_slurm_tasks_do_not_get_the_login_nodes_limit_on_locked_memory(
    cli, slurm, shared, write_pool, small, tmp_path, network
):
    settings = {"folder": str(shared), "compression": "lz4"}
    write_pool(launcher="apptainer", slurm=settings, **({"network": network} if network else {}))
    image = f"{small.source}:small"
    cli("export", image, "--pool", "p")
    script = cli("deploy", "slurm", image, "--pool=p", "--nodes=2", "--allow-unvalidated", "--", "a.py").out
    # The small image's torchrun runs nothing, so the shell that starts it says what it has.
    script = script.replace("exec torchrun", 'echo "limit $(ulimit -l) $NCCL_NET"; exec torchrun')
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (12 << 10, before[1]))
    try:
        job, state = slurm.run_batch(script)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    log = Path(f"slurm-{job}.out").read_text()
    seen = [line.split()[1:] for line in log.splitlines() if line.startswith("limit ")]
    assert state == "COMPLETED" and len(seen) == 2, log
    assert all((words[0] != "12" and words[1:] == ["IB"]) if network else words == ["12"] for words in seen), log
