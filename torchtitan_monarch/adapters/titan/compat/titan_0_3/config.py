"""This module shows a config of TorchTitan 0.3 with 0.4's fields. Importing it does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torchtitan_monarch.adapters.titan.compat.keys_0_3.names import RENAMED_IN_0_4
from torchtitan_monarch.adapters.titan.config.queries import OptimizerGroup

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.optimizer import LRSchedulersContainer
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.trainer import Trainer

# 0.3's name for each of 0.4's keys that the adapter shows or looks up.
_KEYS = {new: old for old, new in RENAMED_IN_0_4.items()} | {
    "training.max_context_length": "training.seq_len",
    "training.num_tokens_per_train_step": "training.global_batch_size",
    "comm.backend": "comm.mode",
}


class _View:
    """A view adds properties to one table of a config. Every other name reads and writes that table."""

    _config: Trainer.Config
    _table: object

    def __init__(self, config: Trainer.Config, table: object) -> None:
        vars(self).update(_config=config, _table=table)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_table"], name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._table, name, value)


class _Training(_View):
    """0.3 counts a batch in rows, and 0.4 in tokens."""

    @property
    def max_context_length(self) -> int:
        return self.seq_len

    @property
    def num_tokens_per_microbatch_per_dp_rank(self) -> int:
        parallelism = self._config.parallelism
        if parallelism.pipeline_parallel_degree > 1:
            return parallelism.pipeline_parallel_microbatch_size * self.seq_len
        return self.local_batch_size * self.seq_len

    @property
    def num_tokens_per_train_step(self) -> int:
        return self.global_batch_size * self.seq_len if self.global_batch_size > 0 else -1

    @num_tokens_per_train_step.setter
    def num_tokens_per_train_step(self, num_tokens: int) -> None:
        self.global_batch_size = num_tokens // self.seq_len if num_tokens > 0 else -1


class _Parallelism(_View):
    @property
    def num_pp_microbatches(self) -> int:
        return self._config.training.local_batch_size // self.pipeline_parallel_microbatch_size


class _Comm(_View):
    @property
    def backend(self) -> str:
        return self.mode


@dataclass(frozen=True)
class _Optim:
    max_norm: float
    lr_scheduler: LRSchedulersContainer.Config
    ema: None = None
    enable_cuda_graph: bool = False


class _Config(_View):
    @property
    def training(self) -> _Training:
        return _Training(self._config, self._config.training)

    @property
    def parallelism(self) -> _Parallelism:
        return _Parallelism(self._config, self._config.parallelism)

    @property
    def comm(self) -> _Comm:
        return _Comm(self._config, self._config.comm)

    @property
    def optim(self) -> _Optim:
        return _Optim(self._config.training.max_norm, self._config.lr_scheduler)

    @property
    def create_seed_checkpoint(self) -> bool:
        return self.checkpoint.create_seed_checkpoint

    @property
    def checkpointer(self) -> CheckpointManager.Config:
        return self.checkpoint

    @checkpointer.setter
    def checkpointer(self, checkpointer: CheckpointManager.Config) -> None:
        self.checkpoint = checkpointer

    @property
    def model(self) -> Decoder.Config | None:
        return getattr(self.model_spec, "model", None)

    @model.setter
    def model(self, model: Decoder.Config) -> None:
        self.model_spec = replace(self._config.model_spec, model=model)


def as_0_4(config: Trainer.Config) -> Trainer.Config:
    return config if isinstance(config, _Config) else _Config(config, config)


def installed_key(key: str) -> str:
    return _KEYS.get(key, key)


def shown_batch_size(config: Trainer.Config, num_tokens: int) -> int:
    return num_tokens // config.training.seq_len


def model_identity(config: Trainer.Config) -> dict[str, str]:
    return {"model_spec.name": config.model_spec.name, "model_spec.flavor": config.model_spec.flavor}


def model_family(config: Trainer.Config) -> str:
    return config.model_spec.name


def model_title(config: Trainer.Config) -> str:
    return f"{config.model_spec.name} {config.model_spec.flavor}"


def optimizer_groups(config: Trainer.Config) -> list[OptimizerGroup]:
    groups = []
    for index, group in enumerate(getattr(config.optimizer, "param_groups", ())):
        key = f"optimizer.param_groups.{index}"
        groups.append(OptimizerGroup(key, group.pattern, f"{key}.optimizer_kwargs", group.optimizer_kwargs))
    return groups
