"""A cell's throughput over its releases, as the points of a chart."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from builder.report.model import CellReport

# The axis spans at least this fraction of the best figure, so that the noise between healthy runs looks flat.
_LEAST_SPAN = 0.2


@dataclass(frozen=True)
class Point:
    digest: str
    # This is None for the candidate.
    published: datetime | None
    state: str
    value: float


@dataclass(frozen=True)
class Trend:
    gpu: str
    workload: str
    # The oldest comes first, and there are at least two.
    points: list[Point]

    @property
    def high(self) -> float:
        return max(point.value for point in self.points)

    @property
    def low(self) -> float:
        return min(self.high * (1 - _LEAST_SPAN), *(point.value for point in self.points))

    @property
    def positions(self) -> list[tuple[float, float]]:
        """Each is a pair of fractions, from the left and from the top."""
        last, high, span = len(self.points) - 1, self.high, self.high - self.low
        return [(number / last, (high - point.value) / span) for number, point in enumerate(self.points)]


def trends(cell: CellReport) -> list[Trend]:
    """Figures can be compared only on one GPU model and workload, so each of those has a line."""
    lines = defaultdict(list)
    for build in reversed(cell.builds):
        for it in build.throughput:
            lines[it.gpu, it.workload].append(Point(build.digest, build.published, build.state, it.tokens_per_second))
    if cell.role == "waiting" and cell.build is None:
        for it in cell.throughput:
            lines[it.gpu, it.workload].append(Point(str(cell.digest), None, "waiting", it.tokens_per_second))
    return [Trend(*key, points) for key, points in sorted(lines.items()) if len(points) > 1]
