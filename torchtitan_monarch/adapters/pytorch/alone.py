"""A script's steps with no launcher: the same data and the same rates, and no checkpoints."""

import math
from collections.abc import Callable
from typing import SupportsFloat

import torch

from torchtitan_monarch.adapters.pytorch.numbers import SampleNumbers
from torchtitan_monarch.adapters.pytorch.rates import SeekableSchedule

_PASSES_AHEAD = 1000


class Alone:
    """It has the methods of `Session`."""

    def __init__(
        self,
        model: torch.nn.Module,
        rates: SeekableSchedule,
        numbers: SampleNumbers,
        steps: int | None,
        epochs: float | None,
        passes: int,
    ) -> None:
        self._model, self._rates, self._numbers = model, rates, numbers
        self._step_size = numbers.per_pass * passes
        self._end = steps * self._step_size if steps else math.ceil((epochs or 0) * numbers.per_epoch)
        self._is_reduced = self._is_over = False
        self.step = 0

    def next_step(self) -> list[range] | None:
        self._is_reduced = False
        self._model.zero_grad()
        self._rates.move_to(self.step)
        if not (passes := self._next(self._step_size)):
            self._is_over = True
            return None
        self.step += 1
        return passes

    def upcoming(self) -> list[range]:
        return self._next(_PASSES_AHEAD * self._numbers.per_pass)

    def before_last_pass(self) -> None:
        """There is nobody to reduce with."""

    def reduce(self) -> bool:
        self._is_reduced = True
        return True

    def log(self, loss: SupportsFloat) -> None:
        """There is no record."""

    def validate(self, score: Callable[[], SupportsFloat]) -> float | None:
        was_reduced, self._is_reduced = self._is_reduced, False
        return float(score()) if was_reduced or self._is_over else None

    def finish(self) -> None:
        self._end = 0

    def _next(self, count: int) -> list[range]:
        start = self.step * self._step_size
        return self._numbers.passes_in(start, min(start + count, self._end))
