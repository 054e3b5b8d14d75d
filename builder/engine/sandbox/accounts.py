"""Who a sandbox runs as. It has one user, which is the caller under another number."""

from dataclasses import dataclass

from builder.engine.protocol import StartRefused
from builder.engine.sandbox.root import Root


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    home: str


def find_account(root: Root, text: str | None) -> Account:
    """`text` is USER[:GROUP], by name or number, and is looked up in the image as Docker does it."""
    user, _, group = (text or "").partition(":")
    user = user or "0"
    row = _row(root, "/etc/passwd", user, fields=6)
    if row is None and not user.isdecimal():
        raise _unknown("user", user)
    uid, gid, home = (int(row[2]), row[3], row[5]) if row else (int(user), "0", "/")
    if group and not group.isdecimal():
        if (row := _row(root, "/etc/group", group, fields=3)) is None:
            raise _unknown("group", group)
        group = row[2]
    return Account(uid, int(group or (gid if gid.isdecimal() else 0)), home or "/")


def _row(root: Root, table: str, name_or_number: str, fields: int) -> list[str] | None:
    rows = (row for line in root.lines(table) if len(row := line.split(":")) >= fields and row[2].isdecimal())
    return next((row for row in rows if name_or_number in (row[0], row[2])), None)


def _unknown(kind: str, name: str) -> StartRefused:
    reason = f"unable to find {kind} {name} in the image"
    return StartRefused(f"The sandbox did not start: {reason}.", reason)
