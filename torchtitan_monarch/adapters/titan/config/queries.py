"""These functions answer the questions about a `Trainer.Config` that no single field does.

Importing this module does not import torch.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from torchtitan_monarch.adapters.titan.compat import as_0_4, replaced_on_0_3

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.validator import Validator
    from torchtitan.config import Configurable
    from torchtitan.trainer import Trainer


def fields_of(table: Configurable.Config) -> dict[str, object]:
    """Return the values of one table's fields by name. Nested tables are not converted."""
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}


def class_name_of(table: Configurable.Config) -> str:
    """Return the name of the class that a config builds, such as `Llama3Model`."""
    return type(table).__qualname__.removesuffix(".Config")


def _is_on(table: Configurable.Config | None) -> bool:
    """A component is turned off by None, or by the `enable` that `switches.py` gives it."""
    return table is not None and getattr(table, "enable", True)


def is_checkpointing(config: Trainer.Config) -> bool:
    """Whether the job saves and loads checkpoints in the ordinary way."""
    return _is_on(as_0_4(config).checkpointer)


def checkpointer_of(config: Trainer.Config) -> CheckpointManager.Config:
    """Return the checkpoint's settings, to be read. A stop saves by them even if checkpoints are off."""
    checkpointer = as_0_4(config).checkpointer
    if checkpointer is not None:
        return checkpointer
    from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer

    return SwitchedCheckpointer.Config()


def validator_of(config: Trainer.Config) -> Validator.Config | None:
    """Return the validator's config, or None if validation is off."""
    return config.validator if _is_on(config.validator) else None


def loaders_of(config: Trainer.Config) -> dict[str, BaseDataLoader.Config]:
    """Return the config of each dataloader that the job reads, by its key."""
    loaders = {"dataloader": config.dataloader}
    if validation_loader := getattr(validator_of(config), "dataloader", None):
        loaders["validator.dataloader"] = validation_loader
    return loaders


def batches_per_pass(config: Trainer.Config) -> int:
    """Return how many microbatches one forward and backward pass takes. Only a pipeline takes several."""
    parallelism = as_0_4(config).parallelism
    return 1 if parallelism.pipeline_parallel_degree == 1 else parallelism.num_pp_microbatches


def pass_tokens(config: Trainer.Config) -> int:
    """Return how many tokens a data-parallel rank reads for one pass."""
    return as_0_4(config).training.num_tokens_per_microbatch_per_dp_rank * batches_per_pass(config)


def vocab_size_of(config: Trainer.Config) -> int | None:
    """Return the size of the model's vocabulary. Some models learn it only as they are built."""
    return getattr(as_0_4(config).model, "vocab_size", None)


@replaced_on_0_3("config")
def model_family(config: Trainer.Config) -> str:
    """Return TorchTitan's name for the model's package, such as `llama3`, or else the model's class."""
    path = type(config.model).__module__.split(".")
    return path[2] if path[0] == "torchtitan" else class_name_of(config.model)


@replaced_on_0_3("config")
def model_identity(config: Trainer.Config) -> dict[str, str]:
    """Return what a checkpoint records of the model.

    A model does not know its flavor, so its size stands in.
    """
    layers = getattr(config.model, "layers", None)
    width = getattr(config.model, "dim", None)
    size = f"{len(layers)} x {width}" if layers and width else ""
    return {"model.name": model_family(config), "model.size": size}


@replaced_on_0_3("config")
def model_title(config: Trainer.Config) -> str:
    """Return the model's name as `--dry-run` shows it."""
    return class_name_of(config.model)


class OptimizerGroup(NamedTuple):
    """An optimizer's settings for the weights that match a pattern, with the keys that messages name."""

    key: str
    pattern: str
    settings_key: str
    settings: dict[str, object]


@replaced_on_0_3("config")
def optimizer_groups(config: Trainer.Config) -> list[OptimizerGroup]:
    """Return the config's optimizers. A container of the recipe's own may list none."""
    groups = []
    for index, optimizer in enumerate(getattr(config.optim.optimizer, "optimizers", ())):
        key = f"optim.optimizer.optimizers.{index}"
        groups.append(OptimizerGroup(key, optimizer.pattern, key, fields_of(optimizer)))
    return groups
