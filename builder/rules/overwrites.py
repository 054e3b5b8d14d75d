"""Whether it matters that two wheels write one file differently. Paths here are relative to site-packages."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Harm = Literal["native library", "module"]

_NATIVE_LIBRARY = re.compile(r"\.(so(\.\d[\w.]*)?|a)$")
# A careless `find_packages()` ships these beside the package itself.
_LEFTOVER = re.compile(r"tests?|testing|docs?|examples?|samples?|demos?|benchmarks?|build|setup|conftest|__init__")


@dataclass(frozen=True)
class Shipment:
    """The files of one wheel, under its canonical name."""

    name: str
    paths: Collection[str]

    @cached_property
    def own_modules(self) -> set[str]:
        """The top-level modules that it exists to provide: those named after it, and its largest package."""
        code = [path for path in self.paths if path.endswith((".py", ".so")) and top_module(path).isidentifier()]
        modules = {module for module in map(top_module, code) if self.is_named(module) or not is_leftover(module)}
        packages = Counter(top_module(path) for path in code if "/" in path and top_module(path) in modules)
        if not packages:
            return modules
        named = {module for module in modules if self.is_named(module) or module.lower() in self.name.split("-")}
        return named | {module for module, size in packages.items() if size == max(packages.values())}

    def is_named(self, module: str) -> bool:
        return re.sub(r"[_/]", "-", module.lower()) == self.name

    def names_in(self, folder: str) -> set[str]:
        inside = (path.removeprefix(f"{folder}/") for path in self.paths if path.startswith(f"{folder}/"))
        return {path.partition("/")[0] for path in inside} - {"__init__.py", "__pycache__", "py.typed"}


def harm_of(path: str, writers: Sequence[Shipment]) -> Harm | None:
    """What is lost when only one of the writers' files is kept, as far as the names of their files tell."""
    if _NATIVE_LIBRARY.search(path):
        return "native library"
    if is_module(path, writers) and any(top_module(path) in writer.own_modules for writer in writers):
        return "module"
    return None


def is_module(path: str, writers: Sequence[Shipment]) -> bool:
    """The __init__.py of a namespace such as google is none, since it only leads to each writer's own part."""
    folder, name = posixpath.split(path)
    if not name.endswith(".py") or not top_module(path).isidentifier():
        return False
    if name != "__init__.py" or any(writer.is_named(folder) for writer in writers):
        return True
    parts = [writer.names_in(folder) for writer in writers]
    return not all(part - set.intersection(*parts) for part in parts)


def top_module(path: str) -> str:
    top, slash, _ = path.partition("/")
    return top if slash else top.partition(".")[0]


def is_leftover(module: str) -> bool:
    return bool(_LEFTOVER.fullmatch(module))
