"""A sharded transformer trains like an unsharded one, and resumes from a checkpoint."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.fsdp
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_selftest.checks.resume import transfer_by_checkpoint, transfer_by_shard_file
from gpu_selftest.rank.context import Context
from gpu_selftest.rank.world import World
from gpu_selftest.reference.model import build_model, make_sequences
from gpu_selftest.reference.shard_files import local_shard
from gpu_selftest.reference.sharding import has_bf16, has_fsdp2, shard_with_fsdp1, shard_with_fsdp2
from gpu_selftest.reference.training import build_optimizer, mean_over_ranks, train_step
from gpu_selftest.result import Outcome, passed
from gpu_selftest.rules import Failure, Rule

Shard = Callable[[nn.Module, torch.device, torch.dtype], nn.Module]

_STEPS = 8
_CHECKPOINT_STEP = 5
_BATCH_PER_RANK = 4
# Relative. Sharding changes only the order of sums; a wrong reduction is off by percents.
_TOLERANCE = 1e-4
_BF16_TOLERANCE = 5e-2


def sharding_methods(device: torch.device) -> dict[str, Shard]:
    """The generations of FSDP that this torch has for this device, newest first."""
    methods: dict[str, Shard] = {}
    if has_fsdp2(device):
        methods["FSDP2"] = shard_with_fsdp2
    if hasattr(torch.distributed.fsdp, "FullyShardedDataParallel"):
        methods["FSDP1"] = shard_with_fsdp1
    if not methods:
        raise Failure(Rule.FSDP_MISMATCH, f"torch {torch.__version__} has no FSDP")
    return methods


def run(context: Context) -> Outcome:
    world = context.world
    batches = [make_sequences(_BATCH_PER_RANK * world.size, seed).to(world.device) for seed in range(_STEPS)]
    whole = build_model(world.device)
    optimizer = build_optimizer(whole)
    expected = [train_step(whole, optimizer, batch).item() for batch in batches]
    parameters = sum(parameter.numel() for parameter in whole.parameters())

    own_batches = [batch.chunk(world.size)[world.rank] for batch in batches]
    has_numpy = importlib.util.find_spec("numpy") is not None
    trials = {
        name: _trial(world, shard, own_batches, Path(context.assignment.scratch, name), has_numpy)
        for name, shard in sharding_methods(world.device).items()
    }
    for name, trial in trials.items():
        if problem := find_problem(trial, expected, parameters):
            raise Failure(Rule.FSDP_MISMATCH, f"{name}: {problem}")

    claims = [f"{' and '.join(trials)}: loss {expected[0]:.2f} to {expected[-1]:.2f} as unsharded"]
    if world.size == 1:
        claims.append("a single rank shards nothing")
    claims.append("bf16 trains" if has_bf16(world.device) else "this GPU has no bf16")
    claims.append(
        "a distributed checkpoint resumes"
        if has_numpy
        else "plain shard files resume (torch.distributed.checkpoint needs numpy, and was not tested)"
    )
    return passed("; ".join(claims), unsharded_losses=expected, distributed_checkpoint=has_numpy, **trials)


def _trial(world: World, shard: Shard, batches: list[Tensor], folder: Path, has_numpy: bool) -> dict[str, Any]:
    def start(seed: int, dtype: torch.dtype = torch.float32) -> tuple[nn.Module, Optimizer]:
        model = shard(build_model(world.device, seed), world.device, dtype)
        return model, build_optimizer(model)

    def train(trainee: tuple[nn.Module, Optimizer], steps: list[Tensor]) -> list[float]:
        return [mean_over_ranks(train_step(*trainee, batch)) for batch in steps]

    original = start(seed=0)
    losses = train(original, batches[:_CHECKPOINT_STEP])
    held = sum(local_shard(parameter).numel() for parameter in original[0].parameters())
    # Other weights to begin with, so that only the checkpoint can make the losses agree.
    resumed = start(seed=1)
    if has_numpy:
        transfer_by_checkpoint(original, resumed, folder)
    else:
        transfer_by_shard_file(original, resumed, folder)
    return {
        "parameters_by_rank": world.gather(f"{folder.name} parameters", held),
        "losses": losses + train(original, batches[_CHECKPOINT_STEP:]),
        "resumed_losses": train(resumed, batches[_CHECKPOINT_STEP:]),
        "bf16_losses": train(start(0, torch.bfloat16), batches) if has_bf16(world.device) else None,
    }


def find_problem(trial: dict[str, Any], expected: list[float], parameters: int) -> str | None:
    held, losses, bf16 = trial["parameters_by_rank"], trial["losses"], trial["bf16_losses"]
    # Shards need not be equal: a tensor may have fewer rows than there are ranks.
    if sum(held) != parameters or (len(held) > 1 and max(held) > 0.75 * parameters):
        return f"{parameters} parameters are not sharded: the ranks hold {sum(held)}, one of them {max(held)}"
    if difference := _difference(losses, expected, _TOLERANCE):
        return f"sharded and unsharded losses differ: {difference}"
    if not losses[-1] < 0.75 * losses[0]:
        return f"the loss does not fall: {losses[0]:.4f}, then {losses[-1]:.4f}"
    if difference := _difference(trial["resumed_losses"], losses[_CHECKPOINT_STEP:], _TOLERANCE):
        return f"losses differ after resuming from a checkpoint: {difference}"
    if bf16 and (difference := _difference(bf16, expected, _BF16_TOLERANCE)):
        return f"bf16 and float32 losses differ: {difference}"
    if bf16 == losses:
        return "bf16 gives exactly the losses of float32, so it was not used"
    return None


def _difference(losses: Sequence[float], expected: Sequence[float], tolerance: float) -> str | None:
    for step, loss in enumerate(losses):
        if not math.isclose(loss, expected[step], rel_tol=tolerance):
            return f"{loss:.6f} against {expected[step]:.6f} at step {step + 1}"
    return None
