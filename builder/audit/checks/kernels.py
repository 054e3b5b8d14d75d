"""Compiled GPU code against the node's GPU, and PTX against its driver."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from builder.audit.inventory import Extension
from builder.audit.simulation import Simulation
from builder.audit.wording import some_of
from builder.loader.fatbin import KernelGroup
from builder.loader.gpu_code import common_kernels, general_groups, is_general
from builder.rules.findings import Finding, Severity, finding
from builder.rules.hardware import Gpu
from builder.rules.kernels import has_cubin_for, has_ptx_for
from builder.rules.verdict import judge_driver
from builder.rules.versions import is_older, numbers

_UNLESS_CALLED = "Nothing, if the package picks its kernels by GPU. Otherwise take a build that lists this one."


@dataclass(frozen=True)
class _Coverage:
    """How many of a library's source files run on a GPU."""

    total: int
    covered: int
    # How many of those run only through PTX, and the newest CUDA that wrote it.
    through_ptx: int
    ptx_cuda: str | None

    @property
    def is_enough(self) -> bool:
        """Libraries guard the few kernels that need a newer GPU. One whose most are missing cannot."""
        return 2 * self.covered > self.total


def check_kernels(job: Simulation) -> Iterator[Finding]:
    libtorch = job.libtorch_cuda
    if libtorch and libtorch.elf.kernels_problem:
        message = f"The GPUs that torch has kernels for are not known: {libtorch.elf.kernels_problem}."
        yield finding("malformed-elf", message, severity="warning")
    if gpu := job.node.gpu:
        if libtorch and libtorch.elf.kernels:
            yield from _check_torch(job, gpu, libtorch.elf.kernels)
        yield from _check_extensions(job, gpu)
    elif libtorch and libtorch.elf.kernels:
        message = f"torch has kernels for {' '.join(common_kernels(libtorch.elf.kernels))}, and the GPU is not known."
        yield finding("arch-mismatch", message, severity="warning", fix="Name the GPU with --gpu.")


def _check_torch(job: Simulation, gpu: Gpu, groups: Sequence[KernelGroup]) -> Iterator[Finding]:
    coverage = _coverage(groups, gpu)
    if coverage.covered < coverage.total:
        severity: Severity = "warning" if coverage.is_enough else "error"
        yield finding("arch-mismatch", _gap("torch", gpu, groups, coverage), severity=severity)
    if coverage.is_enough and (problem := _ptx_problem(job, "torch", gpu, coverage)):
        yield problem


def _check_extensions(job: Simulation, gpu: Gpu) -> Iterator[Finding]:
    packages: dict[str, dict[Extension, _Coverage]] = defaultdict(dict)
    for extension in job.inventory.extensions:
        if extension.elf.kernels and not extension.is_for_one_gpu:
            groups = _without_fallbacks(extension.elf.kernels, gpu)
            packages[extension.distribution][extension] = _coverage(groups, gpu)
    for package, libraries in packages.items():
        yield from (found.about(package) for found in _check_package(job, gpu, package, libraries))


def _check_package(job: Simulation, gpu: Gpu, package: str, libraries: dict[Extension, _Coverage]) -> Iterator[Finding]:
    ptx = {found: _ptx_problem(job, found.path, gpu, coverage) for found, coverage in libraries.items()}
    working = {found.family for found, it in libraries.items() if it.covered == it.total and not ptx[found]}
    doubtful = {found: it for found, it in libraries.items() if found.family not in working}
    yield from filter(None, map(ptx.get, doubtful))
    gaps = {found: it for found, it in doubtful.items() if it.covered < it.total}
    general = {found: it for found, it in gaps.items() if any(map(is_general, found.elf.kernels))}
    # A package may pick among its libraries by GPU, so one that runs is enough to make it no error.
    if any(it.is_enough for it in libraries.values()):
        if parts := some_of(f"{found.name} ({it.total - it.covered} of {it.total})" for found, it in general.items()):
            message = f"Some GPU source files of {package} have no code for {gpu}, and fail if it calls them: {parts}."
            yield finding("arch-mismatch", message, severity="warning", fix=_UNLESS_CALLED)
    elif gaps:
        extension, coverage = next(iter(gaps.items()))
        # A dependency that is made for certain GPUs is chosen on those alone.
        severity: Severity = "warning" if not general and job.inventory.dependents_of(package) else "error"
        yield finding("arch-mismatch", _gap(extension.path, gpu, extension.elf.kernels, coverage), severity=severity)


def _without_fallbacks(groups: Sequence[KernelGroup], gpu: Gpu) -> Sequence[KernelGroup]:
    """A few source files for one older GPU alone stand in there for kernels that it cannot run."""
    older = [
        group
        for group in groups
        if len(group.code) == 1 and (built := re.fullmatch(r"sm_(\d+)(\d)", group.code[0]))
        if is_older(f"{built[1]}.{built[2]}", gpu.capability) and not has_cubin_for(gpu.capability, group.code)
    ]
    are_few = 2 * sum(group.containers for group in older) < sum(group.containers for group in groups)
    return [group for group in groups if group not in older] if are_few else groups


def _coverage(groups: Sequence[KernelGroup], gpu: Gpu) -> _Coverage:
    native = [group for group in groups if has_cubin_for(gpu.capability, group.code)]
    by_ptx = [group for group in groups if group not in native and has_ptx_for(gpu.capability, group.code)]
    counted = general_groups(groups)
    isa = max((numbers(group.ptx_isa) for group in by_ptx if group.ptx_isa), default=None)
    return _Coverage(
        total=sum(group.containers for group in counted),
        covered=sum(group.containers for group in counted if group in native or group in by_ptx),
        through_ptx=sum(group.containers for group in by_ptx),
        ptx_cuda=_cuda_of_ptx(*isa) if isa else None,
    )


def _cuda_of_ptx(major: int, minor: int) -> str:
    """PTX 7.x came with CUDA 11.x, 8.x with 12.x and so on. CUDA 12.6 kept 8.5, so 8.7 is 12.8."""
    return f"{major + 4}.{minor + 1 if major == 8 and minor >= 7 else minor}"


def _gap(name: str, gpu: Gpu, groups: Sequence[KernelGroup], coverage: _Coverage) -> str:
    if coverage.covered:
        return f"Only {coverage.covered} of the {coverage.total} GPU source files of {name} have code for {gpu}."
    codes = common_kernels(groups) or [code for group in groups for code in group.code]
    return f"{name} has no kernels for {gpu}, only {' '.join(dict.fromkeys(codes))}."


def _ptx_problem(job: Simulation, name: str, gpu: Gpu, coverage: _Coverage) -> Finding | None:
    if coverage.ptx_cuda is None or job.node.driver is None:
        return None
    tables, compat = job.inventory.tables, job.libcuda.compat
    verdict = judge_driver(coverage.ptx_cuda, compat, job.node, tables)
    if verdict.outcome == "native" or (compat and verdict.outcome == "unknown"):
        return None
    compiler = f"cuda-compat {compat.version}" if compat else f"driver {job.node.driver}"
    is_known = verdict.rules_out or coverage.ptx_cuda in tables.cuda
    # A few source files with only PTX are usually those meant for an older GPU, and are never called.
    is_most = 2 * coverage.through_ptx >= coverage.covered
    share = "" if is_most else f" in {coverage.through_ptx} of its {coverage.total} GPU source files"
    message = (
        f"{name} reaches {gpu} through PTX from CUDA {coverage.ptx_cuda}{share}, "
        f"which {compiler} {'cannot' if is_known else 'may not'} compile."
    )
    return finding("ptx-unsupported", message, severity="error" if is_known and is_most else "warning")
