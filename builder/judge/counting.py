"""Whether a pass on a place's hardware is all that the place asks for."""

from builder.evidence.record import Evidence
from builder.judge.history import level_rank
from builder.rules.policy import Place
from builder.rules.spellings import LEVELS, NETWORK_NAMES


def why_short(run: Evidence, place: Place) -> str | None:
    """Why the pass does not count there, or None if it does."""
    assert run.result
    if not place.accepts(run.launcher):
        remedy = " and does not set accept_sandbox" if run.launcher == "sandbox" else ""
        return f"it ran under {run.launcher}, and the pool uses {place.launcher}{remedy}"
    if level_rank(run) < LEVELS.index(place.level):
        return f"its level is {LEVELS[level_rank(run)]}, and the pool requires {place.level}"
    if place.needed_network and run.required_network != place.needed_network:
        return f"it did not check that traffic used {NETWORK_NAMES[place.needed_network]}"
    if place.min_bandwidth and (measured := run.result.bus_bandwidth or 0) < place.min_bandwidth:
        return f"it measured {measured} GB/s, and the pool requires {place.min_bandwidth}"
    return None


def fills_its_nodes(run: Evidence, place: Place) -> bool:
    return run.gpus >= place.gpus * run.nodes


def describe_pass(run: Evidence, place: Place) -> str:
    """The run, with whatever it had less of than the pool."""
    text = run.describe()
    if run.launcher != place.launcher:
        text += ", which the pool accepts in place of its own launcher"
    if not fills_its_nodes(run, place):
        text += f"; it used {run.gpus // run.nodes} of the {place.gpus} GPUs in each of the pool's nodes"
    return text
