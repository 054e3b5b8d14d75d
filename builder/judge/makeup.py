"""What an image is made of, in the terms in which two images are compared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Substance = Literal["text", "binary", "native", "unread"]
UNREAD = "unread in "


class PathFacts(NamedTuple):
    # This is "file", "folder", "symlink", "hardlink" or "device".
    kind: str
    mode: int = 0o755
    owner: tuple[int, int] = (0, 0)
    # A link has its target here, and a file its hash. Where its layer was not read, a file has UNREAD and that layer.
    identity: str = ""
    substance: Substance = "unread"
    # Extended attributes can grant a capability, or make a folder hide what is below it.
    attributes: tuple[tuple[str, str], ...] = ()
    # Only the records of packages keep their text.
    text: str = ""
    size: int = 0

    @property
    def is_hashed(self) -> bool:
        return not self.identity.startswith(UNREAD)


@dataclass(frozen=True)
class Makeup:
    # Each variable and label is a setting of its own, such as "env PATH" and "label owner".
    settings: Mapping[str, str]
    files: Mapping[str, PathFacts] = field(default_factory=dict)
    # This says where each symbolic link finally leads.
    links: Mapping[str, str] = field(default_factory=dict)

    def search_path(self, variable: str) -> list[str]:
        return [folder.rstrip("/") for folder in self.settings.get(f"env {variable}", "").split(":") if folder]


def changed_paths(old: Makeup, new: Makeup) -> list[str]:
    return sorted(path for path in old.files.keys() | new.files.keys() if old.files.get(path) != new.files.get(path))
