"""Finds the `GradScaler` that a loop uses."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.amp import GradScaler


@contextlib.contextmanager
def watching_scalers() -> Iterator[list[GradScaler]]:
    """Yield a list that gains each enabled scaler which scales a loss meanwhile.

    Why: a loop hands `run.backward` only its scaled loss, and nothing leads from that tensor to the scaler.

    Remove when torch has a hook for `GradScaler.scale`, or when a `Run` must be given the scaler.
    """
    found: list[GradScaler] = []
    scale = GradScaler.scale

    def note_and_scale(scaler: GradScaler, outputs: torch.Tensor | Iterable[torch.Tensor]) -> object:
        if scaler.is_enabled() and scaler not in found:
            found.append(scaler)
        return scale(scaler, outputs)

    GradScaler.scale = note_and_scale  # type: ignore[method-assign, assignment]
    try:
        yield found
    finally:
        GradScaler.scale = scale  # type: ignore[method-assign]
