import bz2
import hashlib
import random
import zipfile

import pytest
import zstandard

from builder.assemble.compat import compat_files as cells_compat
from builder.audit import audit_image
from builder.cuda_compat.add import COMPAT_FOLDER, compat_from_image, compat_from_package
from builder.cuda_compat.strip import strip_compat
from builder.errors import InputError
from builder.loader.contents import read_contents
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.recipe import recipe_of
from builder.oci.image import copy_image, make_image
from builder.oci.layout import LocalStore
from builder.rules.hardware import Node, find_gpu
from builder.rules.spellings import LAUNCHERS
from builder.rules.tables import shipped_tables
from builder.wheels.lockfile import LockedBase
from tests.support.conda_packages import real_compat_package
from tests.support.layers import Symlink, image_of, tar_of
from tests.support.training_images import ENV, compat_files, cuda_base, system, torch_wheels

TABLES = shipped_tables()
VERSION, HOSTS = "580.95.05", [535, 550, 580]


def files_in(folder):
    return compat_files(folder, VERSION, HOSTS, "13.0")


def conda_package(path, tar):
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("metadata.json", "{}")
        package.writestr("pkg-cuda-compat-impl.tar.zst", zstandard.compress(tar))
    return path


@pytest.fixture
def deb(tmp_path, tool):
    """Made by dpkg-deb, laid out as NVIDIA's."""

    def build(compression="xz"):
        root, package = tmp_path / f"deb-{compression}", tmp_path / f"{compression}.deb"
        control = "Package: cuda-compat-13-0\nVersion: 1\nArchitecture: amd64\nMaintainer: x\nDescription: x\n"
        for path, content in {"/DEBIAN/control": control.encode(), **files_in("/usr/local/cuda-13.0/compat")}.items():
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Symlink):
                (root / path[1:]).symlink_to(content.target)
            elif isinstance(content, bytes):
                (root / path[1:]).write_bytes(content)
        tool("dpkg-deb", f"-Z{compression}", "--build", root, package)
        return package

    return build


def compat_cell(folder, compat, cuda="13.0"):
    base = copy_image(image_of(folder, system(), torch_wheels("2.14.1", cuda), env=ENV), LocalStore())
    return make_image(LocalStore(), base.config.with_env(ENV | compat.env(ENV)), [*base.layers, compat.layer])


def errors(image, driver, launcher="docker"):
    node = Node(driver, find_gpu("H100", TABLES), launcher)
    audit = audit_image(image, [node], TABLES)
    return [found.rule for found in (*audit.everywhere, *audit.on_node[node]) if found.severity == "error"]


def test_every_source_gives_the_same_layer(tmp_path, deb):
    tar = tar_of(dict(reversed(files_in("cuda-compat").items())))
    (tmp_path / "old.tar.bz2").write_bytes(bz2.compress(tar))
    packages = [
        *map(deb, ["xz", "gzip", "zstd", "none"]),
        conda_package(tmp_path / "new", tar),
        tmp_path / "old.tar.bz2",
    ]
    images = [cuda_base() | cuda_base("13.0", VERSION, HOSTS), files_in("/usr/local/cuda/compat/lib.real")]
    results = [compat_from_package(path, TABLES) for path in packages]
    results += [compat_from_image(image_of(tmp_path / "base", layer), TABLES) for layer in images]

    assert all(result == results[0] for result in results)
    assert (results[0].library.version, results[0].library.hosts) == (VERSION, tuple(HOSTS))
    files = read_contents(compat_cell(tmp_path / "cell", results[0])).files
    assert (
        sorted(f"{COMPAT_FOLDER}/{name}" for name in files.names(COMPAT_FOLDER)) == sorted(files_in(COMPAT_FOLDER))[1:]
    )


def test_a_base_without_compat_has_none_to_give(tmp_path):
    assert compat_from_image(image_of(tmp_path, system()), TABLES) is None


