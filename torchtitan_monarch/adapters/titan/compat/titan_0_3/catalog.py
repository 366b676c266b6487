"""TorchTitan 0.3 keeps each recipe with its model, and its own loader knows a dataset by a name."""

import os
import sys
from types import ModuleType

from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.hf_datasets.text_datasets import DATASETS, HuggingFaceTextDataLoader
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.patches.titan_0_3 import short_module_names
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

MODELS, _EXPERIMENTS = short_module_names()


def modules_named(name: str) -> list[str]:
    package = name
    if name in MODELS:
        package = f"torchtitan.models.{name}"
    elif name in _EXPERIMENTS:
        package = f"torchtitan.experiments.{name}"
    return [f"{package}.config_registry", package]


def translator_for(recipe: Trainer.Config) -> None:
    """0.3's keys need no translation."""


def defaults(module: ModuleType, flavor: str) -> Trainer.Config:
    """A config may lack its model, which `set_flavor` gives it next."""
    return Trainer.Config(
        loss=CrossEntropyLoss.Config(),
        optimizer=default_adamw(),
        dataloader=HuggingFaceTextDataLoader.Config(),
    )


def set_flavor(config: Trainer.Config, module: ModuleType, flavor: str) -> None:
    owners = [module, sys.modules.get(module.__package__ or "")]
    if config.model_spec is not None:
        owners.append(sys.modules.get(f"torchtitan.models.{config.model_spec.name}"))
    registries = (getattr(owner, "model_registry", None) for owner in owners)
    known: list[str] = []
    for registry in filter(None, registries):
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


def reads_the_hub(loader: BaseDataLoader.Config) -> bool:
    if type(loader) is not HuggingFaceTextDataLoader.Config or loader.dataset.lower() not in DATASETS:
        return False
    return not os.path.exists(loader.dataset_path or DATASETS[loader.dataset.lower()].path)


def check_dataset(key: str, loader: BaseDataLoader.Config) -> None:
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
