"""A real Slurm with two nodes on loopback. Each has two device files that pass for GPUs."""

import os
import re
import socket
import stat
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.beds.waiting import wait_for
from tests.support.registry import free_port

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=2000 Gres=gpu:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} Features=r550
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} Features=r580
PartitionName=usual Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=closed Nodes=n1,n2 State=DOWN
"""


@dataclass
class Slurm:
    config: Path

    def __call__(self, *command):
        env = os.environ | {"SLURM_CONF": str(self.config)}
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=self.config.parent).stdout

    def jobs(self):
        """Those that are waiting or running. A cancelled one takes a moment longer to be cleared away."""
        return self("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%i").split()

    def submit(self, script):
        """Submits the script from the current folder, and returns the job's number."""
        done = subprocess.run(["sbatch", "--parsable"], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def ending(self, job):
        """The job's last state, or None while it has a future. A requeued job is spared its two minutes of waiting."""
        state, _, reason = self("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r").partition(
            " "
        )
        if state == "PENDING" and "BeginTime" in reason:
            # A node refuses a credential from the second in which it revoked the job's last one.
            time.sleep(2)
            self("scontrol", "update", f"JobId={job}", "StartTime=now")
        return state if state in ("COMPLETED", "FAILED", "CANCELLED") else None

    def run_batch(self, script):
        """Returns the ended job's number and state. `sbatch --wait` would ask only every ten seconds."""
        job = self.submit(script)
        return job, wait_for(lambda: self.ending(job))


@contextmanager
def running_slurm(folder, knows_gpus=True):
    slurm = Slurm(folder / "slurm.conf")
    host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
    config = _CONFIG if knows_gpus else re.sub("GresTypes=gpu| Gres=gpu:2", "", _CONFIG)
    slurm.config.write_text(config.format(folder=folder, host=host, ports=ports))
    devices = f"NodeName=n1 Name=gpu File={folder}/gpu[0-1]\nNodeName=n2 Name=gpu File={folder}/gpu[2-3]\n"
    (folder / "gres.conf").write_text(devices if knows_gpus else "")
    for name in ("state", "spool-n1", "spool-n2"):
        (folder / name).mkdir()
    for number in range(4):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    with ExitStack() as cleanup:
        log = cleanup.enter_context((folder / "log").open("wb"))

        def start(*command):
            env = os.environ | {"SLURM_CONF": str(slurm.config)}
            process = cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=env))
            cleanup.callback(process.terminate)
            return process

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        munge = start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, munge)
        daemons = [start("slurmctld", "-D"), start("slurmd", "-D", "-N", "n1"), start("slurmd", "-D", "-N", "n2")]
        wait_for(lambda: slurm("sinfo", "--noheader", "--partition=usual", "--format=%D %t") == "2 idle\n", *daemons)
        try:
            yield slurm
        finally:
            slurm("scancel", "--user=root")
            wait_for(lambda: not slurm("squeue", "--noheader"))
