import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from builder.cli import main
from builder.engine.choice import open_docker
from builder.oci.image import Image, find_image
from builder.oci.layout import Layout
from tests.support.projects import CELL, Project, make_stand_in_suite
from tests.support.registry import running_registry
from tests.support.servers import package_index
from tests.support.wheels import make_torch, make_wheel

CHECKOUT = Path(__file__).parent.parent
_PRISTINE = dict(os.environ)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two workers: one for all that shares the engine or a cluster, and one for the rest."""
    for item in items:
        shares = (
            "engine" in item.fixturenames or item.get_closest_marker("engine") or item.path.parent.name == "cluster"
        )
        item.add_marker(pytest.mark.xdist_group("engine" if shares else "others"))


@pytest.fixture(scope="session")
def session_cache(tmp_path_factory):
    """A cache that lasts the whole run, for the engine and the system image. BUILD_IMAGES_TEST_CACHE keeps it."""
    if kept := os.environ.get("BUILD_IMAGES_TEST_CACHE"):
        yield Path(kept).resolve()
        return
    folder = tmp_path_factory.mktemp("session-cache")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(folder))
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def engine(session_cache):
    """The machine's Docker engine, or one private engine for the whole run."""
    with pytest.MonkeyPatch.context() as patch, open_docker() as engine:
        with pytest.MonkeyPatch.context() as while_starting:
            while_starting.setenv("BUILD_IMAGES_CACHE", str(session_cache))
            engine.api.ping()
        if engine.private_host:
            patch.setenv("DOCKER_HOST", engine.private_host)
        yield engine


@pytest.fixture
def registry(tmp_path):
    """HOST:PORT of an empty registry on loopback."""
    with running_registry(tmp_path / "registry") as address:
        yield address


@dataclass
class Built:
    image: Image
    cache: Path
    folder: Path


def _build_shipped_cell(folder, cache, *options):
    shutil.copy(CHECKOUT / "matrix.toml", folder)
    shutil.copytree(CHECKOUT / "images" / "cells", folder / "images" / "cells")
    command = [sys.executable, "-m", "builder", "build", "--locked", "--only", CELL, "--json", *options]
    done = subprocess.run(
        command,
        cwd=folder,
        env=_PRISTINE | {"BUILD_IMAGES_CACHE": str(cache)} | _docker_host(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    digest = json.loads(done.stdout)["images"][0]["digest"]
    return Built(find_image(Layout(cache / "store"), digest, "amd64"), cache, folder)


def _docker_host():
    return {name: value for name, value in os.environ.items() if name == "DOCKER_HOST"}


def _link_unless_there(source, destination):
    with suppress(FileExistsError):
        os.link(source, destination)


def _share_cache(source, destination):
    for name in ("store", "memos"):
        shutil.copytree(
            source / name,
            destination / name,
            copy_function=_link_unless_there,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("*.lock"),
        )


@pytest.fixture(scope="session")
def system(engine, session_cache, tmp_path_factory):
    """The shipped matrix's system image: Debian with Python 3.11, a compiler and git."""
    return _build_shipped_cell(tmp_path_factory.mktemp("system"), session_cache / "system", "--system-only")


@pytest.fixture(scope="session")
def real_cell(system, session_cache, tmp_path_factory):
    """The shipped torch 2.14.1 cell, from its real wheels."""
    _share_cache(system.cache, session_cache / "real")
    return _build_shipped_cell(tmp_path_factory.mktemp("real"), session_cache / "real")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a one-cell matrix.toml, whose only index has a stand-in torch."""
    wheels = tmp_path / "index"
    make_torch(wheels)
    make_stand_in_suite(wheels)
    for name in ("pip", "setuptools", "nvidia-ml-py"):
        make_wheel(wheels, name, "1.0")
    with package_index(wheels) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        monkeypatch.setenv("UV_NO_CACHE", "1")
        project = Project(tmp_path, wheels, url)
        project.write()
        yield project


@pytest.fixture
def buildable(project, system, cache):
    """The same, with the system image already in the test's cache."""
    _share_cache(system.cache, cache)
    return project


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs build-images in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, expect=0):
        capsys.readouterr()
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert expect is None or outcome.code == expect, outcome.out + outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def tool():
    """Runs another program and returns what it printed. A missing program fails the test."""

    def run(*command, env=None, **options):
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {}), **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
