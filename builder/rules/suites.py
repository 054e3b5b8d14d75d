"""The checks that a run must pass, for each version of the self-test's suite.

A run is held to the row of the suite that made it, so a check that is added later does not turn published passes into
failures. To require a new check, raise `gpu_selftest.SUITE_VERSION` and add a row. Never change a released row.
"""

from dataclasses import dataclass

from builder.rules.spellings import Level

# A pass from an older suite is outdated. It is still no failure, but it earns nothing.
MINIMUM_SUITE_VERSION = 1


@dataclass(frozen=True)
class RequiredChecks:
    on_cpu: tuple[str, ...]
    on_gpus: tuple[str, ...]
    # One GPU shards nothing, so a run on one must also pass these with two ranks on the CPU.
    needing_peers: tuple[str, ...]
    # Whether two ranks that shared the GPU stand in for those on the CPU.
    accepts_shared_gpu: bool = False
    # An image may switch these off on purpose. The run must then say so, with the status not-applicable.
    may_be_off: tuple[str, ...] = ()


SUITES = {
    1: RequiredChecks(
        on_cpu=("devices", "collectives", "fsdp", "sampler", "eval", "compile"),
        on_gpus=("driver", "devices", "collectives", "fsdp", "sampler", "eval", "compile"),
        needing_peers=("collectives", "fsdp", "sampler", "eval"),
    ),
    2: RequiredChecks(
        on_cpu=("devices", "collectives", "fsdp", "sampler", "eval", "compile", "libraries"),
        on_gpus=("driver", "devices", "collectives", "fsdp", "sampler", "eval", "compile", "libraries"),
        needing_peers=("collectives", "fsdp", "sampler", "eval"),
        accepts_shared_gpu=True,
        may_be_off=("compile",),
    ),
}


def suite_of(version: int) -> RequiredChecks:
    """A suite without a row takes the nearest earlier one, or else the first."""
    return SUITES[max((known for known in SUITES if known <= version), default=min(SUITES))]


def required_checks(suite_version: int, level: Level, shares_gpu: bool = False) -> list[tuple[str, str]]:
    """The device and the name of each."""
    suite = suite_of(suite_version)
    needing_peers = () if shares_gpu and suite.accepts_shared_gpu else suite.needing_peers
    on_gpus = () if level == "cpu" else suite.on_gpus
    on_cpu = {"cpu": suite.on_cpu, "gpu": needing_peers}.get(level, ())
    return [*(("cuda", name) for name in on_gpus), *(("cpu", name) for name in on_cpu)]
