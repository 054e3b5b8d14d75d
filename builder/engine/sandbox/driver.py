"""This machine's NVIDIA driver, put into a root where the container toolkit would put it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from builder.cache import scratch_folder
from builder.engine.sandbox.bubblewrap import Bubblewrap
from builder.engine.sandbox.root import Root
from builder.errors import EnvironmentFault

_REQUIRED = ("libcuda", "libnvidia-ml")
_COMPILERS = ("libnvidia-ptxjitcompiler", "libnvidia-nvvm", "libnvidia-gpucomp")
_LDCONFIG = "/sbin/ldconfig"
_LD_CACHE = "/etc/ld.so.cache"
_LDCONFIG_SECONDS = 300


@dataclass(frozen=True)
class Driver:
    libraries: tuple[Path, ...]
    programs: tuple[Path, ...]

    @property
    def identity(self) -> list[str]:
        """A library's name has the driver's version."""
        return [path.name for path in (*self.libraries, *self.programs)]

    def mounts(self, root: Root) -> dict[str, Path]:
        """Each key is a real path in the image, and its value is the file of this machine that goes there."""
        libraries, programs = root.real_path(_system_folder(root)), root.real_path("/usr/bin")
        return {
            **{f"{libraries}/{path.name}": path for path in self.libraries},
            **{f"{programs}/{path.name}": path for path in self.programs},
        }

    def install(self, root: Root, bubblewrap: Bubblewrap) -> None:
        """Make the mount points, the links by soname and the loader's cache."""
        for path in self.mounts(root):
            _vacated(root, path).touch()
        _vacated(root, f"{_system_folder(root)}/libcuda.so").symlink_to("libcuda.so.1")
        with scratch_folder() as scratch:
            listing = self._run_ldconfig(root, bubblewrap, scratch)
            shutil.copyfile(Root(scratch).at("ld.so.cache"), _vacated(root, _LD_CACHE))
        for path, target in _soname_links(listing):
            if root.entry(path).is_symlink() or not root.entry(path).exists():
                _vacated(root, path).symlink_to(target)

    def _run_ldconfig(self, root: Root, bubblewrap: Bubblewrap, output: Path) -> str:
        """It is the image's own program, so it gets no chance to write. It only says which links it would make."""
        options = ["--ro-bind", str(root.folder), "/", "--dev", "/dev", "--bind", str(output), "/sys", "--chdir", "/"]
        options += [word for path, file in self.mounts(root).items() for word in ("--ro-bind", str(file), path)]
        command = [_LDCONFIG, "-v", "-X", "-C", "/sys/ld.so.cache"]
        with bubblewrap.start(options, command, False, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as started:
            stdout, stderr = map(os.fsdecode, started.process.communicate(timeout=_LDCONFIG_SECONDS))
            if started.wait():
                raise EnvironmentFault(f"The sandbox needs the image's ldconfig to add the driver: {stderr[-500:]}")
        return stdout


def find_driver(version: str) -> Driver:
    """The files are chosen by the kernel module's version, since a machine can have cuda-compat on its own path."""
    known = subprocess.run([_LDCONFIG, "-p"], capture_output=True, text=True).stdout
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *re.findall(r"64.* => (.*)/libcuda\.so", known)]
    found = {}
    for stem in (*_REQUIRED, *_COMPILERS):
        candidates = (Path(folder, f"{stem}.so.{version}").absolute() for folder in folders if folder)
        if path := next(filter(os.path.isfile, candidates), None):
            found[stem] = path
        elif stem in _REQUIRED:
            raise EnvironmentFault(
                f"Driver {version} is loaded, but {stem}.so.{version} is neither in the loader's cache "
                "nor on LD_LIBRARY_PATH. Add its folder to that variable."
            )
    smi = shutil.which("nvidia-smi")
    return Driver(tuple(found.values()), (Path(smi).absolute(),) if smi else ())


def _system_folder(root: Root) -> str:
    return "/usr/lib64" if root.at("/lib64/libc.so.6").exists() else f"/usr/lib/{os.uname().machine}-linux-gnu"


def _vacated(root: Root, path: str) -> Path:
    """A file of the root is a layer's own, so it is replaced and never written to."""
    entry = root.entry(path)
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.unlink(missing_ok=True)
    return entry


def _soname_links(listing: str) -> Iterator[tuple[str, str]]:
    """ldconfig names each folder, and then its libraries as `SONAME -> FILE`."""
    folder = ""
    for line in listing.splitlines():
        if line.startswith("/"):
            folder = line.partition(":")[0]
        elif (link := re.fullmatch(r"\t([^/\s]+) -> ([^/\s]+)", line)) and link[1] != link[2]:
            yield f"{folder}/{link[1]}", link[2]
