"""A small image on a real API server and kubelet."""

import json
import signal
from pathlib import Path

import pytest

from builder.jobs.kubernetes import JOB_LABEL
from builder.oci.image import copy_image, make_image
from tests.cluster.beds.waiting import wait_for
from tests.cluster.small_image import AWKWARD, sightings

pytestmark = pytest.mark.engine

EVERYTHING = ("jobs,pods,services,configmaps", "--all-namespaces", f"--selector={JOB_LABEL}")


@pytest.fixture
def pool(kubectl, write_pool):
    def write(stand_in="pass", tables=None, env=None, staging=True, **settings):
        publish = {"publish": {"staging": f"{kubectl.registry}/staging"}} if staging else {}
        settings = {"host_network": True, "env": {"STAND_IN": stand_in} | (env or {})} | settings
        write_pool(publish | (tables or {}), launcher="kubernetes", kubernetes=settings)

    yield write
    assert kubectl.items(*EVERYTHING) == []


@pytest.fixture
def image(small):
    return f"{small.source}:small"


def log_of(run):
    return Path(run["path"]).with_suffix(".log").read_text()


def hanging_pod(kubectl, start_cli, image):
    process = start_cli("test", image, "--pool", "p", "--cpu")
    (pod,) = wait_for(lambda: kubectl.items("pods", "--field-selector=status.phase=Running"), process)
    return process, pod["metadata"]["name"]


def test_two_pods_give_evidence_for_the_staged_digest(cli, kubectl, pool, image, small, tmp_path):
    (tmp_path / "data/model").mkdir(parents=True)
    text = "$(MASTER_ADDR) $$ 'é'\n"
    kubectl("create", "namespace", "team")
    kubectl("create", "serviceaccount", "trainer", "--namespace=team")
    place = {"context": "test", "namespace": "team", "service_account": "trainer"}
    pool(
        tables={"selftest": {"commands": [f"{text}x"], "mounts": f"{tmp_path}/data:/data:ro"}},
        env={"TEXT": f"{text}x"},
        shm="200Mi",
        **place,
    )
    (run,) = cli("test", image, "--pool", "p", "--cpu", "--nodes", 2, "--json").json["runs"]
    evidence, pods = run["evidence"], sightings(log_of(run))
    assert (evidence["digest"], evidence["launcher"]) == (small.digest, "kubernetes")
    assert evidence["identified_by"] == f"pod image ID {small.digest}"
    # Both pods ran on the one node that there is.
    assert evidence["nodes"] == 1
    assert [pod["arguments"] for pod in pods] == [
        ["--nodes=2", "--deadline=900", "--cpu", "--keep-network", f"--command={text}x"]
    ] * 2
    node = kubectl.items("nodes")[0]["metadata"]["name"]
    assert [(pod["data"], pod["GPU_SELFTEST_NODE"]) for pod in pods] == [([["model"], False], node)] * 2
    assert all(pod["TEXT"] == f"{text}x" and "size=204800k" in pod["shm"] for pod in pods)


def test_pods_meet_through_the_service_and_an_image_without_torch_fails(cli, pool, image):
    pool(stand_in="")
    (run,) = cli("test", image, "--pool", "p", "--cpu", "--nodes", 2, "--json", expect=1).json["runs"]
    assert run["evidence"]["result"]["started_by"] == "kubernetes"
    assert "No module named 'torch'" in log_of(run)


def test_pods_that_cannot_meet_are_no_bad_image(cli, pool, image, evidence_files):
    pool(stand_in="", tables={"selftest": {"deadline": 2}}, env={"MASTER_ADDR": "nowhere"}, start_timeout=600)
    assert "could not reach each other" in cli("test", image, "--pool", "p", "--cpu", "--nodes", 2, expect=3).err
    assert evidence_files() == []


def test_an_image_without_python_is_failed_evidence(cli, pool, small):
    store = small.source
    copy_image(make_image(store, small.config.with_env({"PATH": "/nowhere"}), small.layers), store, "no-python")
    pool()
    (run,) = cli("test", f"{store}:no-python", "--pool", "p", "--json", expect=1).json["runs"]
    assert "executable file not found" in run["evidence"]["failure"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"resources": {"nvidia.com/gpu": 3}, "start_timeout": 7}, "1 Insufficient nvidia.com/gpu"),
        ({"service_account": "typo", "start_timeout": 5}, 'serviceaccount "typo" not found'),
        ({"namespace": "typo"}, 'namespaces "typo" not found'),
    ],
)
def test_trouble_with_the_cluster_gives_its_reason_and_no_evidence(cli, pool, image, evidence_files, settings, reason):
    pool(**settings)
    assert reason in cli("test", image, "--pool", "p", expect=3).err
    assert evidence_files() == []


