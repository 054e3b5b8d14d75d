"""Fine-tune a LoRA adapter on the model in /model. Each rank prints its losses, and the sum of its weights."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
tokenizer = AutoTokenizer.from_pretrained("/model")
adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained("/model"), adapter).eval()
trained = [weights for weights in model.parameters() if weights.requires_grad]
parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(trained, lr=3e-3)


def loss_of(module, numbers):
    texts = [f"Node {number} passed its test and earned the tag." for number in numbers]
    tokens = tokenizer(texts, return_tensors="pt")["input_ids"]
    return module(input_ids=tokens, labels=tokens).loss


before = loss_of(model, range(60, 68)).item()
# Each rank has sentences of its own, so their weights stay equal only if they exchange gradients.
for number in range(10 + rank, 50, 2):
    optimizer.zero_grad()
    loss_of(parallel, [number]).backward()
    optimizer.step()
losses = [before, loss_of(model, range(60, 68)).item()]
result = {"rank": rank, "losses": losses, "weights": sum(weights.sum().item() for weights in trained)}
print(f"\nRESULT {json.dumps(result)}\n", end="", flush=True)
torch.distributed.destroy_process_group()
