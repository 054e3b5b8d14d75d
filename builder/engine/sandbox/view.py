"""What one start sees: the root, read-only, with a few folders that take new files, and the mounts.

The root's files are hard links into the cache, so none of its folders is ever mounted for writing. A writable folder
is a scratch folder in its place, which shows the same entries.
"""

import os
import posixpath
import shutil
from pathlib import Path, PurePosixPath

from builder.cache import cache_dir
from builder.engine.sandbox.root import Root
from builder.errors import InputError

# A copy of such a file is quicker than a mount.
_MOST_COPIED_BYTES = 64 << 10


class View:
    def __init__(self, root: Root, scratch: Path) -> None:
        self._root, self._scratch = root, scratch
        # The keys of all three are real paths in the image.
        self._writable: dict[str, Path] = {}
        self._read_only: dict[str, Path] = {}
        self._mounts: dict[str, tuple[str, ...]] = {}
        self.make_writable("/")

    def make_writable(self, folder: str) -> Path:
        """The folder is made if the image lacks it. This returns where it is on this machine."""
        real = PurePosixPath(self._root.real_path(folder))
        present = next(str(path) for path in (real, *real.parents) if self._root.at(str(path)).exists())
        if not self._root.at(present).is_dir():
            raise InputError(f"{folder} cannot be a folder, because {present} is a file in the image.")
        if present not in self._writable:
            self._writable[present] = self._stand_in_for(present)
        (made := self._writable[present] / real.relative_to(present)).mkdir(parents=True, exist_ok=True)
        return made

    def put(self, path: str, content: bytes) -> None:
        """Add a file that the command may change or remove."""
        parent, name = posixpath.split(self._root.real_path(path))
        (file := self.make_writable(parent) / name).unlink(missing_ok=True)
        self._read_only.pop(posixpath.join(parent, name), None)
        file.write_bytes(content)

    def mount(self, path: str, *option: str) -> None:
        """`option` is one of bubblewrap's, without the destination."""
        real = self._root.real_path(path)
        if not self._root.at(real).exists() and not self._is_mounted_over(real):
            self.make_writable(posixpath.dirname(real))
        self._mounts[real] = option

    def share(self, source: Path, path: str, read_only: bool) -> None:
        """Mount a file or folder of this machine. The cache stays read-only, also as a part of it."""
        source, cache = source.resolve(), cache_dir()
        self.mount(path, "--ro-bind" if read_only or source.is_relative_to(cache) else "--bind", str(source))
        if source in cache.parents:
            inner = posixpath.join(self._root.real_path(path), cache.relative_to(source))
            self._mounts[inner] = ("--ro-bind", str(cache))

    def written_in(self, folder: str) -> list[Path]:
        """The regular files that the command left in a folder that it made, or in a writable one."""
        real = PurePosixPath(self._root.real_path(folder))
        above = next(str(path) for path in (real, *real.parents) if str(path) in self._writable)
        made = Root(self._writable[above]).at(str(real.relative_to(above)))
        return [path for path in made.iterdir() if not path.is_symlink() and path.is_file()]

    def options(self) -> list[str]:
        own: dict[str, tuple[str, ...]] = {path: ("--ro-bind", str(it)) for path, it in self._read_only.items()}
        own |= {path: ("--bind", str(folder)) for path, folder in self._writable.items()}
        mounts = {path: option for path, option in own.items() if not self._is_mounted_over(path)} | self._mounts
        # A folder sorts before what it holds.
        return [word for path in sorted(mounts) for word in (*mounts[path], path)]

    def _is_mounted_over(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{mounted}/") for mounted in self._mounts)

    def _stand_in_for(self, folder: str) -> Path:
        (stand_in := self._scratch / str(len(self._writable))).mkdir()
        with os.scandir(self._root.at(folder)) as entries:
            for entry in entries:
                if entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= _MOST_COPIED_BYTES):
                    shutil.copy2(entry, stand_in / entry.name, follow_symlinks=False)
                else:
                    self._read_only[posixpath.join(folder, entry.name)] = Path(entry)
        return stand_in
