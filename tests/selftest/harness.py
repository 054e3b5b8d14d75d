"""Runs the self-test as its users do, and checks after every run that no process is left."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "images" / "selftest"
MODULE = [sys.executable, "-m", "gpu_selftest"]
PREFIX = "GPU-SELFTEST-RESULT "
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "^tcp,openib"]
# All ranks are local, and without these mpirun insists on finding an ssh client.
MPIRUN += ["--mca", "plm", "isolated", "--mca", "plm_rsh_agent", "false"]
# Only a guard against a test that never ends.
PATIENCE = 600
# The suite itself may run under a launcher, or in one of our images.
FOREIGN = ("SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "MASTER_", "RANK", "BUILD_IMAGES_NCCL")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def results(self):
        lines = self.stdout.splitlines()
        return [json.loads(line.removeprefix(PREFIX)) for line in lines if line.startswith(PREFIX)]

    @property
    def result(self):
        assert len(self.results) == 1, self.stderr
        return self.results[0]

    def check(self, name, run=0):
        return next(check for check in self.result["runs"][run]["checks"] if check["name"] == name)

    def statuses(self, run=0):
        return {check["name"]: check["status"] for check in self.result["runs"][run]["checks"]}

    def assert_passed(self, *names):
        assert (self.status, self.result["passed"]) == (0, True), self.stderr
        assert [self.check(name)["status"] for name in names] == ["passed"] * len(names), self.stderr

    def failure(self, name, rule):
        """The check, after asserting that it failed with this rule, and failed the run."""
        check = self.check(name)
        assert (check["status"], check["rule"]) == ("failed", rule), self.stderr
        assert (self.status, self.result["passed"]) == (1, False)
        return check


class Started:
    def __init__(self, *arguments, command=MODULE, env=None, faults=()):
        self._mark = f"SELFTEST_RUN_{uuid.uuid4().hex}"
        paths = [SOURCE, HERE / "planted"] if faults else [SOURCE]
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)},
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PLANTED_FAULTS": ",".join(faults),
            self._mark: "1",
            **{name: str(value) for name, value in (env or {}).items()},
        }
        # Files, since a pipe would make us wait for the very survivors that we look for.
        self._files = contextlib.ExitStack()
        self._streams = [self._files.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._streams[0],
            stderr=self._streams[1],
        )

    def finish(self):
        with self._files:
            try:
                status = self.process.wait(PATIENCE)
                wait_until(lambda: not self._processes(), seconds=10)
            finally:
                for pid in self._processes():
                    os.kill(pid, signal.SIGKILL)
            for stream in self._streams:
                stream.seek(0)
            return Finished(status, *(stream.read() for stream in self._streams))

    def _processes(self):
        """Everything that descends from this run, known by the mark in its environment."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found


def selftest(*arguments, **options):
    return Started(*arguments, **options).finish()


def only(*names):
    return [argument for name in names for argument in ("--only", name)]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def pod(index, port):
    """The variables of one pod of an Indexed Job."""
    return {"JOB_COMPLETION_INDEX": index, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def contained(shm="size=256m"):
    """A command prefix: a read-only root, only loopback, and a uid that has no passwd entry."""
    script = f"""
        ip link set lo up
        hostname unresolvable
        mount -t tmpfs -o {shm} tmpfs /dev/shm
        mount -o remount,bind,ro /
        for folder in /tmp /var/tmp; do
            if [ -w $folder ]; then mount -o remount,bind,ro $folder; fi
        done
        unset USER LOGNAME TMPDIR
        HOME=/ exec unshare --map-user=54321 --map-group=54321 "$@"
    """
    return ["unshare", "--map-root-user", "--mount", "--net", "--uts", "sh", "-ec", script, "sh"]
