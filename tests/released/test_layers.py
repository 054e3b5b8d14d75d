"""The same wheels give the layers that release 0.1.0 gave, so registries and nodes keep what they have."""

import shutil

import pytest

from builder.oci.reference import parse_reference
from builder.transports import open_image
from builder.wheels.lockfile import Lock
from tests.released import frozen
from tests.released.frozen import CELL

RECORDED = frozen.recorded("layers")

pytestmark = pytest.mark.real


def assert_has_released_layers(folder, cell, image):
    """The order is free to change. Bytecode, the system and the self-test are not recorded, since they vary."""
    lock = Lock.read(folder / "images" / "cells" / cell / "lock.json")
    pins = {f"{name}=={version}" for name, version in lock.versions.items()}
    # Once the shipped lock is upgraded, only the wheels that stay and have a layer to themselves can be compared.
    is_released_lock = pins == {pin for wheels in RECORDED[cell] for pin in wheels.split()}
    held = {wheels: digest for wheels, digest in RECORDED[cell].items() if is_released_lock or wheels in pins}
    digests = {layer.blob.digest for layer in image.layers}
    assert held and [wheels for wheels, digest in held.items() if digest not in digests] == []


def test_the_wheel_layers_keep_their_digests(real_cell):
    assert_has_released_layers(real_cell.folder, CELL, real_cell.image)


def test_the_layer_of_another_nccl_keeps_its_digest(cli, real_cell, tmp_path, monkeypatch):
    cell = f"{CELL}-nccl2.32.3"
    shutil.copy(real_cell.folder / "matrix.toml", tmp_path)
    shutil.copytree(real_cell.folder / "images", tmp_path / "images")
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(real_cell.cache))
    [built] = cli("build", "--locked", "--only", cell, "--json").json["images"]
    assert_has_released_layers(tmp_path, cell, open_image(parse_reference(built["image"])))
