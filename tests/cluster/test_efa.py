"""`efa = ...`, with a stand-in for AWS's installer that has the same layout, flags and paths."""

import gzip
import hashlib
import json

import pytest

from builder.assemble import efa
from builder.engine.docker.containers import container
from builder.engine.docker.images import load_image
from builder.oci.image import make_image
from tests.support.docker_client import buildkit_client
from tests.support.layers import Folder, Symlink, store_layer, tar_of
from tests.support.libraries import library
from tests.support.projects import CELL
from tests.support.servers import serving

NEW_PLUGIN, OLD_PLUGIN = "lib/libnccl-net-ofi.so", "lib/x86_64-linux-gnu/libnccl-net.so"
OPEN_PLUGIN = "import ctypes; ctypes.CDLL('libnccl-net.so').ncclNetPlugin_v10"


def make_installer(folder, version="1.50.0", plugin=NEW_PLUGIN, needs=("libfabric.so.1",), interface=10):
    files = {
        "efa_installer.sh": '#!/bin/bash\nset -e\ncp -r files /opt/amazon\necho "$*" > /opt/amazon/flags\n',
        "files/efa/lib/libfabric.so.1": library("libfabric.so.1"),
        f"files/ofi-nccl/{plugin}": library("libnccl-net-ofi.so", defines=[f"ncclNetPlugin_v{interface}"], needs=needs),
    }
    path = folder / f"aws-efa-installer-{version}.tar.gz"
    tar = tar_of({f"aws-efa-installer/{name}": content for name, content in files.items()})
    path.write_bytes(gzip.compress(tar, mtime=0))
    return {"url": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The folder that stands for AWS's download site."""
    (tmp_path / "aws").mkdir()
    monkeypatch.setattr(efa, "DOWNLOADS", (tmp_path / "aws").as_uri())
    return tmp_path / "aws"


@pytest.fixture
def write_matrix(project, small):
    """For speed, on a base that has Python already and an apt-get that does nothing."""
    store = small.source
    files = {"/usr/bin/apt-get": Symlink("true"), "/var/lib/apt/lists": Folder()}
    base = make_image(store, small.config, [*small.layers, store_layer(store, files)])
    return lambda **settings: project.write({"base": f"{store}@{base.digest}", "python": "3.11", **settings})


def test_the_lock_pins_the_first_download_until_it_is_upgraded(cli, project, downloads):
    cli("lock")
    assert "efa" not in json.dumps(project.lock().to_json()["base"] | project.lock().to_json()["inputs"])
    first = make_installer(downloads)
    project.write({"efa": "1.50.0"})
    assert "changed efa" in cli("lock", "--locked", expect=2).err
    cli("lock")
    second = make_installer(downloads, interface=9)
    project.write({"efa": "1.50.0", "packages": ["pip"]})
    cli("lock")
    assert project.lock().base.efa_installer == first["sha256"]
    cli("lock", "--upgrade")
    assert project.lock().base.efa_installer == second["sha256"]


@pytest.mark.parametrize(
    ("version", "flags"), [("1.47.0", ""), ("1.48.0", "--disable-ngc --disable-build-ngc"), ("1.49.0", "--disable-ngc")]
)
def test_each_release_gets_the_flags_that_it_knows(cli, project, downloads, version, flags):
    make_installer(downloads, version)
    project.write({"efa": version})
    cli("lock")
    assert f"EFA_FLAGS='{flags}'" in (project.folder / "images/cells" / CELL / "Dockerfile").read_text()


def test_a_failed_download_names_the_way_out(cli, project, monkeypatch):
    project.write({"efa": "1.99.0"})
    with serving(lambda request: request.send_error(403)) as address:
        monkeypatch.setattr(efa, "DOWNLOADS", f"http://{address}")
        message = cli("lock", expect=3).err
    assert "EFA installer 1.99.0" in message and "efa_installer = " in message


@pytest.mark.engine
def test_an_installer_with_another_hash_is_refused(cli, project, write_matrix):
    write_matrix(efa="1.50.0", efa_installer=make_installer(project.folder) | {"sha256": "0" * 64})
    assert "not the pinned" in cli("build", expect=3).err


@pytest.mark.engine
@pytest.mark.parametrize("plugin", [NEW_PLUGIN, OLD_PLUGIN])
def test_the_plugin_opens_under_the_name_that_nccl_uses(cli, engine, project, write_matrix, downloads, plugin):
    make_installer(downloads, plugin=plugin)
    write_matrix(efa="1.50.0")
    cli("build")
    script = f'python -c "{OPEN_PLUGIN}" && [ ! -e {efa.ARCHIVE} ] && [ ! -e /tmp/efa ] && cat /opt/amazon/flags'
    with container(engine, load_image(engine, project.image()), ["sh", "-c", script]) as created:
        ending = created.run(600)
    assert ending.stdout == "-y --skip-kmod --skip-limit-conf --no-verify --disable-ngc\n", ending.stderr


@pytest.mark.engine
@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ({"plugin": "lib/something-else.so"}, 2, "put no NCCL plugin"),
        ({"needs": ["libcudart.so.12"]}, 1, "needs libcudart.so.12"),
        ({"interface": 4}, 1, "offers none of the interfaces"),
    ],
)
def test_the_build_fails_if_nccl_could_not_load_the_plugin(cli, project, write_matrix, fault, code, message):
    write_matrix(efa="1.50.0", efa_installer=make_installer(project.folder, **fault))
    assert message in cli("build", expect=code).err
    assert "Nothing is built" in cli("test", expect=2).err


@pytest.mark.engine
@pytest.mark.cluster
def test_the_dockerfile_installs_it_too(cli, tool, engine, project, system):
    project.write({"efa": "1.50.0", "efa_installer": make_installer(project.folder)})
    cli("lock")
    base, built = "build-images-test-efa-base:1", "build-images-test-efa:1"
    load_image(engine, system.image, base)
    options = ("--network=host", "--target=system", f"--build-arg=BASE={base}", f"--tag={built}")
    tool(
        buildkit_client(),
        "build",
        *options,
        f"--file=images/cells/{CELL}/Dockerfile",
        ".",
        env={"DOCKER_BUILDKIT": "1"},
    )
    with container(engine, built, ["readlink", "/opt/amazon/ofi-nccl/lib/libnccl-net.so"]) as created:
        assert created.run(600).stdout == f"/opt/amazon/ofi-nccl/{NEW_PLUGIN}\n"
    for name in (built, base):
        engine.api.remove_image(name, noprune=True)
