"""Keeps the ranks of a replica in step while they validate on held-out data of unequal length.

TorchTitan's validator stops on each rank when that rank's data ends. The others then run a collective
that it does not, and they hang or abort.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.tools import utils

from torchtitan_monarch.adapters.titan.data import batches as native
from torchtitan_monarch.adapters.titan.upstream import Validator
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import Batch


def keep_ranks_in_step(validator: Any) -> None:
    if isinstance(validator, Validator):
        validator.dl_config = _EvenLoaderConfig(validator.dl_config)


class _EvenLoaderConfig:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def build(self, **arguments: object) -> Iterator[Any]:
        loader = native.build_loader(self._inner, arguments)
        try:
            yield from map(native.from_pair, _evened(map(native.to_pair, loader)))
        finally:
            if close := getattr(loader, "close", None):
                close()


def _evened(loader: Iterable[Batch]) -> Iterator[Batch]:
    """A rank whose data has ended goes on with batches that count for nothing, until all have ended."""
    batches = iter(loader)
    batch = next(batches, None)
    num_with_data = _count_ranks(batch is not None)
    if not num_with_data:
        raise ConfigError(
            "The held-out data is less than one batch; give validator.dataloader more, "
            "or lower training.local_batch_size."
        )
    sample = batch if num_with_data == dist.get_world_size() else _borrow(batch)
    assert sample is not None
    inputs, labels = dict(sample[0]), sample[1]
    # Only labels that are tokens can be masked. With any others, all ranks end with the first.
    needed = dist.get_world_size() if labels.is_floating_point() else 1
    while num_with_data >= needed:
        yield batch or (dict(inputs), torch.full_like(labels, IGNORE_INDEX))
        batch = next(batches, None)
        num_with_data = _count_ranks(batch is not None)


def _count_ranks(flag: bool) -> int:
    if dist.get_world_size() == 1:
        return flag
    total = torch.tensor(int(flag), device=utils.device_type)
    dist.all_reduce(total)
    return int(total.item())


def _borrow(batch: Batch | None) -> Batch:
    """Some rank's batch."""
    batches: list[Batch | None] = [None] * dist.get_world_size()
    dist.all_gather_object(batches, batch)
    return next(filter(None, batches))
