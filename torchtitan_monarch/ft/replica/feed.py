"""Feeds one rank the batches that are assigned to its slot, and tells each sync what has been read.

A step calls `plan_step`, `read_step` and then `next` for each batch. A sync calls `report`, and `commit` once
it has committed. After a heal, a resume or a dropped round, `return_to` goes back to a commit's place.
"""

import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import assignments, spans
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch, LoaderCache, Reader
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.ledger import Bookmarks, Ledger


@dataclass(frozen=True)
class Reading:
    """Says what a rank has done with its assigned data since the last commit."""

    data: Spans = ()
    """What was trained on or skipped."""

    skipped: Spans = ()
    missing: Spans = ()
    """What turned out not to exist, because a shard has ended."""

    bookmarks: Bookmarks = field(default_factory=dict)


class Feed:
    """Reads a slot's assigned ranges in order, so that each sample is committed exactly once.

    The ledger says only what is committed. The feed keeps what has been used since, so that a sync can
    report it and a failure can give it back. All ranks of a replica make the same calls, because some are
    collectives. The feed has no lock, and its calls must not overlap.
    """

    def __init__(
        self, loader_cache: LoaderCache, data_spec: DataSpec, ranks: Ranks, sample: Batch, *, is_endless: bool
    ) -> None:
        """`sample` gives the shape of a batch. With `is_endless`, no rank watches for a shard's end."""
        self.position = Position()
        """All that this slot has been fed, from whichever shards."""

        self.at_stake: Spans = ()
        """The data that an error would be blamed on."""

        self.seeking: Callable[[bool], AbstractContextManager[object]] = contextlib.nullcontext
        """Takes `is_in_step`, and returns the context in which a loader is built or moved, which is slow."""

        self._loader_cache = loader_cache
        self._data_spec = data_spec
        self._ranks = ranks
        self._sample = sample
        self._is_endless = is_endless
        self._ledger: Ledger | None = None
        self._slot = 0
        self._skips: Spans = ()
        """The data that the roster has ordered to be skipped."""

        self._queue: deque[tuple[Batch | None, Span]] = deque()
        """None stands in where this rank's part of a shard has ended before another's."""

        self._used: Spans = ()
        self._skipped: Spans = ()
        self._missing: Spans = ()
        self._moved: list[Reader] = []
        """The readers that have moved since the last report, and so have a new bookmark."""

    @property
    def used(self) -> Spans:
        """What has been trained on or skipped, and is not committed yet."""
        return self._used

    def return_to(self, ledger: Ledger, slot: int, position: Position, used: Spans = ()) -> None:
        """Forget what is not committed, except for `used`. Return once a batch is ready."""
        self._ledger = ledger
        self._slot = slot
        self.position = position
        self._queue.clear()
        self._used = used
        self._skipped = ()
        self._missing = ()
        self._moved = []
        unread = self.unread()
        place = (
            unread[0] if unread else assignments.next_place(ledger.commit.assignment, slot, self._data_spec)
        )
        self._loader_cache.close(but=[self._loader_cache.reader_at(place, ledger)] if place else [])

    def plan_step(self, ledger: Ledger, skips: Spans) -> Spans:
        """Find the place of the next step's data, and return that data."""
        self._ledger = ledger
        self._skips = skips
        amount = ledger.commit.assignment.by_slot[self._slot].passes * self._data_spec.pass_size
        data = self.at_stake = spans.first(spans.without(self.unread(), skips), amount)
        if data:
            self._reader_at(self.unread()[0], is_in_step=False)
        return data

    def read_step(self) -> int:
        """Read the step's batches, and return for how many passes there is data. The last may be short."""
        assert self._ledger is not None
        per_pass = self._data_spec.batches_per_pass
        self._fill(self._ledger.commit.assignment.by_slot[self._slot].passes * per_pass)
        self.at_stake = spans.joined(span for _, span in self._queue)
        return math.ceil(len(self._queue) / per_pass)

    def __next__(self) -> Batch:
        """Return the next batch, or a batch with only ignored labels if this rank has no more."""
        self._fill(1)  # A recipe's own step may read more batches than its config says.
        batch = None
        if self._queue:
            batch, span = self._queue.popleft()
            self._used = spans.joined((*self._used, span))
            self._count(batch, is_trained=True)
        return batch or (dict(self._sample[0]), torch.full_like(self._sample[1], IGNORED_LABEL))

    def report(self) -> Reading:
        """Return what a sync is to commit. This is a collective, unless the data is endless."""
        bookmarks: Bookmarks = {}
        for reader in self._moved:
            if (bookmark := reader.bookmark()) is not None:
                bookmarks.setdefault(reader.shard, {})[reader.position] = bookmark
            # So the commit that takes a shard's last batch knows that it is the last.
            if not self._is_endless and self._ranks.all(not reader.has_more()):
                self._missing += (Span(reader.shard, reader.position, ENDLESS),)
        self._moved = []
        return Reading(self._used, self._skipped, self._missing, bookmarks)

    def commit(self, reading: Reading, ledger: Ledger) -> None:
        """Forget a reading that is now committed, and close the shards that have gone to other slots."""
        self._ledger = ledger
        self._used = spans.without(self._used, reading.data)
        self._skipped = spans.without(self._skipped, reading.skipped)
        self._missing = self._missing[len(reading.missing) :]
        by_slot = ledger.commit.assignment.by_slot
        own = {by_slot[self._slot].shard, *(span.shard for span in by_slot[self._slot].spans)}
        self._loader_cache.close_shards({assigned.shard for assigned in by_slot.values()} - own)

    def close(self) -> None:
        self._moved = []
        self._loader_cache.close()

    def unread(self) -> Spans:
        """Return what is left of the slot's assigned ranges."""
        assert self._ledger is not None
        assigned = self._ledger.commit.assignment.by_slot.get(self._slot)
        queued = (span for _, span in self._queue)
        return spans.without(assigned.spans, (*self._used, *self._missing, *queued)) if assigned else ()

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
            for start, batch in zip(range(span.start, span.end, size), self._read(span), strict=False):
                self._queue.append((batch, Span(span.shard, start, min(start + size, span.end))))

    def _skip(self, span: Span) -> None:
        """Count a span as used, with no training. A stream must still read it to get past it."""
        if not self._data_spec.is_indexed:
            batches = self._read(span)
            if not batches:
                return
            span = span._replace(end=span.start + len(batches))
            for batch in batches:
                self._count(batch, is_trained=False)
        self._used = spans.joined((*self._used, span))
        self._skipped = spans.joined((*self._skipped, span))

    def _read(self, span: Span) -> list[Batch | None]:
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
            num_tokens = int((labels != IGNORED_LABEL).sum()) if is_trained else 0
            self.position = self.position.after(labels, num_tokens)
