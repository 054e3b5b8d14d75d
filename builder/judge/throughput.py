"""How fast an image trains, beside the image that a tag names now."""

from dataclasses import dataclass

from builder.evidence.result import Throughput
from builder.judge.history import History
from builder.rules.hardware import Gpu
from builder.rules.policy import Policy

# Healthy runs on one GPU differ by about a fiftieth, so a tenth is no noise.
_WORTH_A_WARNING = 0.1


@dataclass(frozen=True)
class Slowdown:
    before: Throughput
    after: Throughput

    @property
    def fraction(self) -> float:
        return (self.before.tokens_per_second - self.after.tokens_per_second) / self.before.tokens_per_second

    @property
    def is_worth_a_warning(self) -> bool:
        return self.fraction >= _WORTH_A_WARNING

    def holds_tag(self, policy: Policy) -> bool:
        return policy.max_slowdown is not None and self.fraction > policy.max_slowdown

    def __str__(self) -> str:
        figures = f"{self.after.tokens_per_second:,.0f} tokens a second against {self.before.tokens_per_second:,.0f}"
        return f"{self.fraction:.0%} slower on {self.after.gpu}: {figures}"


def describe_throughput(figure: Throughput) -> str:
    return f"{figure.tokens_per_second:,.0f} tokens a second on each {figure.gpu}"


def throughputs(history: History) -> list[Throughput]:
    """The figure of the newest counting pass, for each GPU model and workload."""
    newest: dict[tuple[str, str], Throughput] = {}
    for run in history.passes:
        assert run.result
        if (figure := run.result.throughput) and figure.tokens_per_second > 0:
            newest.setdefault((figure.gpu, figure.workload), figure)
    return list(newest.values())


def slowdowns(present: History, new: History, only_on: Gpu | None, policy: Policy) -> list[Slowdown]:
    """The comparisons that can be made, worst first."""
    sites = {site for of_a_run in new.sites.values() for site in of_a_run}
    models = {site.model for site in sites if site.vouches_for(only_on, "", policy.tables)}
    pairs = [
        Slowdown(before, after)
        for before in throughputs(present)
        for after in throughputs(new)
        if (before.gpu, before.workload) == (after.gpu, after.workload) and after.gpu in models
    ]
    return sorted(pairs, key=lambda pair: -pair.fraction)
