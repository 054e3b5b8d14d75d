"""A later release can add to every format, or migrate it, and the frozen files keep their answers."""

import shutil
import sys
from pathlib import Path

import pytest

from builder.documents import Document
from builder.errors import InputError
from builder.matrix import reading

CHECKOUT = Path(__file__).parents[2]

# It finds the formats by their base classes, so one that is added later is covered too.
_ADD_A_FIELD_EVERYWHERE = """
import ast, pathlib
bases = {"Document", "Record", "SparseRecord", "Section"}
grown = []
for path in pathlib.Path("builder").rglob("*.py"):
    tree = ast.parse(path.read_text())
    for node in tree.body:
        is_format = isinstance(node, ast.ClassDef) and bases & {ast.unparse(base) for base in node.bases}
        if is_format and node.name not in bases | {"OciRecord"}:
            node.body += ast.parse("added_later: str = 'a default'").body
            grown.append(node.name)
    path.write_text(ast.unparse(tree))
print(*grown)
"""
_COMPARE = """
import builder, pathlib
from tests.released import frozen
assert pathlib.Path(builder.__file__).is_relative_to(pathlib.Path.cwd())
print(*frozen.differences(frozen.recorded(), frozen.answers()), sep="\\n", end="")
"""


def test_a_new_field_in_every_format_changes_no_answer(tmp_path, tool):
    for folder in ("builder", "images/system"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    grown = tool(sys.executable, "-c", _ADD_A_FIELD_EVERYWHERE, cwd=tmp_path).split()
    formats = "Config Lock StagedSystem Candidate Evidence Attestation Sidecar EmittedJob Result"
    assert set(formats.split()) <= set(grown)
    assert tool(sys.executable, "-c", _COMPARE, cwd=tmp_path, env={"PYTHONPATH": str(CHECKOUT)}) == ""


class Reading(Document):
    """A format whose second version renamed a field."""

    SCHEMA = 2
    MIGRATIONS = {1: lambda data: {"celsius": data["degrees"]}}

    celsius: int


class Logbook(Document):
    readings: tuple[Reading, ...]


def test_a_migrated_document_has_todays_fields_and_its_stored_json():
    stored = {"schema": 1, "degrees": 20}
    opened = Reading.from_json(stored, "A reading")
    assert (opened, opened.to_json()) == (Reading(celsius=20), stored)
    assert opened.model_copy(update={"celsius": 21}).to_json() == {"schema": 2, "celsius": 21}


def test_a_document_inside_another_keeps_its_own_version():
    old = Reading.from_json({"schema": 1, "degrees": 20}, "A reading")
    written = Logbook(readings=(old, Reading(celsius=5))).to_json()
    assert written == {"schema": 1, "readings": [{"degrees": 20}, {"schema": 2, "celsius": 5}]}
    opened = Logbook.from_json(written, "A logbook")
    assert [(each.celsius, each.to_json()["schema"]) for each in opened.readings] == [(20, 1), (5, 2)]


def test_a_document_inside_another_is_refused_if_it_is_too_new():
    with pytest.raises(InputError, match=r"format version 3.*Upgrade build-images"):
        Logbook.from_json({"schema": 1, "readings": [{"schema": 3}]}, "A logbook")


def test_matrix_toml_is_migrated_before_it_is_checked(tmp_path, monkeypatch):
    def rename(data):
        return {"image": {"apt": data["system_packages"]}}

    monkeypatch.setattr(reading, "MIGRATIONS", {1: rename})
    monkeypatch.setattr(reading.Config, "model_validate", lambda data: data)
    (tmp_path / "matrix.toml").write_text('system_packages = ["git"]')
    assert reading.read_config(tmp_path / "matrix.toml") == {"schema": 2, "image": {"apt": ["git"]}}
