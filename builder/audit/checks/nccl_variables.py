"""Values with which NCCL does not start, or has no way to run a collective.

The rules are those of its graph/tuning.cc and plugin/net.cc.
"""

from collections.abc import Iterator, Mapping, Sequence

from builder.audit.checks.verbs import verbs_problem
from builder.audit.nccl import NcclSetting, nccl_settings, plugin_problem
from builder.audit.simulation import Simulation
from builder.rules.findings import Finding, finding
from builder.rules.versions import is_older

_ALGORITHMS = ("Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT")
_PROTOCOLS = ("LL", "LL128", "Simple")
# These are the algorithms that each collective has.
_COLLECTIVES = {
    "Broadcast": {"Ring"},
    "Reduce": {"Ring"},
    "AllGather": {"Ring", "PAT", "NVLS", "CollNetDirect"},
    "ReduceScatter": {"Ring", "PAT", "NVLS", "CollNetDirect"},
    "AllReduce": set(_ALGORITHMS) - {"PAT"},
}
# Earlier releases skip a word that they do not know, and fall back to a ring.
_STRICT_SINCE = "2.24"
# Google's nodes mount the plugins with these names themselves.
_NETWORKS_FROM_NODES = ("gib", "fastrak", "gpudirecttcpx")


def check_nccl_variables(job: Simulation) -> Iterator[Finding]:
    if job.libnccl is None:
        return
    settings = nccl_settings(job.inventory)
    if network := settings.get("NCCL_NET"):
        yield from _check_network(job, network, settings)
    if job.nccl_version and not is_older(job.nccl_version, _STRICT_SINCE):
        for name, words in (("NCCL_ALGO", _ALGORITHMS), ("NCCL_PROTO", _PROTOCOLS)):
            if setting := settings.get(name):
                yield from _check_choice(setting, words)


def _check_network(job: Simulation, network: NcclSetting, settings: Mapping[str, NcclSetting]) -> Iterator[Finding]:
    name = network.value.lower()
    if name == "socket" or (problem := plugin_problem(job)) is None:
        return
    if name.startswith(_NETWORKS_FROM_NODES):
        message = f"With {network}, NCCL starts only on a node that mounts that plugin."
        yield finding("bad-variable", message, severity="warning")
    elif name != "ib":
        message = f"With {network}, NCCL does not start. Its own networks are IB and Socket, and {problem}."
        yield finding("bad-variable", message, fix="Unset NCCL_NET, or install the plugin of that name.")
    elif (disabled := settings.get("NCCL_IB_DISABLE")) and disabled.value == "1":
        yield finding("bad-variable", f"With {network} and {disabled}, NCCL has no network and does not start.")
    elif problem := verbs_problem(job):
        message = f"With {network}, NCCL does not start, since {problem}."
        yield finding("bad-variable", message, fix="Unset NCCL_NET, or install libibverbs1 and ibverbs-providers.")


def _check_choice(setting: NcclSetting, words: Sequence[str]) -> Iterator[Finding]:
    try:
        enabled = _enabled(setting.value, words)
    except ValueError as error:
        yield finding("bad-variable", f"With {setting}, NCCL does not start: {error}.")
        return
    is_algorithm = words is _ALGORITHMS
    if stuck := [name for name, own in _COLLECTIVES.items() if not enabled[name] & (own if is_algorithm else {*words})]:
        message = f"{setting} leaves NCCL no way to run {', '.join(stuck)}."
        fix = f"Unset it, or choose for one collective only, as in {setting.name}=allreduce:{words[0]}."
        yield finding("bad-variable", message, fix=fix)


def _enabled(value: str, words: Sequence[str]) -> dict[str, set[str]]:
    """What each collective may use after a list such as `ring,tree;allreduce:^tree`."""
    enabled = {collective: set(words) for collective in _COLLECTIVES}
    for position, entry in enumerate(filter(None, value.split(";"))):
        prefix, _, listed = entry.rpartition(":")
        if position and not prefix:
            raise ValueError(f"'{entry}' does not name a collective, as every entry but the first must")
        named = {_spelled(word, words) for word in listed.removeprefix("^").split(",") if word}
        for collective in [_spelled(prefix, list(_COLLECTIVES))] if prefix else _COLLECTIVES:
            enabled[collective] = set(words) - named if listed.startswith("^") else named
    return enabled


def _spelled(word: str, words: Sequence[str]) -> str:
    if known := next((known for known in words if known.lower() == word.lower()), None):
        return known
    raise ValueError(f"'{word}' is none of {', '.join(words)}")
