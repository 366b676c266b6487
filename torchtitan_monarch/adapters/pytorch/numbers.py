"""Data as the numbers of its samples, which is all that the ledger needs to deal it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch


@dataclass(frozen=True, kw_only=True)
class SampleNumbers:
    """They count on through the epochs, and every rank of a replica is given the same ones."""

    per_epoch: int
    per_pass: int
    """Of a whole replica."""

    identity: Mapping[str, int | float | str | bool | None] = field(default_factory=dict)
    """What decides which sample a number stands for. A resume refuses another."""

    tokens_per_pass: int | None = None
    """About what `Session.weigh` will be told by all ranks. Without it, each number is a token."""

    def steps_for(self, epochs: float, passes: int) -> float:
        """Those of one replica by itself. The last may be a fraction."""
        return math.ceil(epochs * self.per_epoch) / (self.per_pass * passes)

    def data_spec(self, settings: FaultToleranceConfig, epochs: float | None, passes: int) -> DataSpec:
        """A bound in the settings takes the place of the script's."""
        epochs = settings.max_epochs if settings.is_bounded_by_data else epochs
        return DataSpec(
            is_indexed=True,
            samples_per_epoch=self.per_epoch,
            epochs=epochs,
            batch_size=self.per_pass,
            pass_tokens=self.tokens_per_pass or self.per_pass,
            passes=passes,
            global_passes=settings.num_replicas * passes,
            keeps_global_batch=settings.enable_constant_global_batch,
            max_tokens=settings.max_tokens,
            is_bounded=epochs is not None or settings.max_tokens is not None,
        )

    def passes_in(self, start: int, end: int) -> list[range]:
        return [range(first, min(first + self.per_pass, end)) for first in range(start, end, self.per_pass)]


class NumberLoader:
    """An indexed loader whose labels are the numbers."""

    def __init__(self, numbers: SampleNumbers) -> None:
        self._size = numbers.per_pass
        self._identity = {"samples": numbers.per_epoch, **numbers.identity}
        self.next_sample = 0

    def seek_sample(self, sample: int) -> None:
        self.next_sample = sample

    def __iter__(self) -> Iterator[Batch]:
        while True:
            self.next_sample += self._size
            yield {}, torch.arange(self.next_sample - self._size, self.next_sample, device="cpu")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._identity)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        old, new = state_dict, self._identity
        if keys := sorted(key for key in old | new if old.get(key) != new.get(key)):
            changes = "; ".join(f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in keys)
            raise ConfigError(
                f"The data is not what this run began with: {changes}. Set it back, choose another "
                "dump_folder, or pass --checkpoint.exclude_from_loading dataloader to read from the start."
            )


def numbers_in(batch: Batch) -> range:
    labels = batch[1]
    return range(int(labels[0]), int(labels[0]) + int((labels != IGNORED_LABEL).sum()))
