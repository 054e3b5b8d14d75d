"""The judge's answer for one target."""

from collections.abc import Sequence
from typing import Literal

from builder.documents import Record
from builder.rules.verdict import Outcome

# Only `Inheritance` says "inherited", and it is never stored.
State = Literal["tested", "inherited", "untested", "failed", "blocked", "cannot-serve"]


class TargetStatus(Record):
    pool: str
    driver: str
    capability: str
    state: State
    reason: str
    # This is the verdict from files and tables alone.
    predicted: Outcome
    # This is the id of the run that makes the target tested.
    run: str | None = None
    # This command would supply the missing evidence.
    command: str | None = None

    @property
    def target(self) -> str:
        return f"{self.pool}@{self.driver}"

    def describe(self) -> str:
        return f"{self.target} {self.state}: {self.reason}" + (f". Run: {self.command}" if self.command else "")


def complete_pools(statuses: Sequence[TargetStatus]) -> list[str]:
    """The pools whose every target is tested."""
    pools = dict.fromkeys(status.pool for status in statuses)
    return [pool for pool in pools if all(status.state == "tested" for status in statuses if status.pool == pool)]


def why_not_validated(image: str, pool: str, statuses: Sequence[TargetStatus]) -> str | None:
    gaps = [status.describe() for status in statuses if status.pool == pool and status.state != "tested"]
    return not_validated(image, pool, gaps)


def not_validated(image: str, pool: str, gaps: Sequence[str]) -> str | None:
    return "\n  ".join([f"{image} is not validated for {pool}.", *gaps]) if gaps else None
