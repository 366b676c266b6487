"""Import Hugging Face's `datasets` only when a loader uses it.

TorchTitan's trainer imports it, and pandas with it, whatever the loader. That is a fifth of the time
that a new replica spends on imports. Remove when TorchTitan imports it lazily.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_LOADERS = "torchtitan.hf_datasets.text_datasets"
_NAMES = {"datasets": ("Dataset", "load_dataset"), "datasets.distributed": ("split_dataset_by_node",)}


class _Deferred:
    """A function or class of a module that is imported at its first use."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def _load(self) -> Any:
        return getattr(importlib.import_module(self._module), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._load())


def install() -> None:
    """Only TorchTitan's text loaders see the deferred names. Any other import gets the library itself."""
    if "datasets" in sys.modules:
        return
    for module, names in _NAMES.items():
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module]).update({name: _Deferred(module, name) for name in names})
    try:
        importlib.import_module(_LOADERS)
    finally:
        for module in _NAMES:
            del sys.modules[module]
