"""Apply waivers, to the audit's findings and to the verdicts of the tables. Nothing else does."""

from collections.abc import Iterable, Sequence
from datetime import date

from builder.rules.findings import Finding, worst_first
from builder.rules.policy import WaiverTerms


def is_waived(rule: str | None, waivers: Sequence[WaiverTerms], today: date) -> bool:
    """A verdict of the tables is about the whole image, so a waiver for one package does not lift it."""
    waiver = _longest(waivers, rule, package=None)
    return waiver is not None and today <= waiver.expires


def after_waivers(findings: Iterable[Finding], waivers: Sequence[WaiverTerms], today: date) -> list[Finding]:
    """A waived error or warning becomes a note. One whose waiver has expired stays as it is, and says so."""

    def apply(found: Finding) -> Finding:
        waiver = _longest(waivers, found.rule, found.package)
        if waiver is None or found.severity == "info":
            return found
        if today > waiver.expires:
            return found.model_copy(update={"message": f"{found.message} Its waiver expired on {waiver.expires}."})
        message = f"{found.message} Waived until {waiver.expires}: {waiver.reason}"
        return found.model_copy(update={"severity": "info", "message": message})

    return worst_first(map(apply, findings))


def _longest(waivers: Sequence[WaiverTerms], rule: str | None, package: str | None) -> WaiverTerms | None:
    covering = (waiver for waiver in waivers if waiver.rule == rule and waiver.package in (None, package))
    return max(covering, key=lambda waiver: waiver.expires, default=None)
