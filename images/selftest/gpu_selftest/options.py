"""What the user asked for."""

from __future__ import annotations

from dataclasses import dataclass, field

NETWORK_NAMES = {"efa": "EFA", "infiniband": "InfiniBand", "roce": "RoCE"}


class UsageError(Exception):
    """The arguments or the launcher's variables make no sense."""


@dataclass(frozen=True)
class Options:
    cpu: bool
    deadline: float
    checks: list[str]
    expect_nccl: str | None
    min_busbw: float | None
    # This is a key of NETWORK_NAMES.
    network: str | None
    imports: list[str]
    commands: list[str]
    packages: list[str] = field(default_factory=list)
    skip_imports: list[str] = field(default_factory=list)
    keep_network: bool = False
    adapters: int | None = None
