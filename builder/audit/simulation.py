"""A job in the model: a container on a node, in which Python has imported torch."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from builder.audit.inventory import Inventory
from builder.audit.launchers import is_from_node, launch
from builder.audit.torch_startup import import_torch
from builder.cuda_compat.find import DRIVER_LIBRARY
from builder.loader.ldconfig import listed_folders
from builder.loader.process import BY_CACHE, BY_PATH, Failure, Library, Opened, Process
from builder.rules.compat import CompatLibrary
from builder.rules.hardware import Node

LIBCUDA, LIBNCCL = "libcuda.so.1", "libnccl.so.2"

Origin = Literal["node", "cuda-compat", "stub", "image", "nowhere"]


@dataclass(frozen=True)
class Load:
    """The file that a library's name leads to."""

    library: str
    origin: Origin
    path: str | None = None
    version: str | None = None
    why: str = "no folder that the loader searches has it"
    # Why the loader stops at this file and cannot load it.
    problem: str | None = None
    compat: CompatLibrary | None = None

    def __str__(self) -> str:
        return f"{self.path} ({self.why})"


class Simulation:
    def __init__(self, inventory: Inventory, node: Node) -> None:
        self.inventory, self.node = inventory, node
        self.container = launch(inventory, node)
        self.process = Process(self.container.surroundings)
        self.process.start(inventory.python.program)
        self.before_torch = self.process.fork()
        self.torch_steps = import_torch(inventory, self.process)

    @property
    def knows_interpreter(self) -> bool:
        """Without it, a symbol or library that seems to be missing may be the interpreter's."""
        return self.process.program is not None

    @cached_property
    def libtorch_cuda(self) -> Library | None:
        return next((found for found in self.process.libraries if found.name == "libtorch_cuda.so"), None)

    @cached_property
    def libnccl(self) -> Library | None:
        return self.process.loaded(LIBNCCL)

    @cached_property
    def nccl_version(self) -> str | None:
        if self.libnccl is None:
            return None
        real_path = self.real_path(self.libnccl.path)
        site = self.inventory.site_of(real_path)
        wheels = [wheel for wheel in self.inventory.distributions if wheel.name.startswith("nvidia-nccl-")]
        from_wheel = wheels[0].version if len(wheels) == 1 and wheels[0].site == site else None
        return self.libnccl.elf.nccl_version or version_in_name(real_path) or from_wheel

    @cached_property
    def libcuda(self) -> Load:
        return self.driver_load(LIBCUDA)

    @property
    def loads(self) -> list[Load]:
        if self.libnccl is None:
            return [self.libcuda]
        path, why = self.real_path(self.libnccl.path), self.why(self.libnccl)
        return [self.libcuda, Load(LIBNCCL, "image", path, self.nccl_version, why)]

    def real_path(self, path: str) -> str:
        return self.container.surroundings.files.real_path(path)

    def why(self, found: Library | Failure) -> str:
        if found.via == BY_PATH:
            return "opened by its full path, which no search path can override"
        if found.via != BY_CACHE:
            return f"found through {found.via}"
        folder = posixpath.dirname(found.path or "")
        confs = (listed.conf for listed in listed_folders(self.container.surroundings.files) if listed.folder == folder)
        conf = next((conf for conf in confs if self.inventory.files.find(conf)), None)
        return f"found through ld.so.cache, from {conf}" if conf else "found through ld.so.cache"

    def driver_load(self, name: str) -> Load:
        """The CUDA runtime opens the driver's libraries, so its search paths are the ones that count."""
        runtime = next((found for found in self.process.libraries if found.name.startswith("libcudart")), None)
        found = self.process.search(name, runtime or self.libtorch_cuda)
        files = self.container.surroundings.files
        if found.path is None or (inode := files.find(found.path)) is None:
            return Load(name, "nowhere")
        why, problem = self.why(found), found.problem if isinstance(found, Failure) else None
        if is_from_node(inode):
            return Load(name, "node", found.path, self.node.driver, f"mounted by the launcher, {why}")
        for copy in self.inventory.compat_copies:
            if self.inventory.files.find(copy.path) is inode:
                if copy == self.container.activated and not self._image_prefers_compat:
                    why = f"switched on by the launcher because it is newer than the driver, {why}"
                return Load(name, "cuda-compat", copy.path, copy.library.version, why, problem, copy.library)
        path = files.real_path(found.path)
        version = version_in_name(path)
        # A copy of the stub gives itself away by needing no other library, not even libc.
        is_stub = "/stubs/" in path or (isinstance(found, Library) and not version and not found.elf.needed)
        return Load(name, "stub" if is_stub else "image", path, version, why, problem)

    @property
    def launcher_chose_compat(self) -> bool:
        return self.libcuda.compat is not None and not self._image_prefers_compat

    @cached_property
    def _image_prefers_compat(self) -> bool:
        if self.container.activated is None:
            return True
        return Simulation(self.inventory, Node(launcher=self.node.launcher)).libcuda.compat is not None


def version_in_name(path: str) -> str | None:
    """2.16.2 for libnccl.so.2.16.2. A soname's single number is no version."""
    match = re.search(r"\.so\.(\d+(?:\.\d+)+)$", path)
    return match[1] if match else None


def image_failures(opened: Opened) -> list[Failure]:
    """One for each name, leaving out the driver's libraries, which the node brings."""
    by_name = {failure.name: failure for failure in reversed(opened.failures)}
    return [failure for name, failure in sorted(by_name.items()) if not DRIVER_LIBRARY.fullmatch(name)]
