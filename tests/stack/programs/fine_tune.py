"""Fine-tune a LoRA adapter on the model in /model. Each rank prints its loss before and after, and its weights' sum."""

import json

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("/model")
adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained("/model"), adapter)


def sentences(numbers):
    tokens = tokenizer([f"Node {number} passed its test and earned the tag." for number in numbers])["input_ids"]
    return Dataset.from_dict({"input_ids": tokens, "labels": tokens})


settings = TrainingArguments(
    "/tmp/out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=12,
    learning_rate=3e-3,
    per_device_train_batch_size=2,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, settings, train_dataset=sentences(range(10, 58)), eval_dataset=sentences(range(60, 68)))
before = trainer.evaluate()["eval_loss"]
trainer.train()
result = {
    "rank": torch.distributed.get_rank(),
    "losses": [before, trainer.evaluate()["eval_loss"]],
    "weights": sum(weights.sum().item() for weights in model.parameters() if weights.requires_grad),
}
print(f"\nRESULT {json.dumps(result)}\n", end="", flush=True)
