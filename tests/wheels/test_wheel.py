import csv
import posixpath

import pytest

from builder.errors import InputError
from builder.wheels.groups import Tier, layer_groups
from builder.wheels.lockfile import LockedWheel
from builder.wheels.venv import Venv
from builder.wheels.wheel import Wheel
from tests.support.wheels import make_wheel, record_hash

VENV = Venv("3.11")


def wheel(folder, name, files, **options):
    return Wheel(make_wheel(folder, name, "1.0", files, **options), VENV)


def content_of(file):
    return file.content if isinstance(file.content, bytes) else file.content.read()


def test_record_lists_every_installed_file_with_its_true_hash(tmp_path):
    files = {
        "a/__init__.py": "x = 1",
        "a-1.0.data/scripts/tool": "#!python -u\r\nprint()",
        "a-1.0.data/data/share/x": "y",
    }
    installed = {file.path: content_of(file) for file in wheel(tmp_path, "a", files, scripts={"go": "a:main"}).files}
    record = installed.pop(f"{VENV.site_packages}/a-1.0.dist-info/RECORD").decode()
    rows = [row for row in csv.reader(record.splitlines()) if row[1]]
    listed = {posixpath.normpath(f"{VENV.site_packages}/{path}"): (digest, int(size)) for path, digest, size in rows}
    assert listed == {path: (record_hash(content), len(content)) for path, content in installed.items()}
    assert installed["/opt/venv/bin/tool"] == b"#!/opt/venv/bin/python -u\nprint()"


def test_data_for_lib64_goes_to_lib_so_that_the_link_survives(tmp_path):
    paths = [file.path for file in wheel(tmp_path, "a", {"a-1.0.data/data/lib64/liba.so": ""}).files]
    assert "/opt/venv/lib/liba.so" in paths


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc/passwd", "a/.wh.torch", "a-1.0.data/data/../../etc/x"])
def test_a_path_that_leaves_the_environment_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="is not a safe path"):
        assert wheel(tmp_path, "a", {name: "x"}).files


def test_layers_go_from_what_changes_least_to_what_changes_most():
    megabytes = {
        "torch": 500,
        "sympy": 6,
        "jinja2": 1,
        "triton": 200,
        "nvidia-nccl-cu13": 200,
        "nvidia-cudnn-cu13": 400,
    }
    megabytes |= {
        "nvidia-cublas": 400,
        "nvidia-nvtx": 1,
        "nvidia-cufile": 1,
        "+nvidia-dali": 300,
        "+numpy": 16,
        "+pip": 2,
    }
    wheels = [
        LockedWheel(
            name=name.lstrip("+"),
            version="1",
            file="a.whl",
            size=size * 10**6,
            sha256="0" * 64,
            for_torch=name[0] != "+",
        )
        for name, size in megabytes.items()
    ]
    assert [" ".join(wheel.name for wheel in group) for group in layer_groups(wheels, list(Tier))] == [
        "nvidia-cublas",
        "nvidia-cufile nvidia-nvtx",
        "nvidia-cudnn-cu13",
        "triton",
        "torch",
        "jinja2 sympy",
        "nvidia-nccl-cu13",
        "nvidia-dali",
        "numpy pip",
    ]
