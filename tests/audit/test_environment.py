"""What launchers, Triton and EFA need of an image."""

import datetime

import pytest

from builder.matrix.config import Waiver
from tests.support.layers import Symlink, whiteout
from tests.support.libraries import library
from tests.support.training_images import SITE

OFI, FABRIC = "/opt/amazon/ofi-nccl/lib", "/opt/amazon/efa/lib"
ON_PATH = {"LD_LIBRARY_PATH": f"{OFI}:{FABRIC}"}


def efa_software(name="libnccl-net.so", interface="ncclNetPlugin_v10", fabric="FABRIC_1.8"):
    built_against = library("libfabric.so.1", defines=["fi_getinfo"], version="FABRIC_1.8")
    return {
        f"{OFI}/{name}": library(name, defines=[interface], imports=["fi_getinfo"], needs=[built_against]),
        f"{FABRIC}/libfabric.so.1": library("libfabric.so.1", defines=["fi_getinfo"], version=fabric),
    }


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": None}, "is not set"),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, "is void"),
        ({"NVIDIA_DRIVER_CAPABILITIES": None}, "does not name compute"),
        ({"NVIDIA_DRIVER_CAPABILITIES": "compute,ngx"}, "'ngx'"),
    ],
)
def test_variables_with_which_enroot_injects_no_gpu(audit, env, message):
    assert message in audit(env=env, launcher="enroot").errors["gpu-not-injected"]
    assert audit(env=env, launcher="docker").is_clean


def test_capabilities_without_compute(audit):
    assert audit(env={"NVIDIA_DRIVER_CAPABILITIES": "all"}, launcher="enroot").is_clean
    assert "gpu-not-injected" in audit(env={"NVIDIA_DRIVER_CAPABILITIES": "utility"}).warnings


def test_formats_that_enroot_cannot_import(audit):
    assert "3.4.1" in audit(launcher="enroot").notes["enroot-import"]
    assert "4.0.0" in audit(image={"compression": "zstd"}, launcher="enroot").warnings["enroot-import"]
    assert "AUFS" in audit({"/.wh..wh.plnk": ""}, launcher="enroot").errors["enroot-import"]
    assert "/bin/sh" in audit(whiteout("/usr/bin/sh"), launcher="enroot").warnings["enroot-import"]


def test_a_uid_without_a_name(audit):
    assert "nonroot" in audit(env={"USER": None}, launcher="kubernetes").warnings
    assert "UID 1234" in audit(env={"USER": None}, image={"User": "1234:0"}).warnings["nonroot"]
    assert audit(env={"USER": None}).is_clean
    assert audit(env={"USER": None, "USERNAME": "trainer"}, launcher="kubernetes").is_clean


def test_the_user_site_under_apptainer(audit):
    open_venv = {"/opt/venv/pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = true\n"}
    assert "host-env-leak" in audit(open_venv, launcher="apptainer").warnings
    assert audit(open_venv, env={"PYTHONNOUSERSITE": "1"}, launcher="apptainer").is_clean


def test_triton_needs_a_compiler_and_the_headers_of_its_own_python(audit):
    other_headers = {**whiteout("/usr/include/python3.11"), "/usr/include/python3.12/Python.h": ""}
    assert "/usr/include/python3.11" in audit(other_headers).warnings["jit-toolchain"]
    assert "C compiler" in audit(whiteout("/usr/bin/gcc")).warnings["jit-toolchain"]
    assert audit(whiteout("/usr/bin/gcc"), {"/opt/cc": ""}, env={"CC": "/opt/cc"}).is_clean


def test_a_plugin_that_loads(audit):
    assert audit(efa_software(), env=ON_PATH, efa=True).is_clean
    assert audit(efa_software(), {"/etc/ld.so.conf.d/efa.conf": f"{OFI}\n{FABRIC}\n"}, efa=True).is_clean
    assert audit(efa_software("libnccl-net-ofi.so"), env=ON_PATH | {"NCCL_NET_PLUGIN": "ofi"}, efa=True).is_clean


@pytest.mark.parametrize(
    ("software", "env", "message"),
    [
        (None, {}, "no aws-ofi-nccl plugin"),
        ({}, {}, f"does not search the folder of {OFI}"),
        ({}, {"LD_LIBRARY_PATH": OFI}, "needs libfabric.so.1"),
        ({}, ON_PATH | {"NCCL_NET_PLUGIN": "none"}, "is none"),
        ({"name": "libnccl-net-ofi.so"}, ON_PATH, "NCCL_NET_PLUGIN chooses"),
        ({"interface": "ncclNetPlugin_v4"}, ON_PATH, "none of the interfaces"),
        ({"fabric": "FABRIC_1.1"}, ON_PATH, "version FABRIC_1.8"),
    ],
)
def test_a_plugin_that_does_not_load(audit, software, env, message):
    layer = {} if software is None else efa_software(**software)
    assert message in audit(layer, env=env, efa=True).errors["efa-fallback"]
    assert not audit(layer, env=env).errors


@pytest.mark.parametrize("opener", [f"{OFI}/libnccl-net.so", f"{FABRIC}/libfabric.so.1"])
def test_software_that_opens_cudart_by_its_bare_name(audit, opener):
    fabric = library("libfabric.so.1", strings=["libcudart.so"] * ("fabric" in opener))
    plugin = library(
        "libnccl-net.so", defines=["ncclNetPlugin_v10"], needs=[fabric], strings=["libcudart.so"] * ("nccl" in opener)
    )
    software = {f"{OFI}/libnccl-net.so": plugin, f"{FABRIC}/libfabric.so.1": fabric}
    assert f"{opener} opens libcudart.so" in audit(software, env=ON_PATH, efa=True).errors["efa-fallback"]
    link = {f"{OFI}/libcudart.so": Symlink(f"{SITE}/nvidia/cuda/lib/libcudart.so.12")}
    assert audit(software, link, env=ON_PATH, efa=True).is_clean


def test_huge_pages_left_on(audit):
    env = ON_PATH | {"FI_EFA_USE_HUGE_PAGE": None, "FI_EFA_FORK_SAFE": "1"}
    assert list(audit(efa_software(), env=env, efa=True).errors) == ["efa-fork-enomem"]
    assert list(audit(efa_software(), env=env).warnings) == ["efa-fork-enomem"]
    assert audit(env=env).is_clean


def test_a_waiver_holds_for_its_rule_through_its_last_day(audit):
    def waiver(rule, days):
        return [Waiver(rule=rule, reason="CPU jobs only", expires=datetime.date.today() + datetime.timedelta(days))]

    waived = audit(gpu="P100", waivers=waiver("arch-mismatch", 0))
    assert waived.is_clean
    assert "CPU jobs only" in waived.notes["arch-mismatch"]
    assert "waiver expired" in audit(gpu="P100", waivers=waiver("arch-mismatch", -1)).errors["arch-mismatch"]
    assert "arch-mismatch" in audit(gpu="P100", waivers=waiver("cuda-compat", 9)).errors
