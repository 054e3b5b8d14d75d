"""Where an image holds cuda-compat, and which drivers each copy accepts."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import Field, ValidationError

from builder.documents import Record
from builder.loader.contents import Content, Files
from builder.oci.filesystem import Inode
from builder.rules.compat import CompatLibrary, compat_from_tables
from builder.rules.tables import Tables

# The libraries of the driver's user space. A node brings them; an image has them only as cuda-compat.
DRIVER_LIBRARY = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvidia-[\w-]+)\.so(\.[\d.]+)?")

_LIBCUDA = re.compile(r"libcuda\.so\.(\d{3}(?:\.\d{1,4}){1,2})", re.ASCII)
# /usr/local/cuda-12.2/compat, with NGC's lib.real below it, and conda-forge's or our own cuda-compat.
_ROOT = re.compile(r"(.*?/(?:cuda[^/]*/compat|cuda-compat)[^/]*)(?:/|$)")


class _Note(Record):
    cuda: str | None = Field(default=None, alias="CUDA version")
    driver: tuple[int, ...] = Field(min_length=1)


@dataclass(frozen=True)
class CompatCopy:
    # Of its libcuda.
    path: str
    library: CompatLibrary

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    def __str__(self) -> str:
        return f"cuda-compat {self.library.version} in {self.folder}"


@dataclass(frozen=True)
class DriverCopy(CompatCopy):
    """The libraries of a whole driver, which work only on a node that runs that very driver."""

    def __str__(self) -> str:
        return f"the libraries of driver {self.library.version} in {self.folder}"


def libcuda_version(name: str) -> str | None:
    match = _LIBCUDA.fullmatch(name)
    return match[1] if match else None


def compat_root(path: str) -> str | None:
    """The folder at or above `path` that by its name holds cuda-compat and nothing else."""
    match = _ROOT.match(path) if "compat" in path else None
    return match[1] if match else None


def describe(version: str, note: str | None, tables: Tables) -> CompatLibrary:
    """From the library's ELF note, or from the tables when it has none that can be read."""
    try:
        parsed = _Note.model_validate_json(note or "")
    except ValidationError:
        return compat_from_tables(version, tables)
    return CompatLibrary(version=version, cuda=parsed.cuda, hosts=parsed.driver)


def copies_among(files: Iterable[tuple[str, Content | None]], tables: Tables) -> list[CompatCopy]:
    """The copies of cuda-compat that some regular files make up, each given as its path and content."""
    found = {path: content for path, content in files if "/libcuda.so." in path or "/libnvidia-ml.so." in path}
    copies = []
    for path, content in sorted(found.items()):
        folder, name = posixpath.split(path)
        if version := libcuda_version(name):
            note = content.elf.compat_note if content and content.elf else None
            # A whole driver has a note too, but unlike cuda-compat it comes with NVML.
            if "compat" in folder or (note and f"{folder}/libnvidia-ml.so.{version}" not in found):
                copies.append(CompatCopy(path, describe(version, note, tables)))
    return copies


def drivers_among(paths: Iterable[str], compat: Iterable[CompatCopy]) -> list[DriverCopy]:
    """The drivers that some regular files belong to, other than these copies of cuda-compat."""
    seen = {(copy.folder, copy.library.version) for copy in compat}
    drivers = []
    for path in sorted(path for path in paths if "/libcuda.so." in path or "/libnvidia-ml.so." in path):
        folder, name = posixpath.split(path)
        version = libcuda_version(name.replace("libnvidia-ml", "libcuda"))
        if version and (folder, version) not in seen and "/stubs/" not in path:
            seen.add((folder, version))
            drivers.append(DriverCopy(path, CompatLibrary(version=version, cuda=None, hosts=())))
    return drivers


def find_compat(files: Files, tables: Tables) -> list[CompatCopy]:
    """The copies that a container sees."""
    return copies_among(((path, inode.content) for path, inode in files.walk() if inode.is_file), tables)


def libraries_of(copy: CompatCopy, files: Files) -> dict[str, Inode[Content]]:
    """By name, the copy's regular files. In a folder that it shares, those that carry its version."""
    others = {libcuda_version(name) for name in files.names(copy.folder)} - {None, copy.library.version}
    has_own_folder = compat_root(copy.folder) and not others
    return {
        name: inode
        for name in files.names(copy.folder)
        if (inode := files.find(f"{copy.folder}/{name}", follow=False)) and inode.is_file
        if name.endswith(f".so.{copy.library.version}") or (has_own_folder and DRIVER_LIBRARY.fullmatch(name))
    }
