"""Keep earlier pins through a new resolution, so that only what must move does."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.version import Version

from builder.matrix.requests import PackageRequest
from builder.wheels.environments import BuildEnvironment
from builder.wheels.lockfile import Inputs, Lock, LockedMember, LockedSource, LockedWheel
from builder.wheels.uv import Problem, Solution
from builder.wheels.uv_process import NoSolution

Solve = Callable[[Problem], Solution]


@dataclass(frozen=True)
class Keep:
    """The pins that stay unless something forces a change: the lock's, except those of the packages to upgrade."""

    lock: Lock | None = None
    upgrade: Collection[str] = ()
    # Where the tools of this source package are resolved, the pins that stay are its tools' and torch's.
    tools_of: LockedSource | LockedMember | None = None
    # These are the project's own pins, which beat the lock's.
    pinned: Mapping[str, str] = field(default_factory=dict)

    @property
    def versions(self) -> dict[str, str]:
        sources = self.lock.sources if self.lock and not self.tools_of else ()
        # A build can add a local part to the version that the index lists.
        built = {pin.name: Version(pin.version).public for pin in sources if pin.name not in self.upgrade}
        return built | {wheel.name: wheel.version for wheel in self._wheels} | dict(self.pinned)

    def sha256_for(self, request: PackageRequest) -> str | None:
        """What lies at an address can change, so a request that has not changed keeps its file."""
        if not (self.lock and self.lock.inputs.has(request) and request.location):
            return None
        return next((wheel.sha256 for wheel in self._wheels if wheel.file == request.location.file), None)

    @property
    def _wheels(self) -> list[LockedWheel]:
        if self.lock is None:
            return []
        pinned = BuildEnvironment.of(self.lock, self.tools_of).installed if self.tools_of else self.lock
        return [wheel for wheel in pinned.wheels if wheel.name not in self.upgrade]


def nearest_sibling(inputs: Inputs, others: Mapping[str, Lock]) -> str | None:
    """The name of the cell whose pins a new cell starts from. Its packages count most, and then its platform."""

    def likeness(name: str) -> tuple[object, ...]:
        theirs = others[name].inputs
        same = (getattr(inputs, key) == getattr(theirs, key) for key in ("python", "torch", "cuda", "arch"))
        return len(inputs.lines & theirs.lines), -len(theirs.lines - inputs.lines), *same

    return max(sorted(others), key=likeness, default=None)


def solve_keeping(solve: Solve, problem: Problem) -> Solution:
    """Solve it, and move a preferred version only where holding it is a conflict.

    A preference alone does not do that. uv gives up on a preferred release when the first index that lists it has it
    only for another Python, though a later index has the wheel. A constraint makes it look at every index.
    """
    pins = problem.prefer
    solution, problem = _first_solution(solve, problem)
    moved = {name for name in pins.keys() & solution.keys() if Version(solution[name].version) != Version(pins[name])}
    # What is new or upgraded must not slide back to make room for an old pin.
    settled = _exactly({name: package.version for name, package in solution.items()}, solution.keys() - pins.keys())
    while moved:
        constraints = [*problem.constraints, *settled, *_exactly(pins, moved)]
        try:
            return solve(replace(problem, constraints=constraints, prefer=_without(problem.prefer, moved)))
        except NoSolution as error:
            moved -= error.words & moved or moved
    return solution


def _first_solution(solve: Solve, problem: Problem) -> tuple[Solution, Problem]:
    while True:
        try:
            return solve(problem), problem
        except NoSolution as error:
            if not error.words & problem.prefer.keys():
                raise
            problem = replace(problem, prefer=_without(problem.prefer, error.words))


def _exactly(versions: Mapping[str, str], names: Iterable[str]) -> list[str]:
    return [f"{name}=={versions[name]}" for name in sorted(names)]


def _without(versions: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    return {name: version for name, version in versions.items() if name not in names}
