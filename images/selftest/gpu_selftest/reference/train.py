"""Train a small transformer with FSDP, evaluate it, and resume from the latest checkpoint if there is one.

Start it once for each GPU, as torchrun does. To train something else, replace the model and the two datasets.
"""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from gpu_selftest.reference.evaluation import evaluate
from gpu_selftest.reference.model import build_model, make_sequences
from gpu_selftest.reference.resuming import Checkpoints
from gpu_selftest.reference.sharding import has_bf16, has_fsdp2, shard_with_fsdp1, shard_with_fsdp2
from gpu_selftest.reference.training import build_optimizer, mean_over_ranks, train_step

STEPS_PER_EPOCH = 64
# It is prime, so the sampler has to pad, as it does for most real datasets.
EVALUATION_SAMPLES = 257


def main(argv: Sequence[str] | None = None, program: str | None = None) -> None:
    args = parse_arguments(argv, program)
    device = join_ranks(args.cpu)
    shard = shard_with_fsdp2 if has_fsdp2(device) else shard_with_fsdp1
    dtype = torch.bfloat16 if device.type == "cuda" and has_bf16(device) else torch.float32
    model = shard(build_model(device), device, dtype)
    optimizer = build_optimizer(model)
    training_set = TensorDataset(make_sequences(STEPS_PER_EPOCH * args.batch_size * dist.get_world_size(), seed=1))
    evaluation_set = TensorDataset(make_sequences(EVALUATION_SAMPLES, seed=2))

    checkpoints = Checkpoints(args.checkpoints, model, optimizer, device) if args.checkpoints else None
    done = checkpoints.resume() if checkpoints else 0
    start = f"resuming after step {done}" if done else "starting"
    say(f"{start}: world size {dist.get_world_size()}, {device.type}, {dtype}")

    remaining = range(done + 1, args.steps + 1)
    for step, batch in zip(remaining, batches_after(done, training_set, args.batch_size), strict=False):
        loss = train_step(model, optimizer, batch.to(device))
        if step % args.log_every == 0:
            say(f"step {step}: loss {mean_over_ranks(loss):.6f}")
        if checkpoints and (step % args.save_every == 0 or step == args.steps):
            checkpoints.save(step)
            say(f"step {step}: saved")
        if step % args.evaluate_every == 0 and step < args.steps:
            say(f"step {step}: evaluation loss {evaluate(model, evaluation_set, device, args.batch_size, 0).loss:.6f}")

    final = evaluate(model, evaluation_set, device, args.batch_size, workers=0)
    say(f"finished: evaluation loss {final.loss:.6f}, accuracy {final.correct / final.tokens:.1%}")
    dist.destroy_process_group()


def join_ranks(cpu: bool) -> torch.device:
    """The CPU must be asked for, or a broken driver would only make the job slow."""
    if not (cpu or torch.cuda.is_available()):
        raise SystemExit("torch finds no GPU. Run gpu-selftest to learn why, or pass --cpu.")
    device = torch.device("cpu") if cpu else torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    if not cpu:
        torch.cuda.set_device(device)
    backend, device_id = ("gloo", None) if cpu else ("nccl", device)
    if "RANK" in os.environ:
        dist.init_process_group(backend, device_id=device_id)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device_id)  # type: ignore[attr-defined]
    return device


def batches_after(steps: int, dataset: TensorDataset, batch_size: int) -> Iterator[Tensor]:
    """This rank's batches, without end. Their order follows from the step alone, so a resumed run repeats none."""
    sampler: DistributedSampler[int] = DistributedSampler(dataset, shuffle=True, drop_last=True)
    batches = BatchSampler(sampler, batch_size, drop_last=True)
    first_epoch, used = divmod(steps, len(batches))
    for epoch in itertools.count(first_epoch):
        # Without this, every epoch would have the same order.
        sampler.set_epoch(epoch)
        for (batch,) in DataLoader(dataset, batch_sampler=list(batches)[used:]):
            yield batch
        used = 0


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments(argv: Sequence[str] | None, program: str | None) -> argparse.Namespace:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
        return int(text)

    parser = argparse.ArgumentParser(program, description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--checkpoints", type=Path, metavar="FOLDER", help="save there, and resume from there. Every node must see it")
    add("--steps", type=count, default=500, metavar="N", help="default: %(default)s")
    add("--batch-size", type=count, default=8, metavar="N", help="for each rank. Default: %(default)s")
    add("--log-every", type=count, default=10, metavar="STEPS", help="default: %(default)s")
    add("--save-every", type=count, default=50, metavar="STEPS", help="default: %(default)s")
    add("--evaluate-every", type=count, default=100, metavar="STEPS", help="default: %(default)s")
    add("--cpu", action="store_true", help="train on the CPU")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
