"""Which builds hold each version of each package, for the page's search."""

from collections import defaultdict
from dataclasses import dataclass

from builder.report.model import PublishedBuild, Report


@dataclass(frozen=True)
class PackageRow:
    name: str
    # This is where it comes from, such as `pypi` or `deb/debian`.
    kind: str
    version: str
    live: int
    others: int
    # Bit N of this hexadecimal number is set if build N holds it. Lists of builds would make the page megabytes longer.
    holders: str


def numbered_builds(report: Report) -> list[tuple[str, PublishedBuild]]:
    """Each build comes with its cell's name, in the order of the bits."""
    return [(cell.name, build) for cell in report.all_cells for build in cell.builds]


def package_rows(report: Report) -> list[PackageRow]:
    holders: dict[tuple[str, str], int] = defaultdict(int)
    live = 0
    for number, (_, build) in enumerate(numbered_builds(report)):
        live |= (build.state == "live") << number
        for package in (build.packages or {}).items():
            holders[package] |= 1 << number
    rows = []
    for (name, version), bits in holders.items():
        kind, _, short_name = name.rpartition("/")
        rows.append(
            PackageRow(short_name, kind, version, (bits & live).bit_count(), (bits & ~live).bit_count(), f"{bits:x}")
        )
    # The sort is stable, so among equals the version of the newest build stays first.
    return sorted(rows, key=lambda row: (row.name.lower(), row.kind, -row.live))
