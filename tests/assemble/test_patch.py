"""Security updates, from an apt source on loopback, to a base that looks like nvidia/cuda."""

import pytest

from builder.loader.contents import read_contents
from builder.oci import dpkg
from tests.support.apt import add_deb, base_with_source
from tests.support.projects import CELL

pytestmark = pytest.mark.engine

NVIDIA = "cudatools <cudatools@nvidia.com>"
COMPAT = "/usr/local/cuda-13.0/compat/libcuda.so.580.95.05"
IN_THE_BASE = ("tls", "gains-a-library", "wants-compat", "exact", "epoch", "libcublas-13-0", "libnccl2")


def add_release(source, number, **depends):
    for name in IN_THE_BASE:
        fields = {"Maintainer": NVIDIA} if name == "libcublas-13-0" else {}
        fields |= {"Depends": depends[name]} if name in depends else {}
        version = f"1:{number}" if name == "epoch" else str(number)
        add_deb(source, name, version, {f"/usr/share/{name}": "x" * number}, **fields)


@pytest.fixture
def source(buildable, system, engine, monkeypatch):
    """The folder of the only apt source of oci:base:1, which has release 1 of its packages and cuda-compat."""
    folder = buildable.folder / "apt"
    add_release(folder, 1)
    add_deb(folder, "cuda-compat-13-0", "580.95.05-1", {COMPAT: "driver"})
    with base_with_source(buildable, system, engine, monkeypatch, folder):
        yield folder


def write(project, *apt):
    project.write({"base": "oci:base:1", "python": "3.11", "apt": list(apt), "packages": ["stand-in-suite"]})


@pytest.mark.stack
def test_a_refresh_updates_the_base_but_not_nvidias_packages(cli, buildable, source):
    write(buildable, "exact=1")
    cli("release", "--cpu")
    before = buildable.image()
    add_deb(source, "new-library", "1")
    add_release(source, 2, **{"gains-a-library": "new-library", "wants-compat": "cuda-compat-13-0"})
    cli("build")
    assert buildable.image().digest == before.digest
    assert "this run is offline" in cli("build", "--refresh-system", "--offline", expect=2).err

    cli("release", "--cpu", "--refresh-system")
    [difference] = cli("diff", CELL, "--against", f"oci:dist@{before.digest}", "--json").json["images"]
    assert {change["name"]: (change["old"], change["new"]) for change in difference["changes"]} == {
        "deb/debian/tls": ("1", "2"),
        "deb/debian/epoch": ("1:1", "1:2"),
        "deb/debian/gains-a-library": ("1", "2"),
        "deb/debian/new-library": (None, "1"),
    }
    assert {"path": "/usr/share/tls", "change": "changed"} in difference["files"]
    files = read_contents(buildable.image()).files
    assert not files.find(COMPAT) and not files.find("/tmp/preferences")
    assert not any("compat-13" in it.name for it in dpkg.installed_packages(files.content(dpkg.STATUS).data))


@pytest.mark.stack
def test_a_least_version_is_met_or_the_build_says_what_apt_has(cli, buildable, source):
    write(buildable, "tls>=1", "epoch >= 2")
    assert "epoch>=2, and the newest that the base's apt sources offer is '1:1'" in cli("build", expect=2).err
    add_release(source, 2)
    cli("build")
    status = read_contents(buildable.image()).files.content(dpkg.STATUS).data
    assert {("epoch", "1:2"), ("tls", "2"), ("libnccl2", "1")} <= set(dpkg.installed_packages(status))
