"""What a job starts in its containers: the self-test, and the user's command under torchrun."""

import base64
import io
import itertools
import re
import zipfile
from collections.abc import Sequence

from builder.errors import InputError
from builder.jobs.job import Job
from builder.resources import selftest_program

# The self-test names this node when it finds a GPU busy or sick, since a container's host name would not help.
NODE_VARIABLE = "GPU_SELFTEST_NODE"

_OTHER_LAUNCHER = re.compile(
    r"(?:\S*/)?(accelerate launch|deepspeed|horovodrun|mpirun|mpiexec|srun"
    r"|python[\d.]*(?: -[a-zA-Z])* -m torch\.distributed\.(?:run|launch))(?: |$)"
)
# What follows is the script, and so the options after it are the script's.
_END_OF_OPTIONS = re.compile(r"--|-m|--module|--no.python|--run.path|.*\.py")
_PLACING_OPTION = re.compile(r"--(nnodes|node.rank|master.addr|master.port|standalone)(=|$)")


def encoded_selftest() -> str:
    """In base64. Deflated, because `kubectl apply` takes no object above 256 KiB."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(selftest_program(with_pynvml=True))) as plain, zipfile.ZipFile(packed, "w") as zip:
        for name in plain.namelist():
            zip.writestr(zipfile.ZipInfo(name), plain.read(name), zipfile.ZIP_DEFLATED, 9)
    return base64.b64encode(packed.getvalue()).decode()


def torchrun_arguments(job: Job) -> list[str]:
    """All but the node's rank and the address of node 0, which only the scheduler knows."""
    shape = [f"--nnodes={job.nodes}", f"--nproc-per-node={job.ranks_per_node}"]
    program = job.command[0]
    _check_command(job.command)
    # torchrun takes a worker's arguments as templates, in which $$ stands for $.
    arguments = [argument.replace("$", "$$") for argument in job.command[1:]]
    if program == "torchrun":
        return [*shape, *arguments]
    # Without the "--", torchrun refuses any argument that looks like an abbreviation of two of its own options.
    if program.endswith(".py"):
        return [*shape, "--", program.replace("$", "$$"), *arguments]
    return [*shape, "--no-python", "--", program, *arguments]


def _check_command(command: Sequence[str]) -> None:
    program = command[0]
    if not program or program.startswith("-"):
        raise InputError(f"The command must start with a script or a program, such as train.py, not with '{program}'.")
    if re.search(r"\.py +-|^(python[\d.]*|torchrun) ", program):
        raise InputError(f"'{program}' would be taken for the name of one program. Leave out the quotes around it.")
    if launcher := _OTHER_LAUNCHER.match(" ".join(command)):
        raise InputError(
            f"The job runs its command once for each GPU, so `{launcher[1]}` would start every rank many times. "
            "Give the script itself: torchrun sets the variables that Accelerate and DeepSpeed read."
        )
    if program == "torchrun":
        own = itertools.takewhile(lambda word: not _END_OF_OPTIONS.fullmatch(word), command[1:])
        if placing := next(filter(_PLACING_OPTION.match, own), None):
            raise InputError(f"Leave out {placing}: the job tells torchrun its nodes. Choose how many with --nodes.")
