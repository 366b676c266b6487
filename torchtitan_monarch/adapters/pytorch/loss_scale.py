"""Lets a loop use a `GradScaler` when the replicas sum their gradients."""

import math

import torch
from torch.amp import GradScaler

from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors

# A scale is a float32.
_MAX_EXPONENT = 127


class LossScale:
    """Keeps a replica's loss scale out of the sync, so that the scale need not be shared or healed.

    A replacement begins with another scale than its peers have reached, so scaled gradients cannot be summed.
    And a scaler that skipped a step by itself would leave its replica with other weights than the rest.

    So the gradients are unscaled before the sync, and the scaler holds a scale of 1 for the loop's own
    `unscale_`. The scale is kept at a power of two, so that it changes no bit of a gradient. After an
    overflow the replica lowers its scale and takes the step's passes again, before any peer has seen them.
    """

    def __init__(self, scaler: GradScaler, model: torch.nn.Module, ranks: Ranks) -> None:
        self._scaler = scaler
        self._model = model
        self._ranks = ranks
        self.value = 1.0
        """The scale of the step under way."""

        self._value_at_start = 1.0
        self._is_unscaled = False

    def state(self) -> tuple[float, bool]:
        """Return what `begin_step` goes on from, besides the scaler's own state."""
        return self.value, self._is_unscaled

    def restore(self, state: tuple[float, bool]) -> None:
        self.value, self._is_unscaled = state

    def begin_step(self) -> None:
        """Give the scaler its scale again, with any growth that its `update` has made from 1."""
        value = self._scaler.get_scale() * (self.value if self._is_unscaled else 1.0)
        self._is_unscaled = False
        self._value_at_start = 2.0 ** min(round(math.log2(value)), _MAX_EXPONENT)
        self._set(self._value_at_start)

    def backs_off(self, loss: torch.Tensor) -> bool:
        """After the last pass, lower the scale if it has caused an overflow, and return whether it has.

        If no scale would help, the gradients are left for the sync to reject.
        """
        are_finite = [gradient.isfinite().all() for gradient in self._gradients()]
        if self._ranks.all(bool(torch.stack([*are_finite, loss.isfinite()]).all())):
            return False
        if self.value <= 1 or not self._ranks.all(not loss.isnan().item()):
            self._set(self._value_at_start)
            return False
        self._set(self.value / 2)
        return True

    def unscale(self) -> None:
        for gradient in self._gradients():
            gradient.div_(self.value)
        self._scaler.update(new_scale=1.0)
        self._is_unscaled = True

    def _set(self, value: float) -> None:
        self.value = value
        self._scaler.update(new_scale=value)

    def _gradients(self) -> list[torch.Tensor]:
        return [tensors.local(weight.grad) for weight in self._model.parameters() if weight.grad is not None]
