"""Import the libraries of TorchTitan's text loaders only when a loader uses them.

Its trainer imports Hugging Face's `datasets`, with pandas, and in 0.4 OpenAI's client, whatever the loader.
That is a fifth or more of a new replica's imports. Remove when TorchTitan imports them lazily.
"""

import importlib
import sys
from types import ModuleType
from typing import Any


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


def install(importer: str, names_by_module: dict[str, tuple[str, ...]]) -> None:
    """Only what `importer` imports sees the deferred names. Any other import gets the library itself."""
    absent = [module for module in names_by_module if module.partition(".")[0] not in sys.modules]
    for module in absent:
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module]).update({name: _Deferred(module, name) for name in names_by_module[module]})
    try:
        importlib.import_module(importer)
    finally:
        for module in absent:
            del sys.modules[module]
