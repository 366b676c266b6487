"""The part that syncs weights by their deltas: anchors and outer state in flat buffers, and their average."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchtitan_monarch.config.schema import MAX_INT8_REPLICAS
from torchtitan_monarch.ft.methods.part import PAIRED, MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.transport import Block

# Bounds each all-reduce. Checkpoints name slices by it, so a change is a new checkpoint format.
SPAN_ELEMENTS = 1 << 26

SCALE_BLOCK = 256
"""The number of values that share one scale in `average_int8`. A delta's length is a multiple of it."""

# A ring rounds its running sum at each member, and that error is not fed back. At this size it is 0.4%.
_MAX_BFLOAT16_MEMBERS = 16


@dataclass(frozen=True)
class WeightSlice:
    """A slice is at most `SPAN_ELEMENTS` elements of this rank's shard of one weight."""

    name: str
    """The weight's name and the slice's number, as `WEIGHT.N`."""

    tensor: torch.Tensor
    start: int
    count: int

    @property
    def weight_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def weights(self) -> torch.Tensor:
        """A flat view of these elements in the model."""
        return self.within(self.tensor)

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a flat view of the same elements of a tensor that is shaped and sharded like the weight."""
        return tensors.local(whole)[self.start : self.start + self.count]

    def empty_weight_on_host(self) -> torch.Tensor:
        """Return a float32 tensor that is shaped and sharded like the whole weight."""
        with torch.no_grad():
            return torch.empty_like(self.tensor, dtype=torch.float32, device="cpu")


def slices_of(named: Mapping[str, torch.Tensor]) -> list[WeightSlice]:
    """Cut this rank's shards of the tensors into slices. An empty shard has none."""
    slices = []
    for name, tensor in named.items():
        size = tensors.local(tensor).numel()
        for number, start in enumerate(range(0, size, SPAN_ELEMENTS)):
            slices.append(WeightSlice(f"{name}.{number}", tensor, start, min(SPAN_ELEMENTS, size - start)))
    return slices


class SliceState(NamedTuple):
    """A fragment keeps an anchor and outer state for each slice. These are live views of both."""

    piece: WeightSlice
    anchor: torch.Tensor
    outer_state: dict[str, torch.Tensor]


@dataclass(frozen=True)
class SliceUpdate:
    """A slice update gives a method's `merge` all that it needs to commit one slice, as flat tensors."""

    piece: WeightSlice
    weights: torch.Tensor
    """The slice's weights, or under host offload a buffer that collects their moves. Only `move` uses it."""

    anchor: torch.Tensor
    outer_state: dict[str, torch.Tensor]
    """A tensor for each of the method's `outer_state_names`. The merge changes these in place."""

    average: torch.Tensor
    """The members' average delta. A delta is the anchor less the weights, so it points like a gradient."""

    sent: torch.Tensor | None
    """This replica's delta as the others received it, if the weights are to keep their progress."""

    def move(self, step: torch.Tensor, lr: float = 1.0) -> None:
        """Subtract `lr * step` from the anchor, and bring the model's weights along.

        Given `sent`, the weights keep their distance from where that delta put them. That distance is the
        steps taken while the sync was in flight plus the rounding error of compression, so error feedback
        needs no buffer of its own.
        """
        self.anchor.sub_(step, alpha=lr)
        if self.sent is None:
            self.weights.copy_(self.anchor)
        else:
            self.weights.add_(self.sent.float().sub(step, alpha=lr))

    def move_to_average(self) -> None:
        """Make the anchor the average of the members' weights."""
        if self.anchor.is_cuda:
            self.move_with_kernel(AVERAGE, None)
        else:
            self.move(self.average.float())

    def move_with_kernel(self, sgd: OuterSGD, momentum: torch.Tensor | None) -> None:
        """Take a step of SGD along the average, and `move` by it, in one pass over a GPU's memory."""
        from torchtitan_monarch.ft.methods.outer_kernel import fused_outer_step

        fused_outer_step(sgd, self.anchor, momentum, self.weights, self.average, self.sent)


Merge = Callable[[SliceUpdate, OuterSGD], None]


class SpanAverage(NamedTuple):
    """A span's average waits here, between its all-reduce and the commit."""

    average: torch.Tensor
    sent: torch.Tensor | None
    """This replica's delta as the others received it. None if it had no update."""


@dataclass(frozen=True)
class FragmentAverage:
    """A fragment's `PartAverage` holds the average of each span, for the fragment to merge."""

    fragment: "Fragment"
    spans: list[SpanAverage]

    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        self.fragment.apply(self.spans, sgd, keep_progress=keep_progress)


