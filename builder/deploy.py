"""The deploy step: write a training job, for an image that is validated on the pool."""

from dataclasses import dataclass
from pathlib import Path

from builder import progress
from builder.errors import CheckFailed, InputError
from builder.evidence.folder import local_evidence
from builder.evidence.subjects import Subject, named_subject
from builder.jobs.images import FORMAT_OF, file_name, name_for_nodes, pulls_from_registry, shared_folder, sidecar_path
from builder.jobs.job import Job
from builder.jobs.kubernetes import kubernetes_file
from builder.jobs.slurm import slurm_script
from builder.judge.advice import command_for
from builder.judge.standing import Standing
from builder.judge.status import why_not_validated
from builder.matrix.model import Matrix
from builder.matrix.pools import Pool
from builder.oci.reference import Reference
from builder.publish.assessment import current_standing
from builder.publish.attestation import attached
from builder.publish.ledger import Ledger
from builder.publish.veto import veto
from builder.rules.versions import same_driver
from builder.runners.request import Request
from builder.transports import open_store
from builder.workspace import Workspace

LAUNCHERS_OF_SCHEDULER = {"kubernetes": ("kubernetes",), "slurm": ("enroot", "apptainer")}


@dataclass(frozen=True)
class Training:
    """The job as the user asks for it."""

    name: str
    command: tuple[str, ...]
    pool: Pool
    nodes: int = 1
    # With a driver or a branch, the job runs only on those nodes, and only they need to be validated.
    driver: str | None = None
    workdir: str | None = None
    preflight: bool = False
    cpu: bool = False


@dataclass(frozen=True)
class Deployment:
    digest: str
    # The job names its image by this: a name in a registry, or the path of a file.
    source: str
    is_validated: bool
    text: str


def deploy_image(
    matrix: Matrix, scheduler: str, image: str, training: Training, *, allow_unvalidated: bool = False
) -> Deployment:
    """A refusal is an error, so that no job file comes of it."""
    pool, launcher = training.pool, training.pool.settings.launcher
    if launcher not in LAUNCHERS_OF_SCHEDULER[scheduler]:
        wanted = " or ".join(LAUNCHERS_OF_SCHEDULER[scheduler])
        raise InputError(
            f"{pool.name} has the launcher {launcher}, not {wanted}. Set launcher under [pools.{pool.name}]."
        )
    subject = named_subject(matrix, image, pool.arch).with_manifest()
    home = _home(matrix, subject)
    standing = _standing(matrix, subject, home)
    if complaint := _complaint(standing, image, pool, training.driver):
        if not allow_unvalidated:
            raise CheckFailed(f"{complaint}\nTo deploy it regardless, pass --allow-unvalidated.")
        progress.warn(complaint)
    elif standing and _passed_with_other_settings(standing, pool):
        progress.warn(f"The job settings of {pool.name} differ from those that the image passed with. Test it again.")

    preflight = Request(matrix.config.selftest, training.cpu, pool, training.nodes).for_image(matrix, subject.image)
    job = Job(
        training.name,
        subject.image.digest,
        pool,
        training.nodes,
        training.cpu,
        training.driver,
        selftest=tuple(preflight.selftest_arguments(on_cluster=True)) if training.preflight else None,
        selftest_mounts=preflight.mounts if training.preflight else (),
        command=training.command,
        workdir=training.workdir,
    )
    source = _source(matrix.workspace, subject, home, pool)
    text = kubernetes_file(job, str(source)) if scheduler == "kubernetes" else slurm_script(job, launcher, source)
    return Deployment(job.digest, str(source), not complaint, text)


def _home(matrix: Matrix, subject: Subject) -> Reference:
    """A candidate that has been published is taken from there, since staging does not last."""
    if any(cell.name == subject.name for cell in matrix.cells):
        published = matrix.workspace.repository(matrix.config.publish.repository)
        is_as_reachable = published.transport == "registry" or subject.reference.transport != "registry"
        if is_as_reachable and open_store(published).get_manifest(subject.image.digest):
            return published
    return subject.reference


def _standing(matrix: Matrix, subject: Subject, home: Reference) -> Standing | None:
    """An image from elsewhere that has no runs has no standing, and its layers are not pulled to say so."""
    digest = subject.image.digest
    ledger = Ledger(attached(open_store(home), digest))
    if not (ledger or matrix.cell_named(subject.name) or local_evidence(matrix.workspace, digest)):
        return None
    standing = current_standing(matrix, subject, ledger)
    # `publish` has not let this image through, so the veto may never have been asked.
    if not ledger and (standing.facts.veto or not standing.refusals(cpu=False)):
        answer = veto(matrix.workspace, matrix.config.publish.veto, subject)
        return standing.given(veto=answer, stale=standing.facts.stale)
    return standing


def _complaint(standing: Standing | None, image: str, pool: Pool, driver: str | None) -> str | None:
    if standing is None:
        gap = f"It has no evidence. Run: {command_for(image, ('--pool', pool.name))}"
    elif targets := [
        status
        for status in standing.targets
        if status.pool == pool.name and same_driver(status.driver, driver or status.driver, exact=True)
    ]:
        return why_not_validated(image, pool.name, targets)
    else:
        gap = f"The pool has no driver {driver}."
    return f"{image} is not validated for {pool.name}.\n  {gap}"


def _passed_with_other_settings(standing: Standing, pool: Pool) -> bool:
    counting = {status.run for status in standing.targets if status.pool == pool.name}
    runs = (run for run in standing.history.passes if run.id in counting)
    return any(run.job_settings not in (None, pool.job_settings) for run in runs)


def _source(workspace: Workspace, subject: Subject, home: Reference, pool: Pool) -> Path | str:
    launcher = pool.settings.launcher
    if pulls_from_registry(pool, launcher):
        name = name_for_nodes(subject.image, home, pool, launcher)
        if name is None:
            raise InputError(
                f"The nodes of {pool.name} pull from a registry, and {subject.name} is in none. Publish it."
            )
        return name
    path = shared_folder(workspace, pool) / file_name(subject.image.digest, FORMAT_OF[launcher])
    if not (path.exists() and sidecar_path(path).exists()):
        progress.warn(f"The job needs {path}. Write it with: build-images export {subject.name} --pool {pool.name}")
    return path
