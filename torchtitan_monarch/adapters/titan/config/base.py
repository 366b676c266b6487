"""`[base]`: the Python recipe under a TOML file."""

import importlib
import inspect
import os
import sys
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from torchtitan_monarch.adapters.titan import layout, patches
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

PACKAGE = "torchtitan_monarch"
OUR_RECIPES = f"{PACKAGE}.recipes.quickstart"


@dataclass(kw_only=True, slots=True)
class BaseConfig:
    module: str | None = None
    """Where the recipe is: a TorchTitan model such as `llama3`, `torchtitan_monarch`, or a module
    of your own, importable from the working directory. Leave it out to build on a TOML file."""

    config: str | None = None
    """The recipe's function. With no `module`, a TOML file, by its path from this one or its
    shipped name. Leave it out to start from TorchTitan's defaults and `flavor`."""

    flavor: str | None = None
    """Replace the recipe's model with another size of it, such as `1B`."""

    hf_model: str | None = None
    """Start from this Hugging Face Llama or Qwen3 model, by its name on the Hub or its folder. It gives
    the job its shape, its weights and its tokenizer."""

    asks_about_gpu: bool = False
    """On a cluster, have each rank build the recipe for its own GPU. A recipe that asks torch gets this
    by itself; set it for one that asks another way, such as through `amd-smi`."""


def build(base: BaseConfig) -> tuple[Any, tuple[tuple[str, str], ...]]:
    """The `Trainer.Config`, and the module and function of the recipe that was called for it."""
    from torchtitan.trainer import Trainer

    if base.hf_model is not None and base.flavor is not None:
        raise ConfigError("base.hf_model and base.flavor both choose the model; remove one.")
    if base.hf_model is not None and base.module is None:
        base = replace(base, module=PACKAGE, config="quickstart")
    if base.module is None or not (base.config or base.flavor):
        raise ConfigError(
            '[base] names no recipe; add, for example, module = "llama3" and config = "llama3_8b".'
        )
    # `python -m` puts the working directory on the path, and a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = _import_recipes(base.module, base.config)
    own = patches.of_this_release("recipes")
    if base.config is None:
        config, recipes = own.defaults(module, base.flavor), []
    else:
        try:
            config, recipes = _recipe(module, base.config)(), [(module.__name__, base.config)]
        except ImportError as error:
            raise ConfigError(f"base.config {base.config} needs a package that is missing: {error}") from None
    if not isinstance(config, Trainer.Config):
        raise ConfigError(f"base.config {base.config} returns {type(config).__name__}, not a Trainer.Config.")
    if base.flavor is not None:
        own.set_flavor(config, module, base.flavor)
    return config, tuple(recipes)


def _import_recipes(name: str, function: str | None) -> ModuleType:
    """Of the modules that `name` stands for, the first that has the function, or else the last."""
    own = patches.of_this_release("recipes")
    if name == PACKAGE:
        return importlib.import_module(OUR_RECIPES)
    if not all(name.split(".")) or "/" in name or name.endswith(".py"):
        raise ConfigError(f'base.module is "{name}"; write it as for `import`, such as "recipes.mine".')
    found: list[ModuleType] = []
    for candidate in own.modules_named(name):
        try:
            found.append(importlib.import_module(candidate))
        except (ImportError, SyntaxError) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and f"{candidate}.".startswith(
                f"{error.name}."
            )
            if not is_absent:
                raise ConfigError(f"base.module {name} fails to import: {error}.") from None
        else:
            if function is None or hasattr(found[-1], function) or candidate.endswith(".config_registry"):
                break
    if found:
        return found[-1]
    advice = suggest(name, [*own.MODELS, PACKAGE])
    raise ConfigError(f"base.module {name} is not in TorchTitan or importable from {os.getcwd()}; {advice}")


def _recipe(module: ModuleType, name: str) -> Any:
    recipe = getattr(module, name, None)
    if not callable(recipe):
        names = [
            name
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__ and not name.startswith("_")
        ]
        raise ConfigError(f"base.config {name} is not in {module.__name__}; {suggest(name, names)}")
    try:
        inspect.signature(recipe).bind()
    except TypeError:
        raise ConfigError(f"base.config {name} takes arguments; name a function that takes none.") from None
    return recipe


def match_loss_to_model(config: Any) -> None:
    """Give the loss the size of the model's vocabulary, which it needs under tensor parallelism."""
    vocab_size = getattr(layout.model_of(config), "vocab_size", None)
    loss = config.loss
    while loss is not None and vocab_size is not None:
        if hasattr(loss, "global_vocab_size"):
            loss.global_vocab_size = vocab_size
        loss = getattr(loss, "loss_fn", None)