@dataclass
class FlatSpan:
    """A span lays slices end to end, so that one all-reduce covers them."""

    places: list[tuple[WeightSlice, slice]]
    anchor: torch.Tensor
    outer_state: dict[str, torch.Tensor]
    delta: torch.Tensor
    """Allocated once. A new buffer at each sync would split the allocator's blocks that the steps reuse."""

    @property
    def shared(self) -> list[torch.Tensor]:
        return [self.anchor, *self.outer_state.values()]

    def take_delta(self, anchor: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
        """Write the anchor less the weights into `delta`, and return the square of its norm."""
        for piece, place in self.places:
            torch.sub(anchor[place], piece.weights, out=delta[place])
        norm: torch.Tensor = torch.linalg.vector_norm(delta, dtype=torch.float32)
        return norm.square()


class Fragment:
    """A fragment is a `Part` whose update is the delta from the local weights to their anchors.

    It holds the anchors and the method's outer state on the device, and `OffloadedFragment` holds them on the
    host. What a commit does with the average delta is up to `merge`.
    """

    def __init__(
        self,
        name: str,
        slices: Sequence[WeightSlice],
        device: torch.device,
        *,
        merge: Merge,
        outer_state_names: Sequence[str] = (),
        delta_dtype: str = "float32",
    ) -> None:
        self.name = name
        self._device = device
        self._merge = merge
        self._dtype = torch.float32 if delta_dtype == "float32" else torch.bfloat16
        self._average = average_int8 if delta_dtype == "int8" else average_floats
        packed = list(_pack(slices))
        dtypes = [torch.float32, *(torch.float32 for _ in outer_state_names), self._dtype]
        buffers = iter(self._allocate([(size, dtype) for _, size in packed for dtype in dtypes]))
        self._spans = [
            FlatSpan(
                places,
                anchor=next(buffers),
                outer_state={kind: next(buffers) for kind in outer_state_names},
                delta=next(buffers),
            )
            for places, _ in packed
        ]
        self.reset_anchors()

    # The state

    def block(self) -> Block:
        return Block(self.name, [[buffer] for buffer in self.shared_buffers()])

    def paired_block(self) -> Block:
        return Block(PAIRED + self.name, [span.shared for span in self._spans])

    def digest(self) -> str:
        return digest(self.shared_buffers(), self._device)

    def has_digest(self, expected: str) -> bool:
        """Return whether no bit of the state has flipped since it had this digest."""
        return self.digest() == expected

    def views(self) -> Iterator[SliceState]:
        """Yield each slice, with views of its anchor and its outer state."""
        return self.slices()

    def slices(self) -> Iterator[SliceState]:
        """Yield the same as `views`, without waiting for a commit that is still being written to them."""
        for span in self._spans:
            for piece, place in span.places:
                outer_state = {kind: buffer[place] for kind, buffer in span.outer_state.items()}
                yield SliceState(piece, span.anchor[place], outer_state)

    def restore_committed_weights(self) -> None:
        """Drop the replica's own work: set the model's weights to the anchors."""
        for piece, anchor, _ in self.views():
            piece.weights.copy_(anchor)

    def reset_anchors(self) -> None:
        """Start afresh: set the anchors to the model's weights, and the outer state to zero."""
        for buffer in self.shared_buffers():
            buffer.zero_()
        for piece, anchor, _ in self.views():
            anchor.copy_(piece.weights)

    def forget_copies(self) -> None:
        """Drop all that was worked out ahead, because the state or the merge is about to change."""

    def stand_in(self) -> "Fragment":
        """Return the fragment on which a warm-up is to try a sync."""
        return self

    # A sync

    def take_update(self) -> torch.Tensor:
        squared_norm = torch.zeros((), device=self._device)
        for span in self._spans:
            squared_norm += span.take_delta(span.anchor, span.delta)
        return squared_norm

    def reduce(self, share: MemberShare, *, has_update: bool) -> FragmentAverage:
        return FragmentAverage(self, self.average_deltas(share, has_update=has_update))

    def average_deltas(self, share: MemberShare, *, has_update: bool) -> list[SpanAverage]:
        """All-reduce a copy of each span's delta, or zeros."""
        if has_update and share.num_members == 1:
            return [SpanAverage(span.delta, span.delta) for span in self._spans]
        if has_update:
            return [SpanAverage(*self._average(span.delta, share)) for span in self._spans]
        return [
            SpanAverage(self._average(torch.zeros_like(span.delta), share)[0], None) for span in self._spans
        ]

    def apply(self, averages: Sequence[SpanAverage], sgd: OuterSGD, *, keep_progress: bool) -> None:
        """Merge each slice with its average."""
        for span, (average, sent) in zip(self._spans, averages, strict=True):
            for piece, place in span.places:
                update = SliceUpdate(
                    piece,
                    piece.weights,
                    span.anchor[place],
                    {kind: buffer[place] for kind, buffer in span.outer_state.items()},
                    average[place],
                    sent[place] if keep_progress and sent is not None else None,
                )
                self._merge(update, sgd)

    # The first sync of an unfrozen weight

    def broadcast_anchors(self, share: MemberShare, *, is_source: bool) -> list[torch.Tensor]:
        """Return copies of the anchors of the one member that is the source."""
        copies = []
        for span in self._spans:
            copy = span.anchor.to(self._device, copy=True)
            share.all_reduce(copy if is_source else copy.zero_())
            copies.append(copy.to(span.anchor.device))
        return copies

    def start_from(self, anchors: Sequence[torch.Tensor]) -> None:
        """Take the anchors that `broadcast_anchors` has returned, and set the outer state to zero."""
        for span, anchor in zip(self._spans, anchors, strict=True):
            span.anchor.copy_(anchor)
            for buffer in span.outer_state.values():
                buffer.zero_()

    def shared_buffers(self) -> list[torch.Tensor]:
        return [buffer for span in self._spans for buffer in span.shared]

    def _allocate(self, shapes: Sequence[tuple[int, torch.dtype]]) -> list[torch.Tensor]:
        return [torch.zeros(length, dtype=dtype, device=self._device) for length, dtype in shapes]


class BufferFragment(Fragment):
    """The buffers that training changes have a fragment of their own, which every method simply averages."""

    def __init__(self, buffers: Mapping[str, torch.Tensor], device: torch.device) -> None:
        super().__init__("buffers", slices_of(buffers), device, merge=_merge_buffer)

    def take_update(self) -> torch.Tensor:
        """Buffers do not move with the learning rate, so they show in the norm only if not finite."""
        return super().take_update() * 0

    def apply(self, averages: Sequence[SpanAverage], sgd: OuterSGD, *, keep_progress: bool) -> None:
        is_alone = all(average is sent for average, sent in averages)
        if is_alone and not keep_progress:
            self.reset_anchors()  # Going by way of the delta would round.
        else:
            super().apply(averages, sgd, keep_progress=keep_progress)


def _merge_buffer(update: SliceUpdate, sgd: OuterSGD) -> None:
    update.move_to_average()


def _pack(slices: Sequence[WeightSlice]) -> Iterator[tuple[list[tuple[WeightSlice, slice]], int]]:
    """Yield each span's places and length. Each slice starts a new scale block, which also aligns it."""
    places: list[tuple[WeightSlice, slice]] = []
    used = 0
    for piece in slices:
        if used + piece.count > SPAN_ELEMENTS:
            yield places, used
            places = []
            used = 0
        places.append((piece, slice(used, used + piece.count)))
        used += math.ceil(piece.count / SCALE_BLOCK) * SCALE_BLOCK
    if places:
        yield places, used


def average_floats(delta: torch.Tensor, share: MemberShare) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weighted average of the members' deltas, and this delta as the others received it."""
    dtype = torch.float32 if share.num_members > _MAX_BFLOAT16_MEMBERS else delta.dtype
    total = delta.to(dtype) * share.weight
    share.all_reduce(total)
    return total.to(delta.dtype), delta


def average_int8(delta: torch.Tensor, share: MemberShare) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what `average_floats` does, and send 8-bit integers for it.

    The members first agree on scales under which their sum cannot overflow. One ordinary all-reduce then
    adds the integers exactly, so each member knows its own rounding error, and there is no other error.
    """
    if share.num_members > MAX_INT8_REPLICAS:  # The job has been scaled up since it was checked.
        return average_floats(delta, share)
    weighted = delta.view(-1, SCALE_BLOCK).float() * share.weight
    scales = weighted.abs().amax(dim=1, keepdim=True)
    share.all_reduce(scales)
    levels = 127 - (share.num_members + 1) // 2  # Each member rounds up by half a level at most.
    scales = (scales / levels).clamp_min(torch.finfo(torch.float32).tiny)
    total = weighted.div_(scales).round_().to(torch.int8)
    sent = (total * (scales / share.weight)).to(delta.dtype).view(-1) if share.weight else delta
    share.all_reduce(total)
    return (total * scales).to(delta.dtype).view(-1), sent
