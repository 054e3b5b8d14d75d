"""An image's files as one folder on this machine."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from builder.errors import InputError
from builder.oci.filesystem import MAX_LINK_DEPTH


@dataclass(frozen=True)
class Root:
    """This machine would follow the image's links out of the folder, so every path goes through these methods."""

    folder: Path

    def real_path(self, path: str) -> str:
        """`path` without links, as a process in the image would follow them. It need not exist."""
        if "\0" in path:
            raise InputError(f"The path {path[:200]!r} has a NUL character.")
        real, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            step = posixpath.normpath(posixpath.join(real, pending.pop()))
            if not (there := self.folder / step[1:]).is_symlink():
                real = step
                continue
            if (links := links + 1) > MAX_LINK_DEPTH:
                raise InputError(f"In the image, {path} lies behind more than {MAX_LINK_DEPTH} links.")
            target = str(there.readlink())
            real = "/" if target.startswith("/") else real
            pending += target.split("/")[::-1]
        return real

    def at(self, path: str) -> Path:
        """Where this machine has what the path leads to."""
        return self.folder / self.real_path(path)[1:]

    def entry(self, path: str) -> Path:
        """The same, except that a link at the end of the path is not followed."""
        parent, name = posixpath.split(posixpath.normpath(path))
        return self.at(parent) / name

    def lines(self, path: str) -> list[str]:
        return file.read_text(errors="replace").splitlines() if (file := self.at(path)).is_file() else []
