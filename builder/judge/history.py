"""Which of an image's runs still count, once later runs are taken into account."""

from collections.abc import Iterable
from dataclasses import dataclass

from builder.evidence.record import Evidence
from builder.rules.spellings import LEVELS
from builder.rules.versions import numbers, same_driver


@dataclass(frozen=True)
class History:
    # These are the passes that no later run contradicted, and the failures that none cleared, each newest first.
    passes: tuple[Evidence, ...]
    failures: tuple[Evidence, ...]


def history_of(digest: str | None, evidence: Iterable[Evidence], *, exact_drivers: bool) -> History:
    """With cuda-compat, each driver version is a place of its own; without, each branch."""
    runs = list({run.id: run for run in evidence if run.digest == digest}.values())
    runs.sort(key=lambda run: run.finished, reverse=True)
    passes, failures = [run for run in runs if run.passed], [run for run in runs if not run.passed]
    pairs = [(bad, good) for bad in failures for good in passes if _may_share_a_place(bad, good, exact_drivers)]
    contradicted = [good for bad, good in pairs if bad.finished >= good.finished]
    replaced = [bad for bad, good in pairs if good.finished > bad.finished and _answers(good, bad)]
    return History(
        passes=tuple(run for run in passes if run not in contradicted),
        failures=tuple(run for run in failures if run not in replaced),
    )


def level_rank(run: Evidence) -> int:
    return LEVELS.index(run.result.level) if run.result else 0


def _answers(passed: Evidence, failure: Evidence) -> bool:
    """A doubt about the place is enough to void a pass, but not to clear a failure."""
    is_same_place = bool(failure.hardware) or failure.aimed_at_pool == passed.aimed_at_pool
    return is_same_place and _is_as_hard(passed, failure)


def _is_as_hard(passed: Evidence, failure: Evidence) -> bool:
    """An easier run proves nothing about what failed."""
    return (
        level_rank(passed) >= level_rank(failure)
        and passed.nodes >= min(failure.nodes, 2)
        and passed.required_efa >= failure.required_efa
        # Without a result, only the request says how many GPUs the failure had.
        and (failure.result is not None or failure.on_some_gpus or not passed.on_some_gpus)
    )


def _may_share_a_place(failure: Evidence, passed: Evidence, exact: bool) -> bool:
    def places(drivers: Iterable[str]) -> set[tuple[int, ...]]:
        return {numbers(driver)[: None if exact else 1] for driver in drivers}

    if (failure.launcher, failure.on_cpu) != (passed.launcher, passed.on_cpu):
        return False
    if not places(failure.drivers) <= places(passed.drivers):
        return False
    if failure.hardware:
        return {gpu for gpu, _ in failure.hardware} <= {gpu for gpu, _ in passed.hardware}
    # It never saw a GPU, so all that is known is where it was sent.
    aim = None if failure.drivers or failure.on_cpu else failure.aimed_at_driver
    on_that_driver = aim is None or any(same_driver(aim, driver, exact) for driver in passed.drivers)
    # One that was sent to no pool may have been on any pool's node.
    return failure.aimed_at_pool in (None, passed.aimed_at_pool) and on_that_driver
