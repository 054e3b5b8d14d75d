"""Addresses and interfaces."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct

_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: str, port: int) -> socket.socket:
    """A listening socket. An empty address means every interface."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def reserve(address: str) -> socket.socket:
    """A socket that holds a free port and refuses callers, so that they try again until the real server is there."""
    held = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    held.bind((address, 0))
    return held


def own_address(connection: socket.socket) -> str:
    """The address at which the peer of a connection sees this machine."""
    address: str = connection.getsockname()[0]
    return address.removeprefix("::ffff:")


def interface_towards(address: str) -> str | None:
    """The interface that carries traffic to an address. None for IPv6, or for a secondary address."""
    if is_loopback(address):
        return "lo"
    if ":" in address:
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # Only looks up the route: nothing is sent.
        source = socket.inet_aton(own_address(probe))
        for _, name in socket.if_nameindex():
            try:
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            except OSError:  # This interface has no IPv4 address.
                continue
            if request[20:24] == source:
                return name
    return None


def node_name() -> str:
    """A container's host name is not its node's, so whoever starts one passes that in."""
    return os.environ.get("GPU_SELFTEST_NODE") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
