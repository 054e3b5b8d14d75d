"""A user's folder, with a matrix.toml and a package index of small wheels."""

import json
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from builder.evidence.subjects import named_subject
from builder.matrix.model import load_matrix
from builder.wheels.lockfile import Lock
from tests.support.results import result_json
from tests.support.wheels import make_wheel

CELL = "torch2.14.1-cu130-py311"

_ANSWER_FOR_THE_SUITE = """
import os, sys, time
if any("gpu-selftest" in argument for argument in sys.orig_argv[1:2]):
    print("arguments:", sys.orig_argv[2:], file=sys.stderr)
    if os.path.isdir("/data"):
        print("data:", os.listdir("/data"), os.access("/data", os.W_OK), file=sys.stderr)
    behaviour = os.environ.get("STAND_IN", "pass")
    if behaviour == "hang":
        time.sleep(3600)
    if behaviour == "crash":
        print("KeyError: 'getpwuid(): uid not found: 4242'", file=sys.stderr, flush=True)
        os._exit(7)
    print("GPU-SELFTEST-RESULT " + RESULTS[behaviour], flush=True)
    os._exit(behaviour == "fail")
"""


def make_stand_in_suite(folder):
    """A package that answers in place of the self-test, as $STAND_IN says: pass, fail, crash or hang."""
    results = {"pass": result_json("cpu"), "fail": result_json("cpu", statuses={"fsdp": "failed"})}
    source = f"RESULTS = { {name: json.dumps(result) for name, result in results.items()}!r}\n{_ANSWER_FOR_THE_SUITE}"
    return make_wheel(
        folder, "stand-in-suite", "1.0", {"stand_in_suite.py": source, "suite.pth": "import stand_in_suite\n"}
    )


@dataclass
class Project:
    folder: Path
    wheels: Path
    index_url: str

    def write(self, image=None, matrix=None, **tables):
        """Write matrix.toml. The defaults make one cell, on the system image of the `system` fixture."""
        settings = {
            "image": {"apt": ["git"], "torch_index": self.index_url} | (image or {}),
            "matrix": matrix or [{"torch": "2.14.1", "cuda": "13.0"}],
            **tables,
        }
        (self.folder / "matrix.toml").write_text(tomli_w.dumps(settings))

    @property
    def matrix(self):
        return load_matrix(self.folder / "matrix.toml")

    def lock(self, cell=CELL):
        return Lock.read(self.folder / "images" / "cells" / cell / "lock.json")

    def image(self, cell=CELL):
        return named_subject(self.matrix, cell).image