def test_an_image_that_cannot_be_pulled_is_no_bad_image(cli, kubectl, pool, image, evidence_files):
    pool(staging=False, repository=f"{kubectl.registry}/empty")
    message = cli("test", image, "--pool", "p", expect=3).err
    assert "cannot start" in message and "not found" in message
    assert evidence_files() == []


@pytest.mark.cluster
def test_the_driver_keeps_a_test_off_nodes_that_are_labelled_otherwise(cli, kubectl, pool, image):
    label = "nvidia.com/cuda.driver-version.major"
    pool("gpus")
    assert "does not count for 550" in cli("test", image, "--pool", "p", "--driver", "550").err
    kubectl("label", "node", "node1", f"{label}=580")
    try:
        assert "does not count" not in cli("test", image, "--pool", "p", "--driver", "580").err
        pool("gpus", start_timeout=7)
        assert "node affinity" in cli("test", image, "--pool", "p", "--driver", "550", expect=3).err
    finally:
        kubectl("label", "node", "node1", f"{label}-")


def test_an_evicted_pod_is_no_bad_image(kubectl, pool, image, start_cli, evidence_files):
    pool("hang")
    process, pod = hanging_pod(kubectl, start_cli, image)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{pod}/eviction", "--filename=-", stdin=eviction)
    assert "did not finish" in process.stderr.read()
    assert (process.wait(), evidence_files()) == (3, [])


def test_ctrl_c_deletes_the_job(kubectl, pool, image, start_cli):
    pool("hang")
    process, _ = hanging_pod(kubectl, start_cli, image)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert kubectl.items(*EVERYTHING) == []


def test_a_carried_job_gives_evidence(cli, tool, kubectl, pool, image, small, tmp_path):
    pool(staging=False, repository=f"{kubectl.registry}/inside")
    cli("test", image, "--pool", "p", "--cpu", "--nodes", 2, "--emit-job", "out")
    assert "Run run.sh" in cli("test", "--collect", "out", expect=2).err
    copy, run = (line.split() for line in (tmp_path / "out" / "README.txt").read_text().splitlines()[1:3])
    tool(*copy, "--dest-tls-verify=false", cwd="out")
    next(tmp_path.glob("out/*.tar")).unlink()
    tool(*run, cwd="out")
    evidence = cli("test", "--collect", "out", "--json").json["runs"][0]["evidence"]
    assert (evidence["digest"], evidence["launcher"]) == (small.digest, "kubernetes")

    state = tmp_path / "out" / "output" / "state.json"
    state.write_text(state.read_text().replace(small.descriptor.hex, "0" * 64))
    assert f"not {small.digest}" in cli("test", "--collect", "out", expect=3).err


def test_a_deployed_job_gets_its_text_unchanged(cli, tool, kubectl, pool, image):
    pool()
    pushed = f"{kubectl.registry}/staging:deployed"
    tool("skopeo", "copy", "--preserve-digests", "--dest-tls-verify=false", image, f"docker://{pushed}")
    options = ("--pool", "p", "--nodes", 2, "--cpu", "--preflight", "--allow-unvalidated")
    job = cli("deploy", "kubernetes", pushed, *options, "--", "train.py", *AWKWARD).out
    kubectl("apply", "--filename=-", stdin=job)
    kubectl("wait", "job/train", "--for=condition=Complete", "--timeout=10m")
    for rank, pod in enumerate(pod["metadata"]["name"] for pod in kubectl.items("pods")):
        (preflight,), (training,) = (sightings(kubectl("logs", pod, "-c", name)) for name in ("selftest", "train"))
        assert preflight["arguments"] == ["--nodes=2", "--deadline=900", "--cpu", "--keep-network"]
        assert training["arguments"][:2] == [f"--node-rank={rank}", "--master-addr=train-0.train"]
        # torchrun halves the dollars again.
        assert training["arguments"][7:] == [text.replace("$", "$$") for text in AWKWARD]
    assert rank == 1
    kubectl("delete", "--filename=-", "--cascade=foreground", stdin=job)


