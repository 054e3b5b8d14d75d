"""Real packages on the real torch."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from uv import find_uv_bin

from builder.engine.protocol import Invocation
from builder.loader.contents import elf_of, read_contents, text_of
from builder.matrix.config import ImageSection
from tests.cluster.test_efa import make_installer
from tests.stack.helpers import SITE, pack_sdist, shell
from tests.stack.installed_files import files_from_uv, files_of_image
from tests.support.projects import CELL, Project

pytestmark = pytest.mark.stack

POOLS = {
    "g5": {"instance": "g5.8xlarge", "driver": "580.95.05"},
    "p5": {"instance": "p5.48xlarge", "driver": "580.95.05"},
}
EXTENSION = {
    "setup.py": """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="twice",
    version="1.0",
    install_requires=["torch", "einops"],
    ext_modules=[CUDAExtension("twice", ["twice.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
""",
    "twice.cu": """
#include <Python.h>
#include <c10/cuda/CUDAFunctions.h>

__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

static PyObject* gpus(PyObject*, PyObject*) { return PyLong_FromLong(c10::cuda::device_count()); }
static PyObject* run(PyObject*, PyObject* address) {
    twice<<<1, 1>>>(static_cast<float*>(PyLong_AsVoidPtr(address)));
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"gpus", gpus, METH_NOARGS}, {"run", run, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "twice", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_twice() { return PyModule_Create(&definition); }
""",
}


@pytest.fixture
def team(real_cell, tmp_path, monkeypatch, engine):
    """A project that starts from the shipped cell's lock and cache, and takes packages from the public index."""
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(real_cell.cache))
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": ""}.items():
        monkeypatch.setenv(name, value)
    shutil.copytree(real_cell.folder / "images/cells" / CELL, tmp_path / "images/cells" / CELL)
    return Project(tmp_path, tmp_path, ImageSection().torch_index)


def errors_of_audit(cli, cell=CELL):
    return [
        found for found in cli("audit", cell, "--json", expect=None).json["findings"] if found["severity"] == "error"
    ]


def build_as_uv_would(cli, team, packages, *, torch="2.14.1", strays=(), **tables):
    """uv's winner for a stray file is whichever it happens to write last."""
    team.write({"packages": packages}, [{"torch": torch, "cuda": "13.0"}], pools=POOLS, **tables)
    cell = cli("build", "--json").json["images"][0]["cell"]
    ours, theirs = files_of_image(team.image(cell)), files_from_uv(team.lock(cell))
    # uv adds a script that pip's wheel does not declare. Adding it too would change a layer that every image has.
    assert ours.keys() ^ theirs.keys() == {"bin/pip3.11"}
    assert {path.rpartition("site-packages/")[2] for path in ours if ours[path] != theirs[path]} <= set(strays)
    return cell


def results_of(program, engine, image, *command, env=None, mounts=()):
    files = {"/program.py": Path(__file__).with_name("programs") / program}
    invocation = Invocation(
        [*command, "/program.py"], env or {}, "4242", large_shared_memory=True, mounts=mounts, files=files
    )
    ending = engine.run(image, invocation)
    assert ending.exit_code == 0, ending.stdout + ending.stderr
    return re.findall(r"^RESULT (.*)", ending.stdout, re.MULTILINE)


def test_vllm(cli, team):
    cell = build_as_uv_would(cli, team, ["vllm==0.34.0"], torch="2.14.0", strays=["build_backend.py"])
    assert team.image(cell).config.env["CUDA_HOME"] == f"{SITE}/nvidia/cu13"
    assert errors_of_audit(cli, cell) == []


def test_fine_tuning_lowers_a_real_models_loss_on_two_ranks(cli, team, engine, session_cache, tool):
    model = session_cache / "distilgpt2"
    download = ("tool", "run", "--from", "huggingface-hub", "hf", "download", "distilbert/distilgpt2")
    tool(find_uv_bin(), *download, "config.json", "tokenizer.json", "model.safetensors", "--local-dir", model)
    packages = ["transformers", "peft", "trl", "datasets", "accelerate", "bitsandbytes", "torchvision"]
    build_as_uv_would(cli, team, packages, selftest={"imports": ["torchvision.ops", "transformers", "peft", "trl"]})
    assert shell(engine, team.image(), "pip check") == ["No broken requirements found."]
    torchrun = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    env = {"HOME": "/tmp", "GLOO_SOCKET_IFNAME": "lo"}
    printed = results_of("fine_tune.py", engine, team.image(), *torchrun, env=env, mounts=[f"{model}:/model:ro"])
    first, second = sorted(map(json.loads, printed), key=lambda result: result["rank"])
    print(first)
    assert second == first | {"rank": 1} and first["losses"][1] < 0.8 * first["losses"][0]
    assert errors_of_audit(cli) == []
    cli("test", "--cpu")


def test_vision_graphs_and_reinforcement_learning(cli, team):
    vision = ["lightning", "timm", "albumentations", "opencv-python-headless", "onnx", "tensorboard"]
    build_as_uv_would(cli, team, [*vision, "torch-geometric", "stable-baselines3", "ray[tune]"])
    assert errors_of_audit(cli) == []


def test_deepspeed_and_cpp_extension_find_an_nvcc_that_compiles_and_links(cli, team, engine):
    build_as_uv_would(cli, team, ["deepspeed", "nvidia-cuda-nvcc"])
    assert team.lock().source_of("deepspeed").file.endswith(".tar.gz")
    assert shell(engine, team.image(), "pip check") == ["No broken requirements found."]
    env = {"HOME": "/tmp", "TORCH_CUDA_ARCH_LIST": "9.0"}
    assert results_of("compile_kernel.py", engine, team.image(), "python", env=env) == ["130 13 (13, 0)"]
    assert errors_of_audit(cli) == []


def test_another_cudnn_and_omit_leave_torchs_layer_shared(cli, team, real_cell):
    team.write({"overrides": ["nvidia-cudnn-cu13>9.24.0.43"], "omit": ["nvidia/cudnn/include"]}, pools=POOLS)
    cli("build")
    files, version = read_contents(team.image()).files, team.lock().version_of("nvidia-cudnn-cu13")
    assert f"Requires-Dist: nvidia-cudnn-cu13=={version};" in text_of(files, f"{SITE}/torch-2.14.1.dist-info/METADATA")
    assert files.names(f"{SITE}/nvidia/cudnn") == ["lib"]
    assert team.image().layers[files.find(f"{SITE}/torch/version.py").layer] in real_cell.image.layers
    assert errors_of_audit(cli) == []


def test_a_cuda_extension_gets_the_pools_architectures(cli, team, engine):
    pack_sdist(team.folder, "twice-1.0", EXTENSION)
    team.write({"packages": ["./twice-1.0.tar.gz"]}, pools=POOLS)
    cli("build")
    assert team.lock().version_of("einops") and not team.lock().version_of("nvidia-cuda-nvcc")
    extension = elf_of(read_contents(team.image()).files, f"{SITE}/twice.cpython-311-x86_64-linux-gnu.so")
    assert {code for group in extension.kernels for code in group.code} == {"sm_86", "sm_90"}
    assert errors_of_audit(cli) == []
    elsewhere = cli("audit", CELL, "--gpu", "T4", "--driver", "580.95.05", expect=1).out
    assert "has no kernels for T4 (sm_75), only sm_86 sm_90" in " ".join(elsewhere.split())
    script = "pip check; python -c 'import torch, twice; print(twice.gpus())'"
    assert shell(engine, team.image(), script) == ["No broken requirements found.", "0"]


def test_the_verbs_library_loads_its_provider_and_libcudart_opens(cli, team, engine):
    fast = {"gpu": "H100", "gpus": 8, "driver": "580.95.05", "launcher": "enroot"}
    pools = {network: fast | {"network": network} for network in ("efa", "infiniband")}
    shipped = {"packages": ["torchvision"], "efa": "1.50.0", "efa_installer": make_installer(team.folder)}
    team.write(shipped, pools=pools)
    cli("build")
    assert errors_of_audit(cli) == []
    program = Path(__file__).with_name("programs") / "open_network_libraries.py"
    without_provider = "rm /etc/libibverbs.d/mlx5.driver; python /program.py"
    invocation = Invocation(["sh", "-ec", f"python /program.py; {without_provider}"], files={"/program.py": program})
    ending = engine.run(team.image(), invocation)
    assert ending.exit_code == 0, ending.stderr
    seen, without = map(json.loads, ending.stdout.splitlines())
    assert seen == {"adapters": ["mlx5_0"], "runtimes": [f"{SITE}/nvidia/cu13/lib/libcudart.so.13"], "cuda": "13.0"}
    assert without["adapters"] == []
