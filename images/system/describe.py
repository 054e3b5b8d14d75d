"""Ask a source package's build backend what it needs and what it depends on (PEP 517). It compiles nothing.

It runs in the package's folder, in a container. Its arguments are a question in JSON and the file to answer in.
"""

import functools
import importlib
import json
import multiprocessing
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def _backend(question: dict[str, Any]) -> Any:
    sys.path[:1] = [str(Path(folder).resolve()) for folder in question["backend_path"]]
    module, _, attributes = question["backend"].partition(":")
    return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))


def _build_requires(question: dict[str, Any]) -> list[str]:
    hook = getattr(_backend(question), "get_requires_for_build_wheel", None)
    return list(map(str, hook(question["settings"]))) if hook else []


def _metadata(question: dict[str, Any]) -> str:
    backend, folder = _backend(question), tempfile.mkdtemp()
    if hook := getattr(backend, "prepare_metadata_for_build_wheel", None):
        return Path(folder, hook(folder, question["settings"]), "METADATA").read_text("utf-8", "replace")
    with zipfile.ZipFile(Path(folder, backend.build_wheel(folder, question["settings"]))) as wheel:
        name = min((name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        return wheel.read(name).decode(errors="replace")


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    # Each hook is promised a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        lacking = [line for line in pool.submit(_build_requires, asked).result() if line not in asked["tools"]]
    Path(sys.argv[2]).write_text(json.dumps({"lacking": lacking, "metadata": None if lacking else _metadata(asked)}))
