"""Every check fails when its fault is planted. Faults that do not mask each other share a run."""

import sys

import pytest

from tests.selftest.harness import MODULE, MPIRUN, contained, only, selftest


@pytest.fixture(scope="module")
def faulty():
    return selftest(
        *("--cpu", "--import", "no_such_module"),
        faults=[
            "corrupt_broadcast",
            "gradients_are_summed",
            "old_sampler_padding",
            "padded_evaluation",
            "lstm_lacks_its_library",
        ],
        env={"CXX": "/bin/false"},
    )


@pytest.fixture(scope="module")
def faulty_otherwise():
    return selftest(
        *("--cpu", "--min-busbw", "100000"),
        faults=["checkpoint_loses_momentum", "fork_gives_enomem", "compile_stays_eager", "wrong_fft"],
    )


def test_one_wrong_value_on_one_rank(faulty):
    detail = faulty.failure("collectives", "collective-mismatch")["detail"]
    assert detail.startswith("rank 1 on ")
    assert "broadcast" in detail
    assert "all-reduce" not in detail


def test_a_wrong_all_to_all_and_a_broadcast_that_fails_only_when_large():
    run = selftest("--cpu", *only("collectives"), faults=["all_to_all_keeps_its_own", "large_broadcast_is_cut_short"])
    detail = run.failure("collectives", "collective-mismatch")["detail"]
    assert detail.endswith("from all-to-all of 2 values, all-to-all of 262144 values, broadcast of 16 MiB")


def test_a_library_that_is_gone(faulty):
    assert "LSTM (cuDNN): RuntimeError: cuDNN error" in faulty.failure("libraries", "missing-library")["detail"]


def test_a_library_that_computes_wrongly(faulty_otherwise):
    assert "FFT (cuFFT) differs" in faulty_otherwise.failure("libraries", "library-fault")["detail"]


def test_checks_after_a_group_that_did_not_start_are_skipped():
    run = selftest("--cpu", *only("collectives", "fsdp"), faults=["broken_group"])
    run.failure("collectives", "efa-fallback")
    assert (run.check("fsdp")["status"], run.check("fsdp")["detail"]) == ("skipped", "collectives failed")


def test_a_wrong_gradient_reduction(faulty):
    detail = faulty.failure("fsdp", "fsdp-mismatch")["detail"]
    assert "FSDP2: sharded and unsharded losses differ" in detail
    assert "at step 2" in detail


def test_a_sampler_with_the_old_padding_bug(faulty):
    assert "1 samples on 3 replicas" in faulty.failure("sampler", "sampler")["detail"]


def test_an_evaluation_that_counts_the_padding(faulty):
    detail = faulty.failure("eval", "sampler")["detail"]
    assert f"tokens={18 * 16}" in detail
    assert f"tokens={17 * 16}" in detail


def test_no_working_compiler(faulty):
    assert "Traceback" in "".join(faulty.failure("compile", "jit-toolchain")["data"]["stacks"].values())


def test_a_missing_module(faulty):
    assert "No module named 'no_such_module'" in faulty.failure("user", "user-check")["detail"]


def test_bandwidth_below_the_floor(faulty_otherwise):
    assert 0 < faulty_otherwise.failure("collectives", "low-bandwidth")["data"]["busbw_gb_per_s"] < 100000


def test_a_checkpoint_that_loses_the_optimizer_state(faulty_otherwise):
    assert "after resuming" in faulty_otherwise.failure("fsdp", "fsdp-mismatch")["detail"]


def test_a_fork_that_gives_enomem(faulty_otherwise):
    assert "Cannot allocate memory" in faulty_otherwise.failure("eval", "efa-fork-enomem")["detail"]


def test_a_compile_that_silently_stays_eager(faulty_otherwise):
    assert "eager" in faulty_otherwise.failure("compile", "jit-toolchain")["detail"]


def test_a_failure_spares_the_checks_that_it_does_not_touch(faulty_otherwise):
    assert faulty_otherwise.check("sampler")["status"] == "passed"


def test_a_command_that_fails_on_one_rank():
    run = selftest("--cpu", *only("user"), "--command", 'echo "rank $RANK says no"; exit $RANK')
    check = run.failure("user", "user-check")
    assert check["data"]["failed"] == [1]
    assert check["detail"].endswith("exited with status 1: rank 1 says no")


def test_a_wrong_matrix_product_ends_the_run():
    run = selftest("--cpu", faults=["wrong_matrix_product"])
    assert run.failure("devices", "gpu-fault")["data"]["failed"] == [1]
    assert (run.check("fsdp")["status"], run.check("fsdp")["detail"]) == ("skipped", "devices failed")


def test_ranks_that_wait_for_a_long_evaluation_under_the_collective_timeout():
    run = selftest("--cpu", *only("eval"), faults=["waiting_ranks_keep_the_short_timeout"])
    assert run.failure("eval", "rank-desync-timeout")["detail"].startswith("rank 1 on ")


def test_an_mpi_that_does_not_reduce():
    run = selftest("--cpu", *only("mpi"), command=[*MPIRUN, "-n", "2", *MODULE], faults=["mpi_sums_nothing"])
    assert "all-reduce" in run.failure("mpi", "collective-mismatch")["detail"]


def test_another_nccl_than_the_image_was_locked_with(standins):
    env = {"LD_PRELOAD": standins / "libnccl.so", "BUILD_IMAGES_NCCL_VERSION": "2.28.9"}
    run = selftest("--cpu", *only("collectives"), env=env)
    assert "expected NCCL 2.28.9, but torch loaded 2.27.5" in run.failure("collectives", "nccl-skew")["detail"]
    assert run.result["nccl"] == "2.27.5"


def test_ranks_with_different_nccls(standins):
    env = {"LD_PRELOAD": standins / "libnccl.so", "STANDIN_NCCL_SKEW": 1}
    run = selftest("--cpu", *only("collectives"), env=env)
    assert "2.27.5 and 2.27.6" in run.failure("collectives", "nccl-skew")["detail"]


def test_a_torch_that_cannot_be_imported(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.14.1'\ncuda = '13.0'\n")
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('undefined symbol: ncclCommSuspend')")
    run = selftest("--cpu", command=["env", "-C", tmp_path, *MODULE])
    assert "ncclCommSuspend" in run.failure("devices", "nccl-skew")["detail"]
    assert run.result["torch"] == "2.14.1"


@pytest.mark.parametrize(
    ("shm", "check", "rule"),
    [("size=4m", "devices", "shm-too-small"), ("ro", "devices", "nonroot"), ("noexec", "compile", "nonroot")],
)
def test_a_container_with_no_room_to_work(selftest_zipapp, shm, check, rule):
    command = [*contained(shm), sys.executable, selftest_zipapp]
    selftest("--cpu", *only(check), command=command).failure(check, rule)
