"""A base from an archive has no manifest of its own, so its lock pins the one that importing gives it."""

import random
import shutil

import pytest

from builder.assemble.base import base_image, pin_base
from builder.errors import InputError
from builder.matrix.recipe import recipe_of
from builder.oci.reference import parse_reference
from builder.transports import import_image, open_image, write_image
from tests.support.layers import image_of

STATUS = "Package: libc6\nStatus: install ok installed\nVersion: 2.36-9\n"


def save_base(folder, seed):
    files = {"/var/lib/dpkg/status": STATUS, "/large": random.Random(seed).randbytes(1 << 10) * 3000}
    archive = parse_reference(f"docker-archive:{folder}/base.tar")
    return write_image(image_of(folder / "base", files, compression="plain"), archive)


def test_the_pins_of_this_release_and_of_the_first_both_hold_until_the_base_changes(project, cache):
    archive = save_base(project.folder, 0)
    project.write({"base": str(archive), "python": "3.11"})
    recipe = recipe_of(project.matrix.cells[0])
    pin = pin_base(recipe)
    released = pin.model_copy(update={"digest": import_image(open_image(archive)).digest})
    assert pin != released
    for each in (pin, released):
        shutil.rmtree(cache)
        assert base_image(recipe, each).digest == each.digest
    shutil.rmtree(cache)
    save_base(project.folder, 1)
    with pytest.raises(InputError, match="has changed since it was locked"):
        base_image(recipe, released)
