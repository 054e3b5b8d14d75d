"""Which modules an installed package offers, from the list of its files."""

from __future__ import annotations

import mmap
import re
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution
from pathlib import Path, PurePath

# Carelessly packed wheels put these beside their real modules, and nobody imports them.
_STRAYS = re.compile(r"tests?(_.*)?|testing|conftest|setup|docs?|examples?|benchmarks?|scripts|tools|build|_.*")


@dataclass(frozen=True)
class Module:
    name: str
    is_extension: bool = False


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def modules_of(package: str, distribution: Distribution) -> list[Module]:
    """Its top-level modules come first, since they prepare what its compiled extensions need."""
    files = [file for file in distribution.files or () if all(part.isidentifier() for part in file.parts[:-1])]
    sources = {file.with_suffix("").parts for file in files if file.suffix == ".py" and file.stem.isidentifier()}
    roots = sorted({".".join(root) for source in sources if (root := _root_of(source, sources))})
    namesakes = [root for root in roots if canonical(root) == canonical(package)]
    chosen = namesakes or [root for root in roots if not any(map(_STRAYS.fullmatch, root.split(".")))]
    extensions = [
        ".".join([*file.parts[:-1], file.name.partition(".")[0]])
        for file in files
        if not {"test", "tests"} & set(file.parts) and _is_extension(file, Path(str(file.locate())))
    ]
    return [*map(Module, chosen), *(Module(name, is_extension=True) for name in sorted(extensions))]


def _root_of(source: tuple[str, ...], sources: set[tuple[str, ...]]) -> tuple[str, ...] | None:
    """The outermost package that has code. Above it may be namespaces, as `google` is above `google.protobuf`."""
    packages = (source[:depth] for depth in range(1, len(source)) if (*source[:depth], "__init__") in sources)
    return next(packages, source if len(source) == 1 else None)


def _is_extension(file: PurePath, path: Path) -> bool:
    """Plain libraries end in .so too, and only their package knows which of them to load."""
    name, dot, suffix = file.name.partition(".")
    if not (name.isidentifier() and dot + suffix in EXTENSION_SUFFIXES):
        return False
    if not (path.is_file() and path.stat().st_size):
        return not name.startswith("lib")
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(f"PyInit_{name}\0".encode()) >= 0
