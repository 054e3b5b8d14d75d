"""Apply waivers, to the audit's findings and to the verdicts of the tables. Nothing else does."""

from collections.abc import Iterable, Sequence
from datetime import date

from builder.rules.findings import Finding, worst_first
from builder.rules.policy import WaiverTerms


def is_waived(rule: str | None, waivers: Sequence[WaiverTerms], today: date) -> bool:
    return any(waiver.rule == rule and today <= waiver.expires for waiver in waivers)


def after_waivers(findings: Iterable[Finding], waivers: Sequence[WaiverTerms], today: date) -> list[Finding]:
    """A waived error becomes a note. An error whose waiver has expired stays one, and says so."""

    def apply(found: Finding) -> Finding:
        waiver = max((it for it in waivers if it.rule == found.rule), key=lambda it: it.expires, default=None)
        if waiver is None or found.severity != "error":
            return found
        if not is_waived(found.rule, waivers, today):
            return found.model_copy(update={"message": f"{found.message} Its waiver expired on {waiver.expires}."})
        message = f"{found.message} Waived until {waiver.expires}: {waiver.reason}"
        return found.model_copy(update={"severity": "info", "message": message})

    return worst_first(map(apply, findings))
