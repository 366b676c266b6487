"""Small agreements between the ranks of one replica."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")

# Rank 0 may wait for a quorum for as long as the job has too few replicas. A dead rank is the
# launcher's to notice.
_TIMEOUT = timedelta(days=20)


class Ranks:
    """A replica's ranks exchange small Python objects through an instance of `Ranks`.

    Each instance has a Gloo group of its own, so that using it never touches the GPU. Every rank must make
    its instances in the same order, and only one thread at a time may use an instance.
    """

    def __init__(self, *, needs_group: bool = False) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group: dist.ProcessGroup | None = None
        if self.size > 1 or needs_group:
            self.group = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all(self, flag: bool) -> bool:
        """Return whether the flag is set on every rank."""
        return all(self.gather(flag))

    def from_first(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0, and give every rank the result."""
        box = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return cast(T, box[0])
