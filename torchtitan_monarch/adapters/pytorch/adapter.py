"""A script's model, optimizers and schedulers, as the replica sees them."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.distributed.checkpoint.stateful import Stateful

from torchtitan_monarch.adapters.pytorch.optimizers import SeekableSchedule
from torchtitan_monarch.adapters.pytorch.patches import private
from torchtitan_monarch.adapters.pytorch.random_state import RandomState
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import Contents, KnownModel
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.cursor import Cursor
from torchtitan_monarch.ft.state.tallies import Tally
from torchtitan_monarch.store.settings import CheckpointSettings

# A product that should be a whole number may fall short of it by less than this.
_ROUNDING = 1e-6


class ScriptAdapter:
    """Implements `TrainerAdapter` for a module, its optimizers and its schedulers.

    A script has no trainer, so this class counts the steps, sets the rate, and chooses a checkpoint's keys.
    """

    # Every rank is fed the whole replica's sample numbers.
    dp_degree = 1
    dp_rank = 0
    tallies: Sequence[Tally] = ()

    def __init__(
        self,
        context: RankContext,
        checkpointing: CheckpointSettings,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedule: SeekableSchedule,
        feed: Feed,
        *,
        scheduled_steps: float,
        state: Stateful | None,
        known_model: KnownModel | None,
        random: RandomState,
    ) -> None:
        """`scheduled_steps` is the length that the script has given its schedulers."""
        self._link = context.link
        self._data_spec = context.rules.data_spec
        self._model = model
        self._schedule = schedule
        self._scheduled_steps = scheduled_steps
        self._state = state
        self._initial_state = copy.deepcopy(state.state_dict()) if state else None
        self.device = next(weight.device for weight in model.parameters() if weight.requires_grad)
        self._random = random
        self.model_parts: Sequence[torch.nn.Module] = [model]
        self.optimizers = optimizers
        self.checkpointing = checkpointing
        self.feed = feed
        self.known_model = known_model
        self.has_static_gradients = False
        self.backward: Backward | None = None
        self.step = 0

    def advance(self) -> None:
        """Begin the next step, at the rate that follows the steps so far."""
        self.go_to_step(self.step)
        self.step += 1

    def canonical_name(self, name: str) -> str:
        return private.canonical_name(name)

    def go_to_step(self, step: int) -> None:
        self.step = step
        if not self._data_spec.is_bounded:  # Otherwise the rate follows the data, through `set_rate`.
            self._schedule.move_to(min(step, math.ceil(self._scheduled_steps)))

    def set_rate(self, step: float) -> None:
        """The script does not know the job's size, so its schedule is read at the share that is done."""
        data_spec = self._data_spec
        if data_spec.max_tokens is None:
            total = math.ceil((data_spec.epochs or 0) * data_spec.samples_per_epoch)
            per_pass = data_spec.pass_size
        else:
            total = data_spec.max_tokens
            per_pass = data_spec.pass_tokens
        share = step * data_spec.global_passes * per_pass / total
        self._schedule.move_to(max(0, int(share * self._scheduled_steps + _ROUNDING)))

    def cursor(self) -> Cursor:
        own = self._state.state_dict() if self._state else None
        random = None if self._random.follows_data else self._random.state_dict()
        return Cursor(self.feed.position, {}, {"random": random, "own": own})

    def return_to(self, cursor: Cursor | None) -> None:
        saved = cursor.trainer if cursor else {}
        member = self._link.member
        num_batches = cursor.position.batches if cursor else 0
        if "random" in saved and saved["random"] is None:
            self._random.follow_data()  # The run did so when it was saved.
        self._random.return_to(saved.get("random"), member.slot if member else 0, num_batches)
        if self._state is not None:
            self._state.load_state_dict(saved.get("own") or copy.deepcopy(self._initial_state or {}))

    def checkpoint_contents(self, cursor: Cursor | None, loader: dict[str, object], step: int) -> Contents:
        return {**self._weights(), **self._moments(), "train_state": {"step": step}}

    def load_contents(self, load: Callable[[Contents], None], *, with_optimizer: bool) -> None:
        contents = self._weights() | (self._moments() if with_optimizer else {})
        load(contents)
        # Tensors are loaded in place. This is for a module's extra state, and for its hooks.
        self._model.load_state_dict(
            {name: contents[self.canonical_name(name)] for name in self._model.state_dict()}
        )

    def load_own_checkpoint(self, path: Path | None) -> str | None:
        if path is not None:
            raise ConfigError(f"{path} was not written by `launch`; move it, or choose another dump_folder.")
        return None

    def saved_places(self, source: str) -> list[tuple[int, dict[str, object]]]:
        return []

    def export(self, folder: Path, step: int) -> None:
        raise AssertionError("a script asks for no export: its code after the loop has the final weights")

    def _weights(self) -> Contents:
        return {self.canonical_name(name): value for name, value in self._model.state_dict().items()}

    def _moments(self) -> Contents:
        states = {
            self.canonical_name(name): dict(optimizer.state[weight])
            for optimizer in self.optimizers
            for name, weight in self._model.named_parameters()
            if optimizer.state.get(weight)
        }
        return {"optimizer": {"state": states}} if states else {}
