"""Makes the pods of a Job start, fail and succeed together: `gang.py PODS COMMAND...` in each of them.

Kubernetes replaces pods one by one. Left alone, the survivors of a lost pod would wait for NCCL's timeout, and the
replacement would join their dead run. Here they end at once, so that one loss costs every pod one restart.

This file runs in the job's image, and so it uses only the standard library.
"""

from __future__ import annotations

import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

_START, _DONE = b"S", b"D"
# A replacement may need a new node, which must then pull the image.
_GATHER_SECONDS = 3600
_ANSWER_SECONDS = 5
# torchrun gives its workers 30 seconds before it kills them.
_STOP_SECONDS = 40
_PAUSE_SECONDS = 0.2
# A node that loses power closes no connection. These probes notice that within 80 seconds.
_PROBES = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class GangBroken(Exception):
    pass


class Peers:
    """Pod 0 has a connection to every other pod, and each of those has one to pod 0."""

    def __init__(self) -> None:
        self.connections: dict[int, socket.socket] = {}
        self._said: dict[int, bytes] = {}
        self._selector = selectors.DefaultSelector()

    def add(self, index: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.connections[index] = connection
        self._selector.register(connection, selectors.EVENT_READ, index)

    def listen(self, seconds: float | None = None) -> None:
        for key, _ in self._selector.select(seconds):
            word = b""
            with suppress(OSError):
                word = self.connections[key.data].recv(1)
            if not word:
                raise GangBroken(f"pod {key.data} is gone")
            self._said[key.data] = word

    def tell(self, word: bytes) -> None:
        for connection in self.connections.values():
            # The next `listen` reports a pod that is gone.
            with suppress(OSError):
                connection.sendall(word)

    def wait_for(self, word: bytes) -> None:
        while any(self._said.get(index) != word for index in self.connections):
            self.listen()


def _gather(peers: Peers, pods: int, port: int) -> str:
    """Returns this pod's address. The port is closed afterwards, so that no replacement joins a run in progress."""
    both = socket.has_dualstack_ipv6()
    family, give_up = socket.AF_INET6 if both else socket.AF_INET, time.monotonic() + _GATHER_SECONDS
    with socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=pods) as server:
        server.settimeout(_PAUSE_SECONDS)
        while missing := set(range(1, pods)) - peers.connections.keys():
            if time.monotonic() > give_up:
                raise GangBroken(f"the pods {sorted(missing)} did not come within {_GATHER_SECONDS} s")
            peers.listen(0)
            with suppress(OSError, ValueError):
                connection, _ = server.accept()
                connection.settimeout(_ANSWER_SECONDS)
                if (index := int(connection.recv(16))) in missing:
                    peers.add(index, connection)
                else:
                    connection.close()
    peers.tell(_START)
    return str(peers.connections[1].getsockname()[0]).replace("::ffff:", "")


def _join(peers: Peers, index: int, host: str, port: int) -> str:
    """Returns the address of pod 0."""
    give_up = time.monotonic() + _GATHER_SECONDS
    while not peers.connections:
        try:
            peers.add(0, socket.create_connection((host, port), _ANSWER_SECONDS))
        except OSError as error:
            if time.monotonic() > give_up:
                raise GangBroken(f"{host} did not answer within {_GATHER_SECONDS} s: {error}") from None
            time.sleep(1)
    address = str(peers.connections[0].getpeername()[0])
    peers.tell(b"%d" % index)
    peers.wait_for(_START)
    return address


def _with_address(command: list[str], host: str, address: str) -> list[str]:
    """The name of pod 0 also stands for its predecessor on a lost node, until someone removes that node."""
    first = next(number for number, word in enumerate(command) if word.endswith(f"={host}"))
    return [*command[:first], command[first][: -len(host)] + address, *command[first + 1 :]]


def _run(command: list[str], peers: Peers) -> int:
    launcher = subprocess.Popen(command)
    before = signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())
    try:
        while launcher.poll() is None:
            peers.listen(_PAUSE_SECONDS)
    finally:
        launcher.terminate()
        # Whatever is left ends with the container.
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(_STOP_SECONDS)
        signal.signal(signal.SIGTERM, before)
    return launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode


def _take_part(pods: int, command: list[str]) -> int:
    index, host = int(os.environ["JOB_COMPLETION_INDEX"]), os.environ["MASTER_ADDR"]
    port, peers = int(os.environ["MASTER_PORT"]) + 1, Peers()
    _say(f"pod {index} waits for the others")
    address = _join(peers, index, host, port) if index else _gather(peers, pods, port)
    if status := _run(_with_address(command, host, address), peers):
        return status
    # Kubernetes never starts a pod again that has succeeded, so none may succeed before all have.
    if index:
        peers.tell(_DONE)
        peers.wait_for(_DONE)
    else:
        peers.wait_for(_DONE)
        peers.tell(_DONE)
    return 0


def _say(line: str) -> None:
    print(f"build-images: {line}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    # Process 1 of a container ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(_take_part(int(sys.argv[1]), sys.argv[2:]))
    except GangBroken as reason:
        _say(f"{reason}, so this pod ends too.")
        sys.exit(1)
