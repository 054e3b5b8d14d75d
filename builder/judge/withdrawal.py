"""A team's word that an image is not to be used, whatever it has passed."""

from collections.abc import Collection, Iterable
from datetime import timezone

from pydantic import AwareDatetime

from builder.documents import Record


class Withdrawal(Record):
    # An undoing names this, so it cannot lift a withdrawal that its author never saw.
    id: str
    reason: str
    at: AwareDatetime

    def describe(self) -> str:
        """Every command uses these words."""
        return f"withdrawn on {self.at.astimezone(timezone.utc):%Y-%m-%d}: {self.reason}"


def in_force(withdrawals: Iterable[Withdrawal], undone: Collection[str]) -> list[Withdrawal]:
    """Those that nobody has undone, the newest first. No pass and no later publication ends one."""
    left = {withdrawal.id: withdrawal for withdrawal in withdrawals if withdrawal.id not in undone}
    return sorted(left.values(), key=lambda withdrawal: (withdrawal.at, withdrawal.id), reverse=True)
