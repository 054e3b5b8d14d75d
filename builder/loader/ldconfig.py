"""What glibc's ldconfig does to a file system. Most launchers run it when a container starts."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from builder.loader.abi import Abi
from builder.loader.contents import Content, Files, elf_of, text_of
from builder.oci.entries import TarEntry
from builder.oci.filesystem import MAX_LINK_DEPTH, Inode

LD_CONF = "/etc/ld.so.conf"


class Listed(NamedTuple):
    folder: str
    # The file that names it.
    conf: str


@dataclass(frozen=True)
class Configured:
    # With the soname links brought up to date.
    files: Files
    cache: dict[str, str]


class _Candidate(NamedTuple):
    # Compared in this order: a file beats a link, and then the higher version wins.
    is_file: bool
    version: list[tuple[int, int]]
    name: str


def listed_folders(files: Files) -> list[Listed]:
    """The folders of ld.so.conf and all that it includes, in order."""
    seen = set()

    def read(conf: str, depth: int) -> Iterator[Listed]:
        if conf in seen or depth > MAX_LINK_DEPTH:
            return
        seen.add(conf)
        for line in text_of(files, conf).splitlines():
            words = line.partition("#")[0].split()
            if words[:1] == ["include"]:
                for pattern in words[1:]:
                    for path in files.glob(posixpath.join(posixpath.dirname(conf), pattern)):
                        yield from read(posixpath.normpath(path), depth + 1)
            elif folder := folder_on(line):
                yield Listed(folder, conf)

    return list(read(LD_CONF, 0))


def folder_on(line: str) -> str | None:
    """The folder that a line of ld.so.conf names."""
    folder = re.split("[#=]", line)[0].strip().rstrip("/")
    return folder if folder.startswith("/") else None


def ldconfig(files: Files, platform: Abi) -> Configured:
    folders: dict[str, str] = {}
    for folder in (*(listed.folder for listed in listed_folders(files)), *platform.default_folders):
        folders.setdefault(files.real_path(folder), folder)
    cache: dict[str, str] = {}
    for folder in folders.values():
        links: dict[str, Inode[Content]] = {}
        for soname, best in _best_by_soname(files, folder, platform).items():
            path = f"{folder}/{soname}"
            present = files.find(path, follow=False)
            is_current = files.find(path) is files.find(f"{folder}/{best.name}")
            if not is_current and (present is None or present.is_symlink) and "/" not in soname:
                links[path] = Inode(TarEntry(path, "symlink", target=best.name))
            cache.setdefault(soname, path)
        files = files.with_inodes(links)
    return Configured(files, cache)


def _best_by_soname(files: Files, folder: str, platform: Abi) -> dict[str, _Candidate]:
    best: dict[str, _Candidate] = {}
    for name in files.names(folder):
        if not (name.startswith(("lib", "ld-")) and ".so" in name):
            continue
        inode, elf = files.find(f"{folder}/{name}", follow=False), elf_of(files, f"{folder}/{name}")
        if not (inode and elf and elf.is_shared and platform.can_load(elf)):
            continue
        soname = elf.soname or name
        # Only libfoo.so and the soname itself count as links, each under its own name.
        is_link = inode.is_symlink and (name == soname or (name.endswith(".so") and soname.startswith(name)))
        candidate = _Candidate(not is_link, _version_order(name), name)
        key = name if is_link else soname
        if key not in best or candidate[:2] > best[key][:2]:
            best[key] = candidate
    return best


def _version_order(name: str) -> list[tuple[int, int]]:
    """Runs of digits compare as numbers, and come after any other character."""
    return [(1, int(digits)) if digits else (0, ord(other)) for digits, other in re.findall(r"([0-9]+)|(.)", name)]
