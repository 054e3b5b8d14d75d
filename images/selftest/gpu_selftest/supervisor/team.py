"""The coordinator's line to every agent."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gpu_selftest import network
from gpu_selftest.channel import Message
from gpu_selftest.launchers import LOOPBACK
from gpu_selftest.supervisor.meeting import Member


class Team:
    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.lost: set[int] = set()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for member in members:
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()

    @cached_property
    def lead_address(self) -> str:
        """An address of task 0 that other nodes have reached, which its host name need not give."""
        addresses = (network.own_address(member.channel.socket) for member in self.members[1:])
        return next((address for address in addresses if not network.is_loopback(address)), LOOPBACK)

    def send(self, kind: str, **fields: Any) -> None:
        for member in self.members:
            member.channel.send(kind, **fields)

    def receive(self, deadline: float) -> Message | None:
        """The next message from any agent, with its `task`. None when the deadline passes."""
        try:
            return self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return None

    def ask(self, kind: str, answer: str, seconds: float) -> Iterator[Message]:
        """Sends a request, and yields the answers of those agents that still live."""
        self.send(kind)
        deadline = time.monotonic() + seconds
        waiting = {member.index for member in self.members}
        while waiting - self.lost and (message := self.receive(deadline)):
            if message["kind"] == answer:
                waiting.discard(message["task"])
                yield message

    def _listen(self, member: Member) -> None:
        for message in member.channel:
            self._inbox.put({**message, "task": member.index})
        self.lost.add(member.index)
        self._inbox.put({"kind": "lost", "task": member.index})
