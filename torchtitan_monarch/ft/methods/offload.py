"""A fragment whose anchors and outer state live in host memory, with the copies hidden behind training."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.methods.fragment import (
    SPAN_ELEMENTS,
    FlatSpan,
    Fragment,
    Merge,
    SliceState,
    SliceUpdate,
    SpanAverage,
    WeightSlice,
)
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.state import host_memory, tensors
from torchtitan_monarch.ft.state.digest import PiecewiseDigest
from torchtitan_monarch.transport import Block

CHUNK_ELEMENTS = 1 << 24
"""A merge has this many elements of a span on the device at a time. It is a whole number of digest rows."""

NUM_SPILLED_SPANS = 4
"""So many of a rank's spans get no scratch buffer, which leaves room for the copies that are in passing."""

# The checkpoints' copies and the dataloader need the rest of the host's memory.
_HOST_SHARE = 0.25
_HOST_BYTES_PER_WEIGHT = 13
_FEWEST_WEIGHTS = 2 * NUM_SPILLED_SPANS * SPAN_ELEMENTS
_SHORTEST_ROUND_STEPS = 10
_STAND_IN_ELEMENTS = 1 << 16


def is_worthwhile(num_weights: int, round_steps: int, delay_steps: int) -> bool:
    """Return whether offload saves this rank device memory, has steps to hide behind, and fits the host."""
    return (
        num_weights > _FEWEST_WEIGHTS
        and round_steps >= _SHORTEST_ROUND_STEPS
        and delay_steps > 0
        and num_weights * _HOST_BYTES_PER_WEIGHT <= _HOST_SHARE * host_memory.bytes_for_each_gpu()
    )


@dataclass(frozen=True)
class _Buffers:
    """These are the buffers that a span needs for a sync, besides its own."""

    scratch: torch.Tensor | None
    """On the device, unless the span is spilled. It holds the anchor, then the delta, and then the moves."""

    moves: torch.Tensor
    """What the commit will add to the weights: `scratch`, or else a buffer on the host."""

    average: torch.Tensor
    """On the host."""

    sent: torch.Tensor
    """On the host. It is the span's delta, unless the all-reduce rounds that."""


class _Rehearsal(NamedTuple):
    """A rehearsal has merged these averages into copies, and kept only the moves and the digest."""

    averages: Sequence[SpanAverage]
    sgd: OuterSGD
    digest: str


