"""The patterns of a .dockerignore, as Docker's SDK reads them."""

from collections.abc import Sequence
from pathlib import Path

from builder.matrix.reading import read_text


class DockerIgnore:
    def __init__(self, lines: Sequence[str]) -> None:
        # Importing the SDK takes longer than a command that copies no file should wait.
        from docker.utils.build import PatternMatcher

        self._matcher = PatternMatcher([line for line in map(str.strip, lines) if line and not line.startswith("#")])
        # The matcher adds an exception for .dockerignore itself, which only Docker has a use for.
        self._matcher.patterns.pop()
        self.has_exceptions = any(pattern.exclusion for pattern in self._matcher.patterns)

    @classmethod
    def of(cls, folder: Path) -> "DockerIgnore":
        path = folder / ".dockerignore"
        return cls(read_text(path).splitlines() if path.is_file() else ())

    def matches(self, path: str) -> bool:
        return bool(self._matcher.matches(path))
