"""A tiny Llama learns from rewards alone to repeat a digit, with TRL's GRPO trainer on a CPU.

    torchtitan-monarch launch --dump_folder outputs/grpo examples/grpo.py

`torchtitan-monarch status outputs/grpo` gives each replica's pid. Kill one, and watch it return.
"""

import argparse
import string

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from torchtitan_monarch.huggingface import FaultTolerantMixin

ANSWER_LENGTH = 4


class FaultTolerantGRPOTrainer(FaultTolerantMixin, GRPOTrainer):
    pass


def repeats(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """The share of the answer that is the prompt's last digit."""
    pairs = zip(prompts, completions, strict=True)
    return [completion.count(prompt[-1]) / ANSWER_LENGTH for prompt, completion in pairs]


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--output_dir", default="outputs/grpo/model")
options = parser.parse_args()

words = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*string.digits, "<pad>", "<eos>"])}))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")

set_seed(0)
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
)
trainer = FaultTolerantGRPOTrainer(
    model=LlamaForCausalLM(config),
    processing_class=tokenizer,
    reward_funcs=repeats,
    train_dataset=Dataset.from_dict({"prompt": [" ".join(f"{n:03}") for n in range(1000)]}),
    args=GRPOConfig(
        output_dir=options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=64,
        num_generations=8,
        max_completion_length=ANSWER_LENGTH,
        learning_rate=1e-2,
        logging_steps=10,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        disable_tqdm=True,
    ),
)
trainer.train()
trainer.save_model()
