"""The main loop of a rank: run the check that the coordinator names, and answer."""

from __future__ import annotations

import faulthandler
import importlib
import os
import re
import shutil
import signal
import socket
import sys
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_selftest.catalogue import BY_NAME, Check
from gpu_selftest.channel import Channel
from gpu_selftest.diagnose import describe, diagnose
from gpu_selftest.nvidia import nccl
from gpu_selftest.nvidia.transport import Transport
from gpu_selftest.options import Options
from gpu_selftest.rank.assignment import Assignment
from gpu_selftest.rank.context import Context
from gpu_selftest.rank.software import observe_software
from gpu_selftest.result import RankInfo, failed, passed
from gpu_selftest.rules import Failure, Rule

_LONGEST_TRACEBACK = 6000


def main(descriptor: int) -> None:
    """Runs until the agent kills it: an orderly exit can wait for ever on peers that have gone."""
    agent = Channel(socket.socket(fileno=descriptor))
    first = next(iter(agent))
    assignment = Assignment(**first["assignment"])
    _fork_guard(Path(assignment.task_scratch))
    # faulthandler works in the signal handler itself, so also while a call into CUDA holds the GIL.
    stack_file = assignment.stack_file.open("w")
    faulthandler.enable(stack_file)
    faulthandler.register(signal.SIGUSR1, stack_file)
    # FSDP warns at length about torch's own internals, on every rank, which would bury the report.
    warnings.filterwarnings("ignore", module=r"torch\.(distributed|utils\._contextlib)")

    context = Context(assignment, Options(**first["options"]))
    agent.send("ready", info=asdict(context.describe()), ports=context.reserve_ports())
    for message in agent:
        context.meet([RankInfo.from_json(peer) for peer in message["peers"]], message["ports"])
        agent.send("outcome", **_answer(BY_NAME[message["name"]], context), software=asdict(observe_software()))


def _fork_guard(task_scratch: Path) -> None:
    """Leaves a child that cleans up and ends our whole process group if the agent dies of SIGKILL."""
    if os.fork() == 0:
        try:
            os.read(sys.stdin.fileno(), 1)
            shutil.rmtree(task_scratch, ignore_errors=True)
        finally:
            os.killpg(0, signal.SIGKILL)


def _answer(check: Check, context: Context) -> dict[str, Any]:
    assignment = context.assignment
    if assignment.rank > 0 and (check.runs_on == "rank 0" or (check.runs_on == "every GPU" and assignment.shares_gpu)):
        return {"outcome": asdict(passed("rank 0 covers it"))}
    trace, lost_group = "", False
    try:
        context.require_device()
        return {"outcome": asdict(importlib.import_module(f"gpu_selftest.checks.{check.name}").run(context))}
    except Failure as known:
        failure = known
    except Exception as error:
        # NCCL's exceptions say "unhandled system error". The reason is in its log.
        trace = "\n".join([traceback.format_exc(), *nccl.warnings(context.nccl_log())])
        trace = trace.replace(assignment.scratch, "$TMPDIR")  # So that ranks' tracebacks merge.
        failure = Failure(diagnose(trace, check.default_rule), describe(error))
        if failure.rule in (Rule.EFA_FALLBACK, Rule.IB_FALLBACK) and context.options.network:
            # Newer releases do not say which network they failed to start, and none says why in a warning.
            failure = Transport.from_log(context.nccl_log()).fallback(context.options.network)
        # gloo raises plain RuntimeErrors, which name its source files.
        lost_group = context.group_failed_to_start or bool(re.search(r"NCCL (error|comm)|gloo/", str(error)))
    outcome = failed(context.node_fault(failure.rule) or failure)
    return {"outcome": asdict(outcome), "traceback": trace[-_LONGEST_TRACEBACK:], "lost_group": lost_group}
