"""An import hook that gives each module of an earlier release the names that it had then."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from builder.released.names import MOVED

_OLD_MODULES = {old.partition(":")[0] for old in MOVED}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _current(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(module), name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    """It looks a name up only when a program asks for it, so an old name costs no import and makes no cycle."""

    def exec_module(self, module: ModuleType) -> None:
        # A module that is gone altogether has no file to run.
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = self._moved
        for old, new in MOVED.items():
            home, _, name = old.partition(":")
            if home == self.name and "." in name:
                owner, member = name.split(".")
                setattr(getattr(module, owner), member, _Member(new))

    def _moved(self, name: str) -> Any:
        if new := MOVED.get(f"{self.name}:{name}"):
            return _current(new)
        if self.name in MOVED and not name.startswith("__"):
            return _current(f"{MOVED[self.name]}:{name}")
        raise AttributeError(f"module '{self.name}' has no attribute '{name}'")


class _Member:
    """Stands in a class for a method or property that is now defined elsewhere."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __get__(self, instance: object, owner: type) -> Any:
        return _current(self._place).__get__(instance, owner)
