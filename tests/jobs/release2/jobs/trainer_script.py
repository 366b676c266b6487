"""Hugging Face's Trainer, with a frozen layer. Release 2 runs it too: a change needs a new recording."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from torchtitan_monarch.huggingface import FaultTolerantMixin


class FaultTolerantTrainer(FaultTolerantMixin, Trainer):
    pass


model = AutoModelForCausalLM.from_pretrained("model")
model.model.layers[0].mlp.requires_grad_(False)
rows = torch.randint(model.config.vocab_size, (200, 12), generator=torch.Generator().manual_seed(0))
arguments = TrainingArguments(
    output_dir="trained",
    max_steps=32,
    per_device_train_batch_size=2,
    learning_rate=3e-3,
    adam_epsilon=1e-4,
    warmup_steps=4,
    use_cpu=True,
    disable_tqdm=True,
)
dataset = [{"input_ids": row, "labels": row} for row in rows]
FaultTolerantTrainer(model=model, args=arguments, train_dataset=dataset).train()
