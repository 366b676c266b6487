"""The recipe behind `[base] module = "torchtitan_monarch"`, `config = "quickstart"`."""

from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config import DebugConfig

from torchtitan_monarch.adapters.titan.upstream import LRSchedulersContainer, MetricsProcessor, Trainer
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.models import VOCAB_SIZE, model_registry, release
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

__all__ = ["model_registry", "quickstart"]  # `base.flavor` looks for the first.


def quickstart() -> Trainer.Config:
    """A small Llama 3 on the bytes of Python's standard library. It is a plain TorchTitan job."""
    return Trainer.Config(
        tokenizer=ByteTokenizer.Config(),
        # Nothing is read from it, but TorchTitan warns about a path that does not exist.
        hf_assets_path=".",
        dataloader=LocalTextLoader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        metrics=MetricsProcessor.Config(log_freq=5),
        validator=release.OptionalValidator.Config(freq=100, steps=8, dataloader=LocalTextLoader.Config()),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
        **release.settings(
            lr=3e-3,
            schedule=LRSchedulersContainer.Config(warmup_steps=10, decay_ratio=0.5, min_lr_factor=0.1),
            steps=300,
            num_rows=6,
            checkpoint=release.Checkpointer.Config(
                interval=100, keep_latest_k=2, last_save_model_only=False, initial_load_model_only=False
            ),
        ),
    )
