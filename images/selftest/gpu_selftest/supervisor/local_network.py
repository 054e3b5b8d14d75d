"""Keeps ranks that share one machine on its loopback interface, whatever the image says of its cluster's network."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from gpu_selftest.rank.assignment import Assignment

_INTERFACES = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
# These replace a value only where the image sets one.
_NEUTRAL = {"NCCL_NET": "Socket", "NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_OOB_NET_ENABLE": "0"}


def local_settings() -> dict[str, str]:
    """The variables for a run that is not on the cluster. They beat /etc/nccl.conf too."""
    configured = configured_settings()
    settings = _INTERFACES | {name: value for name, value in _NEUTRAL.items() if name in configured}
    if _lacks_its_plugin(configured):
        del settings["NCCL_NET"]
    return settings


def settings_set_aside() -> list[str]:
    configured = configured_settings()
    return [name for name, value in local_settings().items() if configured.get(name, value) != value]


def shared_gpu_settings(assignment: Assignment) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU only on one host. So each poses as a host, and sockets join them."""
    configured = configured_settings()
    return {
        "NCCL_HOSTID": f"rank{assignment.rank}",
        "NCCL_SOCKET_IFNAME": configured.get("NCCL_SOCKET_IFNAME", "lo"),
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
        **({} if _lacks_its_plugin(configured) else {"NCCL_NET": "Socket"}),
    }


def configured_settings() -> dict[str, str]:
    """What NCCL would read: the environment first, then the user's file, then the system's."""
    settings = dict(os.environ)
    for file in (os.environ.get("NCCL_CONF_FILE") or f"{os.environ.get('HOME')}/.nccl.conf", "/etc/nccl.conf"):
        if os.access(file, os.R_OK) and Path(file).is_file():
            for line in Path(file).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                settings.setdefault(name, value)
    return settings


def _lacks_its_plugin(configured: dict[str, str]) -> bool:
    """An image that demands a plugin and has none cannot work on any node, so that must still fail."""
    if configured.get("NCCL_NET", "Socket").lower() in ("socket", "ib"):
        return False
    names = configured.get("NCCL_NET_PLUGIN", "libnccl-net.so").split(",")
    return not any(_is_found(library) for name in names for library in (name, f"libnccl-net-{name}.so"))


def _is_found(library: str) -> bool:
    """With RTLD_NOLOAD the loader searches but runs nothing, and gives a reason only if there is no such file."""
    try:
        ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError as error:
        return library not in str(error)
    return True
