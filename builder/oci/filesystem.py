"""The file system that an image's layers add up to. It lives in memory, so no link can lead out of it."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from builder.oci.entries import TarEntry
from builder.oci.manifest import DamagedBlob

Content = TypeVar("Content")

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
# As in Linux, where a longer chain gives ELOOP.
MAX_LINK_DEPTH = 40


@dataclass(eq=False, slots=True)
class Inode(Generic[Content]):
    """Hard links share one. Its entry is the member that holds the bytes."""

    entry: TarEntry
    # Whatever the reader of the layer kept of the file.
    content: Content | None = None
    # The position of its layer in the image, or None for a file that no layer holds.
    layer: int | None = None
    children: dict[str, "Inode[Content]"] = field(default_factory=dict)

    @property
    def is_file(self) -> bool:
        return self.entry.kind == "file"

    @property
    def is_folder(self) -> bool:
        return self.entry.kind == "folder"

    @property
    def is_symlink(self) -> bool:
        return self.entry.kind == "symlink"


class FileSystem(Generic[Content]):
    def __init__(self, root: Inode[Content] | None = None) -> None:
        self._root: Inode[Content] = root or Inode(TarEntry("/", "folder"))

    def add_layer(self, layer: int, members: Iterable[tuple[TarEntry, Content | None]]) -> None:
        """As overlayfs does it: the layer is unpacked alone, then laid over the ones below."""
        upper: FileSystem[Content] = FileSystem()
        # Most members share their folder with the one before.
        last_parent, folder = "", upper._root
        for entry, content in members:
            parent, _, name = entry.path.rpartition("/")
            if not name:
                continue
            if parent != last_parent:
                last_parent, folder = parent, upper._make_folder(parent)
            inode = Inode(entry, content, layer)
            if entry.kind == "hardlink":
                linked = upper.find(entry.target, follow=False) or self.find(entry.target, follow=False)
                if linked is None or linked.is_folder:
                    raise DamagedBlob(f"Layer {layer + 1} links {entry.path} to a missing {entry.target}.")
                inode = linked
            elif inode.is_folder and (earlier := folder.children.get(name)):
                inode.children = earlier.children
            folder.children[name] = inode
        self._merge(upper._root)

    def with_inodes(self, inodes: Mapping[str, Inode[Content]]) -> "FileSystem[Content]":
        """A copy with these mounted, which shares every folder that they do not touch."""
        root = _copied(self._root)
        copies = {root}
        for path, inode in inodes.items():
            parent, name = posixpath.split(path)
            folder = root
            for part in filter(None, self.real_path(parent).split("/")):
                child = folder.children.get(part)
                if child is None or child not in copies:
                    child = _copied(child) if child and child.is_folder else Inode(TarEntry(part, "folder"))
                    copies.add(child)
                    folder.children[part] = child
                folder = child
            folder.children[name] = inode
        return FileSystem(root)

    def find(self, path: str, *, follow: bool = True) -> Inode[Content] | None:
        return self._resolve(path, follow)[1]

    def content(self, path: str) -> Content | None:
        inode = self.find(path)
        return inode.content if inode else None

    def real_path(self, path: str) -> str:
        """`path` without links, as far as it exists."""
        return self._resolve(path, follow=True)[0]

    def names(self, folder: str) -> list[str]:
        inode = self.find(folder)
        return sorted(inode.children) if inode else []

    def glob(self, pattern: str) -> list[str]:
        """The matches in byte order, and without hidden files, as glob(3) gives them."""
        paths = [""]
        for part in filter(None, pattern.split("/")):
            if any(character in part for character in "*?["):
                paths = [
                    f"{path}/{name}"
                    for path in paths
                    for name in self.names(path or "/")
                    if fnmatchcase(name, part) and (part[0] == "." or name[0] != ".")
                ]
            else:
                paths = [f"{path}/{part}" for path in paths]
        return sorted(path for path in paths if self.find(path, follow=False))

    def walk(self, folder: str = "/") -> Iterator[tuple[str, Inode[Content]]]:
        """Everything below `folder`, without following links. A folder comes before what it holds."""
        top = self.find(folder)
        pending = [(folder.rstrip("/"), top)] if top else []
        while pending:
            parent, inode = pending.pop()
            for name, child in inode.children.items():
                yield f"{parent}/{name}", child
                if child.children:
                    pending.append((f"{parent}/{name}", child))

    def _resolve(self, path: str, follow: bool) -> tuple[str, Inode[Content] | None]:
        pending = path.split("/")[::-1]
        names: list[str] = []
        trail = [self._root]
        links = 0
        while pending:
            name = pending.pop()
            if name in ("", ".", "..") and trail[-1].is_folder:
                if name == ".." and names:
                    del names[-1], trail[-1]
                continue
            child = trail[-1].children.get(name)
            if child is None or (child.is_symlink and links == MAX_LINK_DEPTH):
                return posixpath.normpath("/" + "/".join([*names, name, *pending[::-1]])), None
            if child.is_symlink and (follow or pending):
                links += 1
                if child.entry.target.startswith("/"):
                    del names[:], trail[1:]
                pending += child.entry.target.split("/")[::-1]
            else:
                names.append(name)
                trail.append(child)
        return "/" + "/".join(names), trail[-1]

    def _make_folder(self, path: str) -> Inode[Content]:
        folder = self._root
        for part in filter(None, self.real_path(path).split("/")):
            folder = folder.children.get(part) or folder.children.setdefault(part, Inode(TarEntry(part, "folder")))
            if not folder.is_folder:
                raise DamagedBlob(
                    f"A layer puts files in {path}, which is a file or lies behind more than {MAX_LINK_DEPTH} links."
                )
        return folder

    def _merge(self, upper_root: Inode[Content]) -> None:
        pending = [(self._root, upper_root)]
        while pending:
            lower, upper = pending.pop()
            # Whiteouts hide only what is below their own layer, so they go first.
            if OPAQUE in upper.children:
                lower.children.clear()
            for name in upper.children:
                if name.startswith(WHITEOUT):
                    lower.children.pop(name.removeprefix(WHITEOUT), None)
            for name, inode in upper.children.items():
                if name.startswith(WHITEOUT):
                    continue
                if inode.is_folder:
                    below = lower.children.get(name)
                    merged = replace(inode, children=below.children if below else {})
                    pending.append((merged, inode))
                    inode = merged
                lower.children[name] = inode


def _copied(folder: Inode[Content]) -> Inode[Content]:
    return replace(folder, children=dict(folder.children))
