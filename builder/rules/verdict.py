"""Whether a stack runs on a node: CUDA against driver, kernels against GPU, NCCL against torch and EFA."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from builder.rules.compat import CompatLibrary, compat_from_tables, compat_obstacle
from builder.rules.findings import Finding, finding
from builder.rules.hardware import Gpu, Node
from builder.rules.kernels import has_cubin_for, has_ptx_for
from builder.rules.tables import NcclFault, Tables
from builder.rules.versions import is_older, major, numbers

Outcome = Literal["native", "minor-version", "needs-compat", "unsupported", "unknown"]

_WORST_FIRST: tuple[Outcome, ...] = ("unsupported", "needs-compat", "unknown", "minor-version", "native")


@dataclass(frozen=True)
class Stack:
    """What a verdict needs to know about an image. A fact that is None is not known."""

    torch: str
    cuda: str
    arch: str = "amd64"
    kernels: tuple[str, ...] | None = None
    kernels_confirmed: bool = True
    nccl: str | None = None
    missing_nccl_symbols: tuple[str, ...] = ()
    numpy: str | None = None
    # The cuda-compat that is on the loader's path.
    compat: CompatLibrary | None = None
    efa: str | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    rule: str | None = None

    @property
    def rules_out(self) -> bool:
        return self.outcome in ("unsupported", "needs-compat")


def judge(stack: Stack, node: Node, tables: Tables) -> Verdict:
    """The worst of the verdicts on each part."""
    on_driver = judge_driver(stack.cuda, stack.compat, node, tables)
    verdicts = [*judge_alone(stack), on_driver, *_judge_hardware(stack, node, on_driver)]
    verdicts += [
        Verdict("unsupported", problem.message, problem.rule)
        for problem in nccl_findings(stack, node, tables)
        if problem.severity == "error"
    ]
    return min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.outcome))


def judge_alone(stack: Stack) -> Iterator[Verdict]:
    """What is wrong with the stack on every node."""
    if stack.missing_nccl_symbols:
        symbols = ", ".join(stack.missing_nccl_symbols[:4])
        more = f" and {extra} more" if (extra := len(stack.missing_nccl_symbols) - 4) > 0 else ""
        reason = f"NCCL {stack.nccl} lacks symbols that torch {stack.torch} imports: {symbols}{more}"
        yield Verdict("unsupported", reason, "nccl-skew")
    if stack.numpy and major(stack.numpy) >= 2 and is_older(stack.torch, "2.3"):
        reason = f"torch {stack.torch} was built against NumPy 1 and cannot use NumPy {stack.numpy}"
        yield Verdict("unsupported", reason, "numpy-abi")


def judge_driver(cuda: str, compat: CompatLibrary | None, node: Node, tables: Tables) -> Verdict:
    driver = node.driver
    if driver is None:
        return Verdict("unknown", "the driver is not known")
    if compat is None:
        return _judge_libcuda(cuda, driver, node.gpu, tables)
    if obstacle := compat_obstacle(compat, driver, node.gpu):
        return Verdict("unsupported" if obstacle.certain else "unknown", obstacle.reason, "cuda-compat")
    through = _judge_libcuda(cuda, compat.version, node.gpu, tables)
    if through.rules_out:
        return Verdict("unsupported", f"cuda-compat {compat.version} is too old for CUDA {cuda}", "cuda-compat")
    return Verdict(through.outcome, f"runs on cuda-compat {compat.version} over driver {driver}")


def _judge_libcuda(cuda: str, driver: str, gpu: Gpu | None, tables: Tables) -> Verdict:
    floor, full = tables.driver_floor(cuda), tables.cuda_of_driver(driver)
    if floor and is_older(driver, floor):
        return _judge_too_old(f"CUDA {cuda} needs driver {floor} or later", cuda, driver, gpu, tables)
    if full and not is_older(full, cuda):
        return Verdict("native", f"driver branch {major(driver)} supports CUDA {cuda} in full")
    if floor is None:
        return Verdict("unknown", f"CUDA {cuda} is not in the tables; add it under [tables.cuda]")
    paired = tables.cuda.get(cuda)
    needed = f"needs branch {major(paired.driver)}" if paired else "may not work"
    return Verdict("minor-version", f"CUDA {cuda} runs on branch {major(driver)}, but PTX JIT {needed}")


def _judge_too_old(reason: str, cuda: str, driver: str, gpu: Gpu | None, tables: Tables) -> Verdict:
    obstacles = {
        version: compat_obstacle(compat_from_tables(release.driver, tables), driver, gpu)
        for version, release in tables.cuda.items()
        if major(version) == major(cuda) and (version == cuda or release.compat_confirmed)
    }
    if working := [version for version, obstacle in obstacles.items() if obstacle is None]:
        best = cuda if cuda in working else max(working, key=numbers)
        return Verdict("needs-compat", f"{reason}, or cuda-compat {best}", "driver-too-old")
    if any(obstacle and not obstacle.certain for obstacle in obstacles.values()):
        return Verdict("needs-compat", f"{reason}; cuda-compat may work", "driver-too-old")
    return Verdict("unsupported", f"{reason}, and no cuda-compat works on this node", "driver-too-old")


def _judge_hardware(stack: Stack, node: Node, on_driver: Verdict) -> Iterator[Verdict]:
    if node.arch and node.arch != stack.arch:
        yield Verdict("unsupported", f"the image is {stack.arch} and the node is {node.arch}", "cpu-mismatch")
    if node.gpu is None:
        yield Verdict("unknown", "the GPU is not known")
    elif stack.kernels is None:
        yield Verdict("unknown", f"the GPUs that torch {stack.torch} has kernels for are not known")
    elif not has_cubin_for(node.gpu.capability, stack.kernels):
        outcome: Outcome = "unsupported" if stack.kernels_confirmed else "unknown"
        if not has_ptx_for(node.gpu.capability, stack.kernels):
            reason = f"torch has no kernels for {node.gpu}, only {' '.join(stack.kernels)}"
            yield Verdict(outcome, reason, "arch-mismatch")
        elif on_driver.outcome == "minor-version":
            reason = f"torch has only PTX for {node.gpu}, which driver {node.driver} cannot compile"
            yield Verdict(outcome, reason, "ptx-unsupported")


def nccl_findings(stack: Stack, node: Node, tables: Tables) -> Iterator[Finding]:
    """The known faults of the stack's NCCL that apply on this node."""
    if stack.nccl is None:
        return
    for fault in tables.nccl_faults:
        if _applies(fault, stack.nccl, stack.efa, node):
            message = f"NCCL {stack.nccl} {fault.problem} ({fault.source})"
            fix = f"Use EFA installer {fault.efa_before} or later." if fault.efa_before else ""
            yield finding("nccl-known-fault", message, severity="error" if fault.blocks else "warning", fix=fix)
    installer = tables.efa.get(stack.efa or "")
    if node.efa and installer and is_older(installer.newest_nccl, stack.nccl):
        was = "was" if installer.confirmed else "is assumed to be"
        yield finding(
            "efa-fallback",
            f"EFA installer {stack.efa} {was} tested with NCCL up to {installer.newest_nccl}, not {stack.nccl}",
            severity="info",
            fix="It normally works; a multi-node self-test settles it.",
        )


def _applies(fault: NcclFault, nccl: str, efa: str | None, node: Node) -> bool:
    if (fault.since and is_older(nccl, fault.since)) or (fault.fixed and not is_older(nccl, fault.fixed)):
        return False
    if fault.min_capability and (node.gpu is None or is_older(node.gpu.capability, fault.min_capability)):
        return False
    if not (fault.efa_since or fault.efa_before):
        return True
    if not (node.efa and efa) or (fault.efa_since and is_older(efa, fault.efa_since)):
        return False
    return not fault.efa_before or is_older(efa, fault.efa_before)
