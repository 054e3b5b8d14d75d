"""The test that would clear a failure, or validate a target."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from builder.judge.history import History, OpenFailure
from builder.rules.policy import Place
from builder.rules.spellings import LOCAL_LAUNCHERS, NETWORK_NAMES, Launcher
from builder.rules.tables import Tables

# These are the options of one `build-images test`.
Options = tuple[str, ...]


@dataclass(frozen=True)
class Remedy:
    """The failures that one command clears, and what its run must have."""

    runs: tuple[str, ...]
    needs: str
    command: str


def command_for(name: str, options: Options) -> str:
    return shlex.join(["build-images", "test", name, *options])


def tests_elsewhere(
    place: Place, failures: Sequence[OpenFailure], places: Sequence[Place], tables: Tables
) -> list[Options]:
    """What clears those of a place's failures that were harder than any test on its own nodes can be."""
    harder = {(it.site, it.effort): it for it in failures if not _can_repeat(place, it)}
    return list(dict.fromkeys(_clearing(failure, places, tables) for failure in harder.values()))


def tests_for(place: Place, failures: Sequence[OpenFailure]) -> tuple[Options, ...]:
    """What the place's own nodes must pass. It takes one test for each launcher that failed there."""
    failures = [failure for failure in failures if _can_repeat(place, failure)]
    launchers = dict.fromkeys(failure.site.launcher for failure in failures)
    tests = [_at(place, launcher, [it for it in failures if it.site.launcher == launcher]) for launcher in launchers]
    # An engine tests one node, so it cannot validate a pool that needs two.
    if place.least_nodes > 1 and place.launcher not in launchers:
        return (*tests, _at(place, place.launcher, ()))
    return tuple(tests) or (_at(place, place.test_launcher, ()),)


def remedies(name: str, history: History, places: Sequence[Place], tables: Tables) -> list[Remedy]:
    alike: dict[object, list[OpenFailure]] = {}
    for failure in history.open_failures:
        alike.setdefault((failure.site, failure.effort, failure.run.aimed_at_pool), []).append(failure)
    by_advice: dict[tuple[str, str], list[str]] = {}
    for failures in alike.values():
        advice = _needs(failures[0]), command_for(name, _clearing(failures[0], places, tables))
        by_advice.setdefault(advice, []).extend(failure.run.id for failure in failures)
    return [Remedy(tuple(runs), *advice) for advice, runs in by_advice.items()]


def _clearing(failure: OpenFailure, places: Sequence[Place], tables: Tables) -> Options:
    site, effort = failure.site, failure.effort
    cpu = ("--cpu",) if site.on_cpu else ()
    fitting = [place for place in places if site.on_cpu or site.implicates(place.gpu, place.driver, tables)]
    fitting = [place for place in fitting if _can_repeat(place, failure)]
    # An engine needs no pool: the user runs it on a machine like the one that failed.
    if site.launcher in LOCAL_LAUNCHERS and (site.on_cpu or not any(it.accepts(site.launcher) for it in fitting)):
        return (*cpu, "--engine", "sandbox") if site.launcher == "sandbox" else cpu
    if fitting:
        best = max(fitting, key=lambda it: (it.accepts(site.launcher), it.pool == failure.run.aimed_at_pool))
        return (*_at(best, site.launcher, [failure]), *cpu)
    # No pool has such nodes today, so the user must add one.
    driver = ("--driver", site.driver) if site.driver else ()
    return ("--pool", "POOL", *driver, "--launcher", site.launcher, "--nodes", str(effort.nodes), *cpu)


def _can_repeat(place: Place, failure: OpenFailure) -> bool:
    """A scheduler can add nodes until it has enough GPUs, and an engine cannot."""
    has_the_gpus = failure.site.launcher not in LOCAL_LAUNCHERS or place.gpus >= failure.effort.gpus
    return has_the_gpus and failure.effort.network in (None, place.nodes[0].network)


def _at(place: Place, launcher: Launcher, failures: Sequence[OpenFailure]) -> Options:
    options = ["--pool", place.pool, "--driver", place.driver]
    if launcher != place.test_launcher:
        options += ["--launcher", launcher]
    nodes = max((max(it.effort.nodes, ceil(it.effort.gpus / place.gpus)) for it in failures), default=1)
    if launcher not in LOCAL_LAUNCHERS and nodes > place.least_nodes:
        options += ["--nodes", str(nodes)]
    return tuple(options)


def _needs(failure: OpenFailure) -> str:
    site, effort = failure.site, failure.effort
    model = f" ({site.gpu.name or site.gpu})" if site.gpu else ""
    gpus = f"{effort.gpus} GPU{'s' * (effort.gpus != 1)}{model}"
    parts = [
        "on the CPU"
        if site.on_cpu
        else f"on {gpus}"
        if effort.is_counted
        else f"on a whole machine of at least {gpus}",
        f"over {effort.nodes} nodes" if effort.nodes > 1 else "",
        f"with {NETWORK_NAMES[effort.network]}" if effort.network else "",
        f"with driver {site.driver}" if site.driver else "",
        f"under {site.launcher}",
    ]
    return " ".join(filter(None, parts))
