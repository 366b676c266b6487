"""A script's data. The job assigns sample numbers, and the script's own `DataLoader` reads those samples."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from torchtitan_monarch.adapters.pytorch.random_state import derive_seed, seed_host
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.data.order import SampleOrder, SplitRows
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.assignments import DataSpec, Piece
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch

Sample = TypeVar("Sample")
Collated = TypeVar("Collated")

_WORKER_OPTIONS = (
    "num_workers", "prefetch_factor", "timeout", "worker_init_fn", "multiprocessing_context", "pin_memory",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SampleNumbers:
    """Describes data by the numbers of its samples, which is all that the job needs to assign it.

    The numbers count on through the epochs, and every rank of a replica is given the same numbers.
    """

    per_epoch: int
    per_pass: int
    """The samples in one pass of a whole replica."""

    identity: Mapping[str, int | float | str | bool | None] = field(default_factory=dict)
    """All that decides which sample a number stands for. A resume refuses other values."""

    tokens_per_pass: int | None = None
    """About what all ranks together tell `ScriptSteps.count_tokens`. Without it, a sample is one token."""

    def steps_for(self, epochs: float, passes: int) -> float:
        """Return the steps that one replica would take by itself. The last may be a fraction."""
        return math.ceil(epochs * self.per_epoch) / (self.per_pass * passes)

    def data_spec(self, settings: FaultToleranceConfig, epochs: float | None, passes: int) -> DataSpec:
        """Describe the data for the job's rules. A bound in the settings takes the place of the script's."""
        epochs = settings.max_epochs if settings.is_bounded_by_data else epochs
        return DataSpec(
            is_indexed=True,
            samples_per_epoch=self.per_epoch,
            epochs=epochs,
            batch_size=self.per_pass,
            pass_tokens=self.tokens_per_pass or self.per_pass,
            passes=passes,
            global_passes=settings.num_replicas * passes,
            max_tokens=settings.max_tokens,
            is_bounded=epochs is not None or settings.max_tokens is not None,
        )

    def passes_in(self, start: int, end: int) -> list[range]:
        """Cut a range of numbers into passes."""
        return [range(first, min(first + self.per_pass, end)) for first in range(start, end, self.per_pass)]


class NumberLoader:
    """Gives the replica's feed an indexed loader, whose batches have the sample numbers as their labels."""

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

    def state_dict(self) -> dict[str, object]:
        return dict(self._identity)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Refuse a run whose numbers stood for other samples. There is nothing to load."""
        old = state_dict
        new = self._identity
        if keys := sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
            changes = "; ".join(f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in keys)
            raise ConfigError(
                f"The data is not what this run began with: {changes}. Set it back, choose another "
                "dump_folder, or pass --checkpoint.exclude_from_loading dataloader to read from the start."
            )


def numbers_in(batch: Batch) -> range:
    """Return the sample numbers in a batch of `NumberLoader`, less any that the feed has masked."""
    labels = batch[1]
    first = int(labels[0])
    return range(first, first + int((labels != IGNORED_LABEL).sum()))


class NumberCutter:
    """Implements `Cutter` where a number stands for several batches, each of which is then a part."""

    def __init__(self, num_parts: int, count_parts: Callable[[int], int]) -> None:
        """`count_parts` gives the parts that a number really has, which may be fewer at an epoch's end."""
        self.num_parts = num_parts
        self._count_parts = count_parts

    def cut(self, batch: Batch, piece: Piece) -> list[Batch]:
        parts = range(piece.first_part, min(piece.end_part, self._count_parts(piece.span.start)))
        return [({"parts": parts}, batch[1])] if parts else []

    def size_of(self, batch: Batch) -> float:
        return len(batch[0]["parts"]) / self.num_parts

    def filler(self) -> Batch:
        raise AssertionError("every rank is fed the same numbers, and so needs as many passes")


def parts_in(batch: Batch) -> range | None:
    """Return the parts that `NumberCutter` has left in a batch, or None if the batch is whole."""
    return batch[0].get("parts")


class LoaderBatches:
    """Reads the batches that sample numbers stand for, as the script's `DataLoader` would collate them.

    Rank r takes the r-th batch of each pass's numbers.
    """

    def __init__(self, loader: DataLoader[object]) -> None:
        self._size = _checked_batch_size(loader)
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self.num_ranks = dist.get_world_size() if dist.is_initialized() else 1
        length = len(cast(Sized, loader.dataset))
        self._length = length
        per_epoch = length - length % self._size if loader.drop_last else length
        if not per_epoch:
            raise ConfigError(f"The dataset has {length} samples, which is not one batch; use more data.")
        seeds = [_shuffle_seed_of(loader)]
        if self.num_ranks > 1:
            dist.broadcast_object_list(seeds, src=0)  # A script may seed each rank in its own way.
        self._order = SampleOrder([SplitRows(length, "all", 1)], [length], seeds[0])
        self.numbers = SampleNumbers(
            per_epoch=per_epoch,
            per_pass=self._size * self.num_ranks,
            identity={"length": length, "the shuffle's seed": seeds[0]},
        )
        self.reader = ReadAhead(loader, loader.dataset, loader.collate_fn, self._indices)

    def num_rows(self, numbers: range) -> int:
        """Count this rank's samples in a pass. With none, as at the data's end, its batch is a stand-in."""
        return len(self._own(numbers))

    def stand_in(self) -> object:
        """Return a batch for a pass that is thrown away."""
        return self.reader.read_once(self._indices(range(self._size)))

    def _own(self, numbers: range) -> range:
        return numbers[self._rank * self._size : (self._rank + 1) * self._size]

    def _indices(self, numbers: range) -> list[int]:
        indices = []
        for number in self._own(numbers) or numbers[: self._size]:
            epoch, place = divmod(number, self.numbers.per_epoch)
            indices.append(self._order.locate(epoch * self._length + place)[1])
        return indices


