"""How the tasks of a job find each other: all connect to task 0."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from gpu_selftest import network
from gpu_selftest.channel import Channel
from gpu_selftest.launchers import Task
from gpu_selftest.report import name_nodes, name_ranks, progress
from gpu_selftest.rules import Failure, Rule

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_HELLO_SECONDS = 5.0
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Member:
    """A task, as the coordinator sees it."""

    index: int
    channel: Channel
    host: str
    ranks: int


def host(task: Task, deadline: float) -> list[Member]:
    """Waits for all other tasks, and returns them in order."""
    if task.count == 1:
        return []
    progress(f"waiting for {task.count} tasks to meet")
    members: dict[int, Member] = {}
    try:
        with _listen(task, deadline) as server:
            while len(members) < task.count - 1:
                server.settimeout(_time_left(deadline))
                member = _greet(Channel(server.accept()[0]), task)
                if member:
                    members[member.index] = member
    except socket.timeout:  # noqa: UP041 (not yet TimeoutError in Python 3.9)
        missing = sorted(set(range(1, task.count)) - members.keys())
        raise Failure(Rule.RANK_DESYNC_TIMEOUT, _name_absent(task, missing, members), missing=missing) from None
    except (OSError, RuntimeError) as error:
        raise Failure(Rule.PORT_IN_USE, f"rank 0 cannot listen on port {task.port}: {error}") from None
    return [members[index] for index in sorted(members)]


def join(task: Task, ranks: int, deadline: float) -> Channel:
    while True:
        try:
            port = int(_store(deadline).get(_port_key())) if _port_is_taken(task) else task.port
            connection = socket.create_connection((task.host, port), min(_time_left(deadline), 10))
            break
        # Task 0 may start later, and a pod's name does not resolve before the pod runs.
        except (OSError, RuntimeError) as error:
            if time.monotonic() + _RETRY_SECONDS >= deadline:
                who = f"task {task.index} on {network.node_name()}"
                detail = f"{who} cannot reach rank 0 at {task.host}:{task.port}: {error}"
                raise Failure(Rule.RANK_DESYNC_TIMEOUT, detail, missing=[0]) from None
            time.sleep(_RETRY_SECONDS)
    connection.settimeout(None)
    channel = Channel(connection)
    channel.send("hello", index=task.index, count=task.count, host=network.node_name(), ranks=ranks)
    return channel


def _name_absent(task: Task, missing: list[int], members: dict[int, Member]) -> str:
    """Only Slurm says which nodes a job has. Elsewhere, those that did come are named."""
    who = f"node {name_ranks(missing)}" if task.local_rank is None else name_ranks(missing)
    heard = {network.node_name(), *(member.host for member in members.values())}
    if heard < set(task.nodes):
        return f"{who} never reached rank 0; nothing came from {name_nodes(set(task.nodes) - heard)}"
    return f"{who} never reached rank 0; the others are on {name_nodes(heard)}"


def _listen(task: Task, deadline: float) -> socket.socket:
    address = task.host if network.is_loopback(task.host) else ""
    if not _port_is_taken(task):
        return network.listen(address, task.port)
    server = network.listen(address, 0)
    _store(deadline).set(_port_key(), str(server.getsockname()[1]))
    return server


def _greet(channel: Channel, task: Task) -> Member | None:
    """None for a caller that is no task of this job, such as a health probe."""
    channel.socket.settimeout(_HELLO_SECONDS)
    hello = channel.receive() or {}
    if hello.get("count") != task.count or hello.get("index") not in range(1, task.count):
        channel.close()
        return None
    channel.socket.settimeout(None)
    return Member(hello["index"], channel, hello["host"], hello["ranks"])


def _port_is_taken(task: Task) -> bool:
    """torchrun keeps its own store on MASTER_PORT. Task 0 then takes a free port, and leaves it there."""
    return task.started_by == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _store(deadline: float) -> Store:
    from torch._C._distributed_c10d import TCPStore

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(address, port, timeout=timedelta(seconds=_time_left(deadline)))


def _port_key() -> str:
    return f"gpu-selftest/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/port"


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)
