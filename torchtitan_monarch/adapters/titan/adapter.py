"""TorchTitan's engine, data and checkpoint format, as the replica sees them."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.components.checkpointer.utils import canonical_fqn

from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.data import AssignedDataLoader
from torchtitan_monarch.adapters.titan.patches.loader_states import read_loader_states
from torchtitan_monarch.adapters.titan.pretrained.titan_model import TitanModel
from torchtitan_monarch.adapters.titan.tallies import tallies_in
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.context import cause_of
from torchtitan_monarch.ft.checkpoint.interfaces import Contents
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.cursor import Cursor
from torchtitan_monarch.ft.state.tallies import Tally
from torchtitan_monarch.store.settings import CheckpointSettings

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.titan.engine import HookedEngine


class TitanAdapter:
    """Implements `TrainerAdapter` for TorchTitan.

    A checkpoint has TorchTitan's own keys, and a run can start from a checkpoint of plain TorchTitan's.
    """

    def __init__(
        self,
        trainer: Trainer,
        engine: HookedEngine,
        checkpointing: CheckpointSettings,
        feed: Feed,
        num_shards: int,
    ) -> None:
        self._engine = engine
        self._num_shards = num_shards
        self._data: AssignedDataLoader = trainer.dataloader
        self._checkpointer = engine.checkpointer
        """TorchTitan's own checkpointer. The trainer gives the engine a stand-in next."""

        self._initial_state = engine.state_dict()
        self.feed = feed
        self.device = engine.device
        self.model_parts = engine.model_parts
        self.known_model = TitanModel(self.model_parts, trainer.tokenizer)
        self.optimizers: Sequence[torch.optim.Optimizer] = list(engine.optim.optimizers)
        self.checkpointing = checkpointing
        rule = getattr(queries.checkpointer_of(trainer.config), "purge_exempt", None)  # 0.3 has none.
        self.is_purge_exempt = None if rule is None else rule.build()
        self.dp_degree = self._data.dp_degree
        self.dp_rank = self._data.dp_rank
        self.has_static_gradients: bool = trainer.has_static_gradients
        self.backward: Backward | None = None
        self.tallies: Sequence[Tally] = tallies_in(self.model_parts)

    @property
    def step(self) -> int:
        return self._engine.step

    def canonical_name(self, name: str) -> str:
        return canonical_fqn(name)

    def go_to_step(self, step: int) -> None:
        self._engine.step = step
        # A job that is bounded by its data may outlast its planned steps, beyond which a schedule can raise.
        self.set_rate(min(step, self._engine.config.training.steps))

    def set_rate(self, step: float) -> None:
        """Between two steps, the rate stays between theirs.

        A schedule is written for whole steps: in the warm-up's last one, its formula goes past the peak.
        """
        around = [] if step == int(step) else [math.floor(step), math.ceil(step)]
        bounds = [self._move_schedule_to(each) for each in around]
        rates = self._move_schedule_to(step)
        if bounds:
            rates = [sorted(three)[1] for three in zip(rates, *bounds, strict=True)]
        # Loading a scheduler does not change its optimizer.
        groups = [group for each in self._engine.optim.lr_schedulers for group in each.optimizer.param_groups]
        for group, lr in zip(groups, rates, strict=True):
            group["lr"] = lr

    def _move_schedule_to(self, step: float) -> list[float]:
        """Return the rate of each group there."""
        schedulers = self._engine.optim.lr_schedulers
        with warnings.catch_warnings(action="ignore"):  # Torch warns of reading a rate outside `step()`.
            schedulers.load_state_dict({**schedulers.state_dict(), "last_epoch": step})
        return [lr for scheduler in schedulers for lr in scheduler.get_last_lr()]

    def cursor(self) -> Cursor:
        return Cursor(self.feed.position, {}, self._engine.state_dict())

    def return_to(self, cursor: Cursor | None) -> None:
        self._engine.load_state_dict(cursor.trainer if cursor else self._initial_state)

    def checkpoint_contents(self, cursor: Cursor | None, loader: dict[str, object], step: int) -> Contents:
        optim = self._engine.optim
        return {
            **ModelWrapper(self.model_parts).state_dict(),
            "optimizer": optim.optimizers,
            "lr_scheduler": optim.lr_schedulers.state_dict() | {"last_epoch": step},
            "dataloader": loader,
            "train_state": (cursor.trainer if cursor else self._initial_state) | {"step": step},
        }

    def load_contents(self, load: Callable[[Contents], None], *, with_optimizer: bool) -> None:
        model = ModelWrapper(self.model_parts)
        optimizers = self._engine.optim.optimizers
        present = optimizers.state_dict() if with_optimizer else {}
        moments = {key: value for key, value in present.items() if not key.startswith("param_groups.")}
        contents = model.state_dict() | ({"optimizer": moments} if moments else {})
        load(contents)
        model.load_state_dict(contents)
        if moments:
            optimizers.load_state_dict(present | contents["optimizer"])

    def load_own_checkpoint(self, path: Path | None) -> str | None:
        config = self._engine.config
        # With `initial_load_in_hf` and no path, TorchTitan loads the weights that lie beside the tokenizer.
        source = str(path or queries.checkpointer_of(config).initial_load_path or config.hf_assets_path)
        # With no path, TorchTitan must not find a checkpoint by itself.
        self._checkpointer.folder = str(path.parent) if path else os.path.join(os.devnull, "none")
        configured = [dict(group) for each in self.optimizers for group in each.param_groups]
        step = int(path.name.removeprefix("step-")) if path else -1
        try:
            is_loaded = self._checkpointer.load(step=step)
        except (AssertionError, CheckpointException) as error:
            cause = cause_of(error)
            if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                raise cause from None
            raise ConfigError(
                f"{source} is damaged or does not fit this job ({cause}). Name another in "
                "checkpoint.load_step, or leave out what does not fit, as with "
                'checkpoint.exclude_from_loading = ["dataloader"].'
            ) from error
        # A checkpoint also has the hyperparameters, but those of the config win.
        groups = [group for each in self.optimizers for group in each.param_groups]
        for group, values in zip(groups, configured, strict=True):
            group.update(values)
        return source if is_loaded else None

    def saved_places(self, source: str) -> list[tuple[int, dict[str, object]]]:
        data = self._data
        states = {} if "dataloader" in self.checkpointing.excluded else read_loader_states(source)
        if not states:
            return []
        if data.is_indexed:
            loader = data.build(0, 1)
            loader.load_state_dict(states)
            return [(loader.inner.next_sample, states)]
        by_rank = {key: states.pop(key) for key in list(states) if re.fullmatch(r"dp_rank_\d+", key)}
        num_ranks = states.get("world_size") or len(by_rank) or data.dp_degree * self._num_shards
        if num_ranks % data.dp_degree:
            raise ConfigError(
                f"{source} has the data cut for {num_ranks} rank(s), which replicas of {data.dp_degree} "
                "data-parallel ranks cannot share. Use a number that divides it, or set "
                'checkpoint.exclude_from_loading = ["dataloader"] to read from the start.'
            )
        places = []
        for rank in range(data.dp_rank, num_ranks, data.dp_degree):
            key = f"dp_rank_{rank}"
            own = {key: by_rank[key]} if key in by_rank else {}
            places.append((0, states | own))
        return places

    def export(self, folder: Path, step: int) -> None:
        self._checkpointer.folder = str(folder)
        self._checkpointer.save(step, last_step=True)