def _checked_batch_size(loader: DataLoader[object]) -> int:
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"The data is a {type(loader).__name__}; wrap it in a torch DataLoader.")
    if isinstance(loader.dataset, IterableDataset):
        raise ConfigError(
            "An IterableDataset cannot be shared out among replicas; use a dataset with __len__ and "
            "__getitem__."
        )
    if loader.batch_size is None:
        raise ConfigError("The DataLoader has no batch_size; give it one, and no batch_sampler.")
    return loader.batch_size


def _shuffle_seed_of(loader: DataLoader[object]) -> int | None:
    """Return None if the loader does not shuffle."""
    sampler = loader.sampler
    if type(sampler) is SequentialSampler:
        return None
    if type(sampler) is DistributedSampler:
        return sampler.seed if sampler.shuffle else None
    is_whole = isinstance(sampler, Sized) and len(sampler) == len(cast(Sized, loader.dataset))
    if type(sampler) is RandomSampler and is_whole and not sampler.replacement:
        return (sampler.generator or torch.default_generator).initial_seed()
    raise ConfigError(
        f"The DataLoader's {type(sampler).__name__} chooses samples in its own way, and the job assigns each "
        "once in an epoch. Use shuffle=True or False, and make the choice in the dataset, as with Subset."
    )


class ReadAhead(Generic[Sample, Collated]):
    """Keeps `DataLoader` workers reading the passes that are likely to come next.

    A commit can assign other data than was expected. The workers then stay, and are given the new passes.
    """

    def __init__(
        self,
        like: DataLoader[object],
        dataset: Dataset[Sample],
        collate: Callable[[list[Sample]], Collated],
        indices: Callable[[range], list[int]],
    ) -> None:
        """`like` gives the workers' options, and `indices` gives this rank's rows for a pass's numbers."""
        self._options = {name: getattr(like, name) for name in _WORKER_OPTIONS}
        self._dataset = dataset
        self._collate = collate
        self._planned: deque[range] = deque()
        self._sampler = _PassSampler(indices)
        self._loader: DataLoader[Sample] | None = None
        self._batches: Iterator[Collated] = iter(())

    def seed_by(self, seed_of: Callable[[range, bool], int | None]) -> None:
        """Read each pass under the seed that this gives, so that a random augmentation follows the data.

        `seed_of` is also told whether a worker reads the pass.
        """
        has_workers = self._options["num_workers"] > 0
        self._sampler.seed_of = lambda numbers: seed_of(numbers, has_workers)

    def read(self, numbers: range, upcoming: Callable[[], list[range]]) -> Collated:
        """Return the batch of a pass. If another pass was expected, `upcoming` gives the new plan."""
        if not self._planned or self._planned[0] != numbers:
            self._sampler.passes = [numbers, *upcoming()]
            self._planned = deque(self._sampler.passes)
            if self._loader is None:
                # The workers' seeds come from this seed, so no two processes of a job draw the same numbers.
                rank = dist.get_rank() if dist.is_initialized() else 0
                base_seed = derive_seed(torch.initial_seed(), numbers.start, rank)
                options = self._options | {"persistent_workers": self._options["num_workers"] > 0}
                self._loader = self._new_loader(self._sampler, base_seed, options)
            self._batches = iter(self._loader)
        self._planned.popleft()
        seed = self._sampler.seed_of(numbers)
        if seed is not None and not self._options["num_workers"]:
            seed_host(seed)
        return next(self._batches)

    def read_once(self, indices: list[int]) -> Collated:
        """Read a batch in this process, and leave what is being read ahead as it is."""
        return next(iter(self._new_loader([indices], 0, {})))

    def close(self) -> None:
        """End the workers."""
        self._loader = None
        self._batches = iter(())

    def _new_loader(
        self, batch_sampler: Iterable[list[int]], seed: int, options: Mapping[str, object]
    ) -> DataLoader[Sample]:
        """Make a loader with a generator of its own, so that it draws nothing from the script's."""
        return DataLoader(
            self._dataset,
            batch_sampler=batch_sampler,
            collate_fn=self._collate,
            generator=torch.Generator(torch.get_default_device()).manual_seed(seed),
            **options,  # type: ignore[arg-type]
        )


class _PassSampler:
    """Serves as a batch sampler whose passes can be changed, so that the workers stay."""

    def __init__(self, indices: Callable[[range], list[int]]) -> None:
        self._indices = indices
        self.passes: list[range] = []
        self.seed_of: Callable[[range], int | None] = lambda numbers: None

    def __iter__(self) -> Iterator[list[int]]:
        for numbers in self.passes:
            seed = self.seed_of(numbers)
            indices = self._indices(numbers)
            yield indices if seed is None else _SeededIndices(indices, seed)


class _SeededIndices(list[int]):
    """A batch's indices, which seed the worker that unpickles them, just before it reads the batch.

    A `DataLoader` has no hook there, and wrapping the dataset would hide it from a `worker_init_fn`.
    """

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Callable[[list[int], int], list[int]], tuple[list[int], int]]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    seed_host(seed)
    return indices
