"""One epoch of TRL's SFT trainer, on rows of uneven length that count in strides."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

from torchtitan_monarch.huggingface import FaultTolerantMixin

NUM_WORDS = 16


class FaultTolerantTrainer(FaultTolerantMixin, SFTTrainer):
    pass


def rows(count):
    draws = torch.randint(NUM_WORDS, (count, 3)).tolist()
    ids = [
        [(start + n * (1 + stride % 2)) % NUM_WORDS for n in range(4 + more)] for start, stride, more in draws
    ]
    return Dataset.from_dict({"input_ids": ids})


def train(kind, folder, **arguments):
    """Returns the held-out loss before and after."""
    set_seed(0)
    vocabulary = {str(word): number for number, word in enumerate([*range(NUM_WORDS), "<pad>", "<eos>"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary)), pad_token="<pad>", eos_token="<eos>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    trainer = kind(
        model=LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), **sizes)),
        processing_class=tokenizer,
        train_dataset=rows(480),
        eval_dataset=rows(32),
        args=SFTConfig(
            output_dir=str(folder),
            num_train_epochs=1,
            learning_rate=5e-3,
            use_cpu=True,
            bf16=False,
            **arguments,
        ),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    return before, trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    Path("losses.json").write_text(json.dumps(train(FaultTolerantTrainer, "model")))
