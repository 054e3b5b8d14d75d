"""Each named package imports, and so do its compiled extensions, which many packages load only when they are used."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from gpu_selftest.checks.children import child_environment, execute, only_lacks_driver
from gpu_selftest.checks.modules import Module, canonical, modules_of
from gpu_selftest.rank.context import Context
from gpu_selftest.result import Outcome, not_applicable, passed
from gpu_selftest.rules import Failure, Rule

# It notes each success at once, so that the module which crashes it is known. Training imports torch first too.
_IMPORTER = """
import importlib, importlib.util, json, os, sys, traceback
notes, names = open(sys.argv[1], "w", buffering=1), sys.argv[2:]
del sys.argv[1:]
if importlib.util.find_spec("torch"):
    import torch
for name in names:
    try:
        importlib.import_module(name)
        print(json.dumps(None), file=notes)
    except BaseException as error:
        print(json.dumps([f"{type(error).__name__}: {error}", traceback.format_exc()]), file=notes)
os._exit(0)
"""
# Good packages ship extensions for libraries that few have, and some that import only by way of another module.
# These errors are different: they show a build for another torch, CUDA or glibc, or a damaged file.
_BROKEN_EXTENSION = re.compile(
    r"undefined symbol|version `[\w.]+' not found|invalid ELF|file too short|SIG(SEGV|BUS)"
    r"|lib(cudart|cublas\w*|torch\w*|c10\w*)\.so\S*: cannot open"
)
_LONGEST_ERROR = 400


def run(context: Context) -> Outcome:
    modules, absent = _wanted_modules(context.options.packages, context.options.skip_imports)
    if not modules:
        return not_applicable(f"not installed: {', '.join(absent)}" if absent else "no package was named")

    errors = dict(_import(context, modules))
    without_driver = [module for module, (_, trace) in errors.items() if only_lacks_driver(context, trace)]
    imported = [module for module in modules if module not in errors]
    suspects = [m for m in errors if m not in without_driver and _is_fault(m, errors[m][0], imported)]
    # Two good packages can clash in one process, so an error counts only if it also comes in a process of its own.
    faults: dict[Module, list[str]] = {}
    for module in suspects:
        if not any(module.name.startswith(f"{broken.name}.") for broken in faults):
            faults.update(_import(context, [module]))
            imported += [] if module in faults else [module]
    if faults:
        detail = "; ".join(f"{m.name}: {' '.join(error.split())[:_LONGEST_ERROR]}" for m, (error, _) in faults.items())
        raise Failure(Rule.PACKAGE_IMPORT, detail, output={f"import {m.name}": faults[m][1] for m in faults})

    left_out = {
        "need a driver": [module.name for module in without_driver],
        "optional, and not loaded": [m.name for m in errors if m not in without_driver and m not in imported],
        "not installed": absent,
    }
    remarks = [f"{why}: {', '.join(names)}" for why, names in left_out.items() if names]
    if not imported:
        return not_applicable("; ".join(remarks))
    extensions = sum(module.is_extension for module in imported)
    claim = f"{len(imported) - extensions} module(s) and {extensions} compiled extension(s) import"
    return passed("; ".join([claim, *remarks]), modules=[m.name for m in imported if not m.is_extension])


def _wanted_modules(packages: list[str], skipped: list[str]) -> tuple[list[Module], list[str]]:
    """The modules to import, and the packages that the image does not have."""
    modules, absent = [], []
    for package in packages:
        if canonical(package) not in map(canonical, skipped):
            try:
                modules += modules_of(package, metadata.distribution(package))
            except metadata.PackageNotFoundError:
                absent.append(package)
    prefixes = tuple(f"{name}." for name in skipped)
    return [module for module in dict.fromkeys(modules) if not f"{module.name}.".startswith(prefixes)], absent


def _import(context: Context, modules: list[Module]) -> Iterator[tuple[Module, list[str]]]:
    """Each module that fails, with its error and its traceback. They share a process, since torch is slow to import."""
    notes = Path(context.assignment.scratch, "imports.jsonl")
    # With a rank's variables, some packages would wait for peers. mpi4py would start MPI, which needs a launcher.
    env = child_environment(without=("RANK", "LOCAL_RANK", "WORLD_SIZE")) | {"MPI4PY_RC_INITIALIZE": "0"}
    while modules:
        notes.write_text("")
        ending, output = execute(
            context, [sys.executable, "-c", _IMPORTER, str(notes), *(m.name for m in modules)], env
        )
        errors = [json.loads(line) for line in notes.read_text().splitlines()]
        errors.append([f"Python {ending or 'exited'}", output])
        yield from ((module, errors[index]) for index, module in enumerate(modules[: len(errors)]) if errors[index])
        modules = modules[len(errors) :]


def _is_fault(module: Module, error: str, imported: list[Module]) -> bool:
    if not module.is_extension:
        return True
    # A package may ship one extension for each version of torch or CUDA, and needs only one of them.
    if _without_versions(module) in map(_without_versions, imported):
        return False
    return bool(_BROKEN_EXTENSION.search(error)) or f"No module named '{module.name}'" in error


def _without_versions(module: Module) -> str:
    return re.sub(r"\d+", "0", module.name)
