"""A project's changed line, from `build --stage` to `deploy`. The parent's pass is made up."""

from contextlib import suppress

import pytest
from docker.errors import NotFound

from tests.project.conftest import SETUPTOOLS
from tests.publish.conftest import Shop
from tests.stack.helpers import write_files
from tests.support.projects import CELL

pytestmark = pytest.mark.engine

POOL = {"gpu": "A10G", "driver": "580.95.05", "launcher": "kubernetes", "accept_inherited": True}


def test_code_and_version_may_change_but_not_a_dependency(cli, lab, buildable, tmp_path_factory):
    def describe(version, *more):
        fields = {"version": version, "scripts": {"lab-train": "lab:main"}}
        lab.describe(("torch", "tokens", *more), fields=fields, build_system=SETUPTOOLS)

    def deploy(image=CELL, expect=0):
        return cli("deploy", "kubernetes", image, "--pool", "p", "--json", "--", "lab-train", expect=expect)

    stores, pool = tmp_path_factory.mktemp("stores"), POOL | {"kubernetes": {"repository": "r.example/lab"}}
    publish = {"repository": f"oci:{stores}/published", "staging": f"oci:{stores}/staging"}
    buildable.write({"project": "."}, pools={"p": pool}, publish=publish)
    lab.with_real_setuptools()
    describe("1.0")
    write_files(lab.folder, {"src/lab/__init__.py": "def main(): print(1)", "src/lab/old.py": ""})
    cli("build", "--stage")
    Shop(buildable).test(parent := buildable.image(), "kubernetes")
    cli("publish")

    describe("1.1")
    (lab.folder / "src/lab/old.py").unlink()
    write_files(lab.folder, {"src/lab/__init__.py": "def main(): print(2)", "src/lab/json.py": "", "a.yaml": "a: 1"})
    assert "older" in deploy(expect=1).err
    cli("build", "--stage")
    assert deploy().json["inherited_from"] == [f"oci:{stores}/published@{parent.digest}"]

    describe("1.1", "plots")
    cli("build", "--stage")
    assert "site-packages/plots" in deploy(expect=1).err


@pytest.mark.stack
def test_what_docker_builds_from_a_published_image_inherits(cli, buildable, engine, tool, tmp_path):
    buildable.write(pools={"p": POOL | {"kubernetes": {"repository": "r.example/lab"}}})
    names = [f"build-images-test-{name}:1" for name in ("parent", "heir")]
    cli("build", "--output", f"docker-daemon:{names[0]}")
    try:
        Shop(buildable).test(buildable.image(), "kubernetes")
        cli("publish")
        write_files(tmp_path / "code", {"Dockerfile": f"FROM {names[0]}\nCOPY . /app\nLABEL a=b", "train.py": ""})
        tool("docker", "build", "--tag", names[1], tmp_path / "code")
        job = cli("deploy", "kubernetes", f"docker-daemon:{names[1]}", "--pool", "p", "--json", "--", "a.py").json
    finally:
        for name in names:
            with suppress(NotFound):
                engine.api.remove_image(name)
    assert job["inherited_from"]
