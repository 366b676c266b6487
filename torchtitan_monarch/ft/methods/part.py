"""The interface of a piece of shared state, through which it is synced, healed, digested and rescued."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.transport import Block

PAIRED = "paired "
"""The prefix of the name of a part's `paired_block`."""


@dataclass(frozen=True)
class MemberShare:
    """A share gives one member's weight in an average, and the all-reduce that makes the average."""

    weight: float
    num_members: int
    all_reduce: Callable[[torch.Tensor], None]
    sum_gradients: Callable[[Sequence[list[torch.Tensor]]], None] = lambda buckets: None
    """Sums the gradients of these buckets of weights in place. They are weighted already."""

    sgd: OuterSGD | None = None
    """The outer optimizer's settings in the commit that this average is for."""

    is_abandoned: Callable[[], bool] = bool
    """Whether the attempt is over. A thread that was left behind must then write no buffer of a part's."""


class PartAverage(Protocol):
    """A part's average carries the result of `reduce` to the commit, in a form of the part's choice."""

    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        """Commit the average. With `keep_progress`, the local weights keep what the update did not carry."""


class Part(Protocol):
    """A part is state that is equal on all replicas, and changes only at a commit."""

    name: str

    def block(self) -> Block:
        """Return the live tensors, which a joiner fetches and a rescue saves."""

    def paired_block(self) -> Block:
        """Return the same tensors, with all that a commit reads to change one element in the same chunk."""

    def digest(self) -> str:
        """Return a hash of the tensors, which replicas compare."""

    def take_update(self) -> torch.Tensor:
        """Set this replica's update aside for `reduce`, and return the square of its norm."""

    def reduce(self, share: MemberShare, *, has_update: bool) -> PartAverage:
        """Average copies of the members' updates. Nothing else changes, so this can be retried.

        Only gradients are summed in place, and the protocol then has the step computed again.

        A member that has taken no update, such as a joiner, sends zeros.
        """
