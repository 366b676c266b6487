"""From a TorchTitan trainer's batch and our settings to the rules by which the data is dealt."""

import math
from typing import Any

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.titan.data import AssignedDataLoader
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.assignments import DataSpec

GLOBAL_BATCH = "training.global_batch_size"


def check_feeding(config: Any, settings: FaultToleranceConfig, dp_degree: int) -> None:
    is_constant, size = settings.enable_constant_global_batch, layout.value_of(config, GLOBAL_BATCH)
    unit = layout.pass_size(config) * dp_degree * (1 if is_constant else settings.num_replicas)
    if size > 0 and size % unit:
        other = (
            "" if is_constant else ", or set fault_tolerance.enable_constant_global_batch for uneven shares"
        )
        raise ConfigError(
            f"{layout.key_of(GLOBAL_BATCH)} ({size}) is shared by all "
            f"{settings.num_replicas} replicas; make it a multiple of {unit}{other}."
        )
    if settings.max_epochs is not None and not getattr(config.dataloader, "is_indexed", False):
        raise ConfigError(
            "fault_tolerance.max_epochs needs an indexed dataloader, and this one is a stream of unknown "
            "length. Set fault_tolerance.max_tokens, or dataloader.infinite = false for one pass."
        )


def take_share(config: Any, settings: FaultToleranceConfig, dp_degree: int) -> None:
    """Make the global batch, if one is set, the largest of the replicas' shares of it."""
    if (size := layout.value_of(config, GLOBAL_BATCH)) > 0:
        unit = layout.pass_size(config) * dp_degree
        share = math.ceil(size / (unit * settings.num_replicas)) * unit
        setattr(config.training, layout.key_of(GLOBAL_BATCH).removeprefix("training."), share)


def feeding_of(trainer: Any, settings: FaultToleranceConfig, loader: Any, global_batch_size: int) -> DataSpec:
    data: AssignedDataLoader = trainer.dataloader
    config, passes = trainer.config, trainer.gradient_accumulation_steps
    pass_size = layout.pass_size(config) * data.dp_degree
    return DataSpec(
        num_shards=1 if data.is_indexed else settings.num_replicas,
        is_indexed=data.is_indexed,
        samples_per_epoch=loader.samples_per_epoch if data.is_indexed else 0,
        epochs=_epochs(loader, settings.max_epochs) if data.is_indexed else None,
        batch_size=data.num_rows * data.dp_degree if data.is_indexed else 1,
        batches_per_pass=layout.batches_per_pass(config),
        pass_tokens=layout.pass_tokens(config) * data.dp_degree,
        passes=passes,
        global_passes=global_batch_size // pass_size
        if global_batch_size > 0
        else settings.num_replicas * passes,
        keeps_global_batch=settings.enable_constant_global_batch,
        turn_steps=settings.shard_turn_steps,
        max_tokens=settings.max_tokens,
        is_bounded=settings.is_bounded_by_data,
    )


def _epochs(loader: Any, max_epochs: float | None) -> float | None:
    if loader.num_samples is None:
        return max_epochs
    if max_epochs is not None and max_epochs > 1:
        raise ConfigError(
            f"fault_tolerance.max_epochs is {max_epochs:g}, but the data ends after one pass; "
            "set dataloader.infinite = true."
        )
    return max_epochs or 1
