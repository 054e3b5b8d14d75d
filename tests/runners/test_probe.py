import subprocess
import sys
from pathlib import Path

import pytest

from builder.matrix.model import load_matrix
from tests.support.libraries import gcc

NVML = r"""
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return INIT; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, "550.127.05", size); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) {
    strncpy(text, gpu < 3 ? "NVIDIA H100 80GB HBM3" : "NVIDIA Z9", size);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
    *major = gpu < 3 ? 9 : 14, *minor = 0;
    return 0;
}
"""


@pytest.fixture
def on_node(tmp_path):
    """Runs build-images where a compiled stand-in is NVML."""

    def run(*arguments, init=0, launcher=("enroot", "")):
        (tmp_path / "libnvidia-ml.so.1").write_bytes(gcc(NVML, "-shared", "-fPIC", f"-DINIT={init}"))
        for name, text in {
            "nvidia-ctk": "NVIDIA Container Toolkit CLI version 1.18.0",
            launcher[0]: launcher[1],
        }.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (tmp_path / name).chmod(0o755)
        command, env = [sys.executable, "-m", "builder", *arguments], {"LD_LIBRARY_PATH": tmp_path, "PATH": tmp_path}
        env["PYTHONPATH"] = Path(__file__).parents[2]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_probe_prints_pools_that_matrix_toml_accepts(on_node, tmp_path):
    (tmp_path / "matrix.toml").write_text(on_node("probe").stdout)
    h100, unlisted = load_matrix(tmp_path / "matrix.toml").pools
    assert (h100.name, h100.gpus, h100.level, h100.gpu.data_centre) == ("h100-80gb-hbm3", 2, "multi-gpu", True)
    assert (h100.settings.driver, h100.settings.launcher, h100.settings.toolkit) == (
        ("550.127.05",),
        "enroot",
        "1.18.0",
    )
    assert (unlisted.gpus, unlisted.gpu.capability) == (1, "14.0")


def test_without_a_driver_release_stops_before_it_builds(on_node, tmp_path):
    on_node("init")
    for command in ("probe", "release"):
        done = on_node(command, init=9)
        assert done.returncode == 3 and "no working NVIDIA driver" in done.stderr
    assert "use --cpu" in done.stderr and not (tmp_path / "images").exists()


def test_probe_tells_dockers_version(on_node, tmp_path):
    (tmp_path / "matrix.toml").write_text(on_node("probe", launcher=("dockerd", "Docker version 28.3.1, build")).stdout)
    assert load_matrix(tmp_path / "matrix.toml").pools[0].node("550").docker == "28.3.1"
