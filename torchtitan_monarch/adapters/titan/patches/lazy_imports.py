"""This patch imports the libraries of TorchTitan's text loaders only when a loader uses them.

Why: TorchTitan's trainer imports Hugging Face's `datasets`, with pandas, and OpenAI's client, whatever the
loader. That is a fifth or more of a new replica's imports.

Remove when TorchTitan imports them lazily.
"""

import importlib
import sys
from types import ModuleType


def install() -> None:
    """Import TorchTitan 0.4's text loaders without their libraries."""
    import_deferring(
        "torchtitan.components.data.text_datasets",
        {
            "datasets": ("Dataset", "IterableDataset", "load_dataset"),
            "datasets.distributed": ("split_dataset_by_node",),
            "renderers": ("Message", "Renderer", "ToolSpec", "build_training_sample", "create_renderer"),
            "renderers.configs": ("RendererConfig",),
        },
    )


def import_deferring(importer: str, names_by_module: dict[str, tuple[str, ...]]) -> None:
    """Import `importer`, which gets stand-ins for these names. Any later import gets the library itself."""
    absent = [module for module in names_by_module if module.partition(".")[0] not in sys.modules]
    for module in absent:
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module]).update({name: _Deferred(module, name) for name in names_by_module[module]})
    try:
        importlib.import_module(importer)
    finally:
        for module in absent:
            del sys.modules[module]


class _Deferred:
    """Stands for a function or a class, and imports its module at the first use."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name

    def _load(self) -> type:
        return getattr(importlib.import_module(self._module), self._name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._load()(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._load())
