"""A folder of the project as it is now: the files that neither git nor .dockerignore leaves out."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from builder.errors import EnvironmentFault, InputError
from builder.files import file_sha256
from builder.matrix.dockerignore import DockerIgnore
from builder.matrix.project.tree import GitFailure, project_files
from builder.oci.filesystem import WHITEOUT


@dataclass(frozen=True)
class SourceFile:
    path: Path
    kind: bytes
    mode: int
    size: int
    # This is the SHA-256 of a file, or the target of a link.
    content: str

    @classmethod
    def of(cls, path: Path) -> "SourceFile":
        if any(part.startswith(WHITEOUT) for part in path.parts):
            raise InputError(f"project: {path} cannot be in an image, where its name means a deleted file.")
        if path.is_symlink():
            return cls(path, tarfile.SYMTYPE, 0o777, 0, str(path.readlink()))
        status = path.stat()
        return cls(path, tarfile.REGTYPE, 0o755 if status.st_mode & 0o100 else 0o644, status.st_size, file_sha256(path))


def source_names(folder: Path, home: Path) -> list[str]:
    """`home` is the folder of matrix.toml, whose .dockerignore counts for all that lies in it."""
    top = home if folder.is_relative_to(home) else folder
    ignored, inside = DockerIgnore.of(top), folder.relative_to(top)
    with asking_git(folder):
        return [name for name in project_files(folder, home) if not ignored.matches(str(inside / name))]


def source_files(folder: Path, home: Path) -> dict[str, SourceFile]:
    return {name: SourceFile.of(folder / name) for name in source_names(folder, home)}


@contextmanager
def asking_git(folder: Path) -> Iterator[None]:
    try:
        yield
    except GitFailure as error:
        raise EnvironmentFault(f"Only git can tell what it ignores in {folder}, and that failed: {error}") from None