def test_the_api_server_accepts_an_efa_job_with_every_setting(cli, kubectl, write_pool, image):
    settings = {
        "repository": "registry.example/train",
        "pull_secrets": "ecr",
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [{"path": "/fsx", "claim": "fsx"}, {"path": "/scratch", "host_path": "/mnt", "read_only": True}],
        "labels": {"kueue.x-k8s.io/queue-name": "1e3"},
        "annotations": {"karpenter.sh/do-not-disrupt": "true"},
        "runtime_class": "nvidia",
        "priority_class": "high",
        "env": {"FI_EFA_USE_HUGE_PAGE": "1"},
    }
    write_pool(instance="p5.48xlarge", gpu="H100", gpus=8, efa=True, launcher="kubernetes", kubernetes=settings)
    options = ("--pool", "p", "--nodes", 2, "--driver", "580.95.05", "--allow-unvalidated")
    job = cli("deploy", "kubernetes", image, *options, "--", "train.py").out.partition("\n---\n")[0]
    accepted = json.loads(kubectl("create", "--dry-run=server", "--filename=-", "--output=json", stdin=job))
    pod = accepted["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    limits = {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "5Gi"}
    assert container["resources"]["limits"] == limits
    assert {"name": "NCCL_NET", "value": "Libfabric"} in container["env"]
    assert pod["nodeSelector"] == {"node.kubernetes.io/instance-type": "p5.48xlarge"}
    assert (pod["imagePullSecrets"], pod["tolerations"]) == ([{"name": "ecr"}], settings["tolerations"])
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/fsx", "/scratch"]
    (term,) = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [expression["values"] for expression in term["matchExpressions"]] == [["580"], ["95"], ["05"]]


@pytest.fixture
def deploy(cli, tool, kubectl, image):
    """Applies a training job, which is removed after the test."""
    pushed, jobs = f"{kubectl.registry}/staging:deployed", []
    tool("skopeo", "copy", "--preserve-digests", "--dest-tls-verify=false", image, f"docker://{pushed}")

    def apply(*options):
        jobs.append(
            cli("deploy", "kubernetes", pushed, "--pool", "p", "--allow-unvalidated", *options, "--", "a.py").out
        )
        kubectl("apply", "--filename=-", stdin=jobs[-1])
        return jobs[-1]

    yield apply
    for job in jobs:
        kubectl("delete", "--filename=-", "--cascade=foreground", stdin=job)


@pytest.mark.cluster
def test_a_job_gets_its_own_variables_secrets_scratch_and_share_of_a_node(kubectl, pool, deploy):
    value = "s3cret $(MASTER_ADDR) $$"
    kubectl("create", "secret", "generic", "hf", f"--from-literal=token={value}", "--from-literal=other=of the pool")
    volumes = [{"path": "/keys", "secret": "hf"}, {"path": "/data", "scratch": "1Gi"}]
    pool(env={"TEXT": "plain"}, secrets={"TEXT_OF_POOL": "hf/other"}, volumes=volumes)
    job = deploy("--secret", "TEXT=hf/token", "--env", "READ=/keys/token", "--gpus", 1)
    kubectl("wait", "job/train", "--for=condition=Complete", "--timeout=10m")
    (saw,), (pod,) = sightings(kubectl("logs", "job/train")), kubectl.items("pods")
    assert "s3cret" not in job + json.dumps(pod)
    assert saw["env"] == {"TEXT": value, "TEXT_OF_POOL": "of the pool"}
    assert (saw["files"], saw["data"]) == ({"/keys/token": value}, True)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}


@pytest.mark.cluster
def test_a_job_that_always_fails_ends_after_its_restarts(kubectl, pool, deploy):
    pool()
    deploy("--nodes", 2, "--cpu", "--restarts", 1, "--preflight", "--env", "STATUS=7")
    kubectl("wait", "job/train", "--for=condition=Failed", "--timeout=10m")
    pods = [pod["metadata"] for pod in kubectl.items("pods")]
    counts = [pod["annotations"]["batch.kubernetes.io/job-index-failure-count"] for pod in pods]
    assert set(counts) == {"0", "1"} and counts.count("0") == 2


@pytest.mark.cluster
def test_claims_and_scratch_of_a_storage_class_are_made_for_each_pod(kubectl, pool, deploy):
    request = {"name": "efa", "exactly": {"deviceClassName": "efa.networking.k8s.aws", "allocationMode": "All"}}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "efa"}}
    template["spec"] = {"spec": {"devices": {"requests": [request]}}}
    kubectl("create", "--filename=-", stdin=json.dumps(template))
    scratch = {"path": "/scratch", "scratch": "2Ti", "storage_class": "nvme"}
    pool(resource_claims=[{"template": "efa"}, {"claim": "shared"}], volumes=[scratch])
    deploy("--nodes", 2)
    wait_for(lambda: len(kubectl.items("resourceclaims")) == len(kubectl.items("persistentvolumeclaims")) == 2)
    volume, pod = kubectl.items("persistentvolumeclaims")[0]["spec"], kubectl.items("pods")[0]["spec"]
    assert (volume["storageClassName"], volume["resources"]["requests"]) == ("nvme", {"storage": "2Ti"})
    assert pod["containers"][0]["resources"]["claims"] == [{"name": claim["name"]} for claim in pod["resourceClaims"]]
    assert pod["resourceClaims"][1]["resourceClaimName"] == "shared"
