"""What stays unresolved after a library is opened, and which library should have had it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from builder.audit.simulation import Simulation
from builder.audit.wording import some_of
from builder.loader.binding import missing_versions, unresolved_symbols
from builder.loader.contents import elf_of
from builder.loader.elf import ElfFacts, plain_name
from builder.loader.process import Failure, Library, Process
from builder.rules.findings import Finding, Severity, finding

_DRIVER_SYMBOL = re.compile(r"cu[A-Z]|nvml")
_BASE_TOO_OLD = "Use a newer base, or wheels that are built for this one."


@dataclass(frozen=True)
class Gap:
    library: Library
    # None when the symbols do not say where they belong.
    provider: Library | None
    # Symbols, or versions of symbols.
    lacking: tuple[str, ...]
    # These are the libraries that it asks for by name, as they were loaded.
    needs: tuple[Library, ...] = ()

    def of_only(self, lacking: tuple[str, ...]) -> "Gap":
        return replace(self, lacking=lacking)

    def displacement(self, job: Simulation) -> tuple[Library, str] | None:
        """A loaded library, and the path of another copy of it that has what is lacking."""
        inventory = job.inventory
        for loaded in [self.provider] if self.provider else self.needs:
            for path in inventory.copies_of(loaded.elf.soname or loaded.name):
                elf = elf_of(inventory.files, path)
                if elf and inventory.files.find(path) is not loaded.inode and self._is_filled_by(elf):
                    return loaded, path
        return None

    def describe(self, job: Simulation) -> str:
        lacking = some_of(self.lacking)
        loaded, passed_over = self.displacement(job) or (self.provider, None)
        if loaded is None:
            return f"{self.library.path} needs symbols that no library defines: {lacking}."
        text = f"{self.library.name} needs what {job.real_path(loaded.path)} ({job.why(loaded)}) lacks: {lacking}."
        return f"{text} It loads in front of {passed_over}, which has that." if passed_over else text

    def finding(self, job: Simulation, lead: str, rule: str) -> Finding:
        """An error under `rule`, unless another copy of the library or the base is to blame."""
        message = f"{lead} {self.describe(job)}"
        if self.displacement(job):
            return finding("lib-shadowing", message)
        if self.provider and not job.inventory.site_of(job.real_path(self.provider.path)):
            return finding("extension-abi", message, fix=_BASE_TOO_OLD)
        return finding(rule, message)

    def _is_filled_by(self, elf: ElfFacts) -> bool:
        return all(name.removeprefix("version ") in elf.versions or name in elf.defined for name in self.lacking)


def version_gaps(process: Process, library: Library) -> Iterator[Gap]:
    by_provider = defaultdict(list)
    for version, provider in missing_versions(process, library):
        by_provider[provider].append(f"version {version}")
    return (Gap(library, provider, tuple(versions)) for provider, versions in by_provider.items())


def gaps(process: Process, library: Library, scope: Iterable[Library]) -> Iterator[Gap]:
    """Where a version is missing, its symbols are not listed as well."""
    lacking_versions = list(version_gaps(process, library))
    yield from lacking_versions
    by_provider = defaultdict(list)
    for symbol in unresolved_symbols(library, scope):
        if not _DRIVER_SYMBOL.match(symbol):
            by_provider[_provider_of(symbol, library, process)].append(plain_name(symbol))
    for provider, symbols in by_provider.items():
        if not any(gap.provider is provider for gap in lacking_versions):
            needs = tuple(filter(None, map(process.loaded, library.elf.needed)))
            yield Gap(library, provider, tuple(symbols), needs)


def failure_finding(failure: Failure, severity: Severity = "error") -> Finding:
    if failure.path:
        return finding("malformed-elf", f"{failure.path} cannot be loaded: {failure.problem}.", severity=severity)
    needer = failure.needed_by.path if failure.needed_by else "Python"
    message = f"{needer} needs {failure.name}, which the loader does not find."
    return finding("missing-library", message, severity=severity)


def _provider_of(symbol: str, library: Library, process: Process) -> Library | None:
    """By the symbol's version, or else by its prefix: ncclCommShrink belongs in libnccl."""
    version = symbol.partition("@")[2]
    names = [name for name, versions in library.elf.needed_versions.items() if version in versions]
    for name in sorted(library.elf.needed, key=len, reverse=True):
        prefix = re.split(r"[._-]", name.removeprefix("lib"))[0]
        if len(prefix) > 3 and symbol.lstrip("_").startswith("cuda" if prefix == "cudart" else prefix):
            names.append(name)
    return next(filter(None, map(process.loaded, names)), None)
