"""Feeds one rank the batches that are assigned to its slot, and tells each sync what has been read.

A step calls `plan_step`, `read_step` and then `next` for each batch. A sync calls `report`, and `commit` once
it has committed. After a heal, a resume or a dropped round, and before a step is computed again, `return_to`
goes back to a commit's place.
"""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import assignments, sharing, spans
from torchtitan_monarch.ft.protocol.assignments import AssignedRanges, DataSpec, Piece
from torchtitan_monarch.ft.protocol.pacing import Pacing
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch, Cutter, LoaderCache, Reader
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.ledger import Bookmarks, Ledger

_FORESEEN_STEPS = 1000
_READS_TOO_MUCH = (
    "The recipe's step reads more microbatches than its config gives a step, and exact mode has no others "
    "for it. Read gradient_accumulation_steps passes in train_step, and none ahead, or set "
    'fault_tolerance.semi_sync_method = "diloco".'
)


@dataclass(frozen=True)
class Reading:
    """Says what a rank has done with its assigned data since the last commit."""

    data: Spans = ()
    """What was trained on or skipped."""

    skipped: Spans = ()
    missing: Spans = ()
    """What turned out not to exist, because a shard has ended."""

    bookmarks: Bookmarks = field(default_factory=dict)
    cut: Spans = ()
    """The batches of which the rank has computed only some rows. `data` has those that it is to report."""


class _Queued(NamedTuple):
    """This is a batch that the step under way has read, and has not been fed yet."""

    batch: Batch | None
    """None stands in where this rank's part of a shard has ended before another's."""

    span: Span
    cut_size: float | None = None
    """If this is a part of the span's batch, its size as a share of a whole batch."""


