"""This module finds TorchTitan's own recipes, models and datasets by the names that a TOML file gives them.

Import it as `installed.catalog`.
"""

import dataclasses
import importlib
import os
import pkgutil
import sys
from types import ModuleType

import torchtitan.models
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetConfig,
    GrainDataLoader,
    HuggingFaceRandomAccessSource,
    HuggingFaceStreamingSource,
    SourceConfig,
)
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.models.base import BaseModel
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.config import fitting
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

# The short names that `base.module` accepts.
MODELS = sorted({each.name for each in pkgutil.iter_modules(torchtitan.models.__path__)} - {"base", "common"})

_HUGGING_FACE_SOURCES = (HuggingFaceRandomAccessSource.Config, HuggingFaceStreamingSource.Config)
_TEST_FILES = DATASETS["c4_test"].source.load_dataset_kwargs


def modules_named(name: str) -> list[str]:
    """Return the modules that `base.module` may stand for. Most recipes are kept with TorchTitan's tests."""
    if name in MODELS:
        return [f"torchtitan_recipes.models.{name}", f"torchtitan_recipes.tests.models.{name}"]
    if name == "transformers_modeling_backend":
        return [f"torchtitan_recipes.tests.{name}"]
    return [f"{name}.config_registry", name]


def defaults(module: ModuleType, flavor: str) -> Trainer.Config:
    """Return TorchTitan's default config, with a model and the components whose defaults cannot be built."""
    training = TrainingConfig(disable_cuda_graphs=True)
    config = Trainer.Config(
        model=_build_flavor([module], flavor, ParallelismConfig(), training.max_context_length),
        training=training,
        loss=CrossEntropyLoss.Config(),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])),
        dataloader=default_loader(),
    )
    training.disable_cuda_graphs = False  # `set_flavor` makes the model one that a graph can replay.
    return config


def set_flavor(config: Trainer.Config, module: ModuleType, flavor: str) -> None:
    """Replace the model with a flavor of the recipe's module, its package, or else the model's family."""
    candidates = [module, sys.modules.get(module.__package__ or ""), fitting.family_of(config.model)]
    owners = [owner for owner in candidates if owner is not None]
    config.model = _build_flavor(owners, flavor, config.parallelism, config.training.max_context_length)
    fitting.fit_attention_to_loader(config)


def _build_flavor(
    owners: list[ModuleType], flavor: str, parallelism: ParallelismConfig, length: int
) -> BaseModel.Config:
    """Call the first builder in `owners` that has the flavor. The first owner is the recipe's module."""
    family = owners[0].__name__.rpartition(".")[2]
    if family in MODELS:
        owners = [*owners, importlib.import_module(f"torchtitan.models.{family}")]
    builders = (
        getattr(owner, name, None) for owner in owners for name in ("build_model_config", "model_registry")
    )
    known: list[str] = []
    for build in filter(None, builders):
        try:
            model = build(flavor, parallelism=parallelism)
        except KeyError:
            for name, flavors in getattr(build, "__globals__", {}).items():
                if isinstance(flavors, dict) and name.endswith("FLAVORS"):
                    known += flavors
        else:
            return fitting.with_length(model, length)
    if not known:
        raise ConfigError(f"base.flavor {flavor} needs a build_model_config in base.module that knows it.")
    raise ConfigError(f"base.flavor {flavor} is not a size of this model; {suggest(flavor, known)}")


def default_loader() -> GrainDataLoader.Config:
    return GrainDataLoader.Config(dataset=dataset_named("dataloader", "c4_test"))


def dataset_named(key: str, name: str) -> DatasetConfig:
    """Return one of TorchTitan's text datasets, packed. `key` is its loader's, for messages."""
    if name.lower() not in DATASETS:
        raise ConfigError(f'{key}.dataset is "{name}"; {suggest(name, DATASETS)}')
    return ConcatThenSplitPackingConfig(dataset=DATASETS[name.lower()])


def dataset_at_path(key: str, dataset: DatasetConfig, path: str) -> DatasetConfig:
    """Return the same tree of configs, reading from the folder or the repository `path`."""
    if hasattr(dataset, "dataset"):
        return dataclasses.replace(dataset, dataset=dataset_at_path(key, dataset.dataset, path))
    if not isinstance(getattr(dataset, "source", None), _HUGGING_FACE_SOURCES):
        raise ConfigError(
            f"{key}.dataset_path has no meaning for this recipe's dataset, which is not one from Hugging "
            f'Face; name one in {key}.dataset, or set {key}.type = "local_text".'
        )
    arguments = dict(dataset.source.load_dataset_kwargs)
    arguments.pop("data_files", None)
    source = dataclasses.replace(dataset.source, path=path, load_dataset_kwargs=arguments)
    return dataclasses.replace(dataset, source=source)


def reads_the_hub(loader: BaseDataLoader.Config) -> bool:
    """Whether every rank would stream this loader's data from the Hugging Face Hub."""
    source = _source_of(loader)
    return (
        isinstance(source, HuggingFaceStreamingSource.Config)
        and "data_files" not in source.load_dataset_kwargs
        and not os.path.exists(source.path)
    )


def check_dataset(key: str, loader: BaseDataLoader.Config) -> None:
    """Refuse a dataset that TorchTitan's own loader would not find on this host."""
    is_test_set = getattr(_source_of(loader), "load_dataset_kwargs", None) == _TEST_FILES
    if is_test_set and not os.path.exists(_TEST_FILES["data_files"]):
        raise ConfigError(
            f'{key}.dataset "c4_test" is only in a checkout of TorchTitan; set {key}.dataset_path '
            f'to a folder of JSON lines, or {key}.type = "local_text".'
        )


def _source_of(loader: BaseDataLoader.Config) -> SourceConfig | None:
    node = loader
    while hasattr(node, "dataset"):
        node = node.dataset
    return getattr(node, "source", None)
