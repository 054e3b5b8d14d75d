"""Start bubblewrap, and say why it cannot start."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from builder import progress
from builder.engine.protocol import StartRefused
from builder.errors import EnvironmentFault, InputError

_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--die-with-parent"),
    # Started by root, it would keep the right to mount the image's files for writing.
    *("--cap-drop", "ALL"),
    # Without a session of its own, it could type into the user's terminal.
    "--new-session",
)
_SWITCHES = Path("/proc/sys")
# Each switch has the value at which it forbids user namespaces, and one at which it allows them.
_FORBIDDING = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}


def is_installed() -> bool:
    return bool(shutil.which("bwrap"))


@dataclass(frozen=True)
class Started:
    process: subprocess.Popen[bytes]
    # bubblewrap writes one JSON object to it when the sandbox exists, and one when the command has ended.
    _status: IO[bytes]

    def wait(self) -> int:
        """The exit code, as a shell would give it."""
        code = self.process.wait()
        return code if code >= 0 else 128 - code

    @property
    def failed_to_start(self) -> bool:
        """Whether it was bubblewrap that gave up, and not the command."""
        return self.process.wait() > 0 and self._reported("exit-code") is None

    def interrupt(self) -> None:
        if leader := self._reported("child-pid"):
            with suppress(ProcessLookupError):
                os.killpg(leader, signal.SIGINT)

    def kill(self) -> None:
        """A sandbox that is still being set up would outlive bubblewrap, so it is killed too."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
                if leader := self._reported("child-pid"):
                    os.kill(leader, signal.SIGKILL)

    def _reported(self, key: str) -> int | None:
        lines = os.pread(self._status.fileno(), 1 << 16, 0).split(b"\n")[:-1]
        return next((int(report[key]) for report in map(json.loads, lines) if key in report), None)


class Bubblewrap:
    @contextmanager
    def start(self, options: Sequence[str], command: Sequence[str], online: bool, **streams: Any) -> Iterator[Started]:
        """Whatever still runs in the sandbox is killed when the block ends, or when this thread does."""
        network = ["--unshare-net"] if self._can_cut_network and not online else []
        with _start([*network, *options], command, **streams) as started:
            yield started

    def require(self) -> None:
        """Fail now, and not after an image has been unpacked in vain."""
        _ = self._can_cut_network

    @cached_property
    def _can_cut_network(self) -> bool:
        """Only a real start tells what this machine allows."""
        if not is_installed():
            raise EnvironmentFault(
                "The sandbox needs bubblewrap. Install it with `sudo apt-get install bubblewrap`, "
                "or without root from conda-forge."
            )
        if _complaint("--unshare-net") is None:
            return True
        if complaint := _complaint():
            raise EnvironmentFault(_why_forbidden(complaint))
        progress.warn("This machine forbids network namespaces, so tests and builds in the sandbox have its network.")
        return False


def refusal(stderr: str) -> StartRefused:
    reason = stderr.strip().removeprefix("bwrap: ")
    if reason.startswith("execvp ") and reason.endswith("No such file or directory"):
        # These are the words by which other runtimes blame the image.
        reason = f"{reason.removeprefix('execvp ').rpartition(': ')[0]}: executable file not found in the image"
    return StartRefused(f"The sandbox did not start: {reason}", reason)


@contextmanager
def _start(options: Sequence[str], command: Sequence[str], **streams: Any) -> Iterator[Started]:
    if any("\0" in word for word in (*options, *command)):
        raise InputError("A variable, a path or the command has a NUL character, which no process can be given.")
    streams.setdefault("stdin", subprocess.DEVNULL)
    # Options go through a file, since variables can hold secrets and every user can read a command line.
    with tempfile.TemporaryFile() as arguments, tempfile.TemporaryFile() as status:
        arguments.writelines(os.fsencode(word) + b"\0" for word in (*_ISOLATION, *options))
        arguments.seek(0)
        with subprocess.Popen(
            ["bwrap", "--args", str(arguments.fileno()), "--json-status-fd", str(status.fileno()), "--", *command],
            executable=shutil.which("bwrap"),
            env={},
            pass_fds=(arguments.fileno(), status.fileno()),
            start_new_session=True,
            **streams,
        ) as process:
            started = Started(process, status)
            try:
                yield started
            finally:
                started.kill()


def _complaint(*options: str) -> str | None:
    like_an_image = ("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    with _start([*options, *like_an_image], ["/bin/sh", "-c", ":"], stderr=subprocess.PIPE) as started:
        stderr = started.process.communicate()[1].decode(errors="replace")
        return (stderr.strip() or f"exit code {started.wait()}") if started.wait() else None


def _why_forbidden(complaint: str) -> str:
    cause = "No kernel switch forbids user namespaces, so this is probably a container that does, or an AppArmor rule."
    for name, (forbids, allows) in _FORBIDDING.items():
        switch = _SWITCHES / name.replace(".", "/")
        if os.access(switch, os.R_OK) and switch.read_text().strip() == forbids:
            cause = f"{name} = {forbids} forbids user namespaces. Root can run `sysctl -w {name}={allows}`."
            break
    return (
        f"The sandbox cannot start here. {complaint}\n{cause}\n"
        "Apptainer can work without them: see `build-images export --format sif`, "
        "and `build-images test --pool POOL --launcher apptainer`."
    )
