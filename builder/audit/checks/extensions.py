"""Whether compiled extensions load into a process that has imported torch."""

from collections import defaultdict
from collections.abc import Iterator

from builder.audit.inventory import CUDA_LIBRARY, TORCH_LIBRARY, TORCH_SYMBOL, Extension
from builder.audit.linking import Gap, failure_finding, gaps, version_gaps
from builder.audit.simulation import Simulation, image_failures
from builder.audit.wording import some_of
from builder.loader.process import Failure
from builder.rules.findings import Finding, finding

COMPANIONS = ("torchvision", "torchaudio")


def check_extensions(job: Simulation) -> Iterator[Finding]:
    """At most one finding for a package, since its libraries fail for the same reason."""
    inventory = job.inventory
    families: dict[str, list[Finding | None]] = defaultdict(list)
    package_of = {}
    for extension in inventory.extensions:
        if (inventory.is_module(extension.path) or extension.uses_torch) and not extension.is_for_one_gpu:
            families[extension.family].append(_worst(list(_problems(job, extension))))
            package_of[extension.family] = extension.package
    packages: dict[str, list[Finding]] = defaultdict(list)
    for family, outcomes in families.items():
        if all(outcomes):
            # The package picks the variant that fits best.
            packages[package_of[family]].append(max(filter(None, outcomes), key=_mildness))
    yield from filter(None, map(_worst, packages.values()))


def _mildness(problem: Finding) -> bool:
    return problem.severity != "error"


def _worst(problems: list[Finding]) -> Finding | None:
    return min(problems, key=_mildness, default=None)


def _problems(job: Simulation, extension: Extension) -> Iterator[Finding]:
    process = job.process.fork()
    opened = process.dlopen(extension.path)
    rule = "torchvision-mismatch" if extension.package in COMPANIONS else "extension-abi"
    for library in opened.new:
        for gap in version_gaps(process, library):
            yield finding("extension-abi", f"{extension.package} does not load: {gap.describe(job)}")
    # Other packages have optional modules whose libraries may rightly be absent.
    if not (extension.uses_torch and job.torch_steps):
        return
    failures = image_failures(opened)
    yield from (_failure(extension, failure, rule) for failure in failures)
    if not opened.new or any(TORCH_LIBRARY.fullmatch(failure.name) for failure in failures):
        return
    # A symbol of unknown origin may belong to a library that was not found.
    is_whole = job.knows_interpreter and not failures
    # The package may load its other libraries first, with RTLD_GLOBAL.
    siblings = [other.elf for other in job.inventory.extensions if other.package == extension.package]
    for gap in gaps(process, opened.new[0], process.libraries):
        if lacking := tuple(name for name in gap.lacking if not any(name in elf.defined for elf in siblings)):
            yield from _gap(job, extension, Gap(gap.library, gap.provider, lacking), rule, is_whole)


def _failure(extension: Extension, failure: Failure, rule: str) -> Finding:
    if not failure.path and (CUDA_LIBRARY.match(failure.name) or TORCH_LIBRARY.fullmatch(failure.name)):
        message = f"{extension.path} was built for another torch or CUDA: it needs {failure.name}, which is missing."
        return finding(rule, message)
    return failure_finding(failure, "error" if failure.path else "warning")


def _gap(job: Simulation, extension: Extension, gap: Gap, rule: str, is_whole: bool) -> Iterator[Finding]:
    torch = job.inventory.torch
    if torch and (of_torch := [name for name in gap.lacking if TORCH_SYMBOL.match(name)]):
        yield finding(rule, f"{extension.path} needs symbols that torch {torch.version} lacks: {some_of(of_torch)}.")
    elif gap.provider:
        yield finding("extension-abi", f"{extension.package} does not load: {gap.describe(job)}")
    elif is_whole:
        yield finding("undefined-symbol", gap.describe(job), severity="warning")
