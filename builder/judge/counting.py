"""Whether a run counts at a place, as a pass or as a failure."""

from builder.evidence.record import Evidence
from builder.judge.history import level_rank
from builder.rules.hardware import is_same_model
from builder.rules.policy import Place, Policy
from builder.rules.spellings import LEVELS
from builder.rules.tables import Tables
from builder.rules.versions import is_within, same_driver


def ran_on(run: Evidence, place: Place, tables: Tables) -> bool:
    """Whether the GPUs and drivers that the run observed are those of the place."""
    ranks = run.result.ranks if run.result and not run.on_cpu else ()
    matches = (
        rank.gpu is not None
        and is_within(rank.driver or "", place.driver)
        and is_same_model(place.gpu, rank.gpu.name, rank.gpu.capability, tables)
        for rank in ranks
    )
    # A pass on mixed nodes shows too little of any one kind; a failure there implicates each.
    return bool(ranks) and (all if run.passed else any)(matches)


def counts_against(failure: Evidence, place: Place, tables: Tables) -> bool:
    return (ran_on(failure, place, tables) or _was_sent_to(failure, place)) and _launcher_counts(failure, place)


def why_short(run: Evidence, place: Place, policy: Policy) -> str | None:
    """Why a pass on the place's hardware does not count there, or None if it does."""
    assert run.result
    if not _launcher_counts(run, place):
        return f"it ran under {run.launcher}, and the pool uses {place.launcher}"
    if level_rank(run) < LEVELS.index(place.level):
        return f"its level is {run.result.level}, and the pool requires {place.level}"
    if place.needs_efa and not run.required_efa:
        return "it did not check that traffic used EFA"
    if place.min_bandwidth and (measured := run.result.collectives_data("busbw_gb_per_s") or 0) < place.min_bandwidth:
        return f"it measured {measured} GB/s, and the pool requires {place.min_bandwidth}"
    return why_outdated(run, policy)


def why_outdated(run: Evidence, policy: Policy) -> str | None:
    """Why a pass no longer counts anywhere, or None if it still may."""
    assert run.result
    if run.result.suite_version < policy.min_suite:
        return f"it used suite {run.result.suite_version}, and the minimum is {policy.min_suite}"
    if not set(policy.user_checks) <= set(run.user_checks):
        return "it lacks imports or commands that are now under [selftest]"
    return None


def _launcher_counts(run: Evidence, place: Place) -> bool:
    return run.launcher == place.launcher or (run.launcher == "docker" and place.accepts_docker)


def _was_sent_to(failure: Evidence, place: Place) -> bool:
    """A failure that never saw a GPU belongs to the pool and the driver that it was sent to."""
    if failure.hardware or failure.on_cpu or failure.aimed_at_pool != place.pool:
        return False
    drivers = failure.drivers or {failure.aimed_at_driver or place.driver}
    return any(same_driver(driver, place.driver, exact=True) for driver in drivers)
