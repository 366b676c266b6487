"""Per-step sync: gradients are averaged, so weights and optimizer are themselves the shared state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchtitan_monarch.ft.methods.part import PAIRED, MemberShare
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.transport import Block

# A bucket is closed at the first size, and goes in all-reduces of at most the second.
BUCKET_ELEMENTS = 1 << 23
_MESSAGE_ELEMENTS = 1 << 26


class Router(NamedTuple):
    """Of a layer of experts. The optimizer's step moves the bias by the load, and clears the load."""

    load: torch.Tensor
    bias: torch.Tensor


@dataclass(frozen=True)
class Bucket:
    """Weights whose gradients are complete at about the same time, and their place in the sum."""

    parameters: list[torch.Tensor]
    sizes: list[int]
    start: int

    def gradients(self) -> list[torch.Tensor]:
        """A weight that this replica did not use may have a gradient on another."""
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
        """Put the scaled gradients into `total`, or zeros for None. Returns what to all-reduce."""
        part = self.part_of(total)
        if scale is None:
            part.zero_()
        else:
            for gradient, copy in zip(self.gradients(), part.split(self.sizes), strict=True):
                torch.mul(gradient, scale, out=copy)
        return part.split(_MESSAGE_ELEMENTS) if len(part) else ()


@dataclass(frozen=True)
class GradientSum:
    total: torch.Tensor
    correction: float
    counts: torch.Tensor | None


class Gradients:
    """A `Part`. Its update is the gradients, and the optimizer step that follows completes its commit."""

    name = "weights"

    def __init__(
        self,
        parameters: list[torch.Tensor],
        inner: InnerState,
        device: torch.device,
        order: Sequence[int] = (),
        routers: Sequence[Router] = (),
    ) -> None:
        """`order` is `Backward.order`. The routers' loads are summed over the replicas with each step."""
        self._parameters = parameters
        self._inner = inner
        self._device = device
        self._counters = [tensors.local(router.load) for router in routers]
        places = {key: place for place, key in enumerate(order)}
        numbers = sorted(range(len(parameters)), key=lambda n: places.get(id(parameters[n]), len(places)))
        self.buckets = _fill_buckets([parameters[number] for number in numbers])
        self.layout = hash_of(numbers)
        """Sums of different layouts would add up unrelated gradients."""

        self.norms: list[torch.Tensor] = []
        """Of each bucket, at the last `take_update`."""

    def block(self) -> Block:
        weights = [[tensors.local(parameter)] for parameter in self._parameters]
        return Block(self.name, [*weights, *self._inner.block().groups])

    def paired_block(self) -> Block:
        return Block(PAIRED + self.name, self._inner.groups_with(self._parameters))

    def digest(self) -> str:
        """A counter, such as BatchNorm's, is left out: each replica counts its own passes."""
        held = [tensor for group in self.block().groups for tensor in group if tensor.dtype != torch.int64]
        return digest(held, self._device)

    def take_update(self) -> tuple[bool, torch.Tensor]:
        self.norms = [bucket.norm() for bucket in self.buckets]
        return True, torch.stack(self.norms).square().sum()

    def new_total(self) -> torch.Tensor:
        return torch.empty(sum(sum(bucket.sizes) for bucket in self.buckets), device=self._device)

    def reduce(self, update: bool | None, share: MemberShare) -> GradientSum | None:
        if share.num_members == 1:
            return None
        total = self.new_total()
        for bucket in self.buckets:
            for message in bucket.messages(total, share.scale if update else None):
                share.all_reduce(message)
        return self.finish_sum(total, bool(update), share)

    def finish_sum(self, total: torch.Tensor, has_update: bool, share: MemberShare) -> GradientSum:
        counts = None
        if self._counters:
            counts = torch.cat(self._counters).double() * has_update
            share.all_reduce(counts)
        return GradientSum(total, share.correction, counts)

    def apply(self, reduced: GradientSum | None, sgd: OuterSGD, *, keep_progress: bool) -> None:
        if reduced is None:
            return
        for bucket in self.buckets:
            sums = bucket.part_of(reduced.total).split(bucket.sizes)
            for gradient, summed in zip(bucket.gradients(), sums, strict=True):
                torch.mul(summed, reduced.correction, out=gradient)
        if reduced.counts is not None:
            sums = reduced.counts.split([len(counter) for counter in self._counters])
            for counter, summed in zip(self._counters, sums, strict=True):
                counter.copy_(summed)


def _fill_buckets(parameters: list[torch.Tensor]) -> list[Bucket]:
    """By the weights' whole sizes, so that every rank of a replica closes them at the same weights."""
    buckets, start, room = [Bucket([], [], 0)], 0, 0
    for parameter in parameters:
        size = tensors.local(parameter).numel()
        if room <= 0 and buckets[-1].parameters:
            buckets.append(Bucket([], [], start))
        room = (room if buckets[-1].parameters else BUCKET_ELEMENTS) - parameter.numel()
        buckets[-1].parameters.append(parameter)
        buckets[-1].sizes.append(size)
        start += size
    return buckets
