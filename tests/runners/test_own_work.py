"""How the team's packages, checks and mounts reach the self-test, and what becomes of its answer."""

import json
from types import SimpleNamespace

import pytest

from builder import labels
from builder.errors import EnvironmentFault, InputError
from builder.evidence.result import RESULT_PREFIX, Result
from builder.jobs.kubernetes import kubernetes_objects
from builder.jobs.slurm import slurm_script
from builder.matrix.model import load_matrix
from builder.matrix.own_work import unchecked_code
from builder.matrix.policy import user_checks_of
from builder.runners.cluster import ClusterTest
from builder.runners.request import Observation, Request
from builder.runners.selftest import record_run
from tests.support.results import result_json

DIGEST = "sha256:" + "0" * 64
PLAIN, TEAM = "torch2.14.1-cu130-py311", "torch2.14.1-cu130-py311-team"
MATRIX = """
[selftest]
commands = ["true"]
mounts = ["/fsx/models", "/srv/small:/model:ro"]

[[matrix]]
torch = "2.14.1"
cuda = "13.0"

[[matrix]]
torch = "2.14.1"
cuda = "13.0"
suffix = "team"
packages = ["Flash_Attn>=2", "torch", "trl[peft]"]
selftest = { commands = "python train.py", skip_imports = "trl", mounts = "MOUNT", deadline = 60 }

[pools.eks]
gpu = "A10G"
driver = "580"
kubernetes.volumes = { path = "/fsx", claim = "fsx" }
slurm.mounts = "/lustre:/fsx"
"""


@pytest.fixture
def request_for(tmp_path):
    def make(cell, mount="/srv/large:/model:ro"):
        (tmp_path / "matrix.toml").write_text(MATRIX.replace("MOUNT", mount))
        matrix = load_matrix(tmp_path / "matrix.toml")
        image = SimpleNamespace(config=SimpleNamespace(labels={labels.CELL: cell}))
        return matrix.workspace, Request(matrix.config.selftest, pool=matrix.pool("eks")).for_image(matrix, image)

    return make


def test_a_block_adds_its_own_checks_and_its_packages(request_for):
    assert request_for(TEAM)[1].selftest_arguments() == [
        *("--deadline=60", "--package=flash-attn", "--package=trl", "--skip-import=trl"),
        *("--command=true", "--command=python train.py"),
    ]
    for other in (PLAIN, "of-another-matrix"):
        assert request_for(other)[1].selftest_arguments() == ["--deadline=900", "--command=true"]


def test_packages_and_mounts_are_no_part_of_the_checks_that_evidence_must_have(request_for):
    settings = request_for(TEAM)[1].settings
    assert user_checks_of(settings) == user_checks_of(type(settings)(commands=settings.commands))


def test_pods_mount_what_the_pool_does_not_provide(request_for):
    workspace, request = request_for(TEAM)
    pod = kubernetes_objects(ClusterTest(workspace, "kubernetes", request).job("j", DIGEST), "i")[0]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert [mount["mountPath"] for mount in container["volumeMounts"]][2:] == ["/fsx", "/model"]
    assert container["volumeMounts"][-1]["readOnly"] and "--keep-network" in container["command"]
    assert pod["spec"]["volumes"][-1]["hostPath"] == {"path": "/srv/large", "type": "Directory"}

    workspace, request = request_for(TEAM, "data:/model")
    with pytest.raises(InputError, match=r"pods cannot see .*/data\b.*add a volume at /model"):
        kubernetes_objects(ClusterTest(workspace, "kubernetes", request).job("j", DIGEST), "i")


def test_slurm_mounts_a_folder_beside_the_matrix(request_for, tmp_path):
    workspace, request = request_for(TEAM, "my $data:/model:ro")
    job, mount = ClusterTest(workspace, "enroot", request).job("j", DIGEST), f"'{tmp_path}/my $data:/model:ro'"
    assert f'--container-mounts="$PWD",/lustre:/fsx,{mount}\n' in slurm_script(job, "enroot", "image")
    assert f"--bind={mount}\n" in slurm_script(job, "apptainer", "image")


def test_a_fault_of_the_node_writes_no_evidence(request_for, tmp_path):
    workspace, request = request_for(PLAIN)
    result = result_json(statuses={"devices": "failed"})
    result["runs"][0]["checks"][1] |= {"rule": "gpu-busy", "detail": "300 MiB free on GPU-0 of node gpu-07"}
    observation = Observation(RESULT_PREFIX + json.dumps(result), "", "a test", "--gpus", 3)
    with pytest.raises(EnvironmentFault, match=r"node gpu-07\. Find the process"):
        record_run(workspace, PLAIN, DIGEST, "docker", request, observation)
    assert not list(tmp_path.glob(".build-images/evidence/*"))


def test_the_traceback_of_a_failed_import_stays_out_of_evidence():
    result = result_json(statuses={"imports": "failed"})
    result["runs"][0]["checks"][-1]["data"] = {"output": {"import ours": "TOKEN = 'secret'"}}
    assert "secret" not in json.dumps(Result.model_validate(result).without_user_text().to_json())


def test_the_second_suite_takes_a_shared_gpu_and_a_compiler_that_is_off():
    def shortfalls(version, **statuses):
        result = result_json("multi-gpu", statuses={"libraries": "passed"} | statuses, suite_version=version)
        result["runs"][0]["ranks"][1]["gpu"]["uuid"] = "GPU-0"
        return Result.model_validate(result | {"level": "gpu"}).shortfalls()

    assert shortfalls(2) == shortfalls(2, compile="not-applicable") == []
    assert shortfalls(2, compile=None) == ["compile missing on cuda"]
    assert shortfalls(2, libraries="not-applicable") == ["libraries missing on cuda"]
    assert "fsdp missing on cpu" in shortfalls(1)


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ('files = { "/app" = "src", "/etc/nccl.conf" = "nccl.conf" }', ["/app"]),
        ('packages = ["numpy", "ours @ git+https://example.com/ours.git@v1"]', ["ours"]),
        ('files = { "/app" = "src" }\nselftest.commands = "python /app/train.py"', []),
    ],
)
def test_own_code_without_a_check(tmp_path, lines, code):
    (tmp_path / "src").mkdir()
    for name in ("src/train.py", "nccl.conf"):
        (tmp_path / name).touch()
    (tmp_path / "matrix.toml").write_text(f'[[matrix]]\ntorch = "2.14.1"\ncuda = "13.0"\n{lines}\n')
    matrix = load_matrix(tmp_path / "matrix.toml")
    assert unchecked_code(matrix.cells[0], matrix.selftest_for(PLAIN)) == code
