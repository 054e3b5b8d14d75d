"""Ask uv which wheels satisfy some requirements on the image's platform, and where they are."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w
from packaging import tags
from packaging.pylock import PackageWheel
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from builder import toml
from builder.errors import EnvironmentFault, InputError
from builder.matrix.recipe import Recipe
from builder.matrix.requests import PackageRequest
from builder.network import is_offline
from builder.rules.versions import numbers
from builder.wheels.indexes import Indexes, find_indexes

# The glibc 2.x releases that uv has a platform name for.
_UV_GLIBCS = (17, 28, *range(31, 41))
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_UNREACHABLE = re.compile(r"failed to (fetch|download)|request failed|could not be queried|network was disabled", re.I)


class NoSolution(InputError):
    pass


@dataclass(frozen=True)
class PythonTarget:
    python: str
    arch: str
    glibc: str

    @property
    def uv_name(self) -> str:
        glibc = max((minor for minor in _UV_GLIBCS if minor <= numbers(self.glibc)[1]), default=17)
        return f"{self._machine}-manylinux_2_{glibc}"

    @cached_property
    def best_first(self) -> Callable[[Iterable[tuple["Offer", Set[tags.Tag]]]], Iterator["Offer"]]:
        """Of some files with their tags, it gives those that install here, by the rule that pylock files follow."""
        names = (
            name
            for minor in range(numbers(self.glibc)[1], 4, -1)
            for name in (f"manylinux_2_{minor}", _OLD_TAGS.get(minor))
        )
        platforms = [f"{name}_{self._machine}" for name in (*names, "linux") if name]
        version, interpreter = numbers(self.python), "cp" + self.python.replace(".", "")
        ordered = [
            *tags.cpython_tags(version, [interpreter], platforms),
            *tags.compatible_tags(version, interpreter, platforms),
        ]
        return tags.create_compatible_tags_selector(ordered)

    @property
    def _machine(self) -> str:
        return "aarch64" if self.arch == "arm64" else "x86_64"


@dataclass(frozen=True)
class Offer:
    """A file as an index lists it. Not every index gives sizes and hashes."""

    file: str
    url: str = field(repr=False)
    size: int | None
    sha256: str | None

    def pinned_to(self, sha256: str) -> "Offer":
        return replace(self, sha256=sha256)


@dataclass(frozen=True)
class Resolved:
    name: str
    version: str
    # The best for the platform comes first.
    offers: tuple[Offer, ...]


@dataclass(frozen=True)
class Resolver:
    platform: PythonTarget
    indexes: Indexes
    # By name, the wheels that requirements give an address for.
    direct: Mapping[str, PackageRequest] = field(default_factory=dict)

    def resolve(
        self,
        requirements: Sequence[str],
        *,
        constraints: Iterable[str] = (),
        overrides: Iterable[str] = (),
        excludes: Iterable[str] = (),
        prefer: Mapping[str, str] | None = None,
        from_index: Mapping[str, str] | None = None,
        dependencies: bool = True,
    ) -> dict[str, Resolved]:
        """`prefer` holds versions to keep where possible; `from_index` ties packages to one index each."""
        lists = {"constraints": constraints, "overrides": overrides, "excludes": excludes}
        options = ["--only-binary", ":all:", *([] if dependencies else ["--no-deps"])]
        with self._solution(requirements, options, prefer or {}, from_index or {}, lists) as (packages, folder):
            return {package["name"]: self._resolved(package, folder) for package in packages}

    def find_sdist(self, requirements: Sequence[str], name: str, prefer: str | None = None) -> Offer:
        """Without dependencies uv needs no metadata, so it runs none of the package's code."""
        options = ["--no-binary", ":all:", "--no-deps"]
        with self._solution(requirements, options, {name: prefer} if prefer else {}, {}, {}) as (packages, folder):
            return _offer(packages[0]["sdist"], folder)

    @contextmanager
    def _solution(
        self,
        requirements: Sequence[str],
        options: list[str],
        prefer: Mapping[str, str],
        from_index: Mapping[str, str],
        lists: Mapping[str, Iterable[str]],
    ) -> Iterator[tuple[list[dict[str, Any]], Path]]:
        """The packages of a pylock.toml, and the folder that its paths are relative to."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "pyproject.toml").write_text(_project(requirements, from_index))
            (folder / "pylock.toml").write_text(_preferences(prefer))
            arguments = [str(folder / "pyproject.toml"), "--output-file", str(folder / "pylock.toml")]
            for option, lines in lists.items():
                if text := "\n".join(lines):
                    (folder / option).write_text(text)
                    arguments += [f"--{option}", str(folder / option)]
            self._compile([*arguments, *options])
            yield toml.loads((folder / "pylock.toml").read_text("utf-8")).get("packages", []), folder

    def _compile(self, arguments: list[str]) -> None:
        command = [
            *(find_uv_bin(), "pip", "compile", *arguments, "--format", "pylock.toml"),
            *("--python", sys.executable, "--python-version", self.platform.python),
            *("--python-platform", self.platform.uv_name, "--quiet", "--no-header", "--color", "never"),
            *(["--no-index"] if self.indexes.no_index else []),
            *(["--offline"] if is_offline() else []),
        ]
        environment = os.environ | self.indexes.uv_variables | {"UV_NO_WRAP": "1"}
        done = subprocess.run(command, cwd=self.indexes.project, env=environment, capture_output=True, text=True)
        if done.returncode:
            message = self.indexes.without_secrets(re.sub(r"^\W*(error: )?", "", done.stderr.strip()))
            if _UNREACHABLE.search(message):
                raise EnvironmentFault(f"A package index cannot be read. uv says: {message}")
            raise NoSolution(message)

    def _resolved(self, package: dict[str, Any], folder: Path) -> Resolved:
        entries = package.get("wheels") or [entry for entry in [package.get("archive")] if entry]
        wheels = (offer for entry in entries if (offer := _offer(entry, folder)).file.endswith(".whl"))
        offers = tuple(self.platform.best_first((offer, parse_wheel_filename(offer.file)[3]) for offer in wheels))
        if not offers:
            raise NoSolution(
                f"{package['name']} has no wheel for Python {self.platform.python} on {self.platform.uv_name}."
            )
        return Resolved(package["name"], str(parse_wheel_filename(offers[0].file)[1]), offers)


def resolver_for(recipe: Recipe, glibc: str) -> Resolver:
    indexes = find_indexes(recipe.folder, recipe.torch_index, options=recipe.requests.index_options)
    return Resolver(PythonTarget(recipe.python, recipe.arch, glibc), indexes, recipe.requests.direct_wheels)


def _offer(entry: dict[str, Any], folder: Path) -> Offer:
    # `Pylock.from_dict` would refuse an entry with no hash, which uv writes for a folder and for some indexes.
    file = PackageWheel(name=entry.get("name"), url=entry.get("url"), path=entry.get("path"), hashes={})
    url = file.url or (folder / str(file.path)).resolve().as_uri()
    return Offer(file.filename, url, entry.get("size"), entry.get("hashes", {}).get("sha256"))


def _project(requirements: Sequence[str], from_index: Mapping[str, str]) -> str:
    names = {url: f"pinned-{number}" for number, url in enumerate(set(from_index.values()))}
    settings = {
        "index": [{"name": name, "url": url, "explicit": True} for url, name in names.items()],
        "sources": {package: {"index": names[url]} for package, url in from_index.items()},
    }
    project = {"name": "this-cell", "version": "0", "dependencies": list(requirements)}
    return tomli_w.dumps({"project": project, "tool": {"uv": settings}})


def _preferences(versions: Mapping[str, str]) -> str:
    packages = [{"name": name, "version": version} for name, version in versions.items()]
    return tomli_w.dumps({"lock-version": "1.0", "created-by": "build-images", "packages": packages})
