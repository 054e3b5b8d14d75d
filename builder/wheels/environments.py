"""The two sets of wheels that a lock's pins give: what an image has installed, and what builds a source package."""

from collections.abc import Iterable
from dataclasses import dataclass

from builder.hashing import fingerprint
from builder.wheels.lockfile import Binaries, Lock, LockedMember, LockedSource, LockedWheel, nccl_among


@dataclass(frozen=True)
class Installed:
    """The wheels of one virtual environment, whether they were downloaded or built."""

    wheels: tuple[LockedWheel, ...]

    @classmethod
    def of(cls, wheels: Iterable[LockedWheel]) -> "Installed":
        """Of two wheels with one name, the later stays."""
        by_name = {wheel.name: wheel for wheel in wheels}
        return cls(tuple(by_name[name] for name in sorted(by_name)))

    @property
    def hash(self) -> str:
        return fingerprint([wheel.sha256 for wheel in self.wheels])

    @property
    def torch(self) -> LockedWheel:
        return next(wheel for wheel in self.wheels if wheel.name == "torch")

    @property
    def nccl(self) -> LockedWheel | None:
        return nccl_among(self.wheels)


@dataclass(frozen=True)
class BuildEnvironment:
    """One source package's tools, with the cell's own torch if the package builds against it."""

    installed: Installed
    binaries: Binaries | None = None

    @classmethod
    def of(cls, lock: Lock, source: LockedSource | LockedMember) -> "BuildEnvironment":
        if source.without_torch:
            return cls(Installed.of(source.tools))
        return cls(Installed.of([*(wheel for wheel in lock.wheels if wheel.for_torch), *source.tools]), lock.binaries)
