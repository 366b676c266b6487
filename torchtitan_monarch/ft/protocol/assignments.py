"""Who trains on what. Each range of the data is done, assigned to one member, or free.

A member trains on before the next commit tells it anything, so it must be given its data a round ahead.
`retire` takes out what is done, and `top_up` assigns more. Only a commit calls them, in `data_plan.py`.
Where the members share a constant batch at every step, `sharing.deal` takes the place of `top_up`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import spans
from torchtitan_monarch.ft.protocol.pacing import Pacing
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans

# Shards with as many readers drift apart only by chance, and evening that out makes two members share one.
_TURNS_BETWEEN_EQUALS = 4


class DataSpec(Struct, frozen=True, kw_only=True):
    """This says how a job reads its data. A pass is one call of forward and backward."""

    num_shards: int = 1
    """The shards of a run that starts now. A resumed run keeps its own number."""

    is_indexed: bool = False
    samples_per_epoch: int = 0
    """The length of indexed data, for a run that starts now."""

    epochs: float | None = None
    """Where indexed data ends."""

    batch_size: int = 1
    """How much of a span one batch of a replica takes."""

    batches_per_pass: int = 1
    pass_tokens: int = 1
    """The tokens of a pass in which no label is ignored."""

    passes: int = 1
    """The passes in a replica's step."""

    global_passes: int = 1
    """The passes in a step of the whole job, at the size that the job was launched with."""

    is_global_batch_set: bool = False
    """The config gives the global batch, which otherwise follows `num_replicas` at each launch."""

    keeps_global_batch: bool = False
    shares_steps: bool = False
    """The job also syncs at every step, so each step's data is fixed and those present share its rows."""

    keeps_steps_whole: bool = False
    """They share it only in whole steps of one replica, and not pass by pass."""

    shrink_seconds: float | None = None
    """The time after which a shared batch that slows the job too much shrinks. With None it never does."""

    turn_steps: int = 100
    """How far another shard must fall behind, in steps, before a member moves to it."""

    max_tokens: int | None = None
    is_bounded: bool = False
    """The job ends by `max_tokens` or `epochs` in place of steps, so the learning rate follows the data."""

    @property
    def pass_size(self) -> int:
        return self.batch_size * self.batches_per_pass

    @property
    def step_size(self) -> int:
        return self.pass_size * self.passes

    @property
    def passes_together(self) -> int:
        """The passes of a shared step that always go to one replica."""
        return self.passes if self.keeps_steps_whole else 1

    def passes_of(self, place: int, num_members: int) -> int:
        """Return the passes in a step of the member that has this place among a commit's members."""
        if not self.keeps_global_batch:
            return self.passes
        share, num_larger = divmod(self.global_passes, num_members)
        return share + 1 if place < num_larger else max(1, share)


class Piece(NamedTuple):
    """A worker computes these batches of a shared step, or some of the equal parts of one batch."""

    span: Span
    first_part: int = 0
    end_part: int = 1
    num_parts: int = 1

    @property
    def is_whole(self) -> bool:
        return self.num_parts == 1

    @property
    def is_reported(self) -> bool:
        """The ledger counts whole batches. So of those who share one, the first reports it as done."""
        return self.first_part == 0


class AssignedRanges(NamedTuple):
    """These are what one member trains on next, in order. It starts before a commit confirms them."""

    shard: int
    """The shard from which the member gets more."""

    passes: int
    """The passes in each of the member's steps."""

    spans: Spans = ()
    pieces: tuple[Piece, ...] | None = None
    """In a shared step, what the member computes. `spans` is then what it reports."""


class DataAssignment(Struct, frozen=True):
    """This holds all the data that is not done yet, and says who has which part of it."""

    free: tuple[Spans, ...] = ()
    """For each shard, what nobody has, in order. Empty until the run's data is cut into shards."""

    by_slot: dict[int, AssignedRanges] = {}
    samples_per_epoch: int = 0
    """The length of indexed data when the run began. A loader keeps that order if a bad line is mended."""

    pacing: Pacing = Pacing()

    def length(self, data_spec: DataSpec) -> int | None:
        """Return the number of samples at which indexed data ends, or None if it has no end."""
        return None if data_spec.epochs is None else math.ceil(data_spec.epochs * self.samples_per_epoch)

    @property
    def undone(self) -> Spans:
        assigned = [span for ranges in self.by_slot.values() for span in ranges.spans]
        free = [span for shard in self.free for span in shard]
        return spans.joined(sorted(assigned + free))


def starting_at(starts: Sequence[int], samples_per_epoch: int = 0) -> DataAssignment:
    """Return an assignment with a shard for each start, which is done up to there and free from there on."""
    free = tuple((Span(shard, start, ENDLESS),) for shard, start in enumerate(starts))
    return DataAssignment(free, {}, samples_per_epoch)


def retire(assignment: DataAssignment, done: Mapping[int, Spans], missing: Spans = ()) -> DataAssignment:
    """Take out what each slot has done, and free the ranges of any slot that is not in `done`.

    `missing` has been found to lie past the end of a shard, and is taken out wherever it is.
    """
    free = list(assignment.free)
    by_slot = {}
    for slot, ranges in assignment.by_slot.items():
        if slot in done:
            by_slot[slot] = ranges._replace(spans=spans.without(ranges.spans, done[slot] + missing))
        else:
            for span in ranges.spans:
                free[span.shard] = spans.joined(sorted((*free[span.shard], span)))
    for span in missing:
        free[span.shard] = spans.without(free[span.shard], [span])
    return replace(assignment, free=tuple(free), by_slot=by_slot)


