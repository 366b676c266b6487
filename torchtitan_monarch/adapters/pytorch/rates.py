"""Puts any of torch's schedulers at any step. Many can only go forward, and one step at a time."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import added_groups

_SCHEDULED_KEYS = ("lr", "momentum", "betas")
_STEPS_BETWEEN_MARKS = 32

_Mark = tuple[list[dict[str, Any]], list[dict[str, Any]]]


class SeekableSchedule:
    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
        _check(optimizers, schedulers)
        self._schedulers = schedulers
        self._sizes_at_start = [len(each.optimizer.param_groups) for each in schedulers]
        self._groups = [group for each in schedulers for group in each.optimizer.param_groups]
        self._marks = [self._mark()]
        self._last = 0, self._marks[0]

    def move_to(self, step: int) -> None:
        """To where they are after that many steps, whatever the script has done with them meanwhile."""
        if not self._schedulers:
            return
        self._take_added_groups()
        number = min(step // _STEPS_BETWEEN_MARKS, len(self._marks) - 1)
        start, mark = number * _STEPS_BETWEEN_MARKS, self._marks[number]
        if start <= self._last[0] <= step:
            start, mark = self._last
        self._restore(mark)
        for reached in range(start + 1, step + 1):
            with warnings.catch_warnings(action="ignore"):  # Torch expects an optimizer's step before each.
                for scheduler in self._schedulers:
                    scheduler.step()
            if reached == len(self._marks) * _STEPS_BETWEEN_MARKS:
                self._marks.append(self._mark())
        self._last = step, mark if step == start else self._mark()

    def _take_added_groups(self) -> None:
        """Start again from the first step, as if the groups that were added since had been there."""
        known = set(map(id, self._groups))
        states, values = self._marks[0]
        for optimizer in dict.fromkeys(each.optimizer for each in self._schedulers):
            for group in optimizer.param_groups:
                if id(group) in known:
                    continue
                self._schedule_added_groups()
                first = next(n for n, each in enumerate(self._groups) if each is optimizer.param_groups[0])
                own = {key: group[key] for key in _SCHEDULED_KEYS if key in group}
                values.append(own | {"lr": float(values[first]["lr"]) * group[added_groups.RATE_RATIO]})
                self._groups.append(group)
                self._marks = [(states, values)]
                self._last = 0, self._marks[0]

    def _schedule_added_groups(self) -> None:
        for scheduler, size in zip(self._schedulers, self._sizes_at_start, strict=True):
            if len(scheduler.optimizer.param_groups) > size:
                added_groups.schedule(scheduler, size)

    def _mark(self) -> _Mark:
        values = [{key: group[key] for key in _SCHEDULED_KEYS if key in group} for group in self._groups]
        return copy.deepcopy(([each.state_dict() for each in self._schedulers], values))

    def _restore(self, mark: _Mark) -> None:
        states, values = copy.deepcopy(mark)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        self._schedule_added_groups()
        for group, saved in zip(self._groups, values, strict=True):
            for key, value in saved.items():
                # A compiled step has captured a rate that is a tensor.
                group[key] = (
                    group[key].copy_(torch.as_tensor(value))
                    if isinstance(group[key], torch.Tensor)
                    else value
                )


def _check(optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
            raise ConfigError(
                f"{type(scheduler).__name__} is not a torch LRScheduler that follows the step alone, so a "
                "joiner could not find its rate. Use one that does, or set the rate from run.step."
            )
    for optimizer in optimizers:
        # A scheduler leaves both of these on its optimizer.
        has_one = "step" in vars(optimizer) and "initial_lr" in optimizer.param_groups[0]
        if has_one and not any(each.optimizer is optimizer for each in schedulers):
            raise ConfigError(
                "The optimizer has a scheduler, which would start again with each restart; "
                "pass it as scheduler=."
            )
