"""A training program, written against `gpu_selftest.reference` of release 0.1.0. It must run as it is."""

import sys

PROGRAM = """
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from gpu_selftest.reference.checkpoint import load_checkpoint, save_checkpoint
from gpu_selftest.reference.evaluation import Metrics, WaitingRoom, evaluate
from gpu_selftest.reference.model import CONTEXT, build_model, make_sequences
from gpu_selftest.reference.sharding import shard_with_fsdp1, shard_with_fsdp2
from gpu_selftest.reference.training import build_optimizer, mean_over_ranks, token_losses, train_step

folder, cpu = Path(sys.argv[1]), torch.device("cpu")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sequences = make_sequences(8, seed=1)
plain = token_losses(build_model(cpu)(sequences[:, :-1]), targets=sequences[:, 1:]).mean().item()

for shard in (shard_with_fsdp1, shard_with_fsdp2):
    model = shard(build_model(cpu, 0), cpu, dtype=torch.float32)
    optimizer = build_optimizer(model)
    losses = [mean_over_ranks(train_step(model, optimizer, sequences)) for _ in range(5)]
    assert abs(losses[0] - plain) < 1e-4 and losses[-1] < plain, (plain, losses)

save_checkpoint(model, optimizer, folder)
resumed = shard_with_fsdp2(model=build_model(device=cpu, seed=7), device=cpu)
load_checkpoint(resumed, build_optimizer(model=resumed), folder=folder)
with WaitingRoom(patience=timedelta(minutes=1)).wait_afterwards():
    metrics = evaluate(model, TensorDataset(sequences), cpu, 4, 0)
assert metrics == Metrics(8 * CONTEXT, metrics.correct, loss=metrics.loss)
assert metrics == evaluate(resumed, dataset=TensorDataset(sequences), device=cpu, batch_size=4, workers=0)
dist.destroy_process_group()
print("trained")
"""


def test_it_trains_resumes_and_evaluates(tool, tmp_path, pytestconfig):
    selftest = pytestconfig.rootpath / "images" / "selftest"
    env = {"PYTHONPATH": str(selftest), "GLOO_SOCKET_IFNAME": "lo"}
    assert tool(sys.executable, "-c", PROGRAM, tmp_path, env=env).endswith("trained\n")
