"""Self-test results and evidence, made up for tests of what reads them."""

import itertools
from datetime import datetime, timedelta, timezone

from builder.evidence.record import Evidence
from builder.evidence.result import Result

CHECKS = ("driver", "devices", "collectives", "mpi", "fsdp", "sampler", "eval", "compile", "user")
A10G, H100 = ("NVIDIA A10G", "8.6"), ("NVIDIA H100 80GB HBM3", "9.0")

_clock = (datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(minutes=10 * step) for step in itertools.count())


def result_json(level="gpu", gpu=A10G, driver="580.95.05", statuses=None, bandwidth=100.0, **fields):
    """`statuses` replaces the status of checks on the main device, where None leaves one out."""

    of_suite = {"libraries": "passed"} if fields.get("suite_version", 1) > 1 else {}

    def run(device, ranks, changes):
        usual = {"mpi": "not-applicable", "driver": "passed" if device == "cuda" else "not-applicable"}
        checks = [
            {
                "name": name,
                "status": status,
                "rule": "fsdp-mismatch" if status == "failed" else None,
                "detail": f"{name} <{status}>",
                "data": {"busbw_gb_per_s": bandwidth},
            }
            for name, status in (dict.fromkeys(CHECKS, "passed") | of_suite | usual | changes).items()
            if status
        ]
        on_gpu = [
            {"driver": driver, "gpu": {"name": gpu[0], "capability": gpu[1], "uuid": f"GPU-{n}"}} for n in range(ranks)
        ]
        observed = [{"rank": n, "host": "node", **(on_gpu[n] if device == "cuda" else {})} for n in range(ranks)]
        return {"device": device, "ranks": observed, "checks": checks}

    runs = [run("cpu" if level == "cpu" else "cuda", 1 if level == "gpu" else 2, statuses or {})]
    runs += [run("cpu", 2, {})] if level == "gpu" else []
    passed = "failed" not in (statuses or {}).values()
    return {
        "schema": 1,
        "suite_version": 1,
        "passed": passed,
        "level": level,
        "started_by": "self",
        "runs": runs,
    } | fields


def make_evidence(digest, launcher="docker", *, efa=False, user_checks=(), failure=None, aim=(None, None), **result):
    """Each is later than the one before, beyond any doubt about clocks. With `failure`, there is no result."""
    return Evidence(
        digest=digest,
        identified_by="a test",
        finished=next(_clock),
        launcher=launcher,
        gpu_access=None if result.get("level") == "cpu" else "--gpus",
        nodes=2 if result.get("level") == "multi-node" else 1,
        aimed_at_pool=aim[0],
        aimed_at_driver=aim[1],
        required_efa=efa,
        user_checks=user_checks,
        result=None if failure else Result.model_validate(result_json(**result)),
        failure=failure,
    )
