"""The life of one task: meet the others, then lead or follow."""

from __future__ import annotations

import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from gpu_selftest import network
from gpu_selftest.channel import Channel
from gpu_selftest.launchers import Task
from gpu_selftest.options import Options
from gpu_selftest.result import Device, Result, Run
from gpu_selftest.rules import Failure, Rule
from gpu_selftest.supervisor import meeting
from gpu_selftest.supervisor.agent import Agent
from gpu_selftest.supervisor.coordinator import Coordinator, uncoordinated
from gpu_selftest.supervisor.local_network import settings_set_aside
from gpu_selftest.supervisor.process import count_gpus
from gpu_selftest.supervisor.team import Team

# How long past the deadline a task waits for the report of task 0, which may have started later.
_REPORT_SECONDS = 30.0


def run_task(task: Task, options: Options, publish: Callable[[Result], None]) -> int:
    """Returns the exit status. Task 0 publishes the result; the others only if they lose task 0."""
    started = time.monotonic()
    deadline = started + options.deadline
    device: Device = "cpu" if options.cpu else "cuda"

    def conclude(runs: list[Run]) -> int:
        result = Result(task.started_by, time.monotonic() - started, runs)
        publish(result)
        return result.exit_status

    _on_signal(_give_up)
    try:
        ranks = _ranks_to_start(task, options, deadline)
        if task.index > 0:
            agent = Agent(meeting.join(task, ranks, deadline), task, options)
            _on_signal(agent.interrupt)
            return agent.serve(deadline + _REPORT_SECONDS)
        followers = meeting.host(task, deadline)
    except Failure as failure:
        return conclude([uncoordinated(device, options.checks, failure)])

    ours, theirs = socket.socketpair()
    agent = Agent(Channel(theirs), task, options)
    _on_signal(agent.interrupt)
    serving = threading.Thread(target=agent.serve, args=(deadline + _REPORT_SECONDS,))
    serving.start()
    team = Team([meeting.Member(0, Channel(ours), network.node_name(), ranks), *followers])
    status = 1
    try:
        runs = Coordinator(team, options.checks, deadline).run(device)
        if network.is_loopback(team.lead_address) and not options.keep_network and (names := settings_set_aside()):
            runs[0].notes.append(f"all ranks are on one machine, so {', '.join(names)} did not apply")
        status = conclude(runs)
    finally:
        # Only now may the others exit: a launcher kills every task as soon as one has failed.
        team.send("verdict", status=status)
        serving.join()
    return status


def _ranks_to_start(task: Task, options: Options, deadline: float) -> int:
    if task.local_rank is not None:
        return 1
    if options.cpu:
        return 2 if task.started_by == "self" else 1
    # Without a GPU one rank still starts, to find out why there is none.
    return max(1, count_gpus(deadline))


def _on_signal(handler: Callable[[str], None]) -> None:
    def call(name: str, *_: object) -> None:
        handler(name)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, partial(call, number.name))


def _give_up(signal_name: str) -> None:
    raise Failure(Rule.RANK_CRASHED, f"{network.node_name()} got {signal_name} before the ranks started")
