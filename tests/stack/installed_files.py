"""The files of an image's environment, and those that uv installs from the same wheels. Neither needs Docker."""

import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from uv import find_uv_bin

from builder.cache import cache_dir
from builder.oci.layer import read_tar, tar_members
from builder.oci.layout import LocalStore
from builder.wheels.fetch import cached_wheel

# An installer writes these about itself, and uv is not asked for bytecode.
_NOT_COMPARED = re.compile(r"\.dist-info/(RECORD|INSTALLER|REQUESTED|uv_cache\.json|direct_url\.json)$|\.pyc$|^\.lock$")
_NOT_WHEELS = re.compile(r"build-images: (bytecode|Python|gpu-selftest)|mmdebstrap")


def files_of_image(image):
    titles = (entry["created_by"] for entry in image.config.history)
    layers = (layer for title, layer in zip(titles, image.layers, strict=True) if not _NOT_WHEELS.match(title))
    return {path: file for layer in layers for path, file in _files_of_layer(layer.blob).items()}


def files_from_uv(lock):
    """torch's wheels are installed apart, so that stacks which share them wait for that once."""
    parts = [[cached_wheel(each).path for each in lock.wheels if each.for_torch == part] for part in (True, False)]
    parts[1] += [_built_wheel(pin) for pin in lock.sources]
    return {path: file for wheels in parts for path, file in _installed(tuple(wheels)).items()}


def _built_wheel(pin):
    wheels = cache_dir().glob(f"downloads/*/*-{pin.version}*.whl")
    own = (path for path in wheels if path.name.lower().startswith(pin.name.replace("-", "_") + "-"))
    return max(own, key=lambda path: path.stat().st_mtime)


@functools.cache
def _files_of_layer(blob):
    members = ((member.name.removeprefix("opt/venv/"), member, file) for member, file in _members(blob) if file)
    return {path: _described(path, each.mode, file) for path, each, file in members if not _NOT_COMPARED.search(path)}


def _members(blob):
    return tar_members(read_tar(LocalStore(), blob))


@functools.cache
def _installed(wheels):
    with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
        prefix = Path(folder, "prefix")
        subprocess.run(
            [
                *(find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--offline", "--prefix", prefix),
                *("--cache-dir", Path(folder, "uv"), "--python", shutil.which("python3.11")),
                *wheels,
            ],
            check=True,
        )
        files = {}
        for path in prefix.rglob("*"):
            if path.is_file() and not _NOT_COMPARED.search(name := str(path.relative_to(prefix))):
                with path.open("rb") as file:
                    files[name] = _described(name, path.stat().st_mode, file)
        return files


def _described(path, mode, file):
    """Each installer words its Python scripts in its own way, so of those only the name and the mode count."""
    start = file.read(1 << 20)
    digest = hashlib.sha256(start)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    is_script = path.startswith("bin/") and start.startswith(b"#!") and b"python" in start[:300]
    return bool(mode & 0o100), "script" if is_script else digest.hexdigest()
