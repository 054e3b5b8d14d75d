"""Build the wheel of the current folder (PEP 517), and note which of its files the package is described from.

It runs in a container. Its arguments are a question in JSON and the folder for the wheel and for read.json.
"""

import functools
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def _backend(question: dict[str, Any]) -> Any:
    sys.path[:1] = [str(Path(folder).resolve()) for folder in question["backend_path"]]
    module, _, attributes = question["backend"].partition(":")
    return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))


def _opened_while_describing(question: dict[str, Any]) -> list[str] | None:
    """None where the backend has no such step."""
    root, opened = Path.cwd(), set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            opened.add(os.path.relpath(os.fsdecode(arguments[0]), root))

    sys.addaudithook(note)
    if not (hook := getattr(_backend(question), "prepare_metadata_for_build_wheel", None)):
        return None
    hook(tempfile.mkdtemp(), question["settings"])
    return sorted(name for name in opened if not name.startswith("../"))


if __name__ == "__main__":
    asked, output = json.loads(sys.argv[1]), Path(sys.argv[2])
    # Each hook is promised a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        described_from = pool.submit(_opened_while_describing, asked).result()
    built = tempfile.mkdtemp()
    name = _backend(asked).build_wheel(built, asked["settings"])
    (output / name).write_bytes(Path(built, name).read_bytes())
    (output / "read.json").write_text(json.dumps(described_from))
