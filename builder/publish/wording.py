"""How `verify` and the report write a time and a digest."""

from datetime import datetime, timezone

from builder.oci.manifest import hex_of


def when(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M}"


def short_digest(digest: str | None) -> str:
    """These are the letters that the build tag has."""
    return hex_of(str(digest))[:12]
