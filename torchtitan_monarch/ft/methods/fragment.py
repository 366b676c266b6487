"""DiLoCo's shared state: anchors and outer momentum in flat buffers, by fragment."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from torchtitan_monarch.ft.methods.compression import SCALE_BLOCK, average_floats, average_int8
from torchtitan_monarch.ft.methods.outer_step import outer_step
from torchtitan_monarch.ft.methods.part import PAIRED, MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.transport import Block

# Bounds each all-reduce, and the device memory that host offload needs. Checkpoints name slices
# by it, so a change is a new checkpoint format.
SPAN_ELEMENTS = 1 << 26

Reduced = list[tuple[torch.Tensor, torch.Tensor | None]]
"""For each span: the average delta, and the one that this replica sent."""


@dataclass(frozen=True)
class WeightSlice:
    """At most a span's worth of this rank's shard of one weight."""

    name: str
    tensor: torch.Tensor
    start: int
    count: int

    @property
    def weights(self) -> torch.Tensor:
        return tensors.local(self.tensor)[self.start : self.start + self.count]


def slices_of(named: dict[str, torch.Tensor]) -> list[WeightSlice]:
    return [
        WeightSlice(f"{name}.{start // SPAN_ELEMENTS}", tensor, start, min(SPAN_ELEMENTS, count - start))
        for name, tensor in named.items()
        for count in [tensors.local(tensor).numel()]
        for start in range(0, count, SPAN_ELEMENTS)
    ]


@dataclass
class _Span:
    places: list[tuple[WeightSlice, slice]]
    anchor: torch.Tensor
    momentum: torch.Tensor | None
    delta: torch.Tensor
    """Kept for good. Made anew at each sync, it would split the blocks that the next steps reuse."""


def _pack(slices: Sequence[WeightSlice]) -> Iterator[tuple[list[tuple[WeightSlice, slice]], int]]:
    """Lay slices end to end in spans. Each starts a new scale block, which also aligns it."""
    places: list[tuple[WeightSlice, slice]] = []
    used = 0
    for piece in slices:
        if used + piece.count > SPAN_ELEMENTS:
            yield places, used
            places, used = [], 0
        places.append((piece, slice(used, used + piece.count)))
        used += -(-piece.count // SCALE_BLOCK) * SCALE_BLOCK
    if places:
        yield places, used


class Fragment:
    """A `Part`. Its update is the delta from the local weights to the anchors."""

    def __init__(
        self,
        name: str,
        slices: Sequence[WeightSlice],
        device: torch.device,
        *,
        has_momentum: bool = False,
        is_averaged: bool = False,
        delta_dtype: str = "float32",
        on_host: bool = False,
    ) -> None:
        """With `is_averaged` it is never moved beyond the average, as suits buffers."""
        self.name = name
        self._is_averaged = is_averaged
        self._device = device
        self._on_host = on_host and device.type != "cpu"
        self._dtype = torch.float32 if delta_dtype == "float32" else torch.bfloat16
        self._average = average_int8 if delta_dtype == "int8" else average_floats
        self._spans = [
            _Span(
                places,
                anchor=self._zeros(size),
                momentum=self._zeros(size) if has_momentum else None,
                delta=self._zeros(size, self._dtype),
            )
            for places, size in _pack(slices)
        ]
        self.frozen: Collection[int] = ()
        """The `id` of each weight that nobody trains any more. The outer momentum does not move these."""

        self.anchor_to_weights()

    def block(self) -> Block:
        return Block(self.name, [[buffer] for buffer in self._buffers()])

    def paired_block(self) -> Block:
        pairs = [[span.anchor] + ([] if span.momentum is None else [span.momentum]) for span in self._spans]
        return Block(PAIRED + self.name, pairs)

    def digest(self) -> str:
        return digest(self._buffers(), self._device)

    def take_update(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        squared_norm = torch.zeros((), device=self._device)
        for span in self._spans:
            anchor = self._on_device(span.anchor)
            delta = torch.zeros_like(anchor, dtype=self._dtype) if self._on_host else span.delta
            for piece, place in span.places:
                torch.sub(anchor[place], piece.weights, out=delta[place])
            squared_norm += torch.linalg.vector_norm(delta, dtype=torch.float32).square()
            if self._on_host:
                span.delta.copy_(delta, non_blocking=True)
        return [span.delta for span in self._spans], squared_norm

    def no_update(self) -> list[torch.Tensor]:
        """Return the update of a replica that has not changed the weights."""
        return [span.delta.zero_() for span in self._spans]

    def broadcast_anchors(self, share: MemberShare, *, is_source: bool) -> list[torch.Tensor]:
        """Return copies of the anchors of the one member that is the source."""
        copies = []
        for span in self._spans:
            copy = span.anchor.to(self._device, copy=True)
            share.all_reduce(copy if is_source else copy.zero_())
            copies.append(self._at_home(copy))
        return copies

    def start_from(self, anchors: Sequence[torch.Tensor]) -> None:
        """Take what `broadcast_anchors` has returned, with no momentum."""
        for span, anchor in zip(self._spans, anchors, strict=True):
            span.anchor.copy_(anchor)
            if span.momentum is not None:
                span.momentum.zero_()

    def reduce(self, update: list[torch.Tensor] | None, share: MemberShare) -> Reduced:
        if update is not None and share.num_members == 1:
            return [(delta, delta) for delta in update]
        reduced: Reduced = []
        for index, span in enumerate(self._spans):
            if update is None:
                zeros = torch.zeros_like(span.anchor, dtype=self._dtype, device=self._device)
                reduced.append((self._at_home(self._average(zeros, share)[0]), None))
                continue
            delta = self._on_device(update[index])
            average, sent = self._average(delta, share)
            reduced.append((self._at_home(average), update[index] if sent is delta else self._at_home(sent)))
        return reduced

    def apply(self, reduced: Reduced, sgd: OuterSGD, *, keep_progress: bool) -> None:
        if self._is_averaged and not keep_progress and all(average is sent for average, sent in reduced):
            return self.anchor_to_weights()  # It is alone, and going by way of the delta would round.
        for span, (average, sent) in zip(self._spans, reduced, strict=True):
            anchor, average = self._on_device(span.anchor), self._on_device(average)
            momentum = None if span.momentum is None else self._on_device(span.momentum)
            sent = self._on_device(sent) if keep_progress and sent is not None else None
            for piece, place in span.places:
                outer_step(
                    AVERAGE if self._is_averaged or id(piece.tensor) in self.frozen else sgd,
                    anchor[place],
                    None if momentum is None else momentum[place],
                    piece.weights,
                    average[place],
                    None if sent is None else sent[place],
                )
            if self._on_host:
                span.anchor.copy_(anchor, non_blocking=True)
                if span.momentum is not None and momentum is not None:
                    span.momentum.copy_(momentum, non_blocking=True)

    def views(self) -> Iterator[tuple[WeightSlice, torch.Tensor, torch.Tensor | None]]:
        """Each slice, with its anchor and its momentum."""
        for span in self._spans:
            for piece, place in span.places:
                yield piece, span.anchor[place], None if span.momentum is None else span.momentum[place]

    def weights_to_anchor(self) -> None:
        for piece, anchor, _ in self.views():
            piece.weights.copy_(anchor)

    def anchor_to_weights(self) -> None:
        """Start afresh from the model's weights."""
        for buffer in self._buffers():
            buffer.zero_()
        for piece, anchor, _ in self.views():
            anchor.copy_(piece.weights)

    def _buffers(self) -> list[torch.Tensor]:
        return [
            buffer for span in self._spans for buffer in (span.anchor, span.momentum) if buffer is not None
        ]

    def _zeros(self, size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self._on_host:
            return torch.zeros(size, dtype=dtype, pin_memory=True)
        return torch.zeros(size, dtype=dtype, device=self._device)

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True)

    def _at_home(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True) if self._on_host else tensor
