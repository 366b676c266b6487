"""Who trains on what. Each part of the data is done, in one member's hand, or free."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol import spans
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans

# Shards with as many readers drift apart only by chance, and evening that out makes two members share one.
_TURNS_BETWEEN_EQUALS = 4


class DataSpec(Struct, frozen=True, kw_only=True):
    """How a job reads its data. A pass is one call of forward and backward."""

    num_shards: int = 1
    """Of a run that starts now. A resumed run keeps its own."""

    is_indexed: bool = False
    samples_per_epoch: int = 0
    """Of a run that starts now, if it is indexed."""

    epochs: float | None = None
    """Where indexed data ends."""

    batch_size: int = 1
    """How much of a span one batch of a replica takes."""

    batches_per_pass: int = 1
    pass_tokens: int = 1
    """With no label ignored."""

    passes: int = 1
    """In a replica's step."""

    global_passes: int = 1
    """In a step of the whole job, at the size that it was launched with."""

    keeps_global_batch: bool = False
    turn_steps: int = 100
    max_tokens: int | None = None
    is_bounded: bool = False
    """By `max_tokens` or `epochs` in place of steps, so that the learning rate follows the data."""

    @property
    def pass_size(self) -> int:
        return self.batch_size * self.batches_per_pass

    @property
    def step_size(self) -> int:
        return self.pass_size * self.passes

    def passes_of(self, place: int, num_members: int) -> int:
        if not self.keeps_global_batch:
            return self.passes
        share, extra = divmod(self.global_passes, num_members)
        return max(1, share + (place < extra))


class AssignedRanges(NamedTuple):
    """What one member trains on next, in this order. It can go into the hand before a commit confirms it."""

    shard: int
    """Where it gets more."""

    passes: int
    spans: Spans = ()


class DataAssignment(Struct, frozen=True):
    free: tuple[Spans, ...] = ()
    """For each shard, in order. Empty until the run's data is cut into shards."""

    by_slot: dict[int, AssignedRanges] = {}
    """By slot."""

    samples_per_epoch: int = 0
    """Of indexed data when the run began. A loader keeps that order if a line that it left out is mended."""

    def length(self, data_spec: DataSpec) -> int | None:
        return None if data_spec.epochs is None else math.ceil(data_spec.epochs * self.samples_per_epoch)

    @property
    def undone(self) -> Spans:
        held = (span for ranges in self.by_slot.values() for span in ranges.spans)
        return spans.joined(sorted([*held, *(span for shard in self.free for span in shard)]))


def starting_at(starts: Sequence[int], samples_per_epoch: int = 0) -> DataAssignment:
    """A shard for each start, done up to there."""
    return DataAssignment(
        tuple((Span(shard, start, ENDLESS),) for shard, start in enumerate(starts)), {}, samples_per_epoch
    )


def retire(assignment: DataAssignment, done: Mapping[int, Spans], missing: Spans = ()) -> DataAssignment:
    """Only the slots in `done` keep their hands. `missing` is taken out wherever it is."""
    free, by_slot = list(assignment.free), {}
    for slot, ranges in assignment.by_slot.items():
        if slot in done:
            by_slot[slot] = ranges._replace(spans=spans.without(ranges.spans, done[slot] + missing))
            continue
        for span in ranges.spans:
            free[span.shard] = spans.joined(sorted((*free[span.shard], span)))
    for span in missing:
        free[span.shard] = spans.without(free[span.shard], [span])
    return DataAssignment(tuple(free), by_slot, assignment.samples_per_epoch)


