import shutil

import pytest

from builder.engine.docker.containers import container
from builder.engine.docker.engine import DockerEngine
from builder.engine.docker.images import load_image
from builder.staleness import why_stale
from tests.project.conftest import SETUPTOOLS
from tests.stack.helpers import add_real_pip, built_from_dockerfile, commit, git, shell, write_files
from tests.support.projects import CELL
from tests.support.wheels import repack_installed

pytestmark = pytest.mark.engine

SURVEY = """
    pwd; lab-train; python train.py; pip check; pip list --format=freeze; find . -printf '%p %y %m %l\\n' | sort
    cd /opt/venv/lib/python3.11/site-packages; find lab core -type f ! -name '*.pyc' | sort
"""
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "ANSWER"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
SETUP = """
import os
from setuptools import Extension, setup
assert os.path.exists("/opt/venv/pyvenv.cfg") and os.getcwd().startswith("/source"), "This is not the container."
setup(name="lab", version="1.0", packages=["lab"], install_requires=["tokens"], extras_require={"plot": ["plots"]},
      ext_modules=[Extension("lab.fast", ["lab/fast.c"])])
"""


def _without_containers(monkeypatch):
    for name in ("run", "session", "run_to_layer"):
        monkeypatch.setattr(DockerEngine, name, lambda *_: pytest.fail("A container was started."))


def _write_lab(lab):
    lab.with_real_setuptools()
    add_real_pip(lab.project)
    lab.describe(
        ["torch==2.9.1", "tokens", "core"],
        fields={"version": None, "dynamic": ["version"], "scripts": {"lab-train": "lab.train:main"}},
        uv={"workspace": {"members": ["core"]}, "sources": {"core": {"workspace": True}}},
        build_system=SETUPTOOLS,
        tool={"setuptools": {"dynamic": {"version": {"attr": "lab.__version__"}}}},
    )
    lab.describe([], at="core", name="core", build_system=SETUPTOOLS)
    main = "import core\nfrom importlib.metadata import version\ndef main(): print(version('lab'), core.RATE, 'first')"
    code = {"src/lab/__init__.py": "__version__ = '0.3.0'", "src/lab/train.py": main, "train.py": "print('script')"}
    others = {"core/src/core/__init__.py": "RATE = 1", "data.bin": "x" * 300_000, ".env": "KEY=1", "notes/a.txt": ""}
    commit(lab.folder, code | others | {".gitignore": "index/\n.env\n", ".dockerignore": "notes"})


def _edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_a_changed_line_needs_no_container_and_changes_only_the_top_layer(cli, lab, buildable, engine, cache):
    _write_lab(lab)
    cli("build")
    first = buildable.image()
    said = shell(engine, first, SURVEY)
    assert said[:4] == ["/opt/project", "0.3.0 1 first", "script", "No broken requirements found."]
    assert not [line for line in said if line.startswith(("./.env", "./matrix.toml", "./images", "./notes", "./.git/"))]

    with pytest.MonkeyPatch.context() as patch:
        _without_containers(patch)
        lab.project.write({"project": "."}, pools={"g5": {"gpu": "A10G", "driver": "580"}})
        git(lab.folder, "commit", "--quiet", "--all", "--message=pool")
        assert cli("build", "--locked", "--json").json["images"][0]["digest"] == first.digest
        _edit(lab.folder / "src/lab/train.py", "first", "second")
        _edit(lab.folder / "core/src/core/__init__.py", "1", "2")
        _edit(lab.folder / "train.py", "script", "changed")
        assert "the project's code changed" in why_stale(buildable.matrix.workspace, buildable.matrix.cells[0])
        cli("build", "--locked")
    second = buildable.image()
    assert (second.layers[:-1], second.config.config) == (first.layers[:-1], first.config.config)
    assert second.layers[-1].blob.size < 10_000
    assert shell(engine, second, "lab-train; python train.py") == ["0.3.0 2 second", "changed"]

    shutil.rmtree(cache / "memos/project-wheels")
    assert cli("build", "--json").json["images"][0]["digest"] == second.digest
    _edit(lab.folder / "src/lab/__init__.py", "0.3.0", "0.4.0")
    cli("build", "--locked")
    assert shell(engine, buildable.image(), "lab-train") == ["0.4.0 2 second"]


def test_an_extension_is_compiled_in_a_container_and_only_when_it_must_be(cli, lab, buildable, engine):
    lab.with_real_setuptools()
    write_files(lab.folder, {"setup.py": SETUP, "lab/fast.c": EXTENSION, "lab/__init__.py": "STEP = 1"})
    lab.configure(extras="plot")
    program = "python -c 'import tokens, plots, lab.fast; print(lab.fast.__doc__, lab.STEP)'"
    cli("build")
    with pytest.MonkeyPatch.context() as patch:
        _without_containers(patch)
        _edit(lab.folder / "lab/__init__.py", "1", "2")
        cli("build", "--locked")
    assert shell(engine, buildable.image(), program) == ["ANSWER 2"]
    _edit(lab.folder / "lab/fast.c", "ANSWER", "OTHER")
    cli("build", "--locked")
    assert shell(engine, buildable.image(), program) == ["OTHER 2"]


def test_a_project_that_is_no_package_imports_from_any_folder(cli, lab, buildable, engine):
    lab.describe()
    write_files(lab.folder, {"src/lab/__init__.py": "print('lab')", "tools.py": "print('tools')"})
    cli("build")
    assert shell(engine, buildable.image(), "cd /; python -c 'import lab, tools'") == ["lab", "tools"]


def test_a_path_dependency_outside_the_folder_takes_its_version_from_its_last_tag(
    cli, lab, buildable, engine, tmp_path_factory
):
    lab.with_real_setuptools()
    outside = tmp_path_factory.mktemp("outside")
    setup = """
import os, setuptools
# This is what setuptools_scm reads.
setuptools.setup(name="tools", version=os.environ["SETUPTOOLS_SCM_PRETEND_VERSION"], py_modules=["tools"])
"""
    commit(outside, {"setup.py": setup, "tools.py": ""})
    git(outside, "tag", "v2.1.0")
    commit(outside, {"tools.py": "print('later')"})
    lab.describe(["tools"], uv={"sources": {"tools": {"path": f"../{outside.name}"}}})
    cli("build")
    program = "import tools, importlib.metadata as m; print(m.version('tools'))"
    assert shell(engine, buildable.image(), f'python -c "{program}"') == ["later", "2.1.0"]
    assert f"--build-context tools=../{outside.name}" in (lab.folder / "images/cells" / CELL / "Dockerfile").read_text()


@pytest.mark.stack
def test_the_dockerfile_gives_the_same_project(cli, lab, buildable, engine, system, tool):
    _write_lab(lab)
    for name in ("uv", "packaging"):
        repack_installed(buildable.wheels, name)
    (lab.folder / "alias.py").symlink_to("train.py")
    cli("build")

    def survey(image_id):
        with container(engine, image_id, ["sh", "-ec", SURVEY]) as created:
            ending = created.run(60)
        assert ending.exit_code == 0, ending.stdout + ending.stderr
        return ending.stdout

    with built_from_dockerfile(engine, tool, system, buildable, CELL) as name:
        assert survey(name) == survey(load_image(engine, buildable.image()))
