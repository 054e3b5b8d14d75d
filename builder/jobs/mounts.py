"""The folders that the self-test's commands read: the `mounts` under [selftest]."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Mount:
    host: Path
    path: PurePosixPath
    read_only: bool
    # A folder beside matrix.toml is not on a cluster's nodes, unless they share its file system.
    is_of_project: bool

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> "Mount":
        """`text` is /PATH or HOST:/CONTAINER[:ro], and a relative HOST is in `folder`."""
        host, path, mode = [*text.split(":"), "", ""][:3]
        source = (folder / Path(host).expanduser()).absolute()
        return cls(source, PurePosixPath(path or host), mode == "ro", not host.startswith("/"))

    def __str__(self) -> str:
        return f"{self.host}:{self.path}{':ro' if self.read_only else ''}"


def not_provided(mounts: Iterable[Mount], provided: Iterable[PurePosixPath]) -> list[Mount]:
    """A pool that already mounts something at a path, or above it, knows best where its nodes keep that data."""
    places = list(provided)
    return [mount for mount in mounts if not any(map(mount.path.is_relative_to, places))]
