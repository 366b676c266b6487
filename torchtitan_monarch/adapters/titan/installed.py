"""These modules import names that only TorchTitan 0.4 has, so each has a twin for 0.3.

Write `installed.batches` to get whichever of the two suits the installed release. A module is imported at its
first use, and type checkers see the one for 0.4.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.versions import is_0_4

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan import batches, engine
    from torchtitan_monarch.adapters.titan.config import catalog
    from torchtitan_monarch.recipes import builtin

__all__ = ["batches", "builtin", "catalog", "engine"]

MODULES = {
    "batches": "torchtitan_monarch.adapters.titan.batches",
    "builtin": "torchtitan_monarch.recipes.builtin",
    "catalog": "torchtitan_monarch.adapters.titan.config.catalog",
    "engine": "torchtitan_monarch.adapters.titan.engine",
}


def __getattr__(name: str) -> ModuleType:
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path = MODULES[name] if is_0_4() else f"torchtitan_monarch.adapters.titan.compat.titan_0_3.{name}"
    module = importlib.import_module(path)
    globals()[name] = module
    return module
