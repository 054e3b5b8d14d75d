"""The jobs of the release workflow, worked out here so that the YAML needs no logic."""

from builder.errors import InputError
from builder.judge.prediction import why_not_to_test
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.pools import Target
from builder.plan import known_stack

WorkflowJob = dict[str, object]

_GITHUB_RUNNERS = {"amd64": ("ubuntu-24.04",), "arm64": ("ubuntu-24.04-arm",)}
_GITHUB_MATRIX_LIMIT = 256


def workflow_jobs(matrix: Matrix, cpu: bool = False) -> dict[str, list[WorkflowJob]]:
    """List the jobs of each stage. A target without runners gets none, since its job would queue for ever."""
    runners = _GITHUB_RUNNERS | {str(arch): labels for arch, labels in matrix.config.ci.build_runs_on.items()}
    by_arch: dict[str, list[str]] = {}
    for cell in matrix.cells:
        by_arch.setdefault(cell.image.arch, []).append(cell.name)
    jobs: dict[str, list[WorkflowJob]] = {
        "system": [
            {"arch": arch, "options": " ".join(f"--only {name}" for name in names), "runs_on": runners[arch]}
            for arch, names in by_arch.items()
        ],
        "build": [{"cell": cell.name, "runs_on": runners[cell.image.arch]} for cell in matrix.cells],
        "test": [
            job
            for cell in matrix.cells
            for job in ([_test_job(cell, "cpu", runners[cell.image.arch], "--cpu")] if cpu else _gpu_jobs(matrix, cell))
        ],
    }
    for kind, listed in jobs.items():
        if len(listed) > _GITHUB_MATRIX_LIMIT:
            raise InputError(
                f"That is {len(listed)} {kind} jobs, and GitHub allows {_GITHUB_MATRIX_LIMIT}. Split it with --only."
            )
    return jobs


def _gpu_jobs(matrix: Matrix, cell: Cell) -> list[WorkflowJob]:
    stack, _ = known_stack(matrix, cell)
    jobs = [
        _test_job(
            cell, f"{target.pool.name}-{target.driver}", labels, f"--pool {target.pool.name} --driver {target.driver}"
        )
        for target in matrix.targets(compat=cell.compat)
        if (labels := _runners_of(target))
        and not any(why_not_to_test(stack, node, matrix.tables) for node in target.nodes)
    ]
    any_gpu = matrix.config.ci.gpu_runs_on
    return jobs or ([_test_job(cell, "gpu", any_gpu, "")] if any_gpu else [])


def _runners_of(target: Target) -> tuple[str, ...]:
    for key, labels in sorted(target.pool.settings.runs_on.items(), reverse=True):
        if target.covers(key) or f"{target.driver}.".startswith(f"{key}."):
            return labels
    return ()


def _test_job(cell: Cell, place: str, runs_on: tuple[str, ...], options: str) -> WorkflowJob:
    return {"cell": cell.name, "place": place, "runs_on": runs_on, "options": options}
