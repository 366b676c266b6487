"""Where TorchTitan 0.3 keeps its recipes, models and datasets."""

import os
import sys
from types import ModuleType
from typing import Any

from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.experiments import _supported_experiments
from torchtitan.hf_datasets.text_datasets import DATASETS, HuggingFaceTextDataLoader
from torchtitan.models import _supported_models
from torchtitan.trainer import Trainer

from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

# The short names that TorchTitan's `--module` accepts.
MODELS = {name: f"torchtitan.models.{name}" for name in _supported_models}
_EXPERIMENTS = {name: f"torchtitan.experiments.{name}" for name in _supported_experiments}


def modules_named(name: str) -> list[str]:
    package = (_EXPERIMENTS | MODELS).get(name, name)
    return [f"{package}.config_registry", package]


def translator_for(recipe: Any) -> None:
    """Release 1's keys are this release's own."""


def defaults(module: ModuleType, flavor: str) -> Any:
    """`Trainer.Config()`, with the three components whose defaults are abstract or empty."""
    return Trainer.Config(
        loss=CrossEntropyLoss.Config(),
        optimizer=default_adamw(),
        dataloader=HuggingFaceTextDataLoader.Config(),
    )


def set_flavor(config: Any, module: ModuleType, flavor: str) -> None:
    """Take the flavor from the first `model_registry` that has it: the recipe's, then the model's."""
    owners = [module, sys.modules.get(module.__package__ or "")]
    if config.model_spec is not None:
        owners.append(sys.modules.get(f"torchtitan.models.{config.model_spec.name}"))
    known: list[str] = []
    for registry in (owner.model_registry for owner in owners if hasattr(owner, "model_registry")):  # type: ignore[union-attr]
        try:
            config.model_spec = registry(flavor)
        except KeyError:
            for name, flavors in getattr(registry, "__globals__", {}).items():
                if isinstance(flavors, dict) and name.lower().endswith(("_configs", "flavors")):
                    known += flavors
        else:
            return
    if not known:
        raise ConfigError(f"base.flavor {flavor} needs a model_registry in {module.__name__} that knows it.")
    raise ConfigError(f"base.flavor {flavor} is not a size of this model; {suggest(flavor, known)}")


def reads_the_hub(loader: Any) -> bool:
    if type(loader) is not HuggingFaceTextDataLoader.Config or loader.dataset.lower() not in DATASETS:
        return False
    return not os.path.exists(loader.dataset_path or DATASETS[loader.dataset.lower()].path)


def check_dataset(key: str, loader: Any) -> None:
    """Refuse one that TorchTitan's own loader would not find on this host."""
    if type(loader) is not HuggingFaceTextDataLoader.Config:
        return
    dataset = loader.dataset.lower()
    if dataset not in DATASETS:
        raise ConfigError(f'{key}.dataset is "{loader.dataset}"; {suggest(dataset, DATASETS)}')
    if dataset == "c4_test" and loader.dataset_path is None and not os.path.exists(DATASETS[dataset].path):
        raise ConfigError(
            f'{key}.dataset "c4_test" is only in a checkout of TorchTitan; set {key}.dataset_path '
            f'to a folder of JSON lines, or {key}.type = "local_text".'
        )
