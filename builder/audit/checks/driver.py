"""The libcuda that loads, against the node's driver."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from builder.audit.inventory import Inventory
from builder.audit.launchers import LAUNCHER_COMPAT_FOLDER, READS_NOTE, TOOLKIT_LAUNCHERS
from builder.audit.simulation import LIBCUDA, Load, Simulation, version_in_name
from builder.audit.wording import some_of
from builder.cuda_compat.find import CompatCopy
from builder.loader.process import BY_CACHE
from builder.rules.compat import compat_obstacle
from builder.rules.findings import Finding, Severity, finding
from builder.rules.verdict import Verdict, judge_driver
from builder.rules.versions import is_older, major

# Numba and Triton open libcuda by its link-time name.
_DRIVER_NAMES = (LIBCUDA, "libcuda.so", "libnvidia-ml.so.1")
_LAST_TOOLKIT_WITHOUT_NOTES = "1.19"
_DRIVER_MOUNT = "/usr/local/nvidia/lib64"


def driver_verdict(job: Simulation) -> Verdict | None:
    """None when the image has no CUDA or the driver is not known."""
    if job.inventory.cuda is None or job.node.driver is None:
        return None
    return judge_driver(job.inventory.cuda, job.libcuda.compat, job.node, job.inventory.tables)


def check_stubs(job: Simulation) -> Iterator[Finding]:
    stubs = [load for load in map(job.driver_load, _DRIVER_NAMES) if load.origin == "stub"]
    if stubs:
        names = some_of(load.library for load in stubs)
        yield finding("stub-libcuda", f"In place of the driver, {names} leads to the stub {stubs[0]}.")


def check_baked_driver(inventory: Inventory) -> Iterator[Finding]:
    compat = {copy.path for copy in inventory.compat_copies}
    baked = [
        path
        for path in sorted(inventory.shared_objects)
        if posixpath.basename(path).startswith(("libcuda.so.", "libnvidia-ml.so."))
        if version_in_name(path) and path not in compat and "/stubs/" not in path
    ]
    if baked:
        message = f"The image holds a driver's libraries, which fit only that very driver: {some_of(baked)}."
        yield finding("driver-libs-in-image", message, severity="warning")


def check_driver(job: Simulation) -> Iterator[Finding]:
    for load in map(job.driver_load, (LIBCUDA, "libnvidia-ml.so.1")):
        if load.origin == "image" or (load.problem and load.origin != "stub"):
            yield from _check_image_library(job, load)
    if job.node.driver is None:
        yield from _without_a_driver(job)
        return
    problems = list(_check_libcuda(job))
    yield from problems
    if job.node.launcher in TOOLKIT_LAUNCHERS and job.node.toolkit is None and job.inventory.compat_copies:
        yield from _under_older_toolkits(job, problems)


def _check_image_library(job: Simulation, load: Load) -> Iterator[Finding]:
    driver, version = job.node.driver, load.version
    if load.problem:
        rule = "cuda-compat" if load.compat else "driver-libs-in-image"
        yield finding(rule, f"{load.library} leads to {load}, which cannot be loaded: {load.problem}.")
    elif driver and version and (is_older(driver, version) or is_older(version, driver)):
        message = f"{load.library} leads to the image's own {load}, which does not match driver {driver}."
        yield finding("driver-libs-in-image", message)
    elif not version:
        message = f"{load.library} leads to the image's own {load}, not to the node's."
        yield finding("driver-libs-in-image", message, severity="warning")


def _check_libcuda(job: Simulation) -> Iterator[Finding]:
    load, driver = job.libcuda, job.node.driver
    if load.compat and driver and (obstacle := compat_obstacle(load.compat, driver, job.node.gpu)):
        severity: Severity = "error" if obstacle.certain else "warning"
        yield finding(
            "cuda-compat", f"{obstacle.reason}. It loads from {load}.{_unless_mounted(job)}", severity=severity
        )
    elif (verdict := driver_verdict(job)) is None:
        return
    elif verdict.rule == "driver-too-old":
        yield _too_old(job, verdict)
    elif verdict.rules_out:
        yield finding("driver-too-old", f"{verdict.reason}, and so is driver {driver}. It loads from {load}.")
    elif verdict.outcome == "unknown":
        yield finding("driver-too-old", f"Not checked: {verdict.reason}.", severity="warning")
    elif verdict.outcome == "minor-version" and not load.compat:
        fix = "Nothing, unless a package hands PTX to the driver while it runs."
        yield finding("ptx-unsupported", f"{verdict.reason}.", severity="info", fix=fix)


def _unless_mounted(job: Simulation) -> str:
    """The model puts the driver in the system's folder, and a pool cannot say that its nodes do otherwise."""
    is_searched = _DRIVER_MOUNT in job.inventory.env.get("LD_LIBRARY_PATH", "").split(":")
    if is_searched and job.process.search(LIBCUDA).via == BY_CACHE:
        return f" A node that mounts its driver in {_DRIVER_MOUNT}, as GKE does, is spared."
    return ""


