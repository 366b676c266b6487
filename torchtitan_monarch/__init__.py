"""Fault-tolerant TorchTitan training. The public API is in `torchtitan_monarch.plugin`."""

import itertools
import sys

from torchtitan_monarch.version import __version__ as __version__


def __getattr__(name: str) -> object:
    """TorchTitan 0.4 looks for `--config` in the package itself, and not in its `config_registry`."""
    words = [word for argument in sys.argv[1:] for word in argument.split("=", 1)]
    if not {("--module", __name__), ("--config", name)} <= set(itertools.pairwise(words)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchtitan_monarch.config_registry import __getattr__ as recipe_named

    return recipe_named(name)
