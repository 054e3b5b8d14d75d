"""What this checkout makes of the files that release 0.1.0 stored. README.md describes them."""

import io
import json
import shutil
from collections.abc import Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tomli
from pydantic_core import to_jsonable_python

from builder.assemble.system import StagedSystem
from builder.cli import main
from builder.evidence.candidates import Candidate
from builder.evidence.record import Evidence
from builder.evidence.result import Result
from builder.jobs.images import Sidecar
from builder.matrix.model import load_matrix
from builder.publish.attestation import Attestation
from builder.runners.carried import EmittedJob
from builder.wheels.lockfile import Lock

RELEASE = Path(__file__).parent / "0.1.0"
CELL = "torch2.14.1-cu130-py311"

_PROJECTS = ("plain", "every-key", "h200")
_DOCUMENTS = {
    "*/images/cells/*/lock.json": Lock,
    "*/.build-images/systems/*.json": StagedSystem,
    "*/.build-images/candidates/*.json": Candidate,
    "**/evidence/*.json": Evidence,
    "**/sha256-*.json": Sidecar,
    "*/jobs/*/job.json": EmittedJob,
    "results/*.json": Result,
}
_PLAIN_POOLS = ("h100", "h200", "eks-g5", "slurm")
_VERIFY = {
    "plain": [
        f"oci:dist:{CELL}",
        *(f"oci:dist:{CELL} --pool {pool}" for pool in _PLAIN_POOLS),
        *(f"oci:dist:{CELL} --driver 580.178.04 --gpu {gpu}" for gpu in ("H200", "A100")),
        f"oci:dist:{CELL} --driver 580.95.05 --gpu A10G",
        f"oci:dist:{CELL} --driver 550.127.05",
        # This is the older build, whose only pass a later failure voided.
        f"oci:dist:{CELL}-c65e60b3fad9",
        f"oci:dist:{CELL}-c65e60b3fad9 --pool h100",
        "oci:dist --driver 580.95.05 --gpu A10G",
    ],
    "h200": [
        "oci:dist:torch2.11.0-cu130-py312",
        "oci:dist:torch2.11.0-cu130-py312-h200 --pool h200",
        "oci:dist:torch2.11.0-cu130-py312 --driver 580.178.04 --gpu H200",
        "oci:dist:torch2.11.0-cu130-py312 --driver 580.95.05 --gpu A10G",
        "oci:dist:torch2.11.0-cu130-py312 --driver 550.127.05",
        "oci:dist --driver 580.178.04",
    ],
}


def answers(release=RELEASE):
    """Each answer under its question. Commands run on copies, with an empty cache and no engine."""
    return _file_answers(release) | _project_answers(release) | _verify_answers(release)


def recorded(name="answers"):
    """What the released code gave: "answers", "interface", "commands", "json-fields" or "layers"."""
    return json.loads((RELEASE / "recorded" / f"{name}.json").read_text())


def differences(released, today, path=""):
    """A line for each released value that is gone or changed. Today's objects may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        gone = [f"{path}/{key} is gone" for key in released if key not in today]
        pairs = [(key, released[key], today[key]) for key in released if key in today]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        gone, pairs = [], zip(range(len(today)), released, today, strict=True)
    else:
        return [] if released == today else [f"{path} was {released!r}, and is {today!r}"]
    return gone + [line for key, old, new in pairs for line in differences(old, new, f"{path}/{key}")]


@contextmanager
def copy_of(project, release=RELEASE):
    """Work in a copy of one of the release's folders, since commands write."""
    with TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        folder = shutil.copytree(release / project, Path(scratch, project))
        patch.setenv("BUILD_IMAGES_CACHE", f"{scratch}/cache")
        patch.chdir(folder)
        yield folder