def top_up(
    assignment: DataAssignment, steps: Mapping[int, int], data_spec: DataSpec, withheld: Spans = ()
) -> DataAssignment:
    """Give each slot in `steps` that many steps' worth. `withheld` is used only when nothing else is left."""
    pool = _FreePool(assignment, data_spec, withheld)
    by_slot = {}
    for place, (slot, num_steps) in enumerate(steps.items()):
        ranges = assignment.by_slot.get(slot)
        if ranges is None:
            ranges = AssignedRanges(pool.add_reader(slot), 0)
        passes = data_spec.passes_of(place, len(steps))
        wanted = num_steps * passes * data_spec.pass_size - spans.size(ranges.spans)
        by_slot[slot] = pool.extend(ranges._replace(passes=passes), slot, wanted, len(steps) - place)
    if withheld and not any(ranges.spans for ranges in by_slot.values()):
        return top_up(assignment, steps, data_spec)
    return replace(assignment, free=tuple(pool.free), by_slot=by_slot)


def next_place(assignment: DataAssignment, slot: int, data_spec: DataSpec) -> Span | None:
    """Return where the slot is likely to go on, so that a joiner can seek there before anyone waits."""
    ranges = assignment.by_slot.get(slot)
    if ranges is not None and ranges.spans:
        return ranges.spans[0]
    pool = _FreePool(assignment, data_spec, ())
    available = pool.available(pool.add_reader(slot))
    return available[0] if available else None


class _FreePool:
    """This is the free data while it is being assigned, with a count of the readers of each shard."""

    def __init__(self, assignment: DataAssignment, data_spec: DataSpec, withheld: Spans) -> None:
        self.free = list(assignment.free)
        self._data_spec = data_spec
        length = assignment.length(data_spec)
        self._barred = withheld if length is None else (*withheld, Span(0, length, ENDLESS))
        self._turn_size = data_spec.turn_steps * data_spec.step_size
        self._num_readers = [0] * len(self.free)
        for ranges in assignment.by_slot.values():
            self._num_readers[ranges.shard] += 1
        tails = [shard[-1] for shard in self.free if shard]
        self._lowest_front = min((tail.start for tail in tails), default=0)
        self._is_finite = length is not None or all(tail.end != ENDLESS for tail in tails)

    def available(self, shard: int) -> Spans:
        return spans.without(self.free[shard], self._barred)

    def add_reader(self, slot: int) -> int:
        """Choose a newcomer's shard. In a job that is whole, that is the shard with the slot's number."""
        shard = self._least_read(slot)
        if shard is None:
            shard = slot % len(self.free)
        self._num_readers[shard] += 1
        return shard

    def extend(self, ranges: AssignedRanges, slot: int, wanted: int, num_waiting: int) -> AssignedRanges:
        """Add up to `wanted` to the ranges of a slot, which is one of `num_waiting` that need data."""
        if self._is_finite and wanted > 0:
            wanted = min(wanted, self._even_share(num_waiting))
        while wanted > 0:
            shard = self._next_shard(ranges.shard, slot)
            if shard is None:
                break
            taken = spans.first(self.available(shard), wanted)
            self.free[shard] = spans.without(self.free[shard], taken)
            self._num_readers[ranges.shard] -= 1
            self._num_readers[shard] += 1
            ranges = AssignedRanges(shard, ranges.passes, spans.joined(ranges.spans + taken))
            wanted -= spans.size(taken)
        return ranges

    def _even_share(self, num_waiting: int) -> int:
        """The last of the data is shared out evenly, rounded up to whole passes."""
        left = sum(spans.size(self.available(shard)) for shard in range(len(self.free)))
        pass_size = self._data_spec.pass_size
        per_pass_of_all = num_waiting * pass_size
        return (left + per_pass_of_all - 1) // per_pass_of_all * pass_size

    def _open_shards(self) -> list[int]:
        return [shard for shard in range(len(self.free)) if self.available(shard)]

    def _front(self, shard: int) -> int:
        """Return how far the shard has been assigned, leaving aside ranges that were given back."""
        return self.free[shard][-1].start

    def _least_read(self, slot: int) -> int | None:
        def order(shard: int) -> tuple[int, bool, int]:
            return self._num_readers[shard], shard != slot % len(self.free), self._front(shard)

        return min(self._open_shards(), key=order, default=None)

    def _next_shard(self, own: int, slot: int) -> int | None:
        """Opening a stream is slow, so a member stays in its shard until another has fallen a turn behind."""
        if not self.available(own):
            return self._least_read(slot)
        if self._front(own) - self._lowest_front <= self._turn_size:
            return own
        neglected = [shard for shard in self._open_shards() if self._is_neglected(shard, own)]
        return min(neglected, key=self._front, default=own)

    def _is_neglected(self, shard: int, own: int) -> bool:
        if self._num_readers[shard] > self._num_readers[own]:
            return False
        num_turns = 1 if self._num_readers[shard] < self._num_readers[own] else _TURNS_BETWEEN_EQUALS
        return self._front(own) - self._front(shard) > num_turns * self._turn_size
