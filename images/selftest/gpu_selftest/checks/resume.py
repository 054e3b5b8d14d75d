"""Carries the state of one sharded model and its optimizer to another, by way of the disk."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gpu_selftest.reference.shard_files import load_shards, save_shards

Trainee = tuple[nn.Module, Optimizer]


def transfer_by_checkpoint(source: Trainee, target: Trainee, folder: Path) -> None:
    from gpu_selftest.reference.checkpoint import load_checkpoint, save_checkpoint

    save_checkpoint(*source, folder)
    _share_files(folder)
    load_checkpoint(*target, folder)


def _share_files(folder: Path) -> None:
    """The test cannot count on a shared file system, so each rank gets a copy of what the others wrote."""
    written: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(written, {file.name: file.read_bytes() for file in folder.iterdir()})
    for files in written:
        for name, content in files.items():
            (folder / name).write_bytes(content)


def transfer_by_shard_file(source: Trainee, target: Trainee, file: Path) -> None:
    """For an image without numpy, in which torch.distributed.checkpoint cannot run."""
    save_shards(*source, file)
    load_shards(*target, file)
