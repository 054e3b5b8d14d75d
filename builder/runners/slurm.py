"""The self-test as a batch job, through sbatch, squeue and scancel."""

import re
import tempfile
from datetime import datetime, timezone
from pathlib import Path

from builder import progress
from builder.errors import EnvironmentFault, InputError
from builder.jobs.job import Job
from builder.jobs.slurm import LOG_FILE, MARK, OUTPUT_FILE, gres_advice
from builder.runners.request import GRACE_SECONDS, IMAGES_FAULT, Observation
from builder.runners.scheduler import StatusLine, ask, polls, require_programs, require_ranks_met, with_log

JOB_FILE = "job.sbatch"

_WAITING, _RUNNING = ("PENDING", "CONFIGURING"), ("RUNNING", "COMPLETING", "SUSPENDED", "STAGE_OUT")
_HOPELESS = re.compile(r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|launch.failed")
_NO_SUCH_GPUS = re.compile(r"Invalid generic resource|GRES option unsupported|node configuration is not available")
# A step is also "cancelled" when srun gives up on it, but then Slurm names none of these causes.
_STOPPED = re.compile(
    r"\*\*\* (?:JOB .* CANCELLED|STEP .* DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE)).*\*\*\*"
    r"|Node failure on .*|Detected \d+ oom.kill event.*"
)
_HEADING = re.compile(rf"{MARK} job (\S+) runs (\S+)(?: with SHA-256 (\w+))?")
_STARTED = re.compile(rf"{MARK} task (\d+) started on (\S*)")
_ENDED = re.compile(rf"{MARK} ended with exit code (\d+) at (\d+)")
_REFUSED = re.compile(rf"{MARK} (refused .*)")
_NOISE = re.compile(rf"{MARK} |srun: error: .* Exited with exit code")
# A shared file system can take this long to show what another node wrote.
_LOG_LAG_SECONDS = 30
_READ_ATTEMPTS = 4


def require_slurm() -> None:
    require_programs("sbatch", "squeue", "scancel")


def run_on_slurm(job: Job, script: str, shared_folder: Path, start_timeout: int) -> Observation:
    shared_folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shared_folder, prefix=f"{job.name}-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / JOB_FILE).write_text(script, "utf-8")
        try:
            number = _submit(job, folder)
            state, reason = _watch(job, number, start_timeout)
        finally:
            _cancel(job)
        if state not in ("COMPLETED", "FAILED"):
            raise with_log(f"Slurm ended job {number} as {state}{reason}.", _text(folder / LOG_FILE))
        for seconds in polls():
            log = _text(folder / LOG_FILE)
            if seconds > _LOG_LAG_SECONDS or _ENDED.search(log) or _REFUSED.search(log):
                break
        if not log:
            raise EnvironmentFault(
                f"Job {number} ended as {state}{reason} and wrote no log. Can the nodes write to {shared_folder}? "
                f"If not, set folder under [pools.{job.pool.name}.slurm]."
            )
        return read_output(folder, job)


def _submit(job: Job, folder: Path) -> str:
    """Returns the job's number."""
    # On the command line too, since variables such as SBATCH_OUTPUT would beat the script.
    own = [f"--job-name={job.name}", f"--output={OUTPUT_FILE}", f"--error={LOG_FILE}"]
    try:
        return ask(["sbatch", "--parsable", *own, JOB_FILE], folder=folder).split()[-1].partition(";")[0]
    except EnvironmentFault as error:
        if job.gpus_per_node and _NO_SUCH_GPUS.search(str(error)):
            raise EnvironmentFault(f"{error}\n{gres_advice(job)}") from None
        raise


def read_output(folder: Path, job: Job) -> Observation:
    if not (folder / LOG_FILE).exists() or not (folder / OUTPUT_FILE).exists():
        raise InputError(f"{folder} lacks {LOG_FILE} or {OUTPUT_FILE}. Run `sbatch {JOB_FILE}` there, and bring both.")
    stdout, log = _text(folder / OUTPUT_FILE), _text(folder / LOG_FILE)
    if refused := _REFUSED.search(log):
        raise EnvironmentFault(f"The job {refused[1]}")
    if stopped := _STOPPED.search(log):
        raise EnvironmentFault(f"Slurm stopped the job: {stopped[0]}")
    heading, ended = _HEADING.search(log), _ENDED.search(log)
    if heading and (heading[1], heading[2]) != (job.name, job.digest):
        raise InputError(f"{folder / LOG_FILE} is the log of another job than {job.name}.")
    if not (heading and ended):
        raise with_log("The job did not run to its end.", log)
    nodes_of_tasks = dict(_STARTED.findall(log))
    if len(nodes_of_tasks) < job.nodes * job.ranks_per_node and not IMAGES_FAULT.search(log):
        raise with_log("The container did not start on every node.", log)
    require_ranks_met(stdout, log, job.nodes)
    return Observation(
        stdout,
        "".join(line for line in log.splitlines(keepends=True) if not _NOISE.match(line)),
        f"sidecar of the file with SHA-256 {heading[3]}" if heading[3] else "digest in the name that pyxis imported",
        None if job.cpu else "--gpus-per-node",
        int(ended[1]),
        nodes=len(set(nodes_of_tasks.values())) or job.nodes,
        finished=datetime.fromtimestamp(int(ended[2]), timezone.utc),
    )


def _watch(job: Job, number: str, start_timeout: int) -> tuple[str, str]:
    """The job's last state, and Slurm's reason for it in brackets."""
    assert job.seconds
    status, waited = StatusLine(number), 0.0
    query = ["squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%T %r"]
    for seconds in polls():
        state, _, reason = ask(query, attempts=_READ_ATTEMPTS).strip().partition(" ")
        reason = "" if reason in ("", "None") else f" ({reason})"
        if state in _WAITING:
            waited = seconds
            if _HOPELESS.search(reason):
                raise EnvironmentFault(f"Job {number} cannot start: {state}{reason}.")
            if waited > start_timeout:
                raise EnvironmentFault(f"Job {number} did not start within {start_timeout} s: {state}{reason}.")
        elif state not in _RUNNING:
            return state or "unknown", reason
        # Slurm rounds a time limit up to whole minutes, and enforces it a little late.
        elif seconds - waited > job.seconds + 2 * GRACE_SECONDS:
            break
        status.show(state + reason)
    raise EnvironmentFault(f"Job {number} is past its time limit and still {state}{reason}.")


def _cancel(job: Job) -> None:
    """By name, which is known even if sbatch was interrupted before it answered."""
    try:
        ask(["scancel", f"--name={job.name}"])
    except EnvironmentFault:
        progress.warn(f"The job may be left behind. To remove it: scancel --name={job.name}")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""
