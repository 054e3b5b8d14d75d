import pytest

from builder.explain import explain_text
from tests.support.nccl_logs import IB_LOG, NO_DEVICE_LOG, NO_LIBRARY_LOG, OLD_NO_LIBRARY_LOG, log_of

WANTED = log_of("NCCL_IB_HCA set to mlx5")
NO_PROVIDER = "libibverbs: Warning: no userspace device-specific driver found for mlx5_0\n"


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (WANTED + NO_DEVICE_LOG, "a job that is set up for InfiniBand"),
        (WANTED + NO_LIBRARY_LOG, "cannot open libibverbs.so.1"),
        (WANTED + OLD_NO_LIBRARY_LOG, "cannot open libibverbs.so.1"),
        (NO_PROVIDER + NO_DEVICE_LOG, "no provider"),
        ("NCCL WARN Error: network IB not found.", "found no adapter"),
        (log_of("NCCL_NET set by environment to IB") + "NCCL WARN Failed to initialize any NET plugin", "no adapter"),
    ],
)
def test_a_fall_back_from_infiniband(log, message):
    [cause] = explain_text(log)
    assert cause.rule == "ib-fallback" and message in cause.message


@pytest.mark.parametrize(
    "log",
    [
        WANTED + IB_LOG,
        NO_DEVICE_LOG,
        NO_LIBRARY_LOG,
        log_of("NCCL_IB_DISABLE set by environment to 1.") + WANTED + NO_DEVICE_LOG,
    ],
)
def test_a_healthy_log_and_a_cluster_that_wants_none(log):
    assert explain_text(log) == []
