"""Which of the files among an image's Python packages are the team's own."""

import csv
import posixpath
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from builder.judge.makeup import PathFacts

# What is tested is these, so they are nobody's own code, wherever they were installed from.
CORE = frozenset(["torch", "triton", "nvidia", "gpu_selftest"])

_BYTECODE = re.compile(r"__pycache__/([^/.]+)\.[^/]+\.pyc$")
_SCRIPTS = re.compile(r"\[(console|gui)_scripts\]")


class OwnPackages:
    """A package is the team's own if it was installed from a folder, which installers note in direct_url.json."""

    def __init__(self, files: Mapping[str, PathFacts]) -> None:
        self._files = files
        self._records = [
            posixpath.dirname(path)
            for path, facts in files.items()
            if path.endswith(".dist-info/direct_url.json") and '"dir_info"' in facts.text
        ]
        recorded = {
            posixpath.normpath(posixpath.join(posixpath.dirname(record), name))
            for record in self._records
            for line in self._lines(f"{record}/RECORD")
            for name in next(csv.reader([line]))[:1]
        }
        self._paths = recorded | {str(folder) for path in recorded for folder in PurePosixPath(path).parents}

    def has(self, path: str) -> bool:
        """Bytecode belongs to whoever owns its source, and need not be recorded."""
        source = _BYTECODE.sub(r"\1.py", path).removesuffix("/__pycache__")
        return source in self._paths or not {path, posixpath.dirname(path)}.isdisjoint(self._records)

    @property
    def plugins(self) -> set[tuple[str, str]]:
        """The entry points that other packages load unasked, as torch does those under torch.backends."""
        found, group = set(), ""
        for record in self._records:
            for line in filter(None, map(str.strip, self._lines(f"{record}/entry_points.txt"))):
                if line.startswith("["):
                    group = line
                elif not _SCRIPTS.fullmatch(group):
                    found.add((group, line))
        return found

    def _lines(self, path: str) -> list[str]:
        # csv refuses a field of over 128 KiB, and no path is that long.
        return [line[:8192] for line in self._files.get(path, PathFacts("file")).text.splitlines()]
