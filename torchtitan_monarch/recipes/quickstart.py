"""This is `[base] module = "torchtitan_monarch"`. `builtin.py` has the recipe's settings."""

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.upstream import Trainer
from torchtitan_monarch.recipes.models import model_registry

__all__ = ["model_registry", "quickstart"]  # `base.flavor` looks for the first.

# It is imported here, so that ranks which are forked after this module is preloaded have it already.
_builtin = installed.builtin


def quickstart() -> Trainer.Config:
    """Return a plain TorchTitan job, which trains a small Llama 3 on Python's standard library."""
    return _builtin.build_recipe()
