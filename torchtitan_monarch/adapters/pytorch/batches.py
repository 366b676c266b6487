"""The script's own `DataLoader`, made to read the samples that it is dealt."""

from collections.abc import Callable, Sized
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from torchtitan_monarch.adapters.pytorch.numbers import SampleNumbers
from torchtitan_monarch.adapters.pytorch.read_ahead import ReadAhead
from torchtitan_monarch.data.order import SampleOrder, SplitRows
from torchtitan_monarch.errors import ConfigError


class Batches:
    """Rank r takes the r-th batch of each pass's numbers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._size = _check(loader)
        self._rank, self.num_ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._length = length = len(cast(Sized, loader.dataset))
        per_epoch = length - length % self._size if loader.drop_last else length
        if not per_epoch:
            raise ConfigError(f"The dataset has {length} samples, which is not one batch; use more data.")
        seeds = [_seed_of(loader)]
        if self.num_ranks > 1:
            dist.broadcast_object_list(seeds, src=0)  # A script may seed each rank in its own way.
        self._order = SampleOrder([SplitRows(length, "all", 1)], [length], seeds[0])
        identity = {"length": length, "the shuffle's seed": seeds[0]}
        self.numbers = SampleNumbers(
            per_epoch=per_epoch, per_pass=self._size * self.num_ranks, identity=identity
        )
        self._reader = ReadAhead(loader, loader.dataset, loader.collate_fn, self._indices)

    def num_rows(self, numbers: range) -> int:
        """With none, as in the last pass of the data, this rank's batch is a stand-in."""
        return len(self._own(numbers))

    def read(self, numbers: range, upcoming: Callable[[], list[range]]) -> Any:
        return self._reader.read(numbers, upcoming)

    def stand_in(self) -> Any:
        """For a pass that is thrown away."""
        return self._reader.read_once(self._indices(range(self._size)))

    def close(self) -> None:
        """Its workers end."""
        self._reader.close()

    def _own(self, numbers: range) -> range:
        return numbers[self._rank * self._size : (self._rank + 1) * self._size]

    def _indices(self, numbers: range) -> list[int]:
        places = (divmod(n, self.numbers.per_epoch) for n in self._own(numbers) or numbers[: self._size])
        return [self._order.locate(epoch * self._length + place)[1] for epoch, place in places]


def _check(loader: DataLoader[Any]) -> int:
    """Returns its batch size."""
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"The data is a {type(loader).__name__}; wrap it in a torch DataLoader.")
    if isinstance(loader.dataset, IterableDataset):
        raise ConfigError(
            "An IterableDataset cannot be dealt among replicas; use a dataset with __len__ and __getitem__."
        )
    if loader.batch_size is None:
        raise ConfigError("The DataLoader has no batch_size; give it one, and no batch_sampler.")
    return loader.batch_size


def _seed_of(loader: DataLoader[Any]) -> int | None:
    """None if it does not shuffle."""
    sampler = loader.sampler
    if type(sampler) is SequentialSampler:
        return None
    if type(sampler) is DistributedSampler:
        return sampler.seed if sampler.shuffle else None
    is_whole = isinstance(sampler, Sized) and len(sampler) == len(cast(Sized, loader.dataset))
    if type(sampler) is RandomSampler and is_whole and not sampler.replacement:
        return (sampler.generator or torch.default_generator).initial_seed()
    raise ConfigError(
        f"The DataLoader's {type(sampler).__name__} chooses samples in its own way, and the job deals each "
        "once in an epoch. Use shuffle=True or False, and make the choice in the dataset, as with Subset."
    )
