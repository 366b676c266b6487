"""Exact mode's part: the weights and their optimizer, which are synced by summing gradients in buckets."""

from collections.abc import Sequence

import torch

from torchtitan_monarch.ft.methods.part import PAIRED, MemberShare, PartAverage
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import PendingDigest, PendingMarkedDigest
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.transport import Block

# A bucket is full once it has this many elements.
BUCKET_ELEMENTS = 1 << 23
# No computation hides the last bucket's all-reduce, so even in a small model it is only this part of all.
_LAST_BUCKET_SHARE = 1 / 3

Bucket = list[torch.Tensor]
"""Weights whose gradients are complete at about the same time, and are sent together."""


class Gradients:
    """Exact mode's `Part` holds the weights and the optimizer's state, and its update is the gradients.

    The gradients are summed where they lie, so there is nothing to apply, and a sum that fails cannot be
    tried again. The optimizer's next step completes the commit.
    """

    name = "weights"

    def __init__(
        self,
        parameters: list[torch.Tensor],
        inner: InnerState,
        device: torch.device,
        order: Sequence[int] = (),
    ) -> None:
        """`order` is `Backward.order`."""
        self._parameters = parameters
        self._inner = inner
        self._device = device
        places = {key: place for place, key in enumerate(order)}
        numbers = sorted(range(len(parameters)), key=lambda n: places.get(id(parameters[n]), len(places)))
        self.buckets = _fill_buckets([parameters[number] for number in numbers])
        self.layout = hash_of(numbers)
        """Members compare this, because sums of different layouts would add up unrelated gradients."""

    def block(self) -> Block:
        weights = [[tensors.local(parameter)] for parameter in self._parameters]
        return Block(self.name, [*weights, *self._inner.block().groups])

    def paired_block(self) -> Block:
        return Block(PAIRED + self.name, self._inner.groups_with(self._parameters))

    def digest(self) -> str:
        return self.begin_digest().result()

    def begin_digest(self) -> PendingDigest:
        """Hash all but the counters, such as BatchNorm's, because each replica counts its own passes."""
        held = [tensor for group in self.block().groups for tensor in group if tensor.dtype != torch.int64]
        return PendingMarkedDigest(held, self._device, map(tensors.local, self._parameters))

    def take_update(self) -> torch.Tensor:
        """The gradients stay where they are. Their norm costs a pass, so it is taken only when needed."""
        return torch.zeros((), device=self._device)

    def reduce(self, share: MemberShare, *, has_update: bool) -> PartAverage:
        share.sum_gradients(self.buckets)
        return _SumInPlace()


class _SumInPlace:
    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        pass


def _fill_buckets(parameters: list[torch.Tensor]) -> list[Bucket]:
    """Fill buckets by the weights' unsharded sizes, so that all ranks end a bucket at the same weight."""
    buckets: list[Bucket] = [[]]
    room = min(BUCKET_ELEMENTS, _LAST_BUCKET_SHARE * sum(parameter.numel() for parameter in parameters))
    for parameter in reversed(parameters):
        if room <= 0 and buckets[-1]:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(parameter)
        room -= parameter.numel()
    return [bucket[::-1] for bucket in reversed(buckets)]
