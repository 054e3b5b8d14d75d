"""Small wheels, among them stand-ins for torch and NCCL with real ELF libraries inside."""

import base64
import hashlib
import importlib.metadata
import random
import zipfile

from tests.support.libraries import fatbin, library
from tests.support.training_images import NCCL_SYMBOLS, libnccl

KERNELS = "sm_75 sm_80 sm_86 sm_90"


def make_wheel(folder, name, version, files=None, *, requires=(), scripts=None, modes=None, tag="py3-none-any"):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    if scripts:
        lines = (f"{script} = {target}\n" for script, target in scripts.items())
        files[f"{stem}.dist-info/entry_points.txt"] = "[console_scripts]\n" + "".join(lines)
    files = {path: content.encode() if isinstance(content, str) else content for path, content in files.items()}
    record = [f"{path},{record_hash(content)},{len(content)}\n" for path, content in files.items() if path[-1] != "/"]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            entry = zipfile.ZipInfo(member)
            entry.external_attr = (modes or {}).get(member, 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def record_hash(content):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def repack_installed(folder, name, scripts=None):
    """A wheel of a package that is installed here, such as the real pip or uv."""
    distribution = importlib.metadata.distribution(name)
    files, modes = {}, {}
    for file in distribution.files:
        if file.parts[0] == ".." and file.name == name and not scripts:
            path = f"{name}-{distribution.version}.data/scripts/{name}"
            files[path], modes[path] = file.read_binary(), 0o100755
        elif file.parts[0] == name and file.suffix != ".pyc":
            files[str(file)] = file.read_binary()
    return make_wheel(folder, name, distribution.version, files, scripts=scripts, modes=modes)


def repack_whole(folder, name):
    """The same for a package that needs its other top-level files and its entry points, as setuptools does."""
    distribution = importlib.metadata.distribution(name)
    wanted = (file for file in distribution.files if file.suffix != ".pyc" and file.name != "RECORD")
    return make_wheel(folder, name, distribution.version, {str(file): file.read_binary() for file in wanted})


def make_nccl(folder, version, *, cuda_major=13, symbols=NCCL_SYMBOLS, really=None):
    files = {"nvidia/__init__.py": "", "nvidia/nccl/lib/libnccl.so.2": libnccl(really or version, symbols)}
    return make_wheel(folder, f"nvidia-nccl-cu{cuda_major}", version, files)


def make_torch(folder, version="2.14.1", cuda="13.0", *, nccl="2.30.7", runtime=None, files=None, needs=()):
    """torch and the NVIDIA wheels that it requires. `cuda=None` gives a CPU build."""
    build = f"{version.partition('+')[0]}+{'cu' + cuda.replace('.', '') if cuda else 'cpu'}"
    files = {
        "torch/__init__.py": "from torch.version import __version__\n\ndef main():\n    print('torchrun')\n",
        "torch/version.py": f"from typing import Optional\n__version__ = {build!r}\ncuda: Optional[str] = {cuda!r}\n",
        **(files or {}),
    }
    requires = []
    if cuda:
        major, runtime = cuda.partition(".")[0], f"{runtime or cuda}.1"
        files["torch/lib/libtorch_cuda.so"] = library(
            "libtorch_cuda.so",
            imports=NCCL_SYMBOLS,
            needs=["libnccl.so.2"],
            rpath="$ORIGIN/../../nvidia/nccl/lib",
            fatbin=fatbin(KERNELS),
        )
        files["torch/lib/libtorch_python.so"] = library()
        requires = [f'nvidia-nccl-cu{major}=={nccl}; platform_system == "Linux"', f"nvidia-cuda-runtime=={runtime}"]
        make_nccl(folder, nccl, cuda_major=major)
        make_wheel(folder, "nvidia-cuda-runtime", runtime, {"nvidia/__init__.py": "", "nvidia/cudart.txt": runtime})
    return make_wheel(folder, "torch", version, files, requires=[*requires, *needs], scripts={"torchrun": "torch:main"})


def make_torchvision(folder, version, cuda, requires="torch"):
    text = f"__version__ = '{version.partition('+')[0]}+cu{cuda.replace('.', '')}'\n"
    return make_wheel(folder, "torchvision", version, {"torchvision/version.py": text}, requires=[requires])


def make_heavy_torch(folder, system):
    """A torch that outweighs the base of the system image, as the real one does."""
    ballast = random.Random(0).randbytes(system.size - system.layers[-1].blob.size + 10**6)
    return make_torch(folder, files={"torch/ballast": ballast})
