"""The recipe behind `[base] module = "torchtitan_monarch"`, `config = "quickstart"`."""

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.components.validate import Validator
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.trainer import Trainer

from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.models import VOCAB_SIZE, model_registry
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer


def quickstart() -> Trainer.Config:
    """A small Llama 3 on the bytes of Python's standard library. It is a plain TorchTitan job."""
    return Trainer.Config(
        model_spec=model_registry("small"),
        tokenizer=ByteTokenizer.Config(),
        # Nothing is read from it, but TorchTitan warns about a path that does not exist.
        hf_assets_path=".",
        dataloader=LocalTextLoader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        optimizer=default_adamw(lr=3e-3),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=10, decay_ratio=0.5, min_lr_factor=0.1),
        training=TrainingConfig(steps=300, local_batch_size=6, seq_len=128),
        activation_checkpoint=None,
        metrics=MetricsProcessor.Config(log_freq=5),
        checkpoint=CheckpointManager.Config(
            interval=100, keep_latest_k=2, last_save_model_only=False, initial_load_model_only=False
        ),
        validator=Validator.Config(freq=100, steps=8, dataloader=LocalTextLoader.Config()),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )
