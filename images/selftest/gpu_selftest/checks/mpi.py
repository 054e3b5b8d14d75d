"""The exchange of `collectives` through mpi4py, on GPU buffers if the MPI library says it takes them."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from gpu_selftest.checks.exchange import require_correct_exchange
from gpu_selftest.rank.context import Context
from gpu_selftest.result import Outcome, not_applicable, passed
from gpu_selftest.rules import Failure, Rule


class _MpiCommunicator:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()

    def all_reduce(self, buffer: Tensor) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, self._memory(buffer))

    def all_gather(self, everything: Tensor, part: Tensor) -> None:
        self._world.Allgather(self._memory(part), self._memory(everything))

    def reduce_scatter(self, part: Tensor, everything: Tensor) -> None:
        self._world.Reduce_scatter_block(self._memory(everything), self._memory(part))

    def broadcast(self, buffer: Tensor, root: int) -> None:
        self._world.Bcast(self._memory(buffer), root)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._world.Alltoall(self._memory(sent), self._memory(received))

    def shift(self, received: Tensor, sent: Tensor, source: int, destination: int) -> None:
        self._world.Sendrecv(self._memory(sent), destination, recvbuf=self._memory(received), source=source)

    def _memory(self, tensor: Tensor) -> list[Any]:
        """By address, which every mpi4py takes for either device, with or without numpy."""
        if tensor.is_cuda:
            torch.cuda.synchronize()  # MPI knows nothing of the stream that fills the tensor.
        return [(ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()), self._mpi.FLOAT]


def run(context: Context) -> Outcome:
    assignment = context.assignment
    if importlib.util.find_spec("mpi4py") is None:
        return not_applicable("mpi4py is not installed")
    if not (assignment.in_mpi_job and {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"} & os.environ.keys()):
        return not_applicable("the ranks were not started by mpirun, or by srun with --mpi")
    device = context.device  # MPI_Init binds to the current GPU, so that is chosen first.
    from mpi4py import MPI

    try:
        communicator = _MpiCommunicator(MPI)
        # MPI knows only the rank that its launcher started, and not a second one on the same GPU.
        size = 1 if assignment.shares_gpu else assignment.world_size
        if (communicator.rank, communicator.size) != (assignment.rank, size):
            detail = f"MPI sees rank {communicator.rank} of {communicator.size}: it does not fit the launcher"
            raise Failure(Rule.COLLECTIVE_MISMATCH, detail)
        if not _claims_cuda(MPI.__file__):
            device = torch.device("cpu")
        require_correct_exchange(communicator, device)
        vendor, version = MPI.get_vendor()
    finally:
        MPI.Finalize()  # mpirun ends the job when a rank exits without it.
    library = f"{vendor} {'.'.join(map(str, version))}"
    return passed(f"values correct through {library}, on {device.type} buffers", buffers=device.type)


def _claims_cuda(extension: str) -> bool:
    """Open MPI and MPICH both answer this. The lookup reaches the library that mpi4py links."""
    query = getattr(ctypes.CDLL(extension), "MPIX_Query_cuda_support", None)
    return bool(query and query())