def test_a_layer_that_left_the_cache_is_made_again(deb):
    package = deb()
    layer = compat_from_package(package, TABLES).layer
    LocalStore().path_of(layer.blob.digest).unlink()
    assert compat_from_package(package, TABLES).layer == layer
    assert LocalStore().has_blob(layer.blob)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_cell_is_valid_only_on_the_branches_in_the_note(tmp_path, deb, launcher):
    cell = compat_cell(tmp_path / "cell", compat_from_package(deb(), TABLES))
    assert cell.config.env["LD_LIBRARY_PATH"] == f"{COMPAT_FOLDER}:{ENV['LD_LIBRARY_PATH']}"
    assert cell.config.env["NVIDIA_REQUIRE_CUDA"] == (
        "driver>=535,driver<536 driver>=550,driver<551 driver>=580,driver<=580.95.05"
    )
    assert errors(cell, "550.127.05", launcher) == []
    assert errors(cell, "570.86.15", launcher) == errors(cell, "580.126.20", launcher) == ["cuda-compat"]
    assert errors(strip_compat(cell, TABLES).image, "580.126.20", launcher) == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"info/index.json": "{}"}, "holds 0 files named libcuda"),
        ({f"compat/libcuda.so.{VERSION}": "text"}, "libcuda.so.580.95.05 in .* is malformed"),
        ({f"../libcuda.so.{VERSION}": "text"}, r"contains '\.\.'"),
    ],
)
def test_a_wrong_package_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        compat_from_package(conda_package(tmp_path / "package", tar_of(files)), TABLES)


def test_a_damaged_package_gives_a_clear_error(tmp_path, deb):
    rng, tar = random.Random(19), tar_of(files_in("cuda-compat"))
    for whole in (deb().read_bytes(), conda_package(tmp_path / "conda", tar).read_bytes(), bz2.compress(tar)):
        for _ in range(40):
            (tmp_path / "cut").write_bytes(whole[: rng.randrange(len(whole) - 100)])
            with pytest.raises(InputError, match="cut"):
                compat_from_package(tmp_path / "cut", TABLES)


@pytest.mark.parametrize(
    ("version", "cuda", "hosts", "errors_on_550"),
    [
        ("575.57.08", "12.9", (535, 550, 560, 565, 570, 575), []),
        ("595.45.04", "13.2", (535, 570, 580, 590, 595), ["cuda-compat"]),
    ],
)
def test_real_libraries_are_read_correctly(tmp_path, version, cuda, hosts, errors_on_550):
    # Without rows to fall back on, the answer can only come from the library's note.
    compat = compat_from_package(real_compat_package(version), TABLES.model_copy(update={"cuda": {}}))
    assert (compat.library.version, compat.library.cuda, compat.library.hosts) == (version, cuda, hosts)
    cell = compat_cell(tmp_path, compat, cuda)
    assert errors(cell, "535.183.01") == []
    assert errors(cell, "550.127.05") == errors_on_550
    files = read_contents(cell).files
    assert files.real_path(f"{COMPAT_FOLDER}/libnvidia-nvvm.so.4") == f"{COMPAT_FOLDER}/libnvidia-nvvm.so.{version}"


def test_each_architecture_gets_its_own_package_and_never_the_others(tmp_path):
    def package(name, machine):
        def retargeted(content):
            is_elf = isinstance(content, bytes) and content.startswith(b"\x7fELF")
            return content[:18] + bytes([machine]) + content[19:] if is_elf else content

        tar = tar_of({path: retargeted(content) for path, content in files_in("cuda-compat").items()})
        return {"url": name, "sha256": hashlib.sha256(conda_package(tmp_path / name, tar).read_bytes()).hexdigest()}

    def machines(compat, arches=("amd64", "arm64")):
        pools = {arch: {"gpu": "H100", "arch": arch, "driver": "550.127.05", "compat": True} for arch in arches}
        blocks = [{"torch": "2.14.1", "cuda": "13.0", "arch": arch} for arch in arches]
        config = Config.model_validate({"matrix": blocks, "pools": pools, "compat": {"13.0": compat}})
        cells = [cell for cell in matrix_from(config, tmp_path / "matrix.toml").cells if cell.compat]
        return [cells_compat(recipe_of(cell), LockedBase(glibc="2.36"), TABLES).machine for cell in cells]

    x86, arm = package("x86.conda", 62), package("arm.conda", 183)
    assert machines(x86 | {"arm64": arm}) == [62, 183]
    assert machines(arm, ["arm64"]) == [183]
    with pytest.raises(InputError, match=r'is arm64, and its cuda-compat package is for amd64.*"13.0".arm64'):
        machines(x86)
