"""Exact mode's part: the weights and their optimizer, which are synced by summing gradients in buckets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchtitan_monarch.ft.methods.part import PAIRED, MemberShare, PartAverage
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.transport import Block

# A bucket is full once it has this many elements.
BUCKET_ELEMENTS = 1 << 23
# A larger bucket is sent in several all-reduces.
_MESSAGE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Bucket:
    """A bucket holds weights whose gradients are complete at about the same time, and are sent together."""

    parameters: list[torch.Tensor]
    sizes: list[int]
    """The number of elements in this rank's shard of each weight."""

    start: int
    """The bucket's place in the sum of all gradients."""

    def gradients(self) -> list[torch.Tensor]:
        """Return flat gradients. An unused weight gets zeros, since another replica may have used it."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(tensors.local(parameter.grad))
        return gradients

    def norm(self) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(self.gradients()).float()

    def part_of(self, total: torch.Tensor) -> torch.Tensor:
        return total[self.start : self.start + sum(self.sizes)]

    def messages(self, total: torch.Tensor, scale: float | None) -> Sequence[torch.Tensor]:
        """Put the scaled gradients into `total`, or zeros for None. Return the views to all-reduce."""
        part = self.part_of(total)
        if scale is None:
            part.zero_()
        else:
            for gradient, copy in zip(self.gradients(), part.split(self.sizes), strict=True):
                torch.mul(gradient, scale, out=copy)
        return part.split(_MESSAGE_ELEMENTS) if len(part) else ()


class Gradients:
    """Exact mode's `Part` holds the weights and the optimizer's state, and its update is the gradients.

    Applying the average only sets the gradients. The optimizer's next step completes the commit.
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

        self.norms: list[torch.Tensor] = []
        """The norm of each bucket, at the last `take_update`."""

    def block(self) -> Block:
        weights = [[tensors.local(parameter)] for parameter in self._parameters]
        return Block(self.name, [*weights, *self._inner.block().groups])

    def paired_block(self) -> Block:
        return Block(PAIRED + self.name, self._inner.groups_with(self._parameters))

    def digest(self) -> str:
        """Hash all but the counters, such as BatchNorm's, because each replica counts its own passes."""
        held = [tensor for group in self.block().groups for tensor in group if tensor.dtype != torch.int64]
        return digest(held, self._device)

    def take_update(self) -> torch.Tensor:
        self.norms = [bucket.norm() for bucket in self.buckets]
        return torch.stack(self.norms).square().sum()

    def new_total(self) -> torch.Tensor:
        """Return a float32 buffer for the sum of all gradients."""
        return torch.empty(sum(sum(bucket.sizes) for bucket in self.buckets), device=self._device)

    def reduce(self, share: MemberShare, *, has_update: bool) -> PartAverage:
        if share.await_overlapped_sum is not None:
            total = share.await_overlapped_sum()
        elif share.num_members == 1:
            return _OwnGradients()
        else:
            total = self.new_total()
            for bucket in self.buckets:
                for message in bucket.messages(total, share.scale if has_update else None):
                    share.all_reduce(message)
        return GradientSum(self.buckets, total, share.correction)


@dataclass(frozen=True)
class GradientSum:
    """The `PartAverage` of `Gradients` holds the members' sums, and the live tensors that they go to."""

    buckets: list[Bucket]
    total: torch.Tensor
    correction: float

    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        for bucket in self.buckets:
            sums = bucket.part_of(self.total).split(bucket.sizes)
            for gradient, summed in zip(bucket.gradients(), sums, strict=True):
                torch.mul(summed, self.correction, out=gradient)


class _OwnGradients:
    """A replica that is alone has nothing to apply, because its gradients are the average already."""

    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        pass


def _fill_buckets(parameters: list[torch.Tensor]) -> list[Bucket]:
    """Fill buckets by the weights' unsharded sizes, so that all ranks end a bucket at the same weight."""
    buckets = [Bucket([], [], 0)]
    start = 0
    room = BUCKET_ELEMENTS
    for parameter in parameters:
        if room <= 0:
            buckets.append(Bucket([], [], start))
            room = BUCKET_ELEMENTS
        size = tensors.local(parameter).numel()
        buckets[-1].parameters.append(parameter)
        buckets[-1].sizes.append(size)
        start += size
        room -= parameter.numel()
    return buckets
