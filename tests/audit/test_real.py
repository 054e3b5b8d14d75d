"""The audit on the shipped torch 2.14.1 cell, with NVIDIA's real NCCL releases."""

import shutil
import sys

import pytest
from uv import find_uv_bin

from builder.audit import audit_image
from builder.loader.contents import read_contents
from builder.oci.image import make_image
from builder.oci.layout import LocalStore
from builder.rules.hardware import Node, find_gpu
from builder.rules.spellings import LAUNCHERS
from builder.rules.tables import shipped_tables
from tests.support.layers import store_layer, whiteout
from tests.support.libraries import library
from tests.support.training_images import SITE, compat_files

pytestmark = pytest.mark.real

TABLES = shipped_tables()
NCCL = "nvidia/nccl/lib/libnccl.so.2"
NODE = Node("580.95.05", find_gpu("H100", TABLES))


@pytest.fixture
def image(real_cell, monkeypatch):
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(real_cell.cache))
    return real_cell.image


@pytest.fixture
def with_nccl(image, tmp_path, tool):
    def build(version):
        folder = tmp_path / "wheel"
        options = ["--no-cache", "--no-deps", "--python", sys.executable, "--target", folder]
        tool(find_uv_bin(), "pip", "install", *options, f"nvidia-nccl-cu13=={version}")
        layer = store_layer(LocalStore(), {f"{SITE}/{NCCL}": (folder / NCCL).read_bytes()}, "plain")
        shutil.rmtree(folder)
        return make_image(LocalStore(), image.config, [*image.layers, layer])

    return build


def problems(audit, node):
    return [(it.severity, it.rule) for it in (*audit.everywhere, *audit.on_node[node]) if it.severity != "info"]


def test_the_cell_is_clean_where_it_runs_and_refused_elsewhere(image):
    good = [Node("580.95.05", find_gpu(gpu, TABLES), name) for gpu in ("T4", "L4", "B300") for name in LAUNCHERS]
    old_gpu, old_driver = Node("580.95.05", find_gpu("V100", TABLES)), Node("550.127.05", NODE.gpu)

    audit = audit_image(image, [*good, old_gpu, old_driver], TABLES)

    assert [problem for node in good for problem in problems(audit, node)] == []
    assert set(problems(audit, old_gpu)) == {("error", "arch-mismatch")}
    assert problems(audit, old_driver) == [("error", "driver-too-old")]
    assert (audit.stack.torch, audit.stack.cuda, audit.stack.nccl) == ("2.14.1", "13.0", "2.30.7")
    assert audit.stack.kernels == ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
    assert {("pypi", "torch"), ("deb", "libc6")} <= {(package.kind, package.name) for package in audit.packages}


def test_reads_every_fatbin_of_torch(image):
    groups = read_contents(image).files.content(f"{SITE}/torch/lib/libtorch_cuda.so").elf.kernels
    assert sum(group.containers for group in groups) == 475
    assert sum(group.containers for group in groups if "sm_100a" in group.code) == 59
    assert sum(group.containers for group in groups if "sm_89" in group.code) == 1


def test_torch_opens_its_own_nvjitlink_whatever_the_library_path_says(image):
    toolkit = {"/usr/local/nvidia/lib64/libnvJitLink.so.13": library("libnvJitLink.so.13")}
    variant = make_image(LocalStore(), image.config, [*image.layers, store_layer(LocalStore(), toolkit)])
    assert problems(audit_image(variant, [NODE], TABLES), NODE) == []


COMPAT = "/usr/local/cuda-13.0/compat"
CUDNN, CUDA = f"{SITE}/nvidia/cudnn/lib", f"{SITE}/nvidia/cu13/lib"
MISSING_LIBRARY, BAD_VARIABLE = ("error", "missing-library"), ("error", "bad-variable")


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        pytest.param({"compat": True}, None, id="compat on no path"),
        pytest.param({"compat": True, "env": {"LD_LIBRARY_PATH": COMPAT}}, ("error", "cuda-compat"), id="compat"),
        pytest.param({"gone": f"{CUDNN}/libcudnn_engines_precompiled.*"}, ("warning", "missing-file"), id="engines"),
        pytest.param({"gone": f"{CUDNN}/libcudnn_adv.*"}, MISSING_LIBRARY, id="cudnn_adv"),
        pytest.param({"gone": f"{SITE}/torchvision/_C*.so"}, ("error", "missing-file"), id="torchvision"),
        pytest.param({"env": {"NCCL_ALGO": "Tree"}}, BAD_VARIABLE, id="tree"),
        pytest.param({"gone": f"{CUDA}/libcusolver.so*"}, MISSING_LIBRARY, id="cusolver"),
        pytest.param({"gone": f"{CUDA}/libnvrtc-builtins.so*"}, MISSING_LIBRARY, id="builtins"),
        pytest.param({"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:true"}}, BAD_VARIABLE, id="allocator"),
        pytest.param({"env": {"NCCL_NET": "Libfabric"}}, BAD_VARIABLE, id="no plugin"),
        pytest.param({"gone": "/usr/include/python3.11/Python.h"}, ("warning", "jit-toolchain"), id="Python.h"),
        pytest.param({"env": {"NCCL_SOCKET_IFNAME": "^docker,lo,veth"}}, None, id="interface"),
        pytest.param({"gone": f"{SITE}/torch/lib/libtorch_cuda_linalg.so"}, MISSING_LIBRARY, id="linalg"),
        pytest.param({"gone": f"{SITE}/torch/include {SITE}/nvidia/*/include {SITE}/*/*/tests"}, None, id="trimmed"),
    ],
)
def test_the_damage_that_was_tried_on_a_gpu(image, change, answer):
    """docs/hardware.md says what real work did on an H200 with such images. The last two rows did not run there."""
    layer = compat_files(COMPAT, "580.95.05", [535, 570, 580], "13.0") if change.get("compat") else {}
    for pattern in change.get("gone", "").split():
        paths = read_contents(image).files.glob(pattern)
        assert paths
        layer |= {marker: content for path in paths for marker, content in whiteout(path).items()}
    config = image.config.with_env(image.config.env | change.get("env", {}))
    damaged = make_image(LocalStore(), config, [*image.layers, store_layer(LocalStore(), layer)])
    node = Node("580.178.04", find_gpu("H200", TABLES))
    assert problems(audit_image(damaged, [node], TABLES), node) == ([answer] if answer else [])


def test_nccl_2_29_3_is_refused_for_its_missing_symbols(with_nccl):
    audit = audit_image(with_nccl("2.29.3"), [NODE], TABLES)
    assert [(found.severity, found.rule) for found in audit.everywhere] == [("error", "nccl-skew")]
    assert audit.stack.nccl == "2.29.3"
    assert "ncclCommSuspend" in audit.stack.missing_nccl_symbols
    assert audit.stack.missing_nccl_symbols[0] in audit.everywhere[0].message


def test_nccl_2_32_3_is_accepted(with_nccl):
    audit = audit_image(with_nccl("2.32.3"), [NODE], TABLES)
    assert problems(audit, NODE) == []
    assert audit.stack.nccl == "2.32.3"
