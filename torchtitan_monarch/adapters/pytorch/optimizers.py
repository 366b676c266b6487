"""Prepares a script's optimizers and schedulers for a replica, which may join or go back at any step."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsFloat, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchtitan_monarch.adapters.pytorch.patches import private
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten
from torchtitan_monarch.ft.state import added_groups, tensors

# Adamax adds its epsilon to a moment.
_NEGLIGIBLE = 1e-7
_SCHEDULED_KEYS = ("lr", "momentum", "betas")
_STEPS_BETWEEN_SNAPSHOTS = 32


def create_state(optimizer: Optimizer) -> None:
    """Make the optimizer's state before its first step, so that a joiner has tensors to heal into.

    The optimizer steps on zero gradients at a rate of zero, and is refused unless its state is then zero.
    """
    groups = optimizer.param_groups
    configured = [dict(group) for group in groups]
    trained = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    for group in groups:
        group.update({key: group[key] * 0 for key in ("lr", "weight_decay") if group.get(key) is not None})
    try:
        optimizer.step()
    except (TypeError, RuntimeError) as error:
        raise _refusal(optimizer, f"it cannot take a plain step ({error})") from error
    for group, before in zip(groups, configured, strict=True):
        if group.get("step") != before.get("step"):
            raise _refusal(optimizer, "it counts its steps outside its state")
        group.update(before)
    for weight in trained:
        weight.grad = None
        for key, value in _leaves(optimizer.state.get(weight, {})):
            if not isinstance(value, torch.Tensor):
                raise _refusal(optimizer, f"its {key!r} is not a tensor")
            if not bool((tensors.local(value).abs() <= (1 if key == "step" else _NEGLIGIBLE)).all()):
                raise _refusal(optimizer, f"its {key!r} does not start from zero, or it has stepped already")


def describe(optimizers: Sequence[Optimizer]) -> dict[str, str]:
    """Return the optimizers' settings by dotted keys, for a checkpoint to record."""
    groups = [group for each in optimizers for group in each.param_groups]
    values = {
        number: {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for number, group in enumerate(groups)
    }
    kinds = [type(each).__name__ for each in optimizers]
    return dict(flatten("optimizer", {"type": kinds, "group_kwargs": values}))


def _leaves(state: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield key, value


def _refusal(optimizer: Optimizer, why: str) -> ConfigError:
    return ConfigError(
        f"This {type(optimizer).__name__} cannot be healed, because {why}. Use a new optimizer whose state "
        "is tensors that start from zero, such as torch's AdamW, Adam, SGD, RMSprop or Adafactor."
    )


class _Snapshot(NamedTuple):
    """The schedule after some number of steps."""

    states: list[dict[str, object]]
    """The state of each scheduler."""

    values: list[dict[str, object]]
    """The scheduled values of each parameter group."""


class SeekableSchedule:
    """Puts any of torch's schedulers at any step.

    A heal or a rollback moves the step either way, but many schedulers can only go forward, one step at a
    time. So this class keeps a snapshot every few steps, and replays from the nearest.
    """

    _last_step: int
    """Where the last move ended. Most moves go one step on from there."""

    _last_snapshot: _Snapshot

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
        _check_schedulers(optimizers, schedulers)
        self._schedulers = schedulers
        self._sizes_at_start = [len(each.optimizer.param_groups) for each in schedulers]
        self._groups = [group for each in schedulers for group in each.optimizer.param_groups]
        self._start_from(self._take_snapshot())

    def move_to(self, step: int) -> None:
        """Put the schedulers where they are after that many steps, whatever the script has done with them."""
        if not self._schedulers:
            return
        self._take_added_groups()
        number = min(step // _STEPS_BETWEEN_SNAPSHOTS, len(self._snapshots) - 1)
        start = number * _STEPS_BETWEEN_SNAPSHOTS
        snapshot = self._snapshots[number]
        if start <= self._last_step <= step:
            start = self._last_step
            snapshot = self._last_snapshot
        self._restore(snapshot)
        for reached in range(start + 1, step + 1):
            with warnings.catch_warnings(action="ignore"):  # Torch expects an optimizer's step before each.
                for scheduler in self._schedulers:
                    scheduler.step()
            if reached == len(self._snapshots) * _STEPS_BETWEEN_SNAPSHOTS:
                self._snapshots.append(self._take_snapshot())
        self._last_snapshot = snapshot if step == start else self._take_snapshot()
        self._last_step = step

    def _start_from(self, first: _Snapshot) -> None:
        self._snapshots = [first]
        self._last_step = 0
        self._last_snapshot = first

    def _take_added_groups(self) -> None:
        """Start again from the first step, as if the groups that were added since had been there."""
        known = set(map(id, self._groups))
        start = self._snapshots[0]
        for optimizer in dict.fromkeys(each.optimizer for each in self._schedulers):
            for group in optimizer.param_groups:
                if id(group) in known:
                    continue
                self._schedule_added_groups()
                first = next(n for n, each in enumerate(self._groups) if each is optimizer.param_groups[0])
                first_lr = float(cast(SupportsFloat, start.values[first]["lr"]))
                start.values.append(_scheduled_in(group) | {"lr": first_lr * group[added_groups.RATE_RATIO]})
                self._groups.append(group)
                self._start_from(start)

    def _schedule_added_groups(self) -> None:
        for scheduler, size in zip(self._schedulers, self._sizes_at_start, strict=True):
            if len(scheduler.optimizer.param_groups) > size:
                added_groups.schedule(scheduler, size)

    def _take_snapshot(self) -> _Snapshot:
        states = [each.state_dict() for each in self._schedulers]
        values = [_scheduled_in(group) for group in self._groups]
        return copy.deepcopy(_Snapshot(states, values))

    def _restore(self, snapshot: _Snapshot) -> None:
        states, values = copy.deepcopy(snapshot)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        self._schedule_added_groups()
        for group, saved in zip(self._groups, values, strict=True):
            for key, value in saved.items():
                if isinstance(group[key], torch.Tensor):  # A compiled step has captured this very tensor.
                    group[key].copy_(torch.as_tensor(value))
                else:
                    group[key] = value


def _scheduled_in(group: Mapping[str, object]) -> dict[str, object]:
    return {key: group[key] for key in _SCHEDULED_KEYS if key in group}


def _check_schedulers(optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
            raise ConfigError(
                f"{type(scheduler).__name__} is not a torch LRScheduler that follows the step alone, so a "
                "joiner could not find its rate. Use one that does, or set the rate from run.step."
            )
    for optimizer in optimizers:
        if private.has_scheduler(optimizer) and not any(each.optimizer is optimizer for each in schedulers):
            raise ConfigError(
                "The optimizer has a scheduler, which would start again with each restart; "
                "pass it as scheduler=."
            )
