"""A folder of checkpoints, from which a job resumes at whatever moment it was killed."""

from __future__ import annotations

import importlib.util
import json
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gpu_selftest.reference.shard_files import load_shards, save_shards

_MARKER = "complete.json"
_KEPT = 2


class Checkpoints:
    """Every rank calls every method, with a folder that all of them see.

    A checkpoint counts only once it has its marker, which rank 0 writes after every rank has finished.
    """

    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer, device: torch.device) -> None:
        self._folder, self._trainee, self._device = folder, (model, optimizer), device

    def resume(self) -> int:
        """Loads the latest complete checkpoint, and returns its step. Without one, the step is 0."""
        # Rank 0 decides, since a network file system can show each node another listing.
        step = self._sum(max(self._complete_steps(), default=0) if dist.get_rank() == 0 else 0)
        if step == 0:
            return 0
        folder = self._folder_of(step)
        if not (folder / _MARKER).exists():
            raise SystemExit(f"Rank {dist.get_rank()} cannot see {folder}. Choose a folder that every node shares.")
        saved = json.loads((folder / _MARKER).read_text())
        if saved["distributed"]:
            from gpu_selftest.reference.checkpoint import load_checkpoint

            load_checkpoint(*self._trainee, folder)
        elif saved["ranks"] == dist.get_world_size():
            load_shards(*self._trainee, folder / f"rank-{dist.get_rank()}.pt")
        else:
            raise SystemExit(f"{folder} was written without numpy, so only {saved['ranks']} ranks can load it.")
        return step

    def save(self, step: int) -> None:
        folder = self._folder_of(step)
        folder.mkdir(parents=True, exist_ok=True)
        # torch.distributed.checkpoint needs numpy, which torch itself does not bring.
        distributed = importlib.util.find_spec("numpy") is not None
        if distributed:
            from gpu_selftest.reference.checkpoint import save_checkpoint

            save_checkpoint(*self._trainee, folder)
        else:
            save_shards(*self._trainee, folder / f"rank-{dist.get_rank()}.pt")
        ranks = self._sum(1)
        if dist.get_rank() == 0:
            draft = folder / f"{_MARKER}.partial"
            draft.write_text(json.dumps({"ranks": ranks, "distributed": distributed}))
            draft.replace(folder / _MARKER)
            for old in self._complete_steps()[:-_KEPT]:
                shutil.rmtree(self._folder_of(old))

    def _complete_steps(self) -> list[int]:
        names = (marker.parent.name.removeprefix("step-") for marker in self._folder.glob(f"step-*/{_MARKER}"))
        return sorted(int(name) for name in names if name.isdecimal())

    def _folder_of(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _sum(self, number: int) -> int:
        """It returns only once every rank has called it."""
        total = torch.tensor([number], device=self._device)
        dist.all_reduce(total)
        return int(total.item())