def top_up(
    assignment: DataAssignment, steps: Mapping[int, int], data_spec: DataSpec, withheld: Spans = ()
) -> DataAssignment:
    """Fill each slot's hand to that many steps' worth. `withheld` is dealt only when nothing else is left."""
    table = _Table(assignment, data_spec, withheld)
    by_slot = {}
    for place, (slot, num_steps) in enumerate(steps.items()):
        ranges = assignment.by_slot.get(slot) or AssignedRanges(table.seat(slot), 0)
        passes = data_spec.passes_of(place, len(steps))
        wanted = num_steps * passes * data_spec.pass_size - spans.size(ranges.spans)
        by_slot[slot] = table.fill(ranges._replace(passes=passes), slot, wanted, len(steps) - place)
    dealt = DataAssignment(tuple(table.free), by_slot, assignment.samples_per_epoch)
    is_idle = not any(ranges.spans for ranges in by_slot.values())
    return top_up(assignment, steps, data_spec) if withheld and is_idle else dealt


def next_place(assignment: DataAssignment, slot: int, data_spec: DataSpec) -> Span | None:
    """Where the slot is likely to go on, so that a joiner can find that place before anyone waits for it."""
    if slot in assignment.by_slot and assignment.by_slot[slot].spans:
        return assignment.by_slot[slot].spans[0]
    table = _Table(assignment, data_spec, ())
    return next(iter(table.on_offer(table.seat(slot))), None)


class _Table:
    """The free data while it is being dealt."""

    def __init__(self, assignment: DataAssignment, data_spec: DataSpec, withheld: Spans) -> None:
        self.free = list(assignment.free)
        self._feeding = data_spec
        length = assignment.length(data_spec)
        self._barred = withheld if length is None else (*withheld, Span(0, length, ENDLESS))
        self._turn = data_spec.turn_steps * data_spec.step_size
        self._readers = [0] * len(self.free)
        for ranges in assignment.by_slot.values():
            self._readers[ranges.shard] += 1
        self._least = min((shard[-1].start for shard in self.free if shard), default=0)
        self._is_finite = length is not None or not any(
            shard[-1].end == ENDLESS for shard in self.free if shard
        )

    def on_offer(self, shard: int) -> Spans:
        return spans.without(self.free[shard], self._barred)

    def seat(self, slot: int) -> int:
        """A newcomer's shard. In a job that is whole, that is the one with its slot's number."""
        shard = self._least_read(slot)
        shard = slot % len(self.free) if shard is None else shard
        self._readers[shard] += 1
        return shard

    def fill(self, ranges: AssignedRanges, slot: int, wanted: int, num_waiting: int) -> AssignedRanges:
        if self._is_finite and wanted > 0:  # The last of the data is shared out evenly.
            left, unit = sum(map(spans.size, map(self.on_offer, self._shards))), self._feeding.pass_size
            wanted = min(wanted, -(-left // (num_waiting * unit)) * unit)
        while wanted > 0 and (shard := self._next_shard(ranges.shard, slot)) is not None:
            taken = spans.first(self.on_offer(shard), wanted)
            self.free[shard] = spans.without(self.free[shard], taken)
            self._readers[ranges.shard] -= 1
            self._readers[shard] += 1
            ranges, wanted = (
                AssignedRanges(shard, ranges.passes, spans.joined(ranges.spans + taken)),
                wanted - spans.size(taken),
            )
        return ranges

    @property
    def _shards(self) -> Iterable[int]:
        return range(len(self.free))

    def _front(self, shard: int) -> int:
        return self.free[shard][-1].start

    def _least_read(self, slot: int) -> int | None:
        def order(shard: int) -> tuple[int, bool, int]:
            return self._readers[shard], shard != slot % len(self.free), self._front(shard)

        return min(filter(self.on_offer, self._shards), key=order, default=None)

    def _next_shard(self, own: int, slot: int) -> int | None:
        """Opening a stream is slow, so a member stays in its shard until another has fallen a turn behind."""
        if not self.on_offer(own):
            return self._least_read(slot)
        front, readers = self._front(own), self._readers
        if front - self._least <= self._turn:
            return own

        def is_neglected(shard: int) -> bool:
            turns = 1 if readers[shard] < readers[own] else _TURNS_BETWEEN_EQUALS
            return readers[shard] <= readers[own] and front - self._front(shard) > turns * self._turn

        return min(filter(is_neglected, filter(self.on_offer, self._shards)), key=self._front, default=own)
