import pytest

from builder.assemble.files import OwnFiles, require_sources
from builder.errors import InputError
from builder.matrix.project.sources import source_names
from builder.matrix.recipe import recipe_of
from tests.stack.helpers import commit, git, write_files


def check(project):
    require_sources(recipe_of(project.matrix.cells[0]))


@pytest.mark.parametrize("in_git", [True, False])
def test_what_git_ignores_and_our_own_files_stay_out_of_a_project(tmp_path, in_git):
    ignored = ("lab/run.log", "lab/data/big", "lab/env/pyvenv.cfg", "lab/env/bin/python", "lab/__pycache__/a.pyc")
    ours = ("matrix.toml", "images/cells/a/lock.json", ".build-images/x", "dist/oci-layout", "cell.sqsh")
    kept = ["images/logo.png", "lab/keep.log", "lab/é b.py"]
    write_files(tmp_path, dict.fromkeys((*ignored, *ours, *kept), "") | {"arm.toml": '[[matrix]]\ntorch = "2.14.1"'})
    write_files(tmp_path, {".gitignore": "*.log\r\n!keep.log\r\n.gitignore\r\n", "lab/.gitignore": "/data"})
    if in_git:
        commit(tmp_path, {"deleted.py": ""})
        (tmp_path / "deleted.py").unlink()
    assert source_names(tmp_path, tmp_path) == kept
    assert source_names(tmp_path / "lab", tmp_path) == ["keep.log", "é b.py"]


def test_a_submodule_is_part_of_the_project(tmp_path):
    commit(tmp_path / "library", {"a.py": "", ".gitignore": "*.o"})
    commit(lab := tmp_path / "lab", {"b.py": ""})
    git(lab, "submodule", "--quiet", "add", str(tmp_path / "library"), "third")
    write_files(lab, {"third/a.o": ""})
    assert source_names(lab, lab) == [".gitmodules", "b.py", "third/.gitignore", "third/a.py"]


def test_the_matrix_and_its_locks_move_no_digest_unless_they_are_named(tmp_path):
    def fingerprints():
        return [OwnFiles(tmp_path, "files", {"/app": name}).fingerprint for name in (".", "matrix.toml")]

    write_files(tmp_path, {"a.py": "", "matrix.toml": ""})
    whole, named = fingerprints()
    write_files(tmp_path, {"matrix.toml": "[pools.new]", "images/cells/a/lock.json": "{}"})
    assert fingerprints()[0] == whole
    assert fingerprints()[1] != named


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".env", "A=1"),
        ("deploy/prod.env", "A=1"),
        ("keys/id_ed25519", "x"),
        ("hf_token.txt", "x"),
        ("server.pem", f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}"),
        ("local.yaml", f"hub: hf_{'a' * 34}"),
    ],
)
def test_an_ignored_secret_under_files_stops_the_build_until_it_is_named_or_left_out(cli, project, name, content):
    write_files(project.folder, {name: content, ".gitignore": f"/{name}"})
    project.write({"files": {"/app": "."}})
    assert f"git ignores {name}" in " ".join(cli("build", expect=2).err.split())
    project.write({"files": {"/app": ".", f"/app/{name}": name}})
    check(project)
    project.write({"files": {"/app": "."}})
    write_files(project.folder, {".dockerignore": name})
    check(project)


def test_other_ignored_files_and_tracked_ones_are_copied(project):
    harmless = {"models/tokenizer.json": "{}", "models/.env.example": "A=", "models/ca.pem": "-----BEGIN CERTIFICATE"}
    commit(project.folder, harmless | {"test.key": "x", ".gitignore": "models\nindex"})
    project.write({"files": {"/app": "."}})
    check(project)
    assert project.folder / "models/ca.pem" in OwnFiles(project.folder, "files", {"/app": "."}).unnamed


def test_a_secret_that_git_does_not_know_stops_a_projects_build(lab):
    lab.describe()
    commit(lab.folder, {})
    write_files(lab.folder, {".env": "A=1"})
    with pytest.raises(InputError, match=r"\.env may hold a secret"):
        check(lab.project)
    git(lab.folder, "add", ".env")
    check(lab.project)
