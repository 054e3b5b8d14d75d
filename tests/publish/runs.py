"""Runs made from the results of a real H100 and H200.

Those had one GPU. A larger run repeats their ranks, so it says nothing about any hardware.
"""

import json
from datetime import datetime, timedelta, timezone
from functools import cache
from pathlib import Path

from builder.evidence.record import Evidence
from builder.evidence.result import Result
from builder.judge.facts import AuditFindings, Facts, NodeFindings
from builder.judge.standing import standing_of
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.policy import policy_of
from builder.rules.verdict import Stack

RESULTS = Path(__file__).parents[1] / "released/0.1.0/results"
DIGEST = "sha256:" + "0" * 64
STACK = Stack("2.14.1", "13.0", kernels=("sm_86", "sm_90"))
START = datetime(2026, 1, 1, tzinfo=timezone.utc)
NOW = START + timedelta(days=100)

H100, H200, A10G = ("NVIDIA H100 80GB HBM3", "9.0"), ("NVIDIA H200", "9.0"), ("NVIDIA A10G", "8.6")
R580, R595 = "580.178.04", "595.45.04"


@cache
def real_result(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def passed(minute, **how):
    is_large = how.get("gpus", 1) * how.get("nodes", 1) > 1
    return run_from("torchrun-two-ranks-sharing-h200" if is_large else "one-h100", minute, **how)


def failed(minute, **how):
    return run_from("neighbour-leaves-1200-mib", minute, **how)


def hung(minute, **fields):
    return _evidence(minute, failure="it was stopped at the deadline", **fields)


def on_cpu(minute, status="passed", **fields):
    result = real_result("one-h100")
    checks = [{"name": name, "status": status} for name in ("devices", "compile", "user")]
    part = result["runs"][1] | {"checks": checks + result["runs"][1]["checks"]}
    result = Result.model_validate(result | {"level": "cpu", "runs": [part]})
    return _evidence(minute, gpu_access=None, result=result, **fields)


def run_from(name, minute, gpus=1, nodes=1, gpu=H100, driver=R580, suite=1, tokens=None, bandwidth=None, **fields):
    """`gpus` is the number in each node. A list for `gpu` or `driver` gives each node its own."""
    result = real_result(name)
    first, *rest = result["runs"]

    def rank(number):
        model, version = (it[number // gpus] if isinstance(it, list) else it for it in (gpu, driver))
        seen = model and {"name": model[0], "capability": model[1], "uuid": f"GPU-{number}"}
        return {"rank": number, "host": f"node-{number // gpus}", "driver": version, "gpu": seen}

    checks = [check for check in first["checks"] if check["name"] != "user"] + [{"name": "user", "status": "passed"}]
    if bandwidth:
        checks = [it | {"data": {"busbw_gb_per_s": bandwidth}} if it["name"] == "collectives" else it for it in checks]
    if tokens is not None:
        figure = {"gpu": gpu[0], "workload": fields.pop("workload", "llama"), "tokens_per_second": tokens}
        checks.append({"name": "throughput", "status": "passed", "data": figure})
    level = "multi-node" if nodes > 1 else "multi-gpu" if gpus > 1 else "gpu"
    part = first | {"ranks": list(map(rank, range(gpus * nodes))), "checks": checks}
    result = Result.model_validate(result | {"level": level, "suite_version": suite, "runs": [part, *rest]})
    return _evidence(minute, nodes=nodes, result=result, **fields)


def as_it_ran(name, minute, **changes):
    return _evidence(minute, result=Result.model_validate(real_result(name) | changes))


def _evidence(minute, after=(), **fields):
    usual = {"digest": DIGEST, "identified_by": "a test", "launcher": "docker", "gpu_access": "--gpus"}
    follows = tuple(run.id for run in after)
    return Evidence(**(usual | fields), finished=START + timedelta(minutes=minute), follows=follows)


def policy_with(pools=None, **tables):
    return policy_of(matrix_from(Config.model_validate({"pools": pools or {}, **tables})))


def judged(runs, policy=None, stack=STACK, now=NOW, **facts):
    """The standing of an image whose audit found nothing."""
    policy = policy or policy_with()
    clean = AuditFindings(on_nodes=tuple(NodeFindings(node=node, findings=()) for node in policy.nodes))
    return standing_of(Facts("image", DIGEST, stack, **({"audit": clean} | facts)), runs, policy, now)


def states(standing):
    return [status.state for status in standing.all_targets]
