"""What a check may ask about its rank. torch is imported only when a check needs it."""

from __future__ import annotations

import socket
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_selftest import network
from gpu_selftest.nvidia import health, nvml
from gpu_selftest.nvidia.driver import Driver, find_fault, observe_driver
from gpu_selftest.options import Options
from gpu_selftest.rank.assignment import Assignment
from gpu_selftest.rank.software import observe_software
from gpu_selftest.result import RankInfo
from gpu_selftest.rules import NODE_FAULTS, Failure, Rule

if TYPE_CHECKING:
    import torch

    from gpu_selftest.rank.world import World


class Context:
    def __init__(self, assignment: Assignment, options: Options) -> None:
        self.assignment = assignment
        self.options = options
        self.driver: Driver | None = None
        if assignment.device == "cuda":
            self.driver = observe_driver(assignment.local_rank)
        self.peers: list[RankInfo] = []
        self._sockets: list[socket.socket] = []
        self._ports: list[int] = []
        self.group_failed_to_start = False

    def describe(self) -> RankInfo:
        host = socket.gethostname()
        try:
            machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except OSError:
            machine = host
        driver = self.driver
        return RankInfo(
            self.assignment.rank,
            host,
            machine,
            driver=driver.kernel_version if driver else None,
            gpu=driver.gpu if driver else None,
        )

    def reserve_ports(self) -> list[int]:
        """Rank 0 holds a port for torch's store and one for each command, so that nothing else can take them."""
        if self.assignment.rank == 0:
            address = self.assignment.lead_address
            self._sockets = [network.listen(address, 0), *(network.reserve(address) for _ in self.options.commands)]
        return [held.getsockname()[1] for held in self._sockets]

    def meet(self, peers: list[RankInfo], ports: list[int]) -> None:
        self.peers = peers
        self._ports = ports

    def release_command_port(self, number: int) -> int:
        """Commands cannot share a port, since a quick rank would join the store of the command before."""
        if self._sockets:
            self._sockets[1 + number].close()
        return self._ports[1 + number]

    def node_fault(self, symptom: Rule | None = None) -> Failure | None:
        """What is wrong with this rank's GPU. Its load is that from before the test, which adds its own."""
        if not (self.driver and self.driver.gpu):
            return None
        uuid, before = self.driver.gpu.uuid, self.driver.health
        try:
            ailments = nvml.health(uuid).ailments
        except Failure as failure:
            return failure if failure.rule in NODE_FAULTS else None
        # Of two ranks that share such a GPU, one is refused because of the other.
        if symptom is Rule.GPU_BINDING and before.is_exclusive and self._is_alone_on_gpu():
            return health.refusal(uuid)
        return health.node_fault(uuid, replace(before, ailments=ailments), symptom)

    def _is_alone_on_gpu(self) -> bool:
        return [peer.gpu for peer in self.peers].count(self.peers[self.assignment.rank].gpu) == 1

    def require_healthy_gpu(self) -> None:
        if fault := self.node_fault():
            raise fault

    def require_device(self) -> None:
        """A rank that was asked for a GPU and has none fails whichever check comes."""
        if self.driver is None:
            return
        machine = self.peers[self.assignment.rank].machine
        neighbour_has_gpu = any(peer.gpu for peer in self.peers if peer.machine == machine)
        if fault := find_fault(self.driver, observe_software().cuda, neighbour_has_gpu):
            raise fault

    def nccl_log(self) -> str:
        log = self.assignment.nccl_log
        return log.read_text(errors="replace") if log.exists() else ""

    @cached_property
    def device(self) -> torch.device:
        import torch

        if self.driver is None:
            return torch.device("cpu")
        if torch.version.cuda is None:
            raise Failure(Rule.CPU_TORCH, f"torch {torch.__version__} was built without CUDA")
        torch.cuda.set_device(self.driver.ordinal)
        return torch.device("cuda", self.driver.ordinal)

    @cached_property
    def world(self) -> World:
        """The process group. It starts at its first use, and stays live through the later checks."""
        from gpu_selftest.rank.world import start_world

        # The store takes the socket over, so there can be no second attempt.
        self.group_failed_to_start = True
        world = start_world(self.assignment, self.device, self._ports[0], next(iter(self._sockets), None))
        self.group_failed_to_start = False
        return world
