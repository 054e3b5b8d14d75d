"""Healthy runs, in the form and the surroundings in which the self-test is shipped."""

import json
import sys

import pytest
import torch

from gpu_selftest import SUITE_VERSION
from tests.selftest.harness import PREFIX, contained, only, selftest


@pytest.fixture(scope="module")
def whole(selftest_zipapp):
    command = [*contained(), sys.executable, selftest_zipapp]
    identity = 'test "$(id -u)" = 54321 && test ! -w /tmp && test -w "$HOME"'
    env = {"PYTHONPATH": "", "GLOO_SOCKET_IFNAME": "ens5"}
    return selftest("--cpu", "--import", "json", "--command", identity, command=command, env=env)


def test_the_zipapp_passes_as_an_unknown_user_on_a_read_only_root_without_a_network(whole):
    whole.assert_passed("devices", "collectives", "fsdp", "sampler", "eval", "compile", "libraries", "user")


def test_stdout_holds_only_the_result_line(whole):
    assert whole.stdout.startswith(PREFIX)
    assert whole.stdout.count("\n") == 1


def test_the_result_describes_what_was_observed(whole):
    result = whole.result
    assert list(result) == [
        *("schema", "suite_version", "passed", "level", "started_by"),
        *("torch", "cuda", "nccl", "seconds", "runs"),
    ]
    assert (result["schema"], result["suite_version"]) == (1, SUITE_VERSION)
    assert (result["level"], result["started_by"], result["torch"]) == ("cpu", "self", torch.__version__)
    (run,) = result["runs"]
    assert run["device"] == "cpu"
    assert run["ranks"] == [{"rank": r, "host": "unresolvable", "driver": None, "gpu": None} for r in (0, 1)]
    assert list(whole.statuses()) == [
        *("driver", "devices", "collectives", "mpi", "fsdp", "sampler", "eval", "compile"),
        *("libraries", "throughput", "imports", "user"),
    ]
    for check in run["checks"]:
        assert check.keys() == {"name", "status", "seconds", "rule", "detail", "data"}
        assert check["detail"] in whole.stderr


def test_checks_that_do_not_apply_say_why(whole):
    assert (whole.check("driver")["status"], whole.check("mpi")["status"]) == ("not-applicable",) * 2
    assert "mpirun" in whole.check("mpi")["detail"]


def test_both_generations_of_fsdp_shard_and_resume(whole):
    data = whole.check("fsdp")["data"]
    assert data["distributed_checkpoint"]
    for generation in ("FSDP1", "FSDP2"):
        assert data[generation]["losses"] == pytest.approx(data["unsharded_losses"], rel=1e-5)
        assert data[generation]["resumed_losses"] == data[generation]["losses"][-3:]


def test_bandwidth_transport_and_limits_are_recorded(whole):
    assert whole.check("collectives")["data"]["transport"] == "gloo"
    assert whole.check("collectives")["data"]["busbw_gb_per_s"] > 0
    assert 200 < whole.check("devices")["data"]["shm_free_mib"] <= 256


def test_without_numpy_the_result_says_that_no_distributed_checkpoint_was_tested():
    run = selftest("--cpu", *only("fsdp"), faults=["no_numpy"])
    run.assert_passed("fsdp")
    assert run.check("fsdp")["data"]["distributed_checkpoint"] is False
    assert "was not tested" in run.check("fsdp")["detail"]


def test_only_skips_the_other_checks_and_output_gets_the_result(tmp_path):
    run = selftest("--cpu", *only("user"), "--command", "true", "--output", tmp_path / "result.json")
    run.assert_passed("user")
    assert {status for name, status in run.statuses().items() if name != "user"} == {"skipped"}
    assert json.loads((tmp_path / "result.json").read_text()) == run.result


def test_a_compiler_that_was_switched_off_is_reported():
    run = selftest("--cpu", *only("compile", "user"), "--command", "true", env={"TORCH_COMPILE_DISABLE": 1})
    assert (run.status, run.check("compile")["status"]) == (0, "not-applicable")
    assert "TORCH_COMPILE_DISABLE=1" in run.check("compile")["detail"]


def test_cpu_ranks_see_no_gpu():
    command = 'test "${CUDA_VISIBLE_DEVICES-unset}" = ""'
    run = selftest("--cpu", *only("user"), "--command", command, env={"CUDA_VISIBLE_DEVICES": "0"})
    run.assert_passed("user")


def test_a_run_that_checked_nothing_does_not_pass():
    run = selftest("--cpu", *only("driver", "user"))
    assert set(run.statuses().values()) == {"not-applicable", "skipped"}
    assert (run.status, run.result["passed"]) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "fsdb"], "invalid choice"),
        (["--deadline", "0"], "not a positive number"),
        (["--deadline", "nan"], "not a positive number"),
        (["--min-busbw", "fast"], "not a positive number"),
        (["--expect-nccl", "bundled"], "not a version"),
        (["--nodes", "0"], "not a positive whole number"),
        (["--nodes", "2"], "JOB_COMPLETION_INDEX is not set"),
        (["--output", "/no/such/folder/result.json"], "cannot write"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, complaint):
    run = selftest("--cpu", *arguments)
    assert (run.status, run.stdout) == (2, "")
    assert complaint in run.stderr
