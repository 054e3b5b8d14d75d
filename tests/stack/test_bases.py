"""Bases that look like python:* and nvidia/cuda, from a registry on loopback, and -compat cells."""

import bz2
import tarfile

import pytest

from builder.engine.docker.connection import DockerConnection
from builder.files import file_sha256
from builder.oci.image import ImageConfig, copy_image, make_image
from builder.oci.layout import LocalStore
from builder.oci.reference import parse_reference
from builder.transports import write_image
from tests.stack.helpers import add_real_pip, behind_tls, file_server, make_certificate, make_sdist, shell, write_files
from tests.support.layers import Symlink, store_layer, tar_of
from tests.support.projects import CELL
from tests.support.small_images import small_image
from tests.support.training_images import compat_files, cuda_base, dpkg_status, stock_requirement
from tests.support.wheels import make_wheel

COMPAT = f"{CELL}-compat"
OLD_POOL = {"old": {"gpu": "A10G", "driver": "550.127.05", "compat": True}}
VERSION, HOSTS = "580.95.05", [535, 550, 580]
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def push_base(name, below, files, env, **settings):
    store = LocalStore()
    layers = [*copy_image(below, store).layers, store_layer(store, files)]
    config = ImageConfig().with_env(env).with_settings(**settings)
    return write_image(make_image(store, config, layers), parse_reference(name))


def assert_only_the_compat_cell_serves_the_old_driver(cli):
    verdicts = {row["cell"]: (row["verdict"], row["basis"]) for row in cli("plan", "--json").json["verdicts"]}
    assert verdicts == {CELL: ("needs-compat", "lock"), COMPAT: ("native", "lock")}

    def errors(cell, driver):
        findings = cli("audit", cell, "--gpu", "A10G", "--driver", driver, "--json", expect=None).json["findings"]
        return [found["rule"] for found in findings if found["severity"] == "error"]

    assert errors(COMPAT, "550.127.05") == errors(CELL, "590.48.01") == []
    assert errors(CELL, "550.127.05") and errors(COMPAT, "590.48.01")


def test_glibc_is_read_from_the_topmost_database_of_the_base_itself(cli, project):
    layers = [
        {"/var/lib/dpkg/status": dpkg_status(libc6="2.31-13")},
        {"/var/lib/dpkg/status": dpkg_status(libc6_dev="2.40-1", libc6="2.36-9")},
        {"/opt/sysroot/var/lib/dpkg/status": dpkg_status(libc6="2.17-1")},
    ]
    write_image(small_image(*layers), parse_reference(f"oci:{project.folder}/base:1"))
    project.write({"base": "oci:base:1", "python": "3.11"})
    cli("lock")
    assert project.lock().base.glibc == "2.36"


@pytest.mark.engine
def test_a_compat_cell_from_a_pinned_package(cli, buildable, engine):
    package = buildable.folder / "cuda-compat-impl.tar.bz2"
    package.write_bytes(bz2.compress(tar_of(compat_files("/cuda-compat", VERSION, HOSTS, "13.0"))))
    buildable.write(pools=OLD_POOL, compat={"13.0": {"url": package.name, "sha256": "0" * 64}})
    assert "not the pinned" in cli("lock", expect=3).err
    buildable.write(pools=OLD_POOL, compat={"13.0": {"url": package.name, "sha256": file_sha256(package)}})
    cli("build")
    assert_only_the_compat_cell_serves_the_old_driver(cli)
    script = """python -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print(open("/proc/self/maps").read())'"""
    assert f"/opt/cuda-compat/libcuda.so.{VERSION}" in "".join(shell(engine, buildable.image(COMPAT), script))


@pytest.mark.engine
@pytest.mark.stack
def test_an_nvidia_cuda_base_loses_its_compat_and_lends_its_nvcc(cli, buildable, engine, system, registry):
    files = cuda_base("13.0", VERSION, HOSTS) | {
        "/var/lib/dpkg/status": None,
        "/usr/local/cuda-13.0/bin/nvcc": "#!/bin/sh\necho nvcc of the base",
    }
    env = {
        "PATH": f"/usr/local/cuda/bin:{PATH}",
        "LD_LIBRARY_PATH": "/usr/local/cuda/compat:/usr/local/cuda/lib64:/opt/theirs",
        "NVIDIA_REQUIRE_CUDA": stock_requirement("13.0", 535, 550),
    }
    name = f"{registry}/nvidia/cuda:13.0.1-devel"
    pushed = push_base(name, system.image, files, env, Entrypoint=["/opt/nvidia/nvidia_entrypoint.sh"])
    add_real_pip(buildable)
    for tool in ("ninja", "packaging", "psutil"):
        make_wheel(buildable.wheels, tool, "1.0")
    make_sdist(buildable.wheels, "ext", "1.0", files={"kernel.cu": ""})
    authority, _ = make_certificate(buildable.folder)
    settings = {
        "base": name,
        "python": "3.11",
        "source": ["ext"],
        "system_files": {"/usr/local/share/ca-certificates/team.crt": authority.name, "/tmp/server.crt": "server.crt"},
        "run": ["openssl verify /tmp/server.crt > /verified"],
    }
    buildable.write(settings, pools=OLD_POOL)
    cli("lock")
    # The tag moves on, and the lock does not.
    push_base(name, system.image, {"/moved": ""}, env)
    assert "Removed from the base" in cli("build", "--locked").err

    image = buildable.image()
    assert image.config.labels["org.opencontainers.image.base.digest"] == pushed.digest
    assert (image.config.config.Entrypoint, image.config.env["NVIDIA_REQUIRE_CUDA"]) == (None, "cuda>=13.0")
    script = """
        find /usr /opt -name 'libcuda.so*'; test ! -e /moved; cat /verified; stat -c %a /tmp; echo $LD_LIBRARY_PATH
        python -c 'import ext; print(ext.SEEN["CUDA_HOME"])'
    """
    assert shell(engine, image, script) == [
        "/tmp/server.crt: OK",
        "1777",
        "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/opt/theirs",
        "/usr/local/cuda",
    ]
    assert_only_the_compat_cell_serves_the_old_driver(cli)


@pytest.mark.stack
def test_a_python_base_keeps_its_own_interpreter(cli, buildable, engine, system, registry, tool, tmp_path):
    # Debian 12 has no Python 3.12, so only the base's can work.
    create = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", tmp_path / "mamba"]
    tool(*create, "--prefix", tmp_path / "python", "--override-channels", "--channel", "conda-forge", "python=3.12")
    with tarfile.open(tmp_path / "python.tar", "w") as archive:
        archive.add(tmp_path / "python", "usr/local/python")
    debian, python = system.image.layers[0], store_layer(LocalStore(), (tmp_path / "python.tar").read_bytes())
    links = {f"/usr/local/{path}": Symlink(f"../python/{path}") for path in ("bin/python3.12", "lib/python3.12")}
    name = f"{registry}/library/python:3.12-slim"
    push_base(name, make_image(LocalStore(), ImageConfig(), [debian, python]), links, {"PATH": PATH})
    add_real_pip(buildable)
    block = {"torch": "2.14.1", "cuda": "13.0"}
    buildable.write(matrix=[block, block | {"base": name, "python": "3.12"}])
    cli("build")
    script = "python -c 'import sys, torch; print(sys.base_prefix)'; pip check"
    assert shell(engine, buildable.image(), script)[0] == "/usr"
    lines = shell(engine, buildable.image("torch2.14.1-cu130-py312"), script)
    assert lines == ["/usr/local", "No broken requirements found."]


@pytest.mark.stack
def test_debian_13_with_an_https_apt_source_behind_a_private_ca(cli, project, engine, tool, monkeypatch):
    add_real_pip(project)
    control = "Package: team-tool\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    write_files(project.folder, {"deb/DEBIAN/control": control, "deb/opt/team-tool": "from apt\n"})
    (project.folder / "apt").mkdir()
    tool("dpkg-deb", "--build", "deb", package := project.folder / "apt/team-tool.deb", cwd=project.folder)
    listing = f"{control}Filename: {package.name}\nSize: {package.stat().st_size}\nSHA256: {file_sha256(package)}\n"
    write_files(project.folder, {"apt/Packages": listing})
    authority, context = make_certificate(project.folder)
    # The apt source is on this machine's loopback.
    monkeypatch.setattr(DockerConnection, "network", "host")
    with file_server(package.parent) as plain, behind_tls(plain, context) as url:
        write_files(project.folder, {"team.list": f"deb [trusted=yes] {url} ./\n"})
        files = {
            "/etc/apt/sources.list.d/team.list": "team.list",
            "/usr/local/share/ca-certificates/team.crt": authority.name,
        }
        project.write({"base": "bootstrap:trixie", "apt": ["team-tool"], "system_files": files})
        cli("build")
    cell = "torch2.14.1-cu130-py313"
    script = ". /etc/os-release; echo $VERSION_CODENAME; cat /opt/team-tool; torchrun; pip check"
    assert shell(engine, project.image(cell), script) == [
        "trixie",
        "from apt",
        "torchrun",
        "No broken requirements found.",
    ]
    cli("audit", cell, "--gpu", "A10G", "--driver", VERSION)