def _too_old(job: Simulation, verdict: Verdict) -> Finding:
    message = f"Driver {job.node.driver} is too old: {verdict.reason}."
    if not (dormant := _dormant_compat(job)):
        return finding("driver-too-old", message)
    fix = f"Put {dormant.folder} first on LD_LIBRARY_PATH for this pool, or upgrade the driver."
    message += f" {dormant} would do, but the loader does not find it"
    if not _has_start_script(job.inventory):
        return finding("driver-too-old", f"{message}.", fix=fix, owner="image")
    # pyxis and `apptainer exec` skip the entrypoint. Docker and Kubernetes run it unless the job replaces it.
    severity: Severity = "warning" if job.node.launcher in TOOLKIT_LAUNCHERS else "error"
    message += " unless the image's start-up script runs, which a job with its own command skips."
    return finding("driver-too-old", message, severity=severity, fix=fix, owner="image")


def _dormant_compat(job: Simulation) -> CompatCopy | None:
    inventory = job.inventory
    for copy in inventory.compat_copies:
        if not judge_driver(inventory.cuda or "", copy.library, job.node, inventory.tables).rules_out:
            return copy
    return None


def _has_start_script(inventory: Inventory) -> bool:
    """NGC's, or that of AWS's Deep Learning Containers."""
    return "_CUDA_COMPAT_PATH" in inventory.env or bool(inventory.files.find("/usr/local/bin/start_cuda_compat.sh"))


def _under_older_toolkits(job: Simulation, known: list[Finding]) -> Iterator[Finding]:
    older = Simulation(job.inventory, replace(job.node, toolkit=_LAST_TOOLKIT_WITHOUT_NOTES))
    for problem in _check_libcuda(older):
        if problem.severity == "error" and not any(other.severity == "error" for other in known):
            message = f"With a container toolkit before {READS_NOTE}: {problem.message}"
            fix = f"Set the pool's `toolkit` to be sure. {problem.fix}"
            yield finding(problem.rule, message, severity="warning", fix=fix)


def _without_a_driver(job: Simulation) -> Iterator[Finding]:
    inventory, load = job.inventory, job.libcuda
    if compat := load.compat:
        branches = ", ".join(map(str, sorted(set(compat.hosts))))
        message = (
            f"cuda-compat {compat.version} loads on every node, from {load}. It gives error 803 on any newer "
            f"driver, is known to work only on branches {branches}, and needs a data-centre GPU."
        )
        yield finding("cuda-compat", message, severity="warning")
    elif inventory.cuda and (floor := inventory.tables.driver_floor(inventory.cuda)):
        message = f"CUDA {inventory.cuda} needs driver {floor} or later, and the driver is not known."
        yield finding("driver-too-old", message, severity="warning", fix="Name the driver with --driver.")
    for copy in inventory.compat_copies if not compat else ():
        if inventory.files.real_path(LAUNCHER_COMPAT_FOLDER) == copy.folder:
            message = (
                f"Launchers switch on {copy} on drivers before branch {major(copy.library.version)}. "
                "That gives error 804 on any GPU but a data-centre one."
            )
            yield finding("cuda-compat", message, severity="warning")
