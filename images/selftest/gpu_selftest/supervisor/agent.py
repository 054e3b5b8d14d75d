"""Owns the rank processes of one task, and does with them what the coordinator says."""

from __future__ import annotations

import queue
import shutil
import tempfile
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

from gpu_selftest import network
from gpu_selftest.channel import Channel, Message
from gpu_selftest.launchers import Task
from gpu_selftest.options import Options
from gpu_selftest.rank.assignment import Assignment
from gpu_selftest.result import failed
from gpu_selftest.rules import Failure, Rule
from gpu_selftest.supervisor.environment import scratch_parent
from gpu_selftest.supervisor.process import RankProcess

_DUMP_SECONDS = 2.0
# A process that is stuck in the driver may never end, even when killed.
_EXIT_SECONDS = 10.0


class Agent:
    def __init__(self, coordinator: Channel, task: Task, options: Options) -> None:
        self._coordinator = coordinator
        self._task = task
        self._options = options
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._ranks: list[RankProcess] = []
        self._scratch: Path | None = None
        self._check: str | None = None
        self._abort: Failure | None = None

    def interrupt(self, signal_name: str) -> None:
        """Safe to call from a signal handler."""
        self._inbox.put({"kind": "signal", "name": signal_name})

    def serve(self, deadline: float) -> int:
        """Returns the exit status that the coordinator chose. However it ends, no rank outlives it."""
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while (message := self._next(deadline))["kind"] != "verdict":
                self._handle(message)
            return int(message["status"])
        finally:
            self._stop()
            self._coordinator.close()

    def _listen(self) -> None:
        for message in self._coordinator:
            self._inbox.put(message)
        self._inbox.put({"kind": "lost"})

    def _next(self, deadline: float) -> Message:
        try:
            message = self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            detail = f"rank 0 stopped answering task {self._task.index}"
            raise Failure(Rule.RANK_DESYNC_TIMEOUT, detail, during=self._check) from None
        if message["kind"] == "lost":
            detail = f"task {self._task.index} lost its connection to rank 0"
            raise Failure(Rule.RANK_CRASHED, detail, during=self._check)
        return message

    def _handle(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "signal":
            who = f"task {self._task.index} on {network.node_name()}"
            self._abort = Failure(Rule.RANK_CRASHED, f"{who} got {message['name']}")
        elif kind == "start":
            self._start(message)
        elif kind == "check":
            self._check = message["name"]
            for rank in self._ranks:
                rank.channel.send(**message)
        elif kind == "stacks":
            self._coordinator.send("stack", stacks=self._stacks())
        elif kind == "stop":
            self._stop()
            self._coordinator.send("stopped")
        # Repeated at a start, because the coordinator does not listen for it between two runs.
        if self._abort and kind in ("signal", "start"):
            self._coordinator.send("aborted", outcome=asdict(failed(self._abort)))

    def _start(self, message: Message) -> None:
        sizes, index = message["sizes"], self._task.index
        options = self._options
        if message["companion"]:  # A floor that is meant for GPUs says nothing about these ranks.
            options = replace(options, min_busbw=None)
        try:
            self._scratch = Path(tempfile.mkdtemp(prefix="selftest-", dir=scratch_parent()))
            for offset in range(sizes[index]):
                assignment = Assignment(
                    rank=sum(sizes[:index]) + offset,
                    world_size=sum(sizes),
                    local_rank=(self._task.local_rank or 0) + (0 if message["shares_gpu"] else offset),
                    device=message["device"],
                    lead_address=message["lead_address"],
                    in_mpi_job=self._task.started_by in ("mpirun", "srun") and not message["companion"],
                    task_scratch=str(self._scratch),
                    shares_gpu=message["shares_gpu"],
                )
                self._ranks.append(RankProcess(assignment, options, self._coordinator))
        except Failure as failure:
            self._abort = failure
        except OSError as error:
            self._abort = Failure(Rule.RANK_CRASHED, f"{network.node_name()} cannot start a rank: {error}")

    def _stacks(self) -> dict[int, str]:
        for rank in self._ranks:
            rank.dump_stack()
        deadline = time.monotonic() + _DUMP_SECONDS
        return {rank.number: rank.read_stack(deadline) for rank in self._ranks}

    def _stop(self) -> None:
        for rank in self._ranks:
            rank.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._ranks:
            self._ranks.pop().reap(deadline)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None
