"""Where TorchTitan 0.4 keeps its recipes, models and datasets."""

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

import torchtitan.models
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.compat.keys_0_3 import datasets
from torchtitan_monarch.adapters.titan.compat.keys_0_3.datasets import check_dataset, reads_the_hub
from torchtitan_monarch.adapters.titan.compat.keys_0_3.translation import KeyTranslator as translator_for
from torchtitan_monarch.adapters.titan.config import fitting as model
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

__all__ = ["check_dataset", "reads_the_hub", "translator_for"]

# The short names that TorchTitan 0.3's `--module` accepted.
MODELS = sorted({each.name for each in pkgutil.iter_modules(torchtitan.models.__path__)} - {"base", "common"})


def modules_named(name: str) -> list[str]:
    """The debug models' recipes, and most of the others, are now with TorchTitan's tests."""
    if name in MODELS:
        return [f"torchtitan_recipes.models.{name}", f"torchtitan_recipes.tests.models.{name}"]
    if name == "transformers_modeling_backend":
        return [f"torchtitan_recipes.tests.{name}"]
    return [f"{name}.config_registry", name]


def defaults(module: ModuleType, flavor: str) -> Any:
    """`Trainer.Config()`, with the model, and the three components whose defaults are abstract or empty."""
    training = TrainingConfig(disable_cuda_graphs=True)
    built = _build([module], flavor, ParallelismConfig(), training.max_context_length)
    config = Trainer.Config(
        model=built,
        training=training,
        loss=CrossEntropyLoss.Config(),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])),
        dataloader=datasets.default_loader(),
    )
    training.disable_cuda_graphs = False  # `set_flavor` makes the model one that a graph can replay.
    return config


def set_flavor(config: Any, module: ModuleType, flavor: str) -> None:
    owners = [module, sys.modules.get(module.__package__ or ""), model.family_of(config.model)]
    config.model = _build(owners, flavor, config.parallelism, config.training.max_context_length)
    model.suit_attention_to_loader(config)


def _build(owners: list[ModuleType | None], flavor: str, parallelism: Any, seq_len: int) -> Any:
    """From the first builder that has the flavor: the recipe's, then the model's."""
    if (name := owners[0].__name__.rpartition(".")[2] if owners[0] else "") in MODELS:
        owners = [*owners, importlib.import_module(f"torchtitan.models.{name}")]
    known: list[str] = []
    names = ("build_model_config", "model_registry")
    for build in filter(None, (getattr(owner, name, None) for owner in owners for name in names)):
        try:
            built = build(flavor, parallelism=parallelism)
        except KeyError:
            for key, flavors in getattr(build, "__globals__", {}).items():
                if isinstance(flavors, dict) and key.endswith("FLAVORS"):
                    known += flavors
        else:
            return model.with_length(built, seq_len)
    if not known:
        raise ConfigError(f"base.flavor {flavor} needs a build_model_config in base.module that knows it.")
    raise ConfigError(f"base.flavor {flavor} is not a size of this model; {suggest(flavor, known)}")
