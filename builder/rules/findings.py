"""Findings, and the catalogue of rules that `plan`, `audit`, `test` and `explain` share."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from builder import toml
from builder.documents import Record, SparseRecord

Severity = Literal["error", "warning", "info"]
Owner = Literal["image", "job", "node", "code"]

_CATALOGUE = Path(__file__).parent / "data" / "catalogue"


class Rule(Record):
    summary: str
    owner: Owner
    fix: str


class Finding(SparseRecord):
    OMITTED_WHEN_EMPTY = ("package",)

    rule: str
    severity: Severity
    owner: Owner
    message: str
    fix: str
    # This is the installed Python package that the finding is about, by its normalised name.
    package: str | None = None

    def about(self, package: str | None) -> "Finding":
        return self.model_copy(update={"package": package})


@cache
def catalogue() -> dict[str, Rule]:
    return {
        name: Rule.model_validate(entry)
        for path in sorted(_CATALOGUE.glob("*.toml"))
        for name, entry in toml.loads(path.read_text("utf-8")).items()
    }


def finding(
    rule: str, message: str, *, severity: Severity = "error", fix: str = "", owner: Owner | None = None
) -> Finding:
    """What was seen, with the rule's own owner and fix unless the case has better ones."""
    entry = catalogue()[rule]
    return Finding(rule=rule, severity=severity, owner=owner or entry.owner, message=message, fix=fix or entry.fix)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: get_args(Severity).index(found.severity))


def errors_among(findings: Iterable[Finding]) -> list[Finding]:
    return [found for found in findings if found.severity == "error"]
