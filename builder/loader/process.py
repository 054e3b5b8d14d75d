"""Which file glibc's loader opens for a library's name, and why. See ld.so(8)."""

import copy
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from builder.loader.abi import Abi
from builder.loader.contents import Content, Files, text_of
from builder.loader.elf import ElfFacts
from builder.oci.filesystem import Inode

LD_PRELOAD_FILE = "/etc/ld.so.preload"
BY_PATH, BY_CACHE = "its full path", "ld.so.cache"


@dataclass(frozen=True)
class Surroundings:
    """All that the loader consults."""

    files: Files
    platform: Abi
    env: Mapping[str, str]
    cache: Mapping[str, str]
    working_folder: str = "/"
    # Paths for names that the search does not find, which stand for a program that opens them itself.
    last_resort: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Library:
    # As it was opened. $ORIGIN is this path's folder, even when the file is a link to somewhere else.
    path: str
    inode: Inode[Content]
    elf: ElfFacts
    # The step of the search that found it.
    via: str
    needed_by: "Library | None" = None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


@dataclass(frozen=True)
class Failure:
    name: str
    needed_by: Library | None
    # A file that the search stopped at but cannot load. None when it found nothing.
    path: str | None = None
    problem: str = "not found"
    via: str = ""


@dataclass
class Opened:
    """What one call brought into the process."""

    # The library and all that it needs, breadth first, which is the order of symbol lookup.
    scope: list[Library] = field(default_factory=list)
    new: list[Library] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


class Process:
    """Where glibc gives up, this goes on, so that one run shows every failure."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.program: Library | None = None
        self.global_scope: list[Library] = []
        self._by_name: dict[str, Library] = {}
        self._by_inode: dict[Inode[Content], Library] = {}
        self._expanded: set[Library] = set()

    @property
    def libraries(self) -> list[Library]:
        return list(self._by_inode.values())

    def loaded(self, name: str) -> Library | None:
        return self._by_name.get(name)

    def fork(self) -> "Process":
        child = copy.copy(self)
        child.global_scope, child._expanded = list(self.global_scope), set(self._expanded)
        child._by_name, child._by_inode = dict(self._by_name), dict(self._by_inode)
        return child

    def start(self, program: str | None) -> Opened:
        """Load a program, if one is known, and what is preloaded into it."""
        files, opened = self.surroundings.files, Opened()
        if program and isinstance(found := self.search(files.real_path(program)), Library):
            self.program = self._admit(program, found, opened)
        for via, names in (
            ("LD_PRELOAD", self.surroundings.env.get("LD_PRELOAD", "")),
            (LD_PRELOAD_FILE, re.sub("#.*", "", text_of(files, LD_PRELOAD_FILE))),
        ):
            for name in re.findall(r"[^\s:]+", names):
                # The loader only warns of a preload that it cannot open.
                if isinstance(found := self.search(name), Library):
                    self._admit(name, Library(found.path, found.inode, found.elf, via, self.program), opened)
        self._load_needs(opened)
        self.global_scope += opened.scope
        return opened

    def dlopen(self, name: str, caller: Library | None = None, *, make_global: bool = False) -> Opened:
        opened = Opened()
        found = self.search(name, caller)
        if isinstance(found, Failure):
            opened.failures.append(found)
            return opened
        # The caller's RPATH finds the library, but not what the library needs in turn.
        self._admit(name, Library(found.path, found.inode, found.elf, found.via), opened)
        self._load_needs(opened)
        if make_global:
            self.global_scope += [library for library in opened.scope if library not in self.global_scope]
        return opened

    def search(self, name: str, caller: Library | None = None) -> Library | Failure:
        """What opening `name` gives. The process does not change."""
        if library := self.loaded(name):
            return library
        caller = caller or self.program
        for path, via in self._candidates(name, caller):
            path = posixpath.join(self.surroundings.working_folder, path)
            if (inode := self.surroundings.files.find(path)) is None:
                continue
            content = inode.content or Content()
            if content.elf is None:
                return Failure(name, caller, path, content.problem or "it is not an ELF file", via)
            if self.surroundings.platform.can_load(content.elf):
                return self._by_inode.get(inode) or Library(path, inode, content.elf, via, caller)
        return Failure(name, caller)

    def _admit(self, name: str, library: Library, opened: Opened) -> Library:
        if library.inode not in self._by_inode:
            opened.new.append(library)
        library = self._by_inode.setdefault(library.inode, library)
        for alias in filter(None, (name, library.elf.soname)):
            # What $ORIGIN means in a name depends on who asks.
            if "$" not in alias:
                self._by_name.setdefault(alias, library)
        if library not in opened.scope:
            opened.scope.append(library)
        return library

    def _load_needs(self, opened: Opened) -> None:
        # The scope grows during the loop.
        for library in opened.scope:
            for name in library.elf.needed:
                found = self.search(name, library)
                if isinstance(found, Library):
                    self._admit(name, found, opened)
                elif library not in self._expanded:
                    opened.failures.append(found)
            self._expanded.add(library)

    def _candidates(self, name: str, caller: Library | None) -> Iterator[tuple[str, str]]:
        around = self.surroundings
        if "/" in name:
            yield self._expand(name, caller), BY_PATH
            return

        def along(path_list: str | None, owner: Library | None, via: str) -> Iterator[tuple[str, str]]:
            for folder in path_list.split(":") if path_list else ():
                yield posixpath.join(self._expand(folder, owner), name), via

        for owner in self._rpath_owners(caller):
            yield from along(owner.elf.rpath, owner, f"the RPATH of {owner.name}")
        yield from along(around.env.get("LD_LIBRARY_PATH", "").replace(";", ":"), self.program, "LD_LIBRARY_PATH")
        if caller:
            yield from along(caller.elf.runpath, caller, f"the RUNPATH of {caller.name}")
        defaults = around.platform.default_folders
        allowed = caller is None or caller.elf.searches_defaults
        cached = around.cache.get(name)
        if cached and (allowed or not cached.startswith(tuple(f"{folder}/" for folder in defaults))):
            yield cached, BY_CACHE
        if allowed:
            yield from along(":".join(defaults), None, "the default folders")
        if name in around.last_resort:
            yield around.last_resort[name], BY_PATH

    def _rpath_owners(self, caller: Library | None) -> Iterator[Library]:
        """RPATH is inherited from all who led here. A RUNPATH switches it off."""
        if caller and caller.elf.runpath is not None:
            return
        while caller and caller is not self.program:
            if caller.elf.runpath is None:
                yield caller
            caller = caller.needed_by
        if self.program and self.program.elf.runpath is None:
            yield self.program

    def _expand(self, path: str, owner: Library | None) -> str:
        platform = self.surroundings.platform
        values = {
            "ORIGIN": posixpath.dirname(owner.path) if owner else "",
            "LIB": platform.lib,
            "PLATFORM": platform.cpu,
        }
        token = r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)"
        return re.sub(token, lambda match: values[match[1] or match[2]], path)
