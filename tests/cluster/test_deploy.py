"""What `deploy` refuses, and what its files say. The files run in test_slurm.py and test_kubernetes.py."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from builder.evidence.folder import evidence_path
from builder.jobs.job import Job
from builder.jobs.launching import torchrun_arguments
from builder.jobs.yaml_text import to_yaml
from builder.matrix.model import load_matrix
from builder.oci.image import copy_image
from builder.oci.reference import parse_reference
from builder.transports import open_store
from tests.cluster.small_image import AWKWARD, sightings
from tests.support.layers import image_of
from tests.support.registry import free_port
from tests.support.results import make_evidence
from tests.support.training_images import system, torch_wheels

ANYWAY = ("--pool", "p", "--allow-unvalidated", "--", "train.py")
ENV = {"PATH": "/usr/bin", "NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}


@pytest.fixture
def image(tmp_path):
    return image_of(tmp_path / "image", system(), torch_wheels(), env=ENV)


@pytest.fixture
def record(image):
    def write(**run):
        evidence = make_evidence(image.digest, **{"launcher": "kubernetes", "level": "multi-gpu"} | run)
        evidence.write(evidence_path(load_matrix().workspace, evidence))

    return write


def test_only_an_image_that_passed_on_every_driver_of_the_pool_is_deployed(cli, write_pool, image, record, registry):
    write_pool(launcher="kubernetes", driver=["550.127.05", "580.95.05"])
    copy_image(image, open_store(parse_reference(f"{registry}/train")), "latest")

    def deploy(*options, expect):
        return cli("deploy", "kubernetes", f"{registry}/train", "--pool", "p", *options, "--", "a.py", expect=expect)

    refused = deploy(expect=1)
    assert "has no evidence" in refused.err and refused.out == ""
    assert not deploy("--allow-unvalidated", "--json", expect=0).json["validated"]
    record()
    record(driver="550.127.05", launcher="docker")
    assert "p@550 untested" in deploy(expect=1).err
    deploy("--driver", "580.95.05", expect=0)
    assert "no driver 570" in deploy("--driver", "570", expect=1).err
    record(driver="550.127.05")
    job = next(yaml.safe_load_all(deploy(expect=0).out))
    assert job["spec"]["template"]["spec"]["containers"][0]["image"] == f"{registry}/train@{image.digest}"


def test_published_evidence_counts_until_a_later_run_fails(cli, write_pool, image, record, registry, tmp_path):
    write_pool({"publish": {"repository": f"{registry}/train"}}, launcher="kubernetes")
    record()
    cli("publish", "oci:image", "--name", "mine")
    next(tmp_path.glob(".build-images/evidence/*.json")).unlink()
    deploy = ("deploy", "kubernetes", f"{registry}/train:mine-p", "--pool", "p", "--json", "--", "train.py")
    assert cli(*deploy).json["validated"]
    record(statuses={"fsdp": "failed"})
    assert "p@580 failed" in cli(*deploy, expect=1).err


@pytest.mark.parametrize(
    ("launcher", "arguments", "message"),
    [
        ("enroot", ["kubernetes", "oci:image", *ANYWAY], "has the launcher enroot"),
        ("kubernetes", ["kubernetes", "oci:image", *ANYWAY], "pull from a registry"),
        ("enroot", ["slurm", "oci:image", "--name", "a\n#SBATCH", *ANYWAY], "--name takes"),
        ("enroot", ["slurm", "oci:image", "--driver", "580", *ANYWAY], "driver_options does not say"),
        ("enroot", ["slurm", "oci:image", *ANYWAY[:-1], "-m", "train"], "must start with a script or a program"),
    ],
)
def test_a_wrong_call_is_explained(cli, write_pool, image, launcher, arguments, message):
    write_pool(launcher=launcher)
    assert message in cli("deploy", *arguments, expect=2).err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"slurm": {"options": ["--gpus-per-task=1"]}}, "allocated per node"),
        ({"slurm": {"options": ["-q high"]}}, "not a long option"),
        ({"slurm": {"partition": "a\n#SBATCH --nodes=9"}}, "not one line"),
        ({"slurm": {"mounts": ["/a,/b"]}}, "/HOST:/CONTAINER"),
        ({"kubernetes": {"name_space": "a"}}, "Did you mean 'namespace'?"),
        ({"kubernetes": {"volumes": [{"path": "/a"}]}}, "exactly one of"),
        ({"kubernetes": {"repository": "oci:dist"}}, "not in a registry"),
    ],
)
def test_a_wrong_setting_is_explained(cli, write_pool, table, message):
    write_pool(**table)
    assert message in cli("test", "--pool", "p", expect=2).err


def test_a_pyxis_job_is_sound_shell_and_names_its_file_mounts_and_network(cli, tool, write_pool, image):
    write_pool(launcher="enroot", efa=True, slurm={"folder": "/fsx/images", "mounts": ["/fsx", "/a:/b:ro"]})
    outcome = cli("deploy", "slurm", "oci:image", "--nodes", 4, "--preflight", *ANYWAY)
    # The quoted variables are meant for the shell in the container.
    tool("shellcheck", "--exclude=SC2016,SC2054", "-", input=outcome.out)
    assert f"image=/fsx/images/sha256-{image.descriptor.hex}.sqsh\n" in outcome.out
    assert '--container-mounts="$PWD",/fsx,/a:/b:ro\n' in outcome.out
    assert "#SBATCH --gpus-per-node=2\n" in outcome.out
    assert outcome.out.count("export FI_EFA_USE_HUGE_PAGE=0; export NCCL_NET=Libfabric; ") == 2
    assert "build-images export oci:image --pool p" in outcome.err


def test_pyxis_pulls_by_a_name_without_the_at_sign_that_enroot_3_takes_for_a_login(cli, write_pool, image, tmp_path):
    write_pool(launcher="enroot", slurm={"pull": True, "repository": "registry.example:5000/ml/train"})
    named = cli("deploy", "slurm", "oci:image", "--json", *ANYWAY).json["image"]
    assert named == f"registry.example:5000#ml/train:{image.digest}"
    image_of(tmp_path / "zstd", {"/file": "text"}, compression="zstd")
    assert "zstd layers" in cli("deploy", "slurm", "oci:zstd", *ANYWAY, expect=2).err


def test_yaml_keeps_text_as_it_is():
    document = {"a": [*AWKWARD, {"null": "on", "b": [], "c": [1, True]}], "0o7": {"d": {}}}
    assert yaml.safe_load(to_yaml(document)) == document
    assert not re.search(r"- (y|1e3)$", to_yaml(document), re.MULTILINE)


@pytest.mark.parametrize("start", [["show.py"], [sys.executable, "show.py"], ["torchrun", "-m", "--", "show"]])
def test_the_real_torchrun_hands_the_arguments_on_unchanged(tool, tmp_path, start):
    (tmp_path / "show.py").write_text("import json, sys; sys.stdout.write(f'SAW {json.dumps(sys.argv[1:])}\\n')")
    job = Job("train", "digest", None, nodes=1, cpu=True, command=(*start, *AWKWARD))
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    printed = tool(Path(sys.executable).with_name("torchrun"), *place, *torchrun_arguments(job), cwd=tmp_path)
    assert sightings(printed) == [AWKWARD] * 2


def test_settings_that_changed_since_the_test_get_a_warning(cli, write_pool, image):
    write_pool(launcher="enroot")
    passed = make_evidence(image.digest, "enroot", level="multi-gpu")
    passed = passed.model_copy(update={"job_settings": load_matrix().pool("p").job_settings})
    passed.write(evidence_path(load_matrix().workspace, passed))
    deploy = ("deploy", "slurm", "oci:image", "--pool", "p", "--cpu", "--", "a.py")
    assert "differ" not in cli(*deploy).err
    write_pool(launcher="enroot", slurm={"options": ["--gres=gpu:4"]})
    changed = cli(*deploy)
    assert "differ from those that the image passed with" in changed.err and "--gres" not in changed.out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["deepspeed", "train.py"], "would start every rank many times"),
        (["/bin/python3", "-u", "-m", "torch.distributed.run", "train.py"], "would start every rank many times"),
        (["torchrun", "--nnodes", "1", "train.py"], "Leave out --nnodes"),
        (["train.py --lr 3"], "Leave out the quotes"),
    ],
)
def test_a_command_that_cannot_work_under_torchrun_is_refused(cli, write_pool, image, command, message):
    write_pool(launcher="enroot")
    assert message in cli("deploy", "slurm", "oci:image", *ANYWAY[:-1], *command, expect=2).err
    assert "--nnodes 7" in cli("deploy", "slurm", "oci:image", *ANYWAY[:-1], "torchrun", "a.py", "--nnodes", "7").out


def test_a_job_to_carry_comes_with_a_warning_if_it_cannot_pass(cli, write_pool, image):
    write_pool(launcher="kubernetes", kubernetes={"repository": "registry.example.com/train"})
    assert "warning" not in cli("test", "oci:image", "--pool", "p", "--emit-job", "good").err
    warnings = cli("test", "oci:image", "--pool", "p", "--driver", "470", "--emit-job", "bad").err
    assert "lists no driver 470" in warnings and "The audit predicts a failure" in warnings
