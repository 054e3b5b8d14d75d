import re
from pathlib import Path

import click

from builder import progress
from builder.cli.options import driver_option, file_option, json_option, optional_matrix
from builder.cli.output import print_json
from builder.errors import CheckFailed, InputError
from builder.evidence.record import local_evidence
from builder.evidence.subjects import Subject, named_subject
from builder.jobs.images import FORMAT_OF, file_name, name_for_nodes, pulls_from_registry, shared_folder, sidecar_path
from builder.jobs.job import Job
from builder.jobs.kubernetes import kubernetes_file
from builder.jobs.slurm import slurm_script
from builder.matrix.model import Matrix
from builder.matrix.pools import Pool
from builder.oci.reference import Reference
from builder.publish.assessment import assess, recorded_gate
from builder.publish.attestation import attached
from builder.publish.gate import Gate
from builder.rules.versions import same_driver
from builder.runners.request import Request
from builder.transports import open_store

_LAUNCHERS = {"kubernetes": ("kubernetes",), "slurm": ("enroot", "apptainer")}
# It names a Service, and with an index after it a host.
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])?")


@click.command()
@click.argument("scheduler", type=click.Choice(list(_LAUNCHERS)))
@click.argument("image")
@click.argument("training", metavar="-- COMMAND...", nargs=-1, required=True)
@file_option
@click.option("--pool", "pool_name", metavar="POOL", required=True, help="The nodes, and the settings for them.")
@click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True, help="How many.")
@driver_option("Run only on nodes with this driver or branch. Then only those need to be validated.")
@click.option("--name", default="train", show_default=True, help="The job's name.")
@click.option("--workdir", metavar="FOLDER", help="[default: the image's; on Slurm, the one you submit from]")
@click.option("--preflight", is_flag=True, help="Run the self-test on the job's nodes first, and stop if it fails.")
@click.option("--cpu", is_flag=True, help="Ask for no GPUs, to try the job out.")
@click.option("--allow-unvalidated", is_flag=True, help="Print the job even if the image is not validated there.")
@json_option
def command(
    scheduler: str,
    image: str,
    training: tuple[str, ...],
    file: Path | None,
    pool_name: str,
    nodes: int,
    driver: str | None,
    name: str,
    workdir: str | None,
    preflight: bool,
    cpu: bool,
    allow_unvalidated: bool,
    as_json: bool,
) -> int:
    """Print a job file that runs COMMAND in IMAGE under torchrun, once for each GPU.

    COMMAND is a Python script or any program. To give torchrun options of your own, start it with torchrun.
    """
    if not _NAME.fullmatch(name):
        raise click.UsageError("--name takes up to 50 lower-case letters, digits and '-', and starts with a letter.")
    if workdir and not workdir.startswith("/"):
        raise click.UsageError("--workdir takes an absolute path.")
    matrix = optional_matrix(file)
    pool = matrix.pool(pool_name)
    launcher = pool.settings.launcher
    if launcher not in _LAUNCHERS[scheduler]:
        wanted = " or ".join(_LAUNCHERS[scheduler])
        raise InputError(
            f"{pool.name} has the launcher {launcher}, not {wanted}. Set launcher under [pools.{pool.name}]."
        )
    subject = named_subject(matrix, image, pool.arch).with_manifest()
    home = _home(matrix, subject)
    gate = _gate(matrix, subject, home)
    if gaps := _gaps(gate, subject, pool, driver):
        complaint = "\n  ".join([f"{image} is not validated for {pool.name}.", *gaps])
        if not allow_unvalidated:
            raise CheckFailed(f"{complaint}\nTo deploy it regardless, pass --allow-unvalidated.")
        progress.warn(complaint)
    elif gate and _passed_with_other_settings(gate, pool):
        progress.warn(f"The job settings of {pool.name} differ from those that the image passed with. Test it again.")

    selftest = tuple(Request(matrix.config.selftest, cpu, pool, nodes).selftest_arguments()) if preflight else None
    job = Job(name, subject.image.digest, pool, nodes, cpu, driver, selftest, training, workdir)
    source = _source(matrix, subject, home, pool)
    text = kubernetes_file(job, str(source)) if scheduler == "kubernetes" else slurm_script(job, launcher, source)
    if as_json:
        print_json(digest=job.digest, image=str(source), validated=not gaps, job=text)
    else:
        click.echo(text, nl=False)
    return 0


def _home(matrix: Matrix, subject: Subject) -> Reference:
    """A candidate that has been published is taken from there, since staging does not last."""
    if any(cell.name == subject.name for cell in matrix.cells):
        published = matrix.workspace.repository(matrix.config.publish.repository)
        is_as_reachable = published.transport == "registry" or subject.reference.transport != "registry"
        if is_as_reachable and open_store(published).get_manifest(subject.image.digest):
            return published
    return subject.reference


def _gate(matrix: Matrix, subject: Subject, home: Reference) -> Gate | None:
    """From what is attached to the image and what the work folder holds. None if there is neither."""
    digest = subject.image.digest
    attestations, local = attached(open_store(home), digest), local_evidence(matrix, digest)
    if attestations:
        since = attestations[-1].model_copy(update={"evidence": tuple(local)})
        return recorded_gate(matrix, subject.name, digest, [*attestations, since])
    return assess(matrix, subject).gate if local else None


def _gaps(gate: Gate | None, subject: Subject, pool: Pool, driver: str | None) -> list[str]:
    if gate is None:
        return [f"It has no evidence. Run: build-images test {subject.name} --pool {pool.name}"]
    targets = [status for status in gate.statuses() if status.pool == pool.name]
    if driver:
        targets = [it for it in targets if same_driver(it.driver, driver, exact=True)]
    if not targets:
        return [f"The pool has no driver {driver}."]
    return [
        f"{status.target} {status.state}: {status.reason}" + (f". Run: {status.command}" if status.command else "")
        for status in targets
        if status.state != "tested"
    ]


def _passed_with_other_settings(gate: Gate, pool: Pool) -> bool:
    counting = {status.run for status in gate.statuses() if status.pool == pool.name}
    return any(run.job_settings not in (None, pool.job_settings) for run in gate.history.passes if run.id in counting)


def _source(matrix: Matrix, subject: Subject, home: Reference, pool: Pool) -> Path | str:
    launcher = pool.settings.launcher
    if pulls_from_registry(pool, launcher):
        name = name_for_nodes(subject.image, home, pool, launcher)
        if name is None:
            raise InputError(
                f"The nodes of {pool.name} pull from a registry, and {subject.name} is in none. Publish it."
            )
        return name
    path = shared_folder(matrix, pool) / file_name(subject.image.digest, FORMAT_OF[launcher])
    if not (path.exists() and sidecar_path(path).exists()):
        progress.warn(f"The job needs {path}. Write it with: build-images export {subject.name} --pool {pool.name}")
    return path
