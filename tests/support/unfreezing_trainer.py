"""A script whose Trainer has a callback that freezes and unfreezes layers in mid-run."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from torchtitan_monarch.huggingface import FaultTolerantMixin

LAST_CHANGE = 5


class FaultTolerantTrainer(FaultTolerantMixin, Trainer):
    pass


class Unfreeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.global_step == 3:
            # The Trainer has left frozen weights out of its optimizer.
            mlp = model.model.layers[0].mlp.requires_grad_(True)
            optimizer.add_param_group({"params": mlp.parameters(), "lr": lr_scheduler.get_last_lr()[0]})
            lr_scheduler.base_lrs.append(args.learning_rate)
            lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == LAST_CHANGE:
            model.lm_head.requires_grad_(False)


def train(kind, folder):
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
    model.model.layers[0].mlp.requires_grad_(False)
    row = torch.randint(16, (10,))
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=14,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row}] * 100
    trainer = kind(model=model, args=arguments, train_dataset=dataset, callbacks=[Unfreeze()])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    train(FaultTolerantTrainer, "model")
