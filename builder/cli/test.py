from functools import partial
from pathlib import Path

import click

from builder import progress
from builder.audit.report import places_for, report_on
from builder.cli import options
from builder.cli.output import print_json, print_line
from builder.cli.results import print_tested, tested_json
from builder.engine.choice import open_engine
from builder.evidence.subjects import Subject, subjects
from builder.export import export_image
from builder.jobs.images import FORMAT_OF
from builder.matrix.pools import Pool
from builder.oci.image import Image
from builder.outcomes import Outcomes, for_each
from builder.rules.spellings import LAUNCHERS, Launcher
from builder.rules.versions import same_driver
from builder.runners.carried import collect_job, emit_job
from builder.runners.cluster import ClusterTest
from builder.runners.request import Request
from builder.runners.selftest import Tested, run_selftest

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("image", required=False)
@options.file_option
@options.only_option
@click.option("--pool", "pool_name", metavar="POOL", help="Test with this pool's settings, on its scheduler.")
@options.driver_option("With --pool: the driver or branch of the nodes to test on.")
@click.option(
    "--launcher",
    type=click.Choice(LAUNCHERS),
    help="With --pool: start containers with this. [default: the pool's, or docker if it accepts that]",
)
@click.option("--nodes", type=click.IntRange(min=1), help="With --pool: how many. [default: what the pool requires]")
@click.option("--emit-job", "emit_to", type=_FOLDER, help="Run nothing; write all that the test needs to this folder.")
@click.option("--collect", "collect_from", type=_FOLDER, help="Write the evidence of an emitted job that has run.")
@options.cpu_option
@options.gpus_option
@options.cdi_option
@options.json_option
def command(
    image: str | None,
    file: Path | None,
    only: tuple[str, ...],
    pool_name: str | None,
    driver: str | None,
    launcher: Launcher | None,
    nodes: int | None,
    emit_to: Path | None,
    collect_from: Path | None,
    cpu: bool,
    gpus: str,
    cdi: tuple[str, ...],
    as_json: bool,
) -> int:
    """Run the self-test in IMAGE, or in every candidate, and write evidence.

    Evidence records the GPUs and drivers that the run observed, and only those decide where it counts.
    Trouble with the engine or the cluster writes none, and exits 3.
    """
    if collect_from and (image or only or pool_name or cpu or emit_to):
        raise click.UsageError("--collect takes the image, the pool and the rest from its folder.")
    for flag, value in {"--driver": driver, "--launcher": launcher, "--nodes": nodes, "--emit-job": emit_to}.items():
        if value and not pool_name:
            raise click.UsageError(f"{flag} goes with --pool.")
    matrix = options.optional_matrix(file, only)
    if collect_from:
        return _report(Outcomes(dict([collect_job(matrix, collect_from)])), as_json)

    pool = matrix.pool(pool_name) if pool_name else None
    if pool and driver and not any(same_driver(listed, driver, exact=False) for listed in pool.settings.driver):
        progress.warn(f"{pool.name} lists no driver {driver}, so a run on it validates none of the pool's targets.")
    launcher = launcher or _default_launcher(pool, emitting=emit_to is not None)
    request = Request(matrix.config.selftest, cpu, pool, _node_count(pool, launcher, nodes), gpus, cdi, driver)
    chosen = subjects(matrix, image, pool.arch if pool else None)
    if launcher == "docker":
        if emit_to:
            raise click.UsageError("--emit-job is for Kubernetes and Slurm, and this test would run under Docker.")
        with open_engine() as engine:
            in_docker = partial(run_selftest, matrix, request=request, engine=engine)
            return _report(for_each(chosen, in_docker), as_json)

    if cdi or gpus != "all":
        raise click.UsageError("--gpus and --cdi are for Docker. A scheduler gives the test all of a node's GPUs.")
    test = ClusterTest(matrix, launcher, request)
    if emit_to:
        return _emit(test, chosen, emit_to, as_json)
    return _report(for_each(chosen, partial(test.run, export=partial(_export, test))), as_json)


def _default_launcher(pool: Pool | None, emitting: bool) -> Launcher:
    return pool.settings.launcher if pool and (emitting or not pool.settings.accept_docker) else "docker"


def _node_count(pool: Pool | None, launcher: Launcher, asked: int | None) -> int:
    # On nodes with one GPU, even multi-gpu takes two of them.
    needed = 2 if pool and (pool.level == "multi-node" or (pool.level == "multi-gpu" and pool.gpus == 1)) else 1
    if launcher != "docker":
        return asked or needed
    if asked and asked > 1:
        raise click.UsageError("Docker tests one node. For more, use --launcher with the pool's scheduler.")
    if pool and needed > 1:
        progress.warn(f"{pool.name} requires a test on several nodes, which Docker cannot give. See --launcher.")
    return 1


def _export(test: ClusterTest, image: Image, folder: Path) -> Path:
    compression = test.pool.settings.slurm.compression
    return export_image(image, FORMAT_OF[test.launcher], folder, compression, recheck=False).path


def _emit(test: ClusterTest, chosen: list[Subject], folder: Path, as_json: bool) -> int:
    if len(chosen) > 1:
        raise click.UsageError(f"--emit-job takes one image, and there are {len(chosen)} candidates. Name one.")
    instructions = emit_job(test, chosen[0], folder, partial(_export, test))
    if not test.request.cpu:
        _warn_of_predicted_failures(test, chosen[0])
    if as_json:
        print_json(folder=str(folder), files=sorted(path.name for path in folder.iterdir()))
    else:
        print_line(f"Wrote {folder}. {instructions}")
    return 0


def _warn_of_predicted_failures(test: ClusterTest, subject: Subject) -> None:
    """Carrying a job in and out can take a day."""
    places = places_for(test.matrix, pools=[test.pool.name], driver=test.request.driver, launcher=test.launcher)
    report = report_on(subject.image, places, test.matrix)
    for message in dict.fromkeys(found.message for found in report.all_findings if found.severity == "error"):
        progress.warn(f"The audit predicts a failure on {test.pool.name}: {message}")


def _report(outcomes: Outcomes[Tested], as_json: bool) -> int:
    if as_json:
        print_json(runs=[tested_json(*item) for item in outcomes.results.items()], errors=outcomes.errors_as_json())
    else:
        for name, tested in outcomes.results.items():
            print_tested(name, tested)
    return outcomes.exit_code or int(not all(tested.evidence.passed for tested in outcomes.results.values()))
