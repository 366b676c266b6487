"""The interface between the protocol and a piece of shared state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.transport import Block

PAIRED = "paired "


@dataclass(frozen=True)
class MemberShare:
    """One member's place in a weighted average."""

    weight: float
    num_members: int
    all_reduce: Callable[[torch.Tensor], None]
    scale: float = 1.0
    correction: float = 1.0
    """Gradients are sent before `weight` is known. It is `scale`, times this for all members."""


class Part(Protocol):
    """State that is equal on all replicas and changes only at a commit.

    An update and a reduced update are opaque to the protocol. A joiner's update is None.
    """

    name: str

    def block(self) -> Block: ...

    def paired_block(self) -> Block:
        """The same tensors, with all that a commit reads to change one element in the same chunk."""

    def digest(self) -> str: ...

    def take_update(self) -> tuple[Any, torch.Tensor]:
        """This replica's update, and the square of its norm."""

    def reduce(self, update: Any, share: MemberShare) -> Any:
        """Average copies of the update. It changes nothing else, so it can be abandoned and retried."""

    def apply(self, reduced: Any, sgd: OuterSGD, *, keep_progress: bool) -> None:
        """Commit. With `keep_progress`, local weights keep what the update did not carry."""
