"""Release 1 names a dataset of TorchTitan's own loader. In 0.4 it is a tree of configs."""

import dataclasses
import os
from typing import Any

from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    HuggingFaceRandomAccessSource,
    HuggingFaceStreamingSource,
)
from torchtitan.components.data.text_datasets import DATASETS

from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

_HUGGING_FACE = HuggingFaceRandomAccessSource.Config | HuggingFaceStreamingSource.Config
_TEST_FILES = DATASETS["c4_test"].source.load_dataset_kwargs


def default_loader() -> Any:
    return GrainDataLoader.Config(dataset=named("dataloader", "c4_test"))


def named(key: str, name: str) -> Any:
    if name.lower() not in DATASETS:
        raise ConfigError(f'{key}.dataset is "{name}"; {suggest(name, DATASETS)}')
    return ConcatThenSplitPackingConfig(dataset=DATASETS[name.lower()])


def at_path(key: str, dataset: Any, path: str) -> Any:
    """The same dataset, from the folder or the repository `path`."""
    if hasattr(dataset, "dataset"):
        return dataclasses.replace(dataset, dataset=at_path(key, dataset.dataset, path))
    if not isinstance(source := getattr(dataset, "source", None), _HUGGING_FACE):
        raise ConfigError(
            f"{key}.dataset_path has no meaning for this recipe's dataset, which is not one from Hugging "
            f'Face; name one in {key}.dataset, or set {key}.type = "local_text".'
        )
    others = {name: value for name, value in source.load_dataset_kwargs.items() if name != "data_files"}
    return dataclasses.replace(
        dataset, source=dataclasses.replace(source, path=path, load_dataset_kwargs=others)
    )


def reads_the_hub(loader: Any) -> bool:
    source = _source_of(loader)
    return (
        isinstance(source, HuggingFaceStreamingSource.Config)
        and "data_files" not in source.load_dataset_kwargs
        and not os.path.exists(source.path)
    )


def check_dataset(key: str, loader: Any) -> None:
    """Refuse one that TorchTitan's own loader would not find on this host."""
    is_test = getattr(_source_of(loader), "load_dataset_kwargs", None) == _TEST_FILES
    if is_test and not os.path.exists(_TEST_FILES["data_files"]):
        raise ConfigError(
            f'{key}.dataset "c4_test" is only in a checkout of TorchTitan; set {key}.dataset_path '
            f'to a folder of JSON lines, or {key}.type = "local_text".'
        )


def _source_of(node: Any) -> Any:
    while hasattr(node, "dataset"):
        node = node.dataset
    return getattr(node, "source", None)
