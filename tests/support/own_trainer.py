"""A user's script, with dropout, rows of uneven length, and epochs that end in a short step and batch."""

import argparse
import json
from pathlib import Path

import torch
from pacing import wait_for_replacements
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from torchtitan_monarch.huggingface import FaultTolerantMixin

NUM_ROWS, VOCAB_SIZE = 53, 32


class FaultTolerantTrainer(FaultTolerantMixin, Trainer):
    pass


class Diary(TrainerCallback):
    """Writes what callbacks are told."""

    def __init__(self, path):
        self._path = path

    def _write(self, event, state, **more):
        with self._path.open("a") as file:
            print(
                json.dumps({"event": event, "step": state.global_step, "epoch": state.epoch, **more}),
                file=file,
            )

    def on_step_end(self, args, state, control, **_):
        self._write("step", state, tokens=state.num_input_tokens_seen)

    def on_epoch_end(self, args, state, control, **_):
        self._write("epoch", state)

    def on_log(self, args, state, control, logs, **_):
        if kept := {
            key: logs[key] for key in ("loss", "grad_norm", "learning_rate", "eval_loss") if key in logs
        }:
            self._write("log", state, **kept)


class Pacing(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        wait_for_replacements()


def rows(count):
    return [{"input_ids": torch.randint(VOCAB_SIZE, (int(torch.randint(3, 12, ())),))} for _ in range(count)]


def collate(batch):
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def build(kind, folder, *, dropout=0.1, patience=None, is_paced=False, **arguments):
    set_seed(1)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(
        vocab_size=VOCAB_SIZE,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        **dropouts,
    )
    usual = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "include_num_input_tokens_seen": "all",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    stopping = [EarlyStoppingCallback(patience, early_stopping_threshold=10)] if patience else []
    return kind(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(output_dir=str(folder), **usual | arguments),
        data_collator=collate,
        train_dataset=rows(NUM_ROWS),
        eval_dataset=rows(16),
        callbacks=[Diary(Path(folder) / "diary.jsonl"), *stopping, *([Pacing()] if is_paced else [])],
    )


def train(kind, folder, **arguments):
    trainer = build(kind, folder, **arguments)
    result = trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        (Path(folder) / "result.json").write_text(json.dumps([result.global_step, result.training_loss]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("arguments", type=json.loads)
    train(FaultTolerantTrainer, "model", **parser.parse_args().arguments)
