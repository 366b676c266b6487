"""What it takes to run TorchTitan 0.4 on this torch and this host."""

import inspect
import io
import logging
import pickle
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from torchtitan_monarch.adapters.titan.compat import older_torch
from torchtitan_monarch.adapters.titan.patches import cpu
from torchtitan_monarch.adapters.titan.patches import older_torch as old_torch
from torchtitan_monarch.errors import ConfigError

LAZY_IMPORTER = "torchtitan.components.data.text_datasets"
LAZY_NAMES = {
    "datasets": ("Dataset", "IterableDataset", "load_dataset"),
    "datasets.distributed": ("split_dataset_by_node",),
    "renderers": ("Message", "Renderer", "ToolSpec", "build_training_sample", "create_renderer"),
    "renderers.configs": ("RendererConfig",),
}
# Messages that every job would print, by their loggers.
_NOISE = {
    "absl": "Failed to load jax profiler",
    "torchtitan.components.checkpointer.base": "initial_load_model_only=True has no effect",
}


def install_first() -> None:
    for name, text in _NOISE.items():
        logging.getLogger(name).addFilter(lambda record, text=text: text not in str(record.msg))  # type: ignore[misc]
    older_torch.install_before_import()
    old_torch.install()


def install_last() -> None:
    from torchtitan.components.data import sources

    older_torch.install_after_import()
    # A stream's cursor comes from a peer or from a disk. Remove when TorchTitan no longer pickles it.
    sources.pickle = SimpleNamespace(
        dumps=pickle.dumps, loads=lambda data: _PlainValues(io.BytesIO(data)).load()
    )


class _PlainValues(pickle.Unpickler):
    """Reads numbers, text and containers. It imports and calls nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ConfigError(
            f"The place in the Hugging Face stream holds a {module}.{name}, which cannot be loaded safely. "
            'Set checkpoint.exclude_from_loading = ["dataloader"] to read from the start.'
        )


def check(config: Any) -> None:
    older_torch.check(config)


def required_settings(config: Any) -> list[old_torch.Setting]:
    if cpu.is_selected():
        return [("model.local_compile_regions", [], "compiling for the CPU takes longer than it saves")]
    return []


def adapt_model(config: Any) -> None:
    """Varlen attention, which this release's models default to, needs a GPU and a recent torch."""
    from torch.nn.attention.varlen import varlen_attn

    from torchtitan_monarch.adapters.titan.config import fitting

    if cpu.is_selected():
        config.model = fitting.with_flex_attention(config.model, "there is no GPU")
    elif not {"num_splits", "enable_gqa"} <= inspect.signature(varlen_attn).parameters.keys():
        config.model = fitting.with_flex_attention(
            config.model, f"torch {torch.__version__} is too old for it"
        )
