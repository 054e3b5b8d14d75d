"""When the wheels up to torch lie under the OS, and that the order changes no file."""

import random
import stat

import pytest

from builder.assemble.order import why_not_under, without_idle_marks
from builder.loader.contents import read_contents
from builder.oci.image import ImageConfig, copy_image, make_image
from builder.oci.layout import Layout, LocalStore
from builder.wheels.splice import LayerFile, splice_layer
from tests.support.layers import Folder, Symlink, store_layer, whiteout
from tests.support.projects import CELL
from tests.support.wheels import make_heavy_torch, make_nccl

SITE = "/opt/venv/lib/python3.11/site-packages"
DEBIAN = {"/": Folder(), "/opt": Folder(), "/etc": Folder(), "/etc/os-release": "ID=debian"}
VENV = {
    **dict.fromkeys(("/opt", "/opt/venv", "/opt/venv/bin", "/opt/venv/lib", SITE.rpartition("/")[0], SITE), Folder()),
    "/opt/venv/pyvenv.cfg": "",
    "/opt/venv/lib64": Symlink("lib"),
    "/opt/venv/bin/python3.14": Symlink("/usr/bin/python3.14"),
    "/opt/venv/bin/\N{MATHEMATICAL ITALIC SMALL PI}thon": Symlink("python3.14"),
}
OPAQUE = ".wh..wh..opq"


def stacked(*layers):
    return make_image(LocalStore(), ImageConfig(), layers)


def stored(*layers):
    return [store_layer(LocalStore(), files) for files in layers]


@pytest.fixture
def wheels():
    files = [LayerFile(f"{SITE}/torch/big.so", random.randbytes(5000)), LayerFile("/opt/venv/bin/torchrun", b"torch's")]
    return splice_layer(LocalStore(), files)


@pytest.fixture
def unpack(tool, tmp_path_factory):
    """What umoci makes of the layers, which owes nothing to our own model of them."""

    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
        return status.st_mode, status.st_uid, content

    def files_of(*layers):
        folder = tmp_path_factory.mktemp("unpacked")
        copy_image(stacked(*layers), Layout(folder / "image"), "it")
        tool("umoci", "raw", "unpack", "--rootless", "--image", f"{folder}/image:it", root := folder / "root")
        return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}

    return files_of


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"/opt/nvidia/entrypoint.sh": "", f"/opt/nvidia/{OPAQUE}": ""},
        {"/opt/amazon/efa/lib/libfabric.so": "", "/opt/venv-of-theirs/bin/torchrun": ""},
        whiteout("/opt/ven") | whiteout("/etc/os-release"),
    ],
)
def test_what_lies_beside_the_environment_is_no_obstacle(wheels, unpack, more):
    system = stored(DEBIAN, more, VENV)
    assert why_not_under(stacked(*system), [wheels]) is None
    assert unpack(wheels, *system) == unpack(*system, wheels)


@pytest.mark.parametrize(
    ("base", "last", "reason"),
    [
        ({"/opt": Symlink("/etc")}, VENV, "layer 2 makes /opt a symlink"),
        ({"/opt/venv": Symlink("/etc")}, VENV, "layer 2 makes /opt/venv a symlink"),
        ({"/opt": "text"}, VENV, "layer 2 makes /opt a file"),
        (whiteout("/opt"), VENV, "layer 2 hides /opt"),
        (whiteout("/opt/venv"), VENV, "layer 2 hides /opt/venv"),
        ({f"/{OPAQUE}": ""}, VENV, "layer 2 hides /"),
        ({f"/opt/{OPAQUE}": ""}, VENV, "layer 2 hides /opt"),
        ({f"{SITE}/torch/big.so": "older"}, VENV, f"layer 2 writes {SITE}/torch/big.so"),
        ({}, VENV | {f"/opt/venv/{OPAQUE}": ""}, "the system layer hides /opt/venv"),
        ({}, VENV | {"/opt/venv/bin/torchrun": "theirs"}, "the system layer writes /opt/venv/bin/torchrun"),
        ({}, VENV | {"/opt": Folder(0o700)}, "the system layer changes the mode or owner of /opt"),
    ],
)
def test_what_would_change_the_wheels_keeps_the_usual_order(wheels, unpack, base, last, reason):
    system = stored(DEBIAN, base, last)
    assert [why_not_under(stacked(*system), [wheels]) for _ in ("cold", "remembered")] == [reason, reason]
    assert unpack(wheels, *system) != unpack(*system, wheels)


def test_only_the_base_is_weighed_against_the_wheels(wheels):
    large = {"/usr/lib/large": random.randbytes(90_000)}
    assert why_not_under(stacked(*stored(DEBIAN, VENV | large)), [wheels]) is None
    assert "the base (90 kB) is larger than" in why_not_under(stacked(*stored(DEBIAN | large, VENV)), [wheels])


def test_an_opaque_mark_goes_only_where_it_hides_nothing_of_the_base(wheels, unpack):
    marked, debian, with_a_venv = stored(VENV | {f"/opt/venv/{OPAQUE}": ""}, DEBIAN, {"/opt/venv/old": ""})
    cleared = without_idle_marks(marked, stacked(debian))
    assert why_not_under(stacked(debian, cleared), [wheels]) is None
    assert unpack(wheels, debian, cleared) == unpack(debian, marked, wheels)
    assert without_idle_marks(marked, stacked(debian, with_a_venv)) == marked


@pytest.mark.engine
def test_a_cell_has_torch_then_the_os_then_the_rest(cli, buildable, system):
    make_heavy_torch(buildable.wheels, system.image)
    make_nccl(buildable.wheels, "2.32.3")
    buildable.write(matrix=[{"torch": "2.14.1", "cuda": "13.0", "nccl": ["bundled", "2.32.3"]}])
    assert "above the OS" not in cli("build").err
    image, sibling = buildable.image(), buildable.image(f"{CELL}-nccl2.32.3")
    assert image.layers[2:4] == system.image.layers
    assert image.layers[:5] == sibling.layers[:5]
    titles, files = [step["created_by"] for step in image.config.history], read_contents(image).files
    expected = {
        f"{SITE}/nvidia/cudart.txt": "nvidia-cuda-runtime",
        f"{SITE}/torch/version.py": "torch==",
        "/etc/debian_version": "mmdebstrap",
        "/usr/bin/python3.11": "system packages",
        f"{SITE}/torch/__pycache__/version.cpython-311.pyc": "bytecode",
        f"{SITE}/nvidia/nccl/lib/libnccl.so.2": "nccl",
    }
    assert [files.find(path).layer for path in expected] == list(range(6))
    assert all(word in title for word, title in zip(expected.values(), titles, strict=False))
