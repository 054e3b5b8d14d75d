"""The commands, options, keys, rule ids and JSON fields of release 0.1.0. Later releases may only add to them."""

import json
import os
import sys

import pytest

from builder.evidence.record import Evidence
from tests.released import frozen, surface
from tests.released.frozen import CELL
from tests.runners.test_probe import NVML
from tests.support.libraries import gcc
from tests.support.small_images import torch_image
from tests.support.training_images import cuda_base
from tests.support.wheels import make_wheel

RECORDED = frozen.recorded("commands")
FIELDS = frozen.recorded("json-fields")

# No index has this torch, so the cell fills `errors`.
WITH_A_FAILING_CELL = [{"torch": ["2.14.1", "2.0.99"], "cuda": "13.0"}]
LOG = """\
[rank0]: Traceback (most recent call last):
[rank0]: RuntimeError: CUDA error: no kernel image is available for execution on the device
"""


def assert_has_released_fields(command, *outputs):
    assert set(FIELDS[command]) - {field for text in outputs for field in surface.json_fields(text)} == set()


def name_of(image):
    return f"{image.source}@{image.digest}"


def uses_in(commands):
    return {
        (command, kind, name, use)
        for command, kinds in commands.items()
        for kind, parameters in kinds.items()
        for name, uses in parameters.items()
        for use in uses
    }


def test_every_argument_and_option_takes_what_it_took():
    assert uses_in(RECORDED["commands"]) - uses_in(surface.commands()) == set()


def test_nothing_new_is_required():
    released = RECORDED["commands"]
    required = [
        (command, name)
        for command, kinds in surface.commands().items()
        for kind, parameters in kinds.items()
        for name, uses in parameters.items()
        if command in released and name not in released[command][kind] and "left out" not in uses
    ]
    assert required == []


@pytest.mark.parametrize("option", ["-h", "--help", "--version"])
def test_the_program_keeps_its_own_options(cli, option):
    assert cli(option).out


def test_matrix_toml_keeps_its_keys():
    assert set(RECORDED["matrix keys"]) - set(surface.matrix_keys()) == set()


def test_the_catalogue_keeps_its_rule_ids():
    assert set(RECORDED["rules"]) - set(surface.rule_ids()) == set()


def test_the_fields_of_every_command_with_json_are_recorded():
    assert set(FIELDS) == {name for name, command in RECORDED["commands"].items() if "--json" in command["options"]}


@pytest.fixture
def printed(cli):
    """A command's JSON, whether or not its checks pass."""
    return lambda *arguments: cli(*arguments, "--json", expect=None).out


def test_the_json_of_init_explain_and_clean(printed, tmp_path):
    assert_has_released_fields("init", printed("init"))
    (tmp_path / "known.log").write_text(LOG)
    (tmp_path / "own.log").write_text("[rank1]: Traceback (most recent call last):\n[rank1]: KeyError: 'label'\n")
    assert_has_released_fields("explain", printed("explain", "known.log"), printed("explain", "own.log"))
    assert_has_released_fields("clean", printed("clean"))


def test_the_json_of_probe(tool, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_bytes(gcc(NVML, "-shared", "-fPIC", "-DINIT=0"))
    (tmp_path / "nvidia-ctk").write_text("#!/bin/sh\necho NVIDIA Container Toolkit CLI version 1.18.0\n")
    (tmp_path / "nvidia-ctk").chmod(0o755)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert_has_released_fields("probe", tool(sys.executable, "-m", "builder", "probe", "--json", env=env))


def test_the_json_of_plan(printed, project):
    pools = {
        "old": {"gpu": "A10G", "driver": "470.82.01"},
        "efa": {"instance": "p5.48xlarge", "driver": "580", "efa": True, "runs_on": {"580": "gpu"}},
    }
    project.write(pools=pools)
    assert_has_released_fields("plan", printed("plan"), printed("plan", "--jobs"))


def test_the_json_of_lock(printed, project):
    make_wheel(project.wheels, "extra", "1.0")
    project.write({"packages": ["extra"]}, WITH_A_FAILING_CELL)
    first = printed("lock")
    make_wheel(project.wheels, "extra", "2.0")
    assert_has_released_fields("lock", first, printed("lock", "--only", CELL, "--upgrade"))


def test_the_json_of_audit_strip_and_diff(printed):
    healthy, with_compat = name_of(torch_image()), name_of(torch_image(cuda_base()))
    with frozen.copy_of("plain"):
        assert_has_released_fields("audit", printed("audit", with_compat))
        stripped = printed("strip", with_compat, "--output", "oci:stripped")
        kept = printed("strip", with_compat, "--output", "oci:kept", "--driver", "525.60.13", "--gpu", "H100")
        assert_has_released_fields("strip", stripped, kept)
        older = name_of(
            torch_image({"/var/lib/dpkg/status": "Package: libc6\nStatus: install ok installed\nVersion: 2\n"})
        )
        assert_has_released_fields("diff", printed("diff", healthy, "--against", older))


def test_the_json_of_test(printed):
    with frozen.copy_of("every-key"):
        collected = [printed("test", "--collect", f"jobs/{job}") for job in ("kubernetes", "slurm")]
    with frozen.copy_of("plain"):
        assert_has_released_fields("test", *collected, printed("test", "--pool", "eks-g5", "--emit-job", "job"))


def test_the_json_of_commands_on_a_published_image(cli, printed):
    older = f"oci:dist:{CELL}-c65e60b3fad9"
    with frozen.copy_of("plain"):
        questions = [
            [older, "--pool", "h100"],
            [f"oci:dist:{CELL}", "--driver", "580.95.05"],
            ["oci:dist", "--driver", "580.95.05"],
        ]
        assert_has_released_fields("verify", *(printed("verify", *question) for question in questions))
        assert_has_released_fields("report", printed("report"))
        assert_has_released_fields("export", printed("export", CELL, "--format", "sqsh", "--compression", "gzip"))
        options = ("--pool", "slurm", "--allow-unvalidated", "--json", "--", "train.py")
        assert_has_released_fields("deploy", cli("deploy", "slurm", CELL, *options).out)


def test_the_json_of_publish(printed):
    with frozen.copy_of("plain") as folder:
        # A new image with the released pass on an H100 would take the cell's tag from one that covers more.
        image = torch_image({"/version": "2"})
        passed = json.loads((folder / ".build-images/evidence/8e2373c009f7-71523d5f3ef1.json").read_text())
        evidence = Evidence.from_json(passed | {"digest": image.digest}, "a test")
        evidence.write(folder / ".build-images/evidence" / f"{image.descriptor.hex[:12]}-{evidence.id}.json")
        narrower = printed("publish", name_of(image), "--name", CELL)
        refused = printed("publish", f"oci:dist:{CELL}-c65e60b3fad9")
        unnamed = printed("publish", name_of(torch_image({"/version": "3"})))
        assert_has_released_fields("publish", narrower, refused, unnamed)


def test_the_json_of_build(printed):
    with frozen.copy_of("every-key") as folder:
        next(folder.glob("images/cells/*-compat/lock.json")).unlink()
        assert_has_released_fields("build", printed("build", "--system-only", "--locked", "--offline"))


@pytest.mark.engine
def test_the_json_of_release(printed, buildable):
    pools = {"g5": {"gpu": "A10G", "driver": "580"}}
    buildable.write({"packages": ["stand-in-suite"]}, WITH_A_FAILING_CELL, pools=pools)
    assert_has_released_fields("release", printed("release", "--cpu"))
