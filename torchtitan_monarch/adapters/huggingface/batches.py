"""The Trainer's own batches in its own order, cut into steps that any replica can read by their number."""

import copy
import itertools
from collections.abc import Sized
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from torchtitan_monarch.adapters.huggingface import shims
from torchtitan_monarch.adapters.pytorch.numbers import SampleNumbers
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL


class StepData(NamedTuple):
    """One rank's part of one optimizer step."""

    batches: list[Any]
    weight: int
    """The labels that its loss counts, or its rows if it has no labels."""


class _Order(NamedTuple):
    """An epoch's rows, and where each batch begins among them."""

    rows: np.ndarray
    bounds: np.ndarray


def numbers_of(trainer: Trainer, steps: "StepDataset", first: StepData) -> SampleNumbers:
    """The job deals whole steps, so a step ends with its epoch, and GRPO's groups stay together."""
    args = trainer.args
    identity = {
        "the dataset's length": steps.num_rows,
        "a replica's batch": trainer.get_total_train_batch_size(args),
        "the shuffle's seed": args.seed if args.data_seed is None else args.data_seed,
        "train_sampling_strategy": args.train_sampling_strategy,
        "shuffle_dataset": getattr(args, "shuffle_dataset", None),
        "num_generations": getattr(args, "num_generations", None),
        "num_iterations": getattr(args, "num_iterations", None),
    }
    tokens = first.weight * args.world_size
    return SampleNumbers(per_epoch=len(steps), per_pass=1, identity=identity, tokens_per_pass=tokens)


class StepDataset:
    """Its length is one epoch's steps, and its numbers run on through all epochs."""

    def __init__(self, trainer: Trainer, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self.num_rows = len(cast(Sized, loader.dataset))
        self._collate, self._seed = loader.collate_fn, trainer.args.seed
        # Accelerate has already cut its batches between the ranks of the replica.
        self._first_sampler = loader.batch_sampler
        self._num_batches, self._per_step = len(loader), trainer.args.gradient_accumulation_steps
        self._first_label = int(shims.shifts_labels(trainer))
        self._orders: dict[int, _Order] = {}
        self._start_again()

    def __len__(self) -> int:
        return -(-self._num_batches // self._per_step)

    def __getitem__(self, number: int) -> StepData:
        epoch, step = divmod(number, len(self))
        rows, bounds = self._order_of(epoch)
        bounds = bounds[step * self._per_step : (step + 1) * self._per_step + 1]
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        batches = [self._read(rows[start:end].tolist()) for start, end in itertools.pairwise(bounds)]
        counts = [count for batch in batches if (count := self._count_labels(batch)) is not None]
        return StepData(batches, sum(counts) if counts else int(bounds[-1] - bounds[0]))

    def epoch_after(self, num_steps: int) -> float:
        """As the Trainer counts it, in batches."""
        epoch, step = divmod(num_steps, len(self))
        return epoch + step * self._per_step / self._num_batches

    def _read(self, rows: list[int]) -> Any:
        if getattr(self._dataset, "__getitems__", None):
            return self._collate(self._dataset.__getitems__(rows))
        return self._collate([self._dataset[row] for row in rows])

    def _count_labels(self, batch: Any) -> int | None:
        if not hasattr(batch, "get") or not isinstance(labels := batch.get("labels"), torch.Tensor):
            return None
        return int((batch.get("shift_labels", labels[..., self._first_label :]) != IGNORED_LABEL).sum())

    def _start_again(self) -> None:
        self._sampler: Any = copy.deepcopy(self._first_sampler, {id(self._dataset): self._dataset})
        self._next_epoch = 0

    def _order_of(self, epoch: int) -> _Order:
        """Some samplers, such as TRL's, reach an epoch's order only by drawing those before it."""
        if epoch not in self._orders and epoch < self._next_epoch:
            self._start_again()
        while epoch not in self._orders:
            # What a lost replica leaves may be of the epoch before.
            kept = {key: order for key, order in self._orders.items() if key == self._next_epoch - 1}
            self._orders = kept | {self._next_epoch: self._draw(self._next_epoch)}
            self._next_epoch += 1
        return self._orders[epoch]

    def _draw(self, epoch: int) -> _Order:
        sampler = self._sampler
        while sampler is not None:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        # A sampler that draws from torch's own generator must give every replica the same order.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + epoch)
            batches = list(self._sampler)
        if len(batches) != self._num_batches:
            raise ConfigError(
                f"The Trainer's sampler gave {len(batches)} batches in epoch {epoch}, and its length is "
                f"{self._num_batches}. Replicas share out an epoch by number, so the two must agree."
            )
        rows = np.fromiter(itertools.chain.from_iterable(batches), dtype=np.int64)
        return _Order(rows, np.cumsum([0, *map(len, batches)]))
