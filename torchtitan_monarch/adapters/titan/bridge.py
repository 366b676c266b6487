"""TorchTitan's trainer behind the runtime's `Trainer` interface."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.components.checkpointer.utils import canonical_fqn

from torchtitan_monarch.adapters.titan.data import SlotDataLoader
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.runtime.settings import Checkpointing
from torchtitan_monarch.ft.runtime.trainer import Contents
from torchtitan_monarch.ft.state.cursor import Cursor, Position


class Bridge:
    def __init__(self, trainer: Any, checkpointing: Checkpointing, batches_per_step: int) -> None:
        self._trainer = trainer
        self._data: SlotDataLoader = trainer.dataloader
        self._checkpointer = trainer.checkpointer
        self._batches_per_step = batches_per_step
        self._initial_state = trainer.state_dict()
        self.device = trainer.device
        self.model_parts = trainer.model_parts
        self.optimizers: Sequence[torch.optim.Optimizer] = list(trainer.optimizers)
        self.checkpointing = checkpointing
        self.dp_degree = self._data.dp_degree

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def position(self) -> Position:
        return self._data.position

    def canonical_name(self, name: str) -> str:
        return canonical_fqn(name)

    def go_to_step(self, step: int) -> None:
        self._trainer.step, schedulers = step, self._trainer.lr_schedulers
        with warnings.catch_warnings(action="ignore"):  # Torch warns of reading a rate outside `step()`.
            schedulers.load_state_dict({**schedulers.state_dict(), "last_epoch": step})
        # Loading a scheduler does not reach its optimizer.
        for scheduler in schedulers:
            for group, lr in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
                group["lr"] = lr

    def cursor(self) -> Cursor:
        return Cursor(self.position, self._data.state_dict(), self._trainer.state_dict())

    def seek(self, slot: int, cursor: bytes | None) -> None:
        self._data.seek(slot, cursor)
        # A stream can take long to reach its cursor, and that must not pass for a hung step.
        self._data.has(1)
        self._trainer.load_state_dict(Cursor.decode(cursor).trainer if cursor else self._initial_state)

    def skip_step(self) -> None:
        self._data.skip(self._batches_per_step)

    def checkpoint_contents(self, cursor: Cursor) -> Contents:
        trainer = self._trainer
        return {
            **ModelWrapper(self.model_parts).state_dict(),
            "optimizer": trainer.optimizers,
            "lr_scheduler": trainer.lr_schedulers,
            "dataloader": cursor.loader,
            "train_state": cursor.trainer | {"step": self.step},
        }

    def load_contents(self, load: Callable[[Contents], None], *, with_optimizer: bool) -> None:
        model = ModelWrapper(self.model_parts)
        contents = model.state_dict() | ({"optimizer": self._trainer.optimizers} if with_optimizer else {})
        load(contents)
        model.load_state_dict(contents)

    def load_own_checkpoint(self, path: Path | None) -> str | None:
        source = str(path) if path else self._trainer.config.checkpoint.initial_load_path
        if path is not None:
            self._checkpointer.folder = str(path.parent)
        try:
            is_loaded = self._checkpointer.load(step=int(path.name.removeprefix("step-")) if path else -1)
        except AssertionError as error:
            raise ConfigError(
                f"{source} does not fit this job ({error}). To read the data from the start, "
                'set checkpoint.exclude_from_loading = ["dataloader"].'
            ) from error
        return source if is_loaded else None

    def export(self, folder: Path, step: int) -> None:
        config = self._trainer.config.checkpoint
        wants_dtype = config.last_save_model_only and config.export_dtype != "float32"
        if config.enable and (config.last_save_in_hf or wants_dtype):
            self._checkpointer.folder = str(folder)
            self._checkpointer.save(step, last_step=True)
