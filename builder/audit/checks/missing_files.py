"""Files that a wheel's RECORD lists and that are gone, as after an image was slimmed down."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from builder.audit.inventory import SHARED_OBJECT, Inventory, family_of
from builder.audit.packages import Distribution
from builder.audit.wording import some_of
from builder.loader.contents import text_of
from builder.rules.findings import Finding, Severity, finding

# No job reads these: tests, documents, metadata, and what only a compiler or an editor uses.
# Paths outside the site are left alone too, since `pip install --target` records them wrongly.
_TRIMMABLE = re.compile(
    r"^\.\./|^/|^docs?/|(^|/)(tests?|examples?|samples|benchmarks?|include|cmake|licenses?|__pycache__)/|\.dist-info/"
    r"|(^|/)docs?/.*(?<!\.py)$|(^|/)(test_[^/]*|conftest\.py|py\.typed|(LICEN[CS]E|NOTICE|COPYING|README)[^/]*)$"
    r"|_tests?(\.[^/]*)?$|^torch/bin/(?!torch_shm_manager$)"
    r"|\.(h|hh|hpp|hxx|cuh|inl|c|cc|cpp|cu|a|lib|pc|cmake|pxd|pxi|pyx|pyi|pyc|md|rst|exe|dll)$"
)
# The loader's model says which of these libraries torch needs, and the other folders hold optional backends and tools.
_OPTIONAL_CODE = re.compile(
    r"^(nvidia|cusparselt|torch/lib|triton/(?!_C/libtriton)).*\.so[.\d]*$|/docs?/|^(pip|wheel)/"
)
# `import torch` looks for these two by path.
_NEEDED_BY_TORCH = ("torch/lib/libtorch_global_deps.so", "torch/bin/torch_shm_manager")
# These installers move and split a wheel's files, and leave its RECORD as it was.
_REPACKAGERS = ("conda", "rpm", "debian")


def check_missing_files(inventory: Inventory, known: Sequence[Finding]) -> Iterator[Finding]:
    """A file that one of the `known` errors already names is not reported again."""
    files = inventory.files
    present = {path for site in inventory.python.sites for path, _ in files.walk(site)}
    records = Counter((wheel.site, wheel.name) for wheel in inventory.distributions)
    reported = {
        name for found in known if found.severity == "error" for name in re.findall(r"lib[\w.+-]*\w", found.message)
    }
    for wheel, paths in inventory.records.items():
        # Of two records with one name, one is left over from an upgrade.
        if records[wheel.site, wheel.name] > 1 or text_of(files, f"{wheel.folder}/INSTALLER").strip() in _REPACKAGERS:
            continue
        gone = [
            path
            for path in paths
            if f"{wheel.site}/{path}" not in present and not _TRIMMABLE.search(path)
            if posixpath.basename(path) not in reported and not _is_there(inventory, f"{wheel.site}/{path}")
        ]
        if gone:
            yield _finding(inventory, wheel, gone).about(wheel.name)


def _is_there(inventory: Inventory, path: str) -> bool:
    """The file may lie behind a link, and Python takes bytecode in the place of a source."""
    return bool(inventory.files.find(path) or (path.endswith(".py") and inventory.files.find(f"{path}c")))


def _finding(inventory: Inventory, wheel: Distribution, gone: Sequence[str]) -> Finding:
    variants_left = {extension.family for extension in inventory.extensions}
    needed = [path for path in gone if _is_needed(inventory, wheel, path, variants_left)]
    severity: Severity = "error" if needed else "warning"
    effect = "that it needs" if needed else "that some of its features may need"
    message = f"{wheel} has lost files {effect}: {some_of(needed or gone)}."
    return finding("missing-file", message, severity=severity)


def _is_needed(inventory: Inventory, wheel: Distribution, path: str, variants_left: Collection[str]) -> bool:
    if path in _NEEDED_BY_TORCH:
        return True
    if _OPTIONAL_CODE.search(path):
        return False
    if path.endswith(".py"):
        # A script at the top of the site is often a stray one, unless it is the package itself.
        return "/" in path or path.removesuffix(".py").replace("_", "-").lower() == wheel.name
    is_library = bool(SHARED_OBJECT.search(path)) and not inventory.is_for_another_python(path)
    return is_library and family_of(f"{wheel.site}/{path}") not in variants_left
