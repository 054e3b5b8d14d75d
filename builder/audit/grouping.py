"""What several nodes of an audit share, gathered so that it is said once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from builder.audit.report import AuditedNode, AuditReport
from builder.audit.simulation import Load
from builder.rules.findings import Finding, worst_first


@dataclass
class SharedFindings:
    """The loads and findings that hold on exactly these nodes."""

    title: str
    loads: list[Load] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def grouped(report: AuditReport) -> list[SharedFindings]:
    """The groups that cover the most nodes come first."""
    # Guessed nodes differ only in their launcher, so one that adds no finding is not worth a line.
    places = [it for number, it in enumerate(report.findings) if report.findings[it] or not (it.is_guess and number)]
    holders: dict[Load | Finding, list[AuditedNode]] = defaultdict(list)
    for place in places:
        for load in report.loads[place]:
            # Each node's own driver has another version, which the title already gives.
            holders[replace(load, version=None) if load.origin == "node" and len(places) > 1 else load].append(place)
        for found in report.findings[place]:
            holders[found].append(place)
    groups: dict[tuple[AuditedNode, ...], SharedFindings] = {}
    for item, nodes in sorted(holders.items(), key=lambda pair: -len(pair[1])):
        group = groups.setdefault(tuple(nodes), SharedFindings("; ".join(_names(nodes, places))))
        if isinstance(item, Load):
            group.loads.append(item)
        else:
            group.findings = worst_first([*group.findings, item])
    everywhere = [SharedFindings("every node", findings=report.everywhere)] if report.everywhere else []
    return [*everywhere, *groups.values()]


def _names(nodes: Sequence[AuditedNode], audited: Sequence[AuditedNode]) -> Iterator[str]:
    """Several nodes go by their pools, and a pool's drivers are named only when some of them are left out."""
    if len(nodes) == 1 or not all(place.pool for place in nodes):
        yield from map(str, nodes)
        return
    for pool in dict.fromkeys(place.pool for place in nodes):
        drivers = [str(place.node.driver) for place in nodes if place.pool == pool]
        is_whole = len(drivers) == sum(place.pool == pool for place in audited)
        yield f"{pool}" if is_whole else f"{pool} (driver {', '.join(drivers)})"
