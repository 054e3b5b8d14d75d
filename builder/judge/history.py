"""Which of an image's runs still count, once the others are taken into account."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from builder.evidence.record import Evidence
from builder.judge.order import RunSet, Timeline, positions_in, run_set
from builder.judge.sites import Effort, Site, effort_of, sites_of
from builder.rules.policy import Policy
from builder.rules.spellings import LEVELS


@dataclass(frozen=True)
class OpenFailure:
    """A failure at one of its sites, where no pass has cleared it."""

    run: Evidence
    site: Site
    effort: Effort


@dataclass(frozen=True)
class History:
    # These are the passes that count, and the failures that are not cleared, each newest first.
    passes: tuple[Evidence, ...]
    failures: tuple[Evidence, ...]
    open_failures: tuple[OpenFailure, ...] = ()
    # These passes are contradicted by no failure and yet count for nothing, each for the reason beside it.
    refused: tuple[tuple[Evidence, str], ...] = ()
    # These are the sites of each run, by its id.
    sites: Mapping[str, frozenset[Site]] = field(default_factory=dict)

    def only_site(self, run: Evidence) -> Site | None:
        """A pass on mixed nodes shows too little of any one kind, so it has none."""
        first, *others = self.sites[run.id]
        return None if others else first


@dataclass(frozen=True)
class _Kind:
    """Runs of one kind are alike to every rule but that of order, so a long history has only a few to compare."""

    sites: frozenset[Site]
    effort: Effort
    was_sent_to_a_pool: bool


def history_of(timeline: Timeline, policy: Policy, *, exact_drivers: bool, void_before: int = 0) -> History:
    """A pass that was attached before the sequence `void_before` is void, since an attachment was lost by then."""
    runs, checks = timeline.runs, frozenset(policy.user_checks)
    gpus_of_pools = {place.pool: place.gpu for place in policy.places_by_branch}
    kinds = [
        _Kind(sites_of(run, exact_drivers, gpus_of_pools), effort_of(run, checks), run.aimed_at_pool is not None)
        for run in runs
    ]
    by_kind = defaultdict(list)
    for position, run in enumerate(runs):
        if run.passed and not timeline.is_from_the_future(run):
            by_kind[kinds[position]].append(position)
    passes = {kind: run_set(positions) for kind, positions in by_kind.items()}

    @cache
    def sharing(site: Site) -> RunSet:
        return sum(them for kind, them in passes.items() if any(site.includes(it, policy.tables) for it in kind.sites))

    @cache
    def clearing(site: Site, failed: _Kind) -> RunSet:
        return sharing(site) & sum(them for kind, them in passes.items() if _would_clear(kind, failed, site))

    contradicted, still_open = 0, []
    for position in reversed(range(len(runs))):
        if not runs[position].passed:
            kind, later = kinds[position], timeline.later_than(position)
            for site in sorted(kind.sites, key=repr):
                contradicted |= sharing(site) & ~later
                if not clearing(site, kind) & later:
                    still_open.append(OpenFailure(runs[position], site, kind.effort))

    void = set(positions_in(contradicted))
    left = [run for position, run in enumerate(runs) if run.passed and position not in void][::-1]
    reasons = [(run, _why_refused(run, timeline, policy, void_before)) for run in left]
    return History(
        passes=tuple(run for run, reason in reasons if reason is None),
        failures=tuple({failure.run.id: failure.run for failure in still_open}.values()),
        open_failures=tuple(still_open),
        refused=tuple((run, reason) for run, reason in reasons if reason),
        sites={run.id: kind.sites for run, kind in zip(runs, kinds, strict=True)},
    )


def level_rank(run: Evidence) -> int:
    """Ranks that share a GPU are one GPU, whatever level the run claims."""
    assert run.result
    claimed = LEVELS.index(run.result.level)
    return claimed if run.gpus > 1 else min(claimed, LEVELS.index("gpu"))


def _would_clear(passed: _Kind, failed: _Kind, site: Site) -> bool:
    """A doubt about the place is enough to void a pass, but not to clear a failure."""
    if site.is_nowhere and not site.on_cpu and passed.was_sent_to_a_pool:
        return False
    # A failure that saw no GPU may have met any mix of them, so a pass on a mix repeats it too.
    repeats_it = len(passed.sites) == 1 or passed.sites == failed.sites or site.is_nowhere
    return repeats_it and passed.effort.is_as_hard_as(failed.effort)


def _why_refused(run: Evidence, timeline: Timeline, policy: Policy, void_before: int) -> str | None:
    assert run.result
    if timeline.is_from_the_future(run):
        return f"from the future: it is dated {run.finished:%Y-%m-%d %H:%M} UTC, so a clock is wrong"
    if timeline.sequence_of(run) < void_before:
        return "void: an attachment of this image is lost, and may have held a failure"
    if run.result.suite_version < policy.min_suite:
        return f"outdated: it used suite {run.result.suite_version}, and the minimum is {policy.min_suite}"
    if not set(policy.user_checks) <= set(run.user_checks):
        return "outdated: it lacks imports or commands that are now under [selftest]"
    return None
