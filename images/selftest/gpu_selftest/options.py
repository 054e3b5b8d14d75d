"""What the user asked for."""

from __future__ import annotations

from dataclasses import dataclass, field


class UsageError(Exception):
    """The arguments or the launcher's variables make no sense."""


@dataclass(frozen=True)
class Options:
    cpu: bool
    deadline: float
    checks: list[str]
    expect_nccl: str | None
    min_busbw: float | None
    efa: bool
    imports: list[str]
    commands: list[str]
    packages: list[str] = field(default_factory=list)
    skip_imports: list[str] = field(default_factory=list)
    keep_network: bool = False
