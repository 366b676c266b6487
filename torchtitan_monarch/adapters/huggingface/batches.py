"""The Trainer's own batches in its own order, cut into steps that any replica can read by their number."""

import copy
import itertools
from collections.abc import Iterable, Sized
from typing import NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

from torchtitan_monarch.adapters.huggingface.patches import trainer as patches
from torchtitan_monarch.adapters.pytorch.data import SampleNumbers
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL


class StepData(NamedTuple):
    """Holds one rank's part of one optimizer step."""

    batches: list[object]
    weights: list[int]
    """For each batch, the labels that its loss counts, or its rows if the step has no labels."""


class _Order(NamedTuple):
    """An epoch's rows, and where each batch begins among them."""

    rows: np.ndarray
    bounds: np.ndarray


def numbers_of(trainer: Trainer, steps: "StepDataset", first: StepData) -> SampleNumbers:
    """Have the job assign whole steps, so that a step ends with its epoch and GRPO's groups stay whole."""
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
    tokens = sum(first.weights) * args.world_size
    return SampleNumbers(per_epoch=len(steps), per_pass=1, identity=identity, tokens_per_pass=tokens)


class StepDataset(Dataset[StepData]):
    """Gives the batches of any optimizer step of the Trainer's dataloader, by the step's number.

    Its length is one epoch's steps, and the numbers run on through all epochs.
    """

    def __init__(self, trainer: Trainer, loader: DataLoader[object]) -> None:
        self._dataset = loader.dataset
        self.num_rows = len(cast(Sized, loader.dataset))
        self._collate = loader.collate_fn
        self._seed = trainer.args.seed
        # Accelerate has already cut its batches between the ranks of the replica.
        self._first_sampler = cast(Iterable[list[int]], loader.batch_sampler)
        self._num_batches = len(loader)
        self._per_step = trainer.args.gradient_accumulation_steps
        self._first_label = 1 if patches.shifts_labels(trainer) else 0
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
        counts = [self._count_labels(batch) for batch in batches]
        if all(count is None for count in counts):
            return StepData(batches, np.diff(bounds).tolist())
        return StepData(batches, [count or 0 for count in counts])

    def count_batches(self, number: int) -> int:
        """Return the batches that a step accumulates. An epoch's last step may have fewer than the rest."""
        return min(self._per_step, self._num_batches - number % len(self) * self._per_step)

    def epoch_after(self, num_steps: int) -> float:
        """Return the epoch after that many steps, as the Trainer counts it, in batches."""
        epoch, step = divmod(num_steps, len(self))
        return epoch + step * self._per_step / self._num_batches

    def _read(self, rows: list[int]) -> object:
        if read_rows := getattr(self._dataset, "__getitems__", None):
            return self._collate(read_rows(rows))
        return self._collate([self._dataset[row] for row in rows])

    def _count_labels(self, batch: object) -> int | None:
        if not hasattr(batch, "get"):
            return None
        labels = batch.get("labels")
        if not isinstance(labels, torch.Tensor):
            return None
        return int((batch.get("shift_labels", labels[..., self._first_label :]) != IGNORED_LABEL).sum())

    def _start_again(self) -> None:
        self._sampler = copy.deepcopy(self._first_sampler, {id(self._dataset): self._dataset})
        self._next_epoch = 0

    def _order_of(self, epoch: int) -> _Order:
        """Some samplers, such as TRL's, get to an epoch's order only by drawing those before it."""
        if epoch not in self._orders and epoch < self._next_epoch:
            self._start_again()
        while epoch not in self._orders:
            # What a lost replica leaves may be of the epoch before.
            kept = {key: order for key, order in self._orders.items() if key == self._next_epoch - 1}
            self._orders = kept | {self._next_epoch: self._draw(self._next_epoch)}
            self._next_epoch += 1
        return self._orders[epoch]

    def _draw(self, epoch: int) -> _Order:
        sampler: object = self._sampler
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
