"""Settings that the two releases of TorchTitan keep in different places of a `Trainer.Config`."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

from torchtitan_monarch.adapters.versions import is_0_4

# Release 1's name for a setting or a table, and its name in TorchTitan 0.4. The first match wins.
RENAMED_IN_0_4 = {
    "training.max_norm": "optim.max_norm",
    "training.gc_freq": "garbage_collector.gc_freq",
    "training.gc_debug": "garbage_collector.debug",
    "lr_scheduler": "optim.lr_scheduler",
    "checkpoint.create_seed_checkpoint": "create_seed_checkpoint",
    "checkpoint": "checkpointer",
    "parallelism.module_fqns_per_model_part": "parallelism.pipeline_parallel_module_fqns_per_model_part",
}
# These also go with other settings or take other values, so a file's are not simply renamed.
RECAST_IN_0_4 = {
    "training.seq_len": "training.max_context_length",
    "training.global_batch_size": "training.num_tokens_per_train_step",
    "optimizer": "optim.optimizer",
    "comm.mode": "comm.backend",
}


def key_of(key: str) -> str:
    """The installed release's name for what release 1 calls `key`."""
    return (RENAMED_IN_0_4 | RECAST_IN_0_4).get(key, key) if is_0_4() else key


def value_of(config: Any, key: str) -> Any:
    """By release 1's name, and in the installed release's unit."""
    return functools.reduce(getattr, key_of(key).split("."), config)


def model_of(config: Any) -> Any:
    return config.model if is_0_4() else getattr(config.model_spec, "model", None)


def set_model(config: Any, model: Any) -> None:
    """`model` is a `ModelSpec` in TorchTitan 0.3, and the model's own config in 0.4."""
    setattr(config, "model" if is_0_4() else "model_spec", model)


def model_name(config: Any) -> tuple[str, str]:
    """The family, and the flavor. A model of 0.4 does not know its flavor, so its size stands in."""
    if not is_0_4():
        return config.model_spec.name, config.model_spec.flavor
    model, path = config.model, type(config.model).__module__.split(".")
    family = path[2] if path[0] == "torchtitan" else type(model).__qualname__.removesuffix(".Config")
    layers, width = getattr(model, "layers", None), getattr(model, "dim", None)
    return family, f"{len(layers)} x {width}" if layers and width else ""


def seq_len_of(config: Any) -> int:
    return value_of(config, "training.seq_len")


def checkpoint_of(config: Any) -> Any:
    """The checkpoint's settings, only to be read. They are there, with `enable`, even if it is off."""
    if not is_0_4():
        return config.checkpoint
    from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer

    table = config.checkpointer or SwitchedCheckpointer.Config()
    settings = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
    return SimpleNamespace(**{"enable": True, **settings})


def validator_of(config: Any) -> Any:
    """The validator's config, or None if it is off."""
    return config.validator if getattr(config.validator, "enable", True) else None


def loaders_of(config: Any) -> dict[str, Any]:
    """The configs of those that are read, by their keys."""
    validation = getattr(validator_of(config), "dataloader", None)
    return {"dataloader": config.dataloader} | ({"validator.dataloader": validation} if validation else {})


def pass_size(config: Any) -> int:
    """What a data-parallel rank reads for one pass, in the global batch's unit: rows, or 0.4's tokens."""
    if not is_0_4():
        return config.training.local_batch_size
    return config.training.num_tokens_per_microbatch_per_dp_rank * batches_per_pass(config)


def pass_tokens(config: Any) -> int:
    return pass_size(config) * (1 if is_0_4() else config.training.seq_len)


def batch_tokens(config: Any) -> int:
    return pass_tokens(config) // max(1, batches_per_pass(config))


def batches_per_pass(config: Any) -> int:
    degrees = config.parallelism
    if degrees.pipeline_parallel_degree == 1:
        return 1
    if is_0_4():
        return degrees.num_pp_microbatches
    return config.training.local_batch_size // degrees.pipeline_parallel_microbatch_size


class OptimizerGroup(NamedTuple):
    key: str
    pattern: str
    settings_key: str
    settings: dict[str, Any]


def optimizer_groups(config: Any) -> list[OptimizerGroup]:
    groups = []
    if is_0_4():
        for index, each in enumerate(getattr(config.optim.optimizer, "optimizers", ())):
            key = f"optim.optimizer.optimizers.{index}"
            settings = {field.name: getattr(each, field.name) for field in dataclasses.fields(each)}
            groups.append(OptimizerGroup(key, each.pattern, key, settings))
    else:
        for index, each in enumerate(getattr(config.optimizer, "param_groups", ())):
            key = f"optimizer.param_groups.{index}"
            groups.append(OptimizerGroup(key, each.pattern, f"{key}.optimizer_kwargs", each.optimizer_kwargs))
    return groups
