"""How fast each GPU trains a Llama-shaped model on its own.

Tokens a second are the tokens of one step over the median time of a step, which is the forward pass, the backward pass
and AdamW. No rank exchanges anything, so the figure depends on neither the network nor the number of GPUs.
"""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpu_selftest.nvidia import nvml
from gpu_selftest.rank.context import Context
from gpu_selftest.result import Outcome, not_applicable, passed
from gpu_selftest.rules import Failure, Rule

# A step must be long enough to measure the GPU and not Python. This maps GiB of memory to the sequences of a step.
_SEQUENCES = {70: 16, 36: 8, 20: 4, 12: 2}
_WARM_STEPS, _LEAST_STEPS, _MOST_STEPS = 3, 5, 20
_SECONDS = 3.0
# NVML's utilization covers up to the last second.
_IDLE_SECONDS, _POLL_SECONDS = 3.0, 0.2


@dataclass(frozen=True)
class Workload:
    sequences: int
    dtype: torch.dtype
    context: int = 2048
    width: int = 2048
    depth: int = 4
    heads: int = 16
    words: int = 8192

    def __str__(self) -> str:
        """Figures are compared only where this is equal, so it must change whenever the work does."""
        model = f"{self.depth} Llama blocks of width {self.width}"
        return f"{model}, {self.sequences} x {self.context} tokens, {str(self.dtype).removeprefix('torch.')}"


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, content = self.up(self.mlp_norm(x)).chunk(2, -1)
        output: Tensor = x + self.down(functional.silu(gate) * content)
        return output


def run(context: Context) -> Outcome:
    too_small = f"it takes a GPU with {min(_SEQUENCES)} GiB"
    gpu = context.peers[context.assignment.rank].gpu
    if gpu is None:
        return not_applicable(too_small)
    # A rank that has no figure must still report, since those on other GPUs wait for it.
    workload, speed = workload_for(context.device), None
    obstacle = "another process is computing on the GPU" if workload else too_small
    if workload and _falls_idle(gpu.uuid):
        try:
            speed = tokens_per_second(workload, context.device)
        except torch.cuda.OutOfMemoryError:
            obstacle = "the model does not fit in the GPU's free memory"
    name = gpu.name
    reports = [(name, speed)] if context.assignment.shares_gpu else context.world.gather("throughput", (name, speed))
    # A GPU that overheated only now would make the image look slow.
    context.require_healthy_gpu()
    if speed is None:
        return not_applicable(obstacle)
    speeds = [round(figure) for model, figure in reports if model == name and figure]
    median = statistics.median_low(speeds)
    slowest = f", and {min(speeds):,} on the slowest" if len(speeds) > 1 else ""
    detail = f"{median:,} tokens a second for each GPU{slowest} ({workload})"
    return passed(detail, gpu=name, workload=str(workload), tokens_per_second=median)


def _falls_idle(uuid: str) -> bool:
    """One reading would not do: NVML also counts our own last check, and a driver that has just scrubbed its memory."""
    deadline = time.monotonic() + _IDLE_SECONDS
    while nvml.health(uuid).is_working:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def workload_for(device: torch.device) -> Workload | None:
    """It goes by the whole memory and not the free one, so that GPUs of one model always get the same."""
    if device.type != "cuda":
        return None
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    sequences = next((count for least, count in _SEQUENCES.items() if gib >= least), None)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return Workload(sequences, dtype) if sequences else None


def tokens_per_second(workload: Workload, device: torch.device) -> float:
    torch.manual_seed(0)
    with device:
        blocks = [_Block(workload.width, workload.heads) for _ in range(workload.depth)]
        model = nn.Sequential(
            nn.Embedding(workload.words, workload.width), *blocks, nn.Linear(workload.width, workload.words, False)
        )
        tokens = torch.randint(workload.words, (workload.sequences, workload.context))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    losses = []

    def timed_step() -> float:
        started = time.perf_counter()
        with torch.autocast(device.type, workload.dtype):
            logits = model(tokens)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for all that the device was given.
        return time.perf_counter() - started

    for _ in range(_WARM_STEPS):
        timed_step()
    steps: list[float] = []
    while len(steps) < _LEAST_STEPS or (len(steps) < _MOST_STEPS and sum(steps) < _SECONDS):
        steps.append(timed_step())
    if not (math.isfinite(losses[-1]) and min(losses) < losses[0]):
        raise Failure(Rule.LIBRARY_FAULT, f"the loss does not fall: {losses[0]:.4f}, then {losses[-1]:.4f}")
    return tokens.numel() / statistics.median(steps)