class OffloadedFragment(Fragment):
    """An offloaded fragment gives a `Fragment`'s bits, with at most 4 bytes a weight on the device.

    Its state takes about as long to cross the bus as a training step, so the trainer must not wait for that:

    1. Between syncs, a scratch buffer on the device holds a copy of the anchors. A step before the sync, the
       check for flipped bits begins.
    2. `take_update` replaces the copy with the delta, which then goes to the host, in case of a retry.
    3. As each span's average arrives, the merge is rehearsed on copies of the state. That changes no state,
       and leaves the weights' moves in the scratch buffer, and the digest that the commit will have.
    4. `apply` only adds the moves to the weights. The merge then runs again beside training, and stores its
       result on the host. Whoever reads the state waits for that.

    A commit that was not rehearsed, such as a joiner's or the last, is merged while the trainer waits.

    All that writes a buffer beside training is a job, and the jobs run one at a time, in order. The training
    thread waits for them before it writes a buffer itself.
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
        num_spilled_spans: int | None = 0,
    ) -> None:
        """With None for `num_spilled_spans`, no span has a scratch buffer."""
        self._stream = _copy_stream(device)
        self._jobs_lock = threading.Lock()
        self._last_job: Future[None] | None = None
        self._last_write: Future[None] | None = None
        self._has_anchors_in_scratch = False
        self._rehearsal: _Rehearsal | None = None
        self._early_digest: Future[str] | None = None
        self._digest_for_offer: Future[str] | None = None
        self.merged_digest: str | None = None
        """The digest that the latest commit has given the state. It is known before the state is written."""

        super().__init__(
            name, slices, device, merge=merge, outer_state_names=outer_state_names, delta_dtype=delta_dtype
        )
        self._same_kind = functools.partial(
            OffloadedFragment, merge=merge, outer_state_names=outer_state_names, delta_dtype=delta_dtype
        )
        self._buffers = self._new_buffers(self._spans[:num_spilled_spans], rounds_delta=delta_dtype == "int8")

    def _allocate(self, shapes: Sequence[tuple[int, torch.dtype]]) -> list[torch.Tensor]:
        return host_memory.pinned_zeros(shapes, self._device)

    def _new_buffers(self, spilled: Sequence[FlatSpan], *, rounds_delta: bool) -> list[_Buffers]:
        """The spilled spans are the first ones."""
        like_deltas = [(len(span.delta), self._dtype) for span in self._spans]
        averages = self._allocate(like_deltas)
        sent = self._allocate(like_deltas) if rounds_delta else [span.delta for span in self._spans]
        spilled_moves = self._allocate([(len(span.anchor), torch.float32) for span in spilled])
        buffers = []
        for number, span in enumerate(self._spans):
            if number < len(spilled):
                buffers.append(_Buffers(None, spilled_moves[number], averages[number], sent[number]))
            else:
                scratch = torch.empty_like(span.anchor, device=self._device)
                buffers.append(_Buffers(scratch, scratch, averages[number], sent[number]))
        return buffers

    # The state

    def block(self) -> Block:
        _wait_for(self._last_write)
        return super().block()

    def paired_block(self) -> Block:
        _wait_for(self._last_write)
        return super().paired_block()

    def digest(self) -> str:
        _wait_for(self._last_write)
        return super().digest()

    def views(self) -> Iterator[SliceState]:
        _wait_for(self._last_write)
        return super().views()

    def restore_committed_weights(self) -> None:
        self.forget_copies()  # This call follows whatever writes the state from outside, such as a heal.
        for piece, anchor, _ in self.views():
            piece.weights.copy_(self._on_device(anchor))
        tensors.synchronize(self._device)

    def reset_anchors(self) -> None:
        self.forget_copies()
        for span in self._spans:
            values = torch.zeros_like(span.anchor, device=self._device)
            for buffer in span.outer_state.values():
                buffer.copy_(values)
            for piece, place in span.places:
                values[place] = piece.weights
            span.anchor.copy_(values)

    def start_from(self, anchors: Sequence[torch.Tensor]) -> None:
        self.forget_copies()
        super().start_from(anchors)

    def stand_in(self) -> Fragment:
        """Return a fragment of the start of each slice, which runs the same kernels in far less time.

        Triton compiles a kernel for whether a length is a multiple of 16, so each slice keeps its remainder.
        """
        pieces = (piece for span in self._spans for piece, _ in span.places)
        starts = [
            replace(each, count=min(each.count, _STAND_IN_ELEMENTS + each.count % 16)) for each in pieces
        ]
        return self._same_kind(self.name, starts, self._device)

    def forget_copies(self) -> None:
        _wait_for(self._last_job)
        self._has_anchors_in_scratch = False
        self._rehearsal = None
        self._early_digest = None
        self._digest_for_offer = None
        self.merged_digest = None

    # 1. The check

    def begin_early_check(self) -> None:
        def digest() -> str:
            with self._stream.use():
                return self.digest()

        self._early_digest = in_background("offload", digest)

    def has_digest(self, expected: str) -> bool:
        early = self._digest_for_offer
        self._digest_for_offer = None
        return expected == (self.digest() if early is None else early.result())

    # 2. The update

    def take_update(self) -> torch.Tensor:
        _wait_for(self._last_job)
        self._digest_for_offer = self._early_digest
        self._early_digest = None
        self._rehearsal = None
        squared_norms: list[torch.Tensor] = []
        free: list[torch.Tensor] = []
        parked: list[tuple[torch.Tensor, torch.Tensor]] = []
        queued = tensors.QueuedWork(self._device)
        with queued:
            # The spilled spans come last, so that their deltas find room in the others' scratch buffers.
            for span, buffers in reversed(list(zip(self._spans, self._buffers, strict=True))):
                anchor = buffers.scratch if self._has_anchors_in_scratch else None
                if anchor is None:
                    anchor = self._on_device(span.anchor)
                delta = torch.zeros_like(anchor, dtype=self._dtype)
                squared_norms.insert(0, span.take_delta(anchor, delta))
                if buffers.scratch is not None:
                    free.append(buffers.scratch.view(self._dtype))
                parked += _park(delta, span.delta, free)
        self._has_anchors_in_scratch = False

        def store_deltas() -> None:
            queued.wait()
            for on_host, on_device in parked:
                on_host.copy_(on_device, non_blocking=True)

        self._submit(store_deltas)
        return sum(squared_norms, torch.zeros((), device=self._device))

    # 3. The average, and the rehearsal

    def average_deltas(self, share: MemberShare, *, has_update: bool) -> list[SpanAverage]:
        """All-reduce each span while a job receives the span before it."""
        is_alone = has_update and share.num_members == 1
        sgd = share.sgd if has_update else None
        digest = self._new_digest()
        averages: list[SpanAverage] = []

        def receive(span: FlatSpan, buffers: _Buffers, result: SpanAverage) -> None:
            if share.is_abandoned():  # The buffers may belong to a later attempt by now.
                return
            self._rehearsal = None
            average = buffers.average
            sent = buffers.sent
            if is_alone:
                average = sent = span.delta
            else:
                average.copy_(result.average, non_blocking=True)
                if has_update and sent is not span.delta and result.sent is not None:
                    sent.copy_(result.sent, non_blocking=True)
            averages.append(SpanAverage(average, sent if has_update else None))
            if sgd is None:
                return
            self._has_anchors_in_scratch = False
            for chunk, state, moves in self._merge_in_chunks(span, result, sgd):
                digest.add(span.shared, state)
                buffers.moves[chunk].copy_(moves, non_blocking=True)
            if len(averages) == len(self._spans):
                self._rehearsal = _Rehearsal(averages, sgd, digest.hexdigest())

        _wait_for(self._last_job)
        job = None
        for span, buffers in zip(self._spans, self._buffers, strict=True):
            if has_update:
                delta = self._on_device(span.delta)
            else:
                delta = torch.zeros_like(span.delta, device=self._device)
            result = SpanAverage(delta, delta) if is_alone else SpanAverage(*self._average(delta, share))
            tensors.synchronize(self._device)
            _wait_for(job)
            job = self._submit(functools.partial(receive, span, buffers, result))
        _wait_for(job)
        return averages

    # 4. The commit

    def apply(self, averages: Sequence[SpanAverage], sgd: OuterSGD, *, keep_progress: bool) -> None:
        _wait_for(self._last_job)
        rehearsal = self._rehearsal
        self.forget_copies()
        if keep_progress and rehearsal and rehearsal.averages is averages and rehearsal.sgd == sgd:
            self._apply_rehearsed(rehearsal)
        else:
            self._apply_at_once(averages, sgd, keep_progress=keep_progress)
        self._has_anchors_in_scratch = True

    def _apply_rehearsed(self, rehearsal: _Rehearsal) -> None:
        queued = tensors.QueuedWork(self._device)
        with queued:
            for span, buffers in zip(self._spans, self._buffers, strict=True):
                moves = buffers.moves.to(self._device, non_blocking=True)
                for piece, place in span.places:
                    piece.weights.add_(moves[place])

        def write_span(span: FlatSpan, buffers: _Buffers, average: torch.Tensor) -> None:
            # The state does not depend on `sent`. With one, the kernel is the same as in the rehearsal.
            for chunk, state, _ in self._merge_in_chunks(span, SpanAverage(average, average), rehearsal.sgd):
                _store(span, buffers, chunk, state)

        def write() -> None:
            queued.wait()
            for span, buffers, result in zip(self._spans, self._buffers, rehearsal.averages, strict=True):
                write_span(span, buffers, result.average)  # Its return frees the span's copies.

        self._last_write = self._submit(write)
        self.merged_digest = rehearsal.digest

    def _apply_at_once(self, averages: Sequence[SpanAverage], sgd: OuterSGD, *, keep_progress: bool) -> None:
        digest = self._new_digest()
        for span, buffers, (average, sent) in zip(self._spans, self._buffers, averages, strict=True):
            result = SpanAverage(average, sent if keep_progress else None)
            for chunk, state, _ in self._merge_in_chunks(span, result, sgd, moves_weights=True):
                digest.add(span.shared, state)
                _store(span, buffers, chunk, state)
        self.merged_digest = digest.hexdigest()
        tensors.synchronize(self._device)

    def _merge_in_chunks(
        self, span: FlatSpan, result: SpanAverage, sgd: OuterSGD, *, moves_weights: bool = False
    ) -> Iterator[tuple[slice, list[torch.Tensor], torch.Tensor]]:
        """Merge into copies of the span's state. Yield each chunk, its new state, and its weights' moves.

        With `moves_weights` the model's weights are moved instead. The next chunk overwrites the tensors.
        """
        size = min(CHUNK_ELEMENTS, len(span.anchor))
        staging = torch.empty(len(span.shared) + 1, size, device=self._device)
        for start in range(0, len(span.anchor), size):
            chunk = slice(start, min(start + size, len(span.anchor)))
            *state, moves = staging[:, : chunk.stop - start]
            for copy, buffer in zip(state, span.shared, strict=True):
                copy.copy_(buffer[chunk], non_blocking=True)
            moves.fill_(-0.0)  # Only this zero leaves every bit of a sum as it is.
            average = result.average[chunk].to(self._device, non_blocking=True)
            sent = None
            if result.sent is result.average:
                sent = average
            elif result.sent is not None:
                sent = result.sent[chunk].to(self._device, non_blocking=True)
            for piece, place in _places_in(span, chunk):
                anchor, *outer = (copy[place] for copy in state)
                update = SliceUpdate(
                    piece,
                    piece.weights if moves_weights else moves[place],
                    anchor,
                    dict(zip(span.outer_state, outer, strict=True)),
                    average[place],
                    None if sent is None else sent[place],
                )
                self._merge(update, sgd)
            yield chunk, state, moves

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        """Run a job on the copy stream, after the jobs before it. It fails if any of those has."""

        def run(previous: Future[None] | None) -> None:
            _wait_for(previous)
            with self._stream.use():
                work()

        with self._jobs_lock:
            job = in_background("offload", functools.partial(run, self._last_job))
            self._last_job = job
        return job

    def _new_digest(self) -> PiecewiseDigest:
        return PiecewiseDigest(self.shared_buffers(), self._device)

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True, copy=True)


@functools.cache
def _copy_stream(device: torch.device) -> tensors.SideStream:
    """All fragments share one stream, because the allocator keeps free blocks apart for each stream."""
    return tensors.SideStream(device)


def _wait_for(job: Future[None] | None) -> None:
    if job is not None:
        job.result()


def _park(
    values: torch.Tensor, home: torch.Tensor, free: list[torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Copy values into free device memory, and return each piece's place in `home`, with the piece.

    The room that they take is removed from `free`. What does not fit is copied to `home` in this stream.
    """
    pieces = []
    while len(values) and free:
        room = free.pop()
        count = min(len(room), len(values))
        pieces.append((home[:count], room[:count].copy_(values[:count])))
        if count < len(room):
            free.append(room[count:])
        values = values[count:]
        home = home[count:]
    home.copy_(values, non_blocking=True)
    return pieces


def _store(span: FlatSpan, buffers: _Buffers, chunk: slice, state: Sequence[torch.Tensor]) -> None:
    """Write a chunk's new state to the host, and keep its anchor at hand for the next update."""
    for buffer, copy in zip(span.shared, state, strict=True):
        buffer[chunk].copy_(copy, non_blocking=True)
    if buffers.scratch is not None:
        buffers.scratch[chunk].copy_(state[0])


def _places_in(span: FlatSpan, chunk: slice) -> Iterator[tuple[WeightSlice, slice]]:
    """Yield what lies in the chunk of each of the span's slices, and its place in the chunk."""
    for piece, place in span.places:
        start = max(place.start, chunk.start)
        stop = min(place.stop, chunk.stop)
        if start < stop:
            within = replace(piece, start=piece.start + start - place.start, count=stop - start)
            yield within, slice(start - chunk.start, stop - chunk.start)
