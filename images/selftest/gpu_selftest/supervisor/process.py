"""Child processes: a rank, and the count of GPUs."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

from gpu_selftest import network
from gpu_selftest.catalogue import BY_NAME
from gpu_selftest.channel import Channel
from gpu_selftest.options import Options
from gpu_selftest.rank.assignment import Assignment
from gpu_selftest.report import describe_exit
from gpu_selftest.rules import Failure, Rule
from gpu_selftest.supervisor.environment import rank_environment

_POLL_SECONDS = 0.05


def _python(code: str) -> list[str]:
    """A command that finds this package as we did, be it a folder or a zipapp, without PYTHONPATH."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {code}"]


def count_gpus(deadline: float) -> int:
    """Asks in a child, because a broken driver can hang or crash its caller."""
    command = _python("from gpu_selftest.nvidia.libcuda import load_libcuda as load; print(load().gpu_count)")
    seconds = min(deadline - time.monotonic(), BY_NAME["driver"].deadline)
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        detail = f"cuInit on {network.node_name()} did not return within {seconds:.0f} s"
        raise Failure(Rule.GPU_FAULT, detail) from None
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0


class RankProcess:
    """A rank, in a process group of its own. Its messages and its death go to the coordinator."""

    def __init__(self, assignment: Assignment, options: Options, coordinator: Channel) -> None:
        self.number = assignment.rank
        self._assignment = assignment
        self._stack_file = assignment.stack_file
        self._ended = threading.Event()
        self._was_killed = False
        Path(assignment.scratch).mkdir()
        self._stack_file.touch()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                _python(f"from gpu_selftest.rank.main import main; main({theirs.fileno()})"),
                env=rank_environment(assignment, options.keep_network),
                stdin=subprocess.PIPE,  # Never written: the rank's guard waits for it to close.
                stdout=sys.stderr,  # stdout is for the result alone.
                pass_fds=[theirs.fileno(), *_mpi_descriptors()],
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self.channel.send("assignment", assignment=asdict(assignment), options=asdict(options))
        for watch in (self._relay, self._report_exit):
            threading.Thread(target=watch, args=(coordinator,), daemon=True).start()

    def dump_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def read_stack(self, deadline: float) -> str:
        """What faulthandler wrote, on request or in a crash. Empty for a process that cannot run.

        What a command of the rank last printed comes before it, since the stack shows only that the rank waits.
        """
        stack = ""
        while True:
            earlier, stack = stack, self._stack_file.read_text(errors="replace")
            is_whole = stack and stack == earlier
            if is_whole or self._ended.is_set() or time.monotonic() > deadline:
                output = self._assignment.last_output()
                return f"{output}\n\n{stack}" if stack and output else stack
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        """Ends the rank with all that it started: DataLoader workers, compilers, the user's commands."""
        self._was_killed = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, deadline: float) -> None:
        self._ended.wait(max(deadline - time.monotonic(), 0))
        self.channel.close()

    def _relay(self, coordinator: Channel) -> None:
        for message in self.channel:
            coordinator.send(**message, rank=self.number)

    def _report_exit(self, coordinator: Channel) -> None:
        status = self._process.wait()
        # A rank can be slow to leave the driver, and its death must not pass for that of its successor.
        if not self._was_killed:
            coordinator.send("died", rank=self.number, how=describe_exit(status))
        self._ended.set()


def _mpi_descriptors() -> list[int]:
    """PMI launchers hand each task an open socket, which MPI_Init in the rank needs."""
    try:
        descriptor = int(os.environ["PMI_FD"])
        os.fstat(descriptor)
    except (KeyError, ValueError, OSError):  # No PMI, or a container runtime closed it.
        return []
    return [descriptor]