def run(command):
    """The exit code and JSON of a command, or its complaint if it printed no JSON."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main([*command.split(), "--json"])
    return {"exit code": code, "json": json.loads(out.getvalue()) if out.getvalue() else err.getvalue()}


def _file_answers(release):
    found = {}
    for project in _PROJECTS:
        path = release / project / "matrix.toml"
        matrix, stored = load_matrix(path), to_jsonable_python(tomli.loads(path.read_text()))
        found[f"open {project}/matrix.toml"] = {
            "lost": _lost(stored, matrix.config),
            "cells": [cell.name for cell in matrix.cells],
            "job_settings": {pool.name: pool.job_settings for pool in matrix.pools},
        }
    for pattern, kind in _DOCUMENTS.items():
        for path in sorted(release.glob(pattern)):
            found[f"open {path.relative_to(release)}"] = _opened(json.loads(path.read_text()), kind.read(path))
    for path in sorted(release.glob("*/dist/blobs/sha256/*")):
        if b'"predicateType"' in path.read_bytes():
            stored = json.loads(path.read_text())["predicate"]
            found[f"open {path.relative_to(release)}"] = _opened(stored, Attestation.from_json(stored, path.name))
    return found


def _values(stored):
    """A stored file without its version, which a migration may raise."""
    return {key: value for key, value in stored.items() if key != "schema"}


def _opened(stored, document):
    return {"lost": _lost(stored, document) + differences(_values(stored), document.to_json()), **_facts(document)}


def _facts(document):
    match document:
        case Lock():
            return {"hash": document.hash}
        case Evidence():
            return {"id": document.id, "passed": document.passed, "shortfalls": document.shortfalls}
        case Result():
            return {"shortfalls": document.shortfalls()}
        case Attestation():
            return {"evidence": [_facts(evidence) for evidence in document.evidence]}
    return {}


def _lost(stored, opened):
    """The stored values that a program cannot read from the opened object."""
    return differences(_values(stored), _read_as(stored, opened))


def _read_as(stored, opened):
    """`opened` as JSON of the shape of `stored`."""
    if isinstance(stored, dict) and opened is not None:
        if isinstance(opened, Mapping):
            values = {str(key): value for key, value in opened.items()}
        else:
            values = {key: getattr(opened, key) for key in _values(stored) if hasattr(opened, key)}
        return {key: _read_as(stored[key], values[key]) for key in stored if key in values}
    if isinstance(stored, list) and isinstance(opened, list | tuple) and len(stored) == len(opened):
        return list(map(_read_as, stored, opened))
    # In matrix.toml, a single value stands for a list of one.
    if isinstance(stored, str) and isinstance(opened, tuple) and len(opened) == 1:
        return opened[0]
    return to_jsonable_python(opened)


def _project_answers(release):
    found = {}

    def ask(project, command):
        with copy_of(project, release):
            return found.setdefault(f"{command} in {project}", run(command))["json"]

    for project in _PROJECTS:
        ask(project, "lock --locked")
        ask(project, "lock --offline")
    for project in ("plain", "every-key"):
        # Offline and with an empty cache, the staged system is the only way to this answer.
        ask(project, "build --system-only --stage --locked --offline")
    for job in ("kubernetes", "slurm"):
        collected = ask("every-key", f"test --collect jobs/{job}")
        # The new run is written in today's format, so its id and file name may be new. Advice may improve.
        _drop(collected, "runs", "path", "findings")
        for each in _rows(collected, "runs"):
            each["evidence"].pop("schema")
    # This one finds the candidate, matches its lock's hash, and reads the work folder's evidence.
    # Its tags depend on a new audit of the image, which may rightly be stricter.
    _drop(ask("plain", "publish --dry-run"), "images", "refusals", "tags", "targets")
    # Only the sidecar says gzip, so this answer shows that the earlier export was kept.
    ask("plain", f"export {CELL} --format sqsh --output .build-images/exports")
    return found


def _verify_answers(release):
    evidence = {path.stem[-12:]: json.loads(path.read_text()) for path in release.glob("**/evidence/*.json")}

    def abridged(printed):
        """A run that is printed whole stands as its id, which keeps the recorded answers short."""
        return next((name for name, stored in evidence.items() if not differences(_values(stored), printed)), printed)

    found = {}
    for project, questions in _VERIFY.items():
        with copy_of(project, release) as folder:
            found |= {f"verify {question} in {project}": run(f"verify {question}") for question in questions}
            (folder / "matrix.toml").unlink()
            found |= {f"verify {it} in {project} without matrix.toml": run(f"verify {it}") for it in questions}
    for answer in found.values():
        for key in ("passes", "failures"):
            if runs := _rows(answer["json"], key):
                runs[:] = map(abridged, runs)
    return found


def _rows(printed, key):
    return printed.get(key, []) if isinstance(printed, dict) else []


def _drop(printed, key, *fields):
    for row in _rows(printed, key):
        for field in fields:
            row.pop(field)
