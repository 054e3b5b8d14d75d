"""Checkpoints as one plain file for each rank, for an image without numpy.

Unlike a distributed checkpoint, they can be loaded only by as many ranks as wrote them.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def local_shard(tensor: Tensor) -> Tensor:
    """FSDP2 wraps the shard in a DTensor. In FSDP1 the parameter is the shard."""
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard


@torch.no_grad()
def save_shards(model: nn.Module, optimizer: Optimizer, file: Path) -> None:
    shards = []
    for parameter in model.parameters():
        state = {name: local_shard(value).clone() for name, value in optimizer.state[parameter].items()}
        shards.append((local_shard(parameter).clone(), state))
    torch.save(shards, file)


@torch.no_grad()
def load_shards(model: nn.Module, optimizer: Optimizer, file: Path) -> None:
    saved = iter(torch.load(file, map_location="cpu", weights_only=True))
    for parameter in model.parameters():
        weights, state = next(saved)
        local_shard(parameter).copy_(weights)
        for name, value in state.items():
            # Adam's count of steps is one number on the CPU. All other state is sharded like its parameter.
            if value.dim() == 0:
                optimizer.state[parameter][name] = value
            else:
                optimizer.state[parameter][name] = torch.empty_like(parameter)
                local_shard(optimizer.state[parameter][name]).copy_(value)
