"""Small tensors that a step's passes fill in, and that plain data parallelism reduces over its ranks."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch

from torchtitan_monarch.ft.state import tensors

ReduceOp = Literal["sum", "max"]

_MAX_RIDER_ELEMENTS = 1 << 12


class Tally(NamedTuple):
    """A tally is a live tensor, such as the loads of a layer's experts, that each step reduces over replicas.

    In exact mode the tensor holds the job's value by the time that the optimizer and its hooks run. Each rank
    is reduced with the same rank of the other replicas. A method that syncs in rounds leaves it as it is.
    """

    tensor: torch.Tensor
    """Its shape and dtype are free, but must be the same in every replica and step."""

    op: ReduceOp = "sum"

    @property
    def can_ride(self) -> bool:
        """Whether the tally can be packed with gradients, and so needs no all-reduce of its own."""
        is_small = self.tensor.numel() <= _MAX_RIDER_ELEMENTS
        return self.op == "sum" and self.tensor.dtype == torch.float32 and is_small

    def clear(self) -> None:
        """Fill the tensor with the value that leaves a reduce unchanged."""
        flat = tensors.local(self.tensor)
        if self.op == "sum":
            flat.zero_()
        else:
            flat.fill_(-torch.inf if flat.is_floating_point() else torch.iinfo(flat.dtype).min)


def reduce_tallies(tallies: Sequence[Tally], all_reduce: Callable[[torch.Tensor, ReduceOp], None]) -> None:
    """Reduce a copy of each kind of tally in one all-reduce, and put the results into the live tensors."""
    by_kind: dict[tuple[ReduceOp, torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tally in tallies:
        flat = tensors.local(tally.tensor)
        by_kind.setdefault((tally.op, flat.dtype, flat.device), []).append(flat)
    for (op, _, _), flats in by_kind.items():
        packed = torch.cat(flats)
        all_reduce(packed, op)
        torch.split_with_sizes_copy(packed, [len(flat) for flat in flats], out=flats)
