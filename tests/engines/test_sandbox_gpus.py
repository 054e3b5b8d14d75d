"""The sandbox's way to a GPU, on compiled stand-ins for the driver and plain files for its devices."""

import json
import shutil
import subprocess
import sys
from functools import cache

import pytest

from builder.audit import audit_image
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.rules.hardware import Node
from tests.support.libraries import gcc
from tests.support.nobody import CHECKOUT
from tests.support.shell_images import name_of, shell_image

DRIVER, COMPAT = "580.178.04", "590.48.01"
# The minor numbers run the other way than the indexes, as they can on a real machine.
NVML = r"""
#include <stdio.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !snprintf(text, size, "580.178.04"); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { return !snprintf(text, size, "GPU-%ld", gpu * 11); }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) { *minor = 3 - gpu; return 0; }
"""
WHICH = r"""
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        void *library = dlopen(names[i], RTLD_NOW);
        const char *version = library ? dlsym(library, "version") : "none";
        puts(version ? version : "found");
    }
}
"""
WITH_DEVICES = """
import pathlib, sys
from builder.cli import main
from builder.engine.sandbox import gpus
gpus._DEVICES = pathlib.Path("dev").resolve()
sys.exit(main(sys.argv[1:]))
"""


@cache
def compiled(source, soname=None):
    return gcc(source, *(["-shared", "-fPIC", f"-Wl,-soname,{soname}"] if soname else ["-ldl"]))


def libcuda(version):
    return compiled(f'const char version[] = "{version}";', "libcuda.so.1")


def image_with(*layers, **settings):
    return shell_image({"/usr/bin/which": compiled(WHICH)}, *layers, **settings)


@pytest.fixture
def on_node(tmp_path, cache):
    """Runs build-images on a machine with three GPUs, which has cuda-compat on its own path too."""
    for folder in ("dev", "driver", "compat"):
        (tmp_path / folder).mkdir()
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidiactl", "nvidia-uvm"):
        (tmp_path / "dev" / name).touch()
    (tmp_path / f"compat/libcuda.so.{COMPAT}").write_bytes(libcuda(COMPAT))
    (tmp_path / f"driver/libcuda.so.{DRIVER}").write_bytes(libcuda(DRIVER))
    (tmp_path / f"driver/libnvidia-ml.so.{DRIVER}").write_bytes(compiled(NVML, "libnvidia-ml.so.1"))
    (tmp_path / "driver/libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{DRIVER}")
    (tmp_path / "driver/bwrap").symlink_to(shutil.which("bwrap"))
    (tmp_path / "driver/nvidia-smi").write_text("#!/bin/sh\necho smi")
    (tmp_path / "driver/nvidia-smi").chmod(0o755)

    def run(command, image, *arguments, expect=0):
        env = {"LD_LIBRARY_PATH": "compat:driver", "PATH": tmp_path / "driver", "BUILD_IMAGES_CACHE": cache}
        words = [sys.executable, "-c", WITH_DEVICES, command, name_of(image), "--engine", "sandbox", *arguments]
        done = subprocess.run(words, cwd=tmp_path, env=env | {"PYTHONPATH": CHECKOUT}, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done

    return run


@pytest.mark.parametrize(
    ("options", "minors"), [(["--gpus", "all"], "012"), (["--gpus", "1"], "2"), (["--gpus", "device=1,GPU-33"], "01")]
)
def test_it_gets_the_chosen_devices_and_the_kernels_own_driver(on_node, options, minors):
    script = "which libcuda.so.1 libcuda.so libnvidia-ml.so.1; nvidia-smi; cd /dev; ls nvidia*"
    lines = on_node("run", image_with(), *options, "--", "sh", "-c", script).stdout.split()
    assert lines == [DRIVER, DRIVER, "found", "smi", "nvidia-uvm", *(f"nvidia{it}" for it in minors), "nvidiactl"]


def test_a_run_without_gpus_keeps_nothing_of_one_with_them(on_node, cache):
    image = image_with({"/etc/ld.so.cache": "the image's"})
    evidence = json.loads(on_node("test", image, "--json", expect=1).stdout)["runs"][0]["evidence"]
    assert (evidence["launcher"], evidence["gpu_access"]) == ("sandbox", "device files")
    script = "which libcuda.so.1; echo /dev/nvidia*; cat /etc/ld.so.cache"
    assert on_node("run", image, "--", "sh", "-c", script).stdout == "none\n/dev/nvidia*\nthe image's"


@pytest.mark.parametrize(
    ("conf", "loaded"), [("/usr/local/cuda/compat", COMPAT), ("/usr/local/lib", DRIVER)], ids=["listed", "dormant"]
)
def test_the_audit_predicts_which_libcuda_loads(on_node, conf, loaded):
    """The toolkit would switch the dormant one on. Neither has its link by soname until ldconfig has run."""
    confs = {"/etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf", "/etc/ld.so.conf.d/own.conf": conf}
    image = image_with({f"/usr/local/cuda/compat/libcuda.so.{COMPAT}": libcuda(COMPAT)}, confs)
    assert on_node("run", image, "--gpus", "all", "--", "which", "libcuda.so.1").stdout.strip() == loaded
    sandbox, docker = Node(DRIVER, launcher="sandbox"), Node(DRIVER, launcher="docker")
    loads = audit_image(image, [sandbox, docker], matrix_from(Config()).tables).loads
    assert (loads[sandbox][0].version, loads[docker][0].version) == (loaded, COMPAT)


@pytest.mark.parametrize(
    ("gpus", "removed", "complaint"),
    [
        ("4", "dev/nvidia0", "has 3 GPUs"),
        ("device=7", "dev/nvidia0", "no GPU '7'"),
        ("all", "dev/nvidia-uvm", "nvidia-modprobe"),
        ("all", f"driver/libcuda.so.{DRIVER}", "nor on LD_LIBRARY_PATH"),
    ],
)
def test_a_gpu_that_cannot_be_given_is_not_the_images_fault(on_node, tmp_path, gpus, removed, complaint):
    (tmp_path / removed).unlink()
    assert complaint in on_node("test", image_with(), "--gpus", gpus, expect=3).stderr
    assert not list(tmp_path.glob(".build-images/evidence/*"))
