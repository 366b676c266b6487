"""Small agreements between the ranks of one replica."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# Rank 0 may wait for a quorum for as long as the job has too few replicas. A dead rank is the
# launcher's to notice.
_TIMEOUT = timedelta(days=20)


class Ranks:
    """A Gloo group of its own, so that using it never touches the GPU. One thread at a time."""

    def __init__(self, *, needs_group: bool = False) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 or needs_group else None
        )

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all(self, flag: bool) -> bool:
        return all(self.gather(flag))

    def from_first(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0, and give every rank the result."""
        box: list[Any] = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]
