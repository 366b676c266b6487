"""Measures a script's tokens per second, which the script's framework does not."""

import time
from collections.abc import Mapping, Sequence

import torch


class SpeedMeter:
    """Counts one rank's tokens, and the time that they took, from one logged step to the next."""

    def __init__(self) -> None:
        self._began_at: float | None = None
        self._num_tokens = 0
        self._step_tokens = 0

    def begin_step(self) -> None:
        self._step_tokens = 0
        if self._began_at is None:
            self._began_at = time.perf_counter()

    def count(self, batch: object) -> None:
        self._step_tokens += tokens_in(batch)

    def keep_step(self) -> None:
        """Only a step that the sync has admitted counts, so one that is computed again counts once."""
        self._num_tokens += self._step_tokens
        self._step_tokens = 0

    def leave_out(self, seconds: float) -> None:
        if self._began_at is not None:
            self._began_at += seconds

    def take(self) -> float:
        """Return the tokens per second since the last call."""
        assert self._began_at is not None
        now = time.perf_counter()
        speed = self._num_tokens / (now - self._began_at)
        self._began_at = now
        self._num_tokens = 0
        return speed


def tokens_in(batch: object) -> int:
    """Return the number of a batch's token ids, or of its samples if it does not begin with such ids."""
    if isinstance(batch, torch.Tensor):
        if batch.ndim == 2 and batch.dtype in (torch.int64, torch.int32):
            return batch.numel()
        return len(batch) if batch.ndim else 1
    if isinstance(batch, Mapping):
        return tokens_in(batch["input_ids"] if "input_ids" in batch else next(iter(batch.values()), ()))
    if isinstance(batch, Sequence):
        return tokens_in(batch[0]) if batch and isinstance(batch[0], torch.Tensor) else len(batch)
    return 0