class Feed:
    """Reads a slot's assigned ranges in order, so that each sample is committed exactly once.

    The ledger says only what is committed. The feed keeps what has been used since, so that a sync can
    report it and a failure can give it back. All ranks of a replica make the same calls, because some are
    collectives. The feed has no lock, and its calls must not overlap.
    """

    def __init__(
        self,
        loader_cache: LoaderCache,
        data_spec: DataSpec,
        ranks: Ranks,
        sample: Batch,
        *,
        is_endless: bool,
        cutter: Cutter | None = None,
    ) -> None:
        """`sample` gives the shape of a batch. With `is_endless`, no rank watches for a shard's end."""
        self.position = Position()
        """All that this slot has been fed, from whichever shards."""

        self.at_stake: Spans = ()
        """The data that an error would be blamed on."""

        self.read_seconds = 0.0
        """How long the last `read_step` took."""

        self.places: list[Span] = []
        """For each pass of the step under way, the place in the data of its first batch."""

        self.num_extra_batches = 0
        """How many more batches the step under way is fed than it reports, because some are cut."""

        self.work = 0.0
        """The passes' worth that the step under way computes. A cut pass counts as less than one."""

        self.num_parts = cutter.num_parts if cutter else 1
        self.seeking: Callable[[bool], AbstractContextManager[object]] = contextlib.nullcontext
        """Takes `is_in_step`, and returns the context in which a loader is built or moved, which is slow."""

        self._loader_cache = loader_cache
        self._data_spec = data_spec
        self._ranks = ranks
        self._sample = sample
        self._is_endless = is_endless
        self._cutter = cutter
        self._ledger: Ledger | None = None
        self._slot = 0
        self._skips: Spans = ()
        """The data that the roster has ordered to be skipped."""

        self._queue: deque[_Queued] = deque()
        self._kept: dict[Span, Batch | None] = {}
        """The latest step's batches. A stream cannot go back, and the step may have to be computed again."""

        self._num_unfed = 0
        """The batches that the step under way may still ask for."""

        self._has_sought = False
        """A loader has been built or moved since the ranks last waited for each other."""

        self._used: Spans = ()
        self._skipped: Spans = ()
        self._missing: Spans = ()
        self._moved: list[Reader] = []
        """The readers that have moved since the last report, and so have a new bookmark."""

        self._bookmarks: Bookmarks = {}
        """The bookmarks that have been reported since the last commit."""

    @property
    def used(self) -> Spans:
        """What has been trained on or skipped, and is not committed yet."""
        return self._used

    @property
    def has_unfed_share(self) -> bool:
        """Whether the framework has yet to ask for some of this slot's batches of a shared step."""
        return self._data_spec.shares_steps and bool(self._queue)

    def return_to(self, ledger: Ledger, slot: int, position: Position, used: Spans = ()) -> None:
        """Forget what is not committed, except for `used`. Return once a batch is ready."""
        commit_id = ledger.commit.id
        is_same_commit = self._ledger is not None and commit_id != "" and commit_id == self._ledger.commit.id
        self._ledger = ledger
        self._slot = slot
        self.position = position
        self._queue.clear()
        self.work = 0.0
        self._used = used
        self._skipped = ()
        places = self._likely_places(ledger)
        has_batches = self._data_spec.shares_steps or any(
            self._batch_at(each) in self._kept for each in places
        )
        if is_same_commit and has_batches:
            return  # The step begins again, and all that has been read for it still holds.
        self._kept = {}
        self._missing = ()
        self._moved = []
        self._bookmarks = {}
        self._loader_cache.num_needed = len(places)
        self._loader_cache.close(but=[self._loader_cache.reader_at(place, ledger) for place in places])
        self._has_sought = True

    def plan_step(self, ledger: Ledger, skips: Spans) -> Spans:
        """Find the place of the next step's data, and return that data."""
        self._ledger = ledger
        self._skips = skips
        self._kept = {span: batch for span, batch in self._kept.items() if spans.without([span], self._used)}
        assigned = self._assigned
        if assigned.pieces is None:
            amount = assigned.passes * self._data_spec.pass_size
            data = spans.first(spans.without(self.unread(), skips), amount)
            places = self.unread()[:1] if data else ()
        else:
            data = spans.without((piece.span for piece in assigned.pieces), (*skips, *self._missing))
            places = _first_of_each_shard(spans.without(data, self._kept))
        self.at_stake = data
        self._loader_cache.num_needed = len({span.shard for span in data})
        for place in places:
            if self._batch_at(place) not in self._kept:
                self._has_sought |= not self._loader_cache.is_at(place)
                self._reader_at(place, is_in_step=False)
        if self._has_sought:
            # A rank that was quicker would wait in the framework's first collective, which has a timeout.
            self._has_sought = False
            with self.seeking(False):
                self._ranks.gather(None)
        return data

    def read_step(self) -> int:
        """Read the step's batches, and return for how many passes there is data. The last may be short."""
        assigned = self._assigned
        per_pass = self._data_spec.batches_per_pass
        began_at = time.perf_counter()
        if assigned.pieces is None:
            self._fill(assigned.passes * per_pass)
            self.at_stake = spans.joined(each.span for each in self._queue)
        else:
            self._read_pieces(assigned.pieces)
        self.read_seconds = time.perf_counter() - began_at
        self.places = [each.span for each in self._queue][::per_pass]
        self.work = sum(each.cut_size or 1 for each in self._queue) / per_pass
        self._num_unfed = len(self.places) * per_pass
        return len(self.places)

    def __next__(self) -> Batch:
        """Return the next batch, or a batch with only ignored labels if this rank has no more."""
        self._num_unfed -= 1
        if self._num_unfed < 0 and self._data_spec.shares_steps:
            raise ConfigError(_READS_TOO_MUCH)
        self._fill(1)  # A recipe's own step may read more batches than its config says.
        batch = None
        if self._queue:
            batch, span, cut_size = self._queue.popleft()
            if cut_size is None:
                self._use(span)
            self._count(batch, is_trained=True)
        return batch or (dict(self._sample[0]), torch.full_like(self._sample[1], IGNORED_LABEL))

    def report(self) -> Reading:
        """Return what a sync is to commit. This is a collective, unless the data is endless."""
        for reader in self._moved:
            bookmark = reader.bookmark()
            if bookmark is not None:
                self._bookmarks.setdefault(reader.shard, {})[reader.position] = bookmark
            # So the commit that takes a shard's last batch knows that it is the last.
            if not self._is_endless and self._ranks.all(not reader.has_more()):
                self._missing += (Span(reader.shard, reader.position, ENDLESS),)
        self._moved = []
        bookmarks = {shard: dict(by_place) for shard, by_place in self._bookmarks.items()}
        cut = tuple(piece.span for piece in self._assigned.pieces or () if not piece.is_whole)
        return Reading(self._used, self._skipped, self._missing, bookmarks, cut)

    def commit(self, reading: Reading, ledger: Ledger) -> None:
        """Forget a reading that is now committed, and close the shards that have gone to other slots."""
        self._ledger = ledger
        self._used = spans.without(self._used, reading.data)
        self._skipped = spans.without(self._skipped, reading.skipped)
        self._missing = self._missing[len(reading.missing) :]
        self._kept = {}
        self._bookmarks = {}
        assigned = self._assigned
        own = {assigned.shard, *(span.shard for span in assigned.spans)}
        own.update(piece.span.shard for piece in assigned.pieces or ())
        self._loader_cache.close_shards(
            {each.shard for each in ledger.commit.assignment.by_slot.values()} - own
        )

    def close(self) -> None:
        self._ledger = None
        self._kept = {}
        self._moved = []
        self._loader_cache.close()

    def unread(self) -> Spans:
        """Return what is left of the slot's assigned ranges."""
        assert self._ledger is not None
        assigned = self._ledger.commit.assignment.by_slot.get(self._slot)
        queued = (each.span for each in self._queue)
        return spans.without(assigned.spans, (*self._used, *self._missing, *queued)) if assigned else ()

    def read_ahead(self) -> None:
        """Read the next step's likely batches, in a job that syncs at every step. Call this after `report`.

        It uses no collective and changes no place, and any error waits until its batch is wanted.
        """
        self._loader_cache.read_ahead(self._foreseen(1))

    def upcoming(self) -> Spans:
        """Return what the slot is likely to read after the step under way, for a loader with workers."""
        return self._foreseen(_FORESEEN_STEPS) if self._data_spec.shares_steps else self.unread()

    def _foreseen(self, num_steps: int) -> Spans:
        """Return the slot's data in the next steps, if each is shared as the step under way is."""
        if self._ledger is None or self._slot not in self._ledger.commit.assignment.by_slot:
            return ()
        assignment = self._ledger.commit.assignment
        own = [piece.span for piece in self._assigned.pieces or ()] or self._assigned.spans
        strides = dict.fromkeys((span.shard for span in own), 0)
        for ranges in assignment.by_slot.values():
            for shard, start, end in ranges.spans:
                if shard in strides:
                    strides[shard] += end - start
        foreseen = [
            Span(shard, start + count * strides[shard], end + count * strides[shard])
            for count in range(1, num_steps + 1)
            for shard, start, end in own
        ]
        return spans.without(foreseen, [Span(0, assignment.length(self._data_spec) or ENDLESS, ENDLESS)])

    @property
    def _assigned(self) -> AssignedRanges:
        assert self._ledger is not None
        return self._ledger.commit.assignment.by_slot[self._slot]

    def _likely_places(self, ledger: Ledger) -> Spans:
        """Return where the slot is likely to go on, so that a joiner can seek there before anyone waits."""
        assignment = ledger.commit.assignment
        if not self._data_spec.shares_steps:
            unread = self.unread()
            place = unread[0] if unread else assignments.next_place(assignment, self._slot, self._data_spec)
            return (place,) if place else ()
        assigned = assignment.by_slot.get(self._slot)
        if assigned is None or assigned.pieces is None:
            # The job is likely to be whole by the time that this slot trains.
            workers = {*assignment.by_slot, *range(len(assignment.free)), self._slot}
            whole = replace(assignment, pacing=Pacing())
            assigned = sharing.deal(whole, workers, ledger.commit.step, self._data_spec).by_slot[self._slot]
        places = _first_of_each_shard(piece.span for piece in assigned.pieces or ())
        # A slot with no rows builds a loader too, since that checks the stored place in the data.
        return places or assignment.undone[:1]

    def _batch_at(self, span: Span) -> Span:
        """Return the place of the span's first batch."""
        return span._replace(end=min(span.end, span.start + self._data_spec.batch_size))

    def _fill(self, num_batches: int) -> None:
        """Read until so many batches are queued, or until the assigned data ends."""
        size = self._data_spec.batch_size
        while len(self._queue) < num_batches and (unread := self.unread()):
            [span] = spans.first(unread[:1], (num_batches - len(self._queue)) * size)
            to_skip = spans.overlap((span,), self._skips)
            if to_skip and to_skip[0].start == span.start:
                self._skip(to_skip[0])
                continue
            if to_skip:
                span = span._replace(end=to_skip[0].start)
            self._queue += self._read(span)

    def _read_pieces(self, pieces: Iterable[Piece]) -> None:
        """Queue the slot's pieces of a shared step. Cut passes come first, as a reduce overlaps the last."""
        self._queue.clear()  # What the last step left unfed was not committed, and has been dealt again.
        self.num_extra_batches = 0
        cut: list[_Queued] = []
        whole: list[_Queued] = []
        for piece in pieces:
            to_skip = spans.overlap((piece.span,), self._skips)
            for span in sorted((*to_skip, *spans.without((piece.span,), (*to_skip, *self._missing)))):
                if span in to_skip:
                    if piece.is_reported:
                        self._skip(span)
                elif piece.is_whole:
                    whole += self._read(span)
                else:
                    for queued in self._read(span):
                        cut += self._cut(queued, piece)
        self._queue += cut + whole
        self.at_stake = spans.joined(sorted({each.span for each in self._queue}))

    def _cut(self, whole: _Queued, piece: Piece) -> list[_Queued]:
        """Return the passes for a piece of one batch: as many as the rank needs that needs most."""
        cutter = self._cutter
        if cutter is None:
            raise RuntimeError("The job shares its batches by rows, and this replica's cannot be cut.")
        batches = [] if whole.batch is None else cutter.cut(whole.batch, piece)
        num_passes = max(self._ranks.gather(len(batches)))
        batches += [cutter.filler() for _ in range(num_passes - len(batches))]
        if piece.is_reported:
            self._use(whole.span)
        self.num_extra_batches += num_passes - piece.is_reported
        return [_Queued(batch, whole.span, cutter.size_of(batch)) for batch in batches]

    def _use(self, span: Span) -> None:
        self._used = spans.joined((*self._used, span))

    def _skip(self, span: Span) -> None:
        """Count a span as used, with no training. A stream must still read it to get past it."""
        if not self._data_spec.is_indexed:
            read = self._read(span)
            if not read:
                return
            span = span._replace(end=span.start + len(read))
            for each in read:
                self._count(each.batch, is_trained=False)
        self._use(span)
        self._skipped = spans.joined((*self._skipped, span))

    def _read(self, span: Span) -> list[_Queued]:
        """Return the span's batches, or fewer if the shard ends. Those that are kept are not read again."""
        starts = range(span.start, span.end, self._data_spec.batch_size)
        places = [self._batch_at(span._replace(start=start)) for start in starts]
        for new in spans.joined(place for place in places if place not in self._kept):
            own_places = [place for place in places if new.start <= place.start]
            self._kept.update(zip(own_places, self._read_from_loader(new), strict=False))
        return [_Queued(self._kept[place], place) for place in places if place in self._kept]

    def _read_from_loader(self, span: Span) -> list[Batch | None]:
        """Return as many batches as the rank that has most, because the ranks take every pass together."""
        reader = self._reader_at(span, is_in_step=True)
        try:
            batches = reader.read(span)
        except Exception as error:
            end = min(reader.position + self._data_spec.batch_size, span.end)
            self.at_stake = (Span(span.shard, reader.position, end),)
            if spans.overlap(self.at_stake, self._skips):
                raise ConfigError(
                    f"Batch {reader.position} of shard {span.shard} cannot be skipped, because a stream must "
                    f"read it to get to the next one. Mend the data. Reading it raised: {error}"
                ) from error
            raise
        if reader not in self._moved:
            self._moved.append(reader)
        count = len(batches) if self._is_endless else max(self._ranks.gather(len(batches)))
        end = span.start + count * self._data_spec.batch_size
        if end < span.end:
            self._missing += (Span(span.shard, end, ENDLESS),)
        return [*batches, *[None] * (count - len(batches))]

    def _reader_at(self, span: Span, *, is_in_step: bool) -> Reader:
        assert self._ledger is not None
        if self._loader_cache.is_at(span):
            return self._loader_cache.reader_at(span, self._ledger)
        with self.seeking(is_in_step):
            return self._loader_cache.reader_at(span, self._ledger)

    def _count(self, batch: Batch | None, *, is_trained: bool) -> None:
        if batch is None:
            self.position = dataclasses.replace(self.position, batches=self.position.batches + 1)
        else:
            labels = batch[1]
            num_tokens = _count_labels(labels) if is_trained else 0
            self.position = self.position.after(labels, num_tokens)


def _count_labels(labels: torch.Tensor) -> int:
    """NumPy counts on this thread. Torch would wake its pool of threads, for which the GPU then waits."""
    if labels.is_floating_point():
        return int((labels != IGNORED_LABEL).sum())
    return int(np.count_nonzero(labels.numpy(force=True) != IGNORED_LABEL))


def _first_of_each_shard(data: Iterable[Span]) -> Spans:
    return tuple({span.shard: span for span in sorted(data, reverse=True)}.values())
