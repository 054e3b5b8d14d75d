"""A user's script for `accelerate launch`, which reports the settings that reached it."""

import json
import os
import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
# Each rank has other data, so the weights stay equal only if gradients are exchanged.
torch.manual_seed(accelerator.process_index)
batch, losses = torch.randn(16, 8), []
for _ in range(10):
    loss = (model(batch) - batch).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
saw = {
    "rank": accelerator.process_index,
    "ranks": accelerator.num_processes,
    "losses": losses,
    "weights": sum(parameter.sum().item() for parameter in model.parameters()),
    "precision": accelerator.mixed_precision,
    "env": {name: os.environ.get(name) for name in ("FSDP_MIN_NUM_PARAMS", "HF_TOKEN")},
    "arguments": sys.argv[1:],
}
sys.stdout.write(f"SAW {json.dumps(saw)}\n")
accelerator.wait_for_everyone()
accelerator.end_training()
