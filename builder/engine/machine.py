"""What this machine can run."""

import platform

from builder.rules.spellings import Arch


def machine_arch() -> Arch:
    return "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"
