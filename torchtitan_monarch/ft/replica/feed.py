"""One rank's batches: it reads its slot's hand in order, and reports to each sync what it has read."""

import contextlib
import dataclasses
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
from torchtitan_monarch.ft.replica.loader_cache import LoaderCache
from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch, Reader
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.ledger import Bookmarks, Ledger


@dataclass(frozen=True)
class Reading:
    """What a rank has done with its hand since the last commit."""

    data: Spans = ()
    """Trained on or skipped."""

    skipped: Spans = ()
    missing: Spans = ()
    bookmarks: Bookmarks = field(default_factory=dict)


class Feed:
    def __init__(
        self, loader_cache: LoaderCache, data_spec: DataSpec, ranks: Ranks, sample: Batch, *, is_endless: bool
    ) -> None:
        """`sample` gives the shape of a batch. With `is_endless`, no rank watches for a shard's end."""
        self.position = Position()
        """All that this slot has been fed, from whichever shards."""

        self.at_stake: Spans = ()
        """The data that an error would be blamed on."""

        self.seeking: Callable[[bool], AbstractContextManager[object]] = contextlib.nullcontext
        """Entered while a loader is built or moved, which is slow. It is told if a step is under way."""

        self._loader_cache, self._feeding, self._ranks = loader_cache, data_spec, ranks
        self._sample, self._is_endless = sample, is_endless
        self._ledger: Ledger | None = None
        self._slot = 0
        self._skips: Spans = ()
        self._queue: deque[tuple[Batch | None, Span]] = deque()
        """None stands in where this rank's part of a shard has ended before another's."""

        self._used: Spans = ()
        self._skipped: Spans = ()
        self._missing: Spans = ()
        self._moved: list[Reader] = []

    @property
    def used(self) -> Spans:
        """Trained on or skipped, and not yet committed."""
        return self._used

    def return_to(self, ledger: Ledger, slot: int, position: Position, used: Spans = ()) -> None:
        """Forget what is not committed, but for `used`. It returns once a batch is ready."""
        self._ledger, self._slot, self.position = ledger, slot, position
        self._queue.clear()
        self._used, self._skipped, self._missing, self._moved = used, (), (), []
        place = next(iter(self.unread()), None) or assignments.next_place(
            ledger.commit.assignment, slot, self._feeding
        )
        self._loader_cache.close(but=[self._loader_cache.reader_at(place, ledger)] if place else [])

    def plan_step(self, ledger: Ledger, skips: Spans) -> Spans:
        """Find the place of the next step's data, and return that data."""
        self._ledger, self._skips = ledger, skips
        amount = ledger.commit.assignment.by_slot[self._slot].passes * self._feeding.pass_size
        data = self.at_stake = spans.first(spans.without(self.unread(), skips), amount)
        if data:
            self._reader_at(self.unread()[0], is_in_step=False)
        return data

    def read_step(self) -> int:
        """Returns the number of passes that there is data for. The last is filled up with ignored labels."""
        assert self._ledger is not None
        per_pass = self._feeding.batches_per_pass
        self._fill(self._ledger.commit.assignment.by_slot[self._slot].passes * per_pass)
        self.at_stake = spans.joined(span for _, span in self._queue)
        return -(-len(self._queue) // per_pass)

    def __next__(self) -> Batch:
        self._fill(1)  # A recipe's own step may read more batches than its config says.
        batch = None
        if self._queue:
            batch, span = self._queue.popleft()
            self._used = spans.joined((*self._used, span))
            self._count(batch, is_trained=True)
        return batch or (dict(self._sample[0]), torch.full_like(self._sample[1], IGNORED_LABEL))

    def report(self) -> Reading:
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
        self._ledger = ledger
        self._used = spans.without(self._used, reading.data)
        self._skipped = spans.without(self._skipped, reading.skipped)
        self._missing = self._missing[len(reading.missing) :]
        by_slot = ledger.commit.assignment.by_slot
        own = {by_slot[self._slot].shard, *(span.shard for span in by_slot[self._slot].spans)}
        self._loader_cache.close_shards({hand.shard for hand in by_slot.values()} - own)

    def close(self) -> None:
        self._moved = []
        self._loader_cache.close()

    def unread(self) -> Spans:
        """What is left of its hand."""
        assert self._ledger is not None
        hand = self._ledger.commit.assignment.by_slot.get(self._slot)
        queued = (span for _, span in self._queue)
        return spans.without(hand.spans, (*self._used, *self._missing, *queued)) if hand else ()

    def _fill(self, num_batches: int) -> None:
        size = self._feeding.batch_size
        while len(self._queue) < num_batches and (unread := self.unread()):
            [span] = spans.first(unread[:1], (num_batches - len(self._queue)) * size)
            barred = spans.overlap((span,), self._skips)
            if barred and barred[0].start == span.start:
                self._skip(barred[0])
                continue
            span = span._replace(end=barred[0].start) if barred else span
            for start, batch in zip(range(span.start, span.end, size), self._read(span), strict=False):
                self._queue.append((batch, Span(span.shard, start, min(start + size, span.end))))

    def _skip(self, span: Span) -> None:
        if not self._feeding.is_indexed:
            batches = self._read(span)
            if not batches:
                return
            span = span._replace(end=span.start + len(batches))
            for batch in batches:
                self._count(batch, is_trained=False)
        self._used, self._skipped = spans.joined((*self._used, span)), spans.joined((*self._skipped, span))

    def _read(self, span: Span) -> list[Batch | None]:
        """As many batches as the rank that has most, because the ranks take every pass together."""
        reader = self._reader_at(span, is_in_step=True)
        try:
            batches = reader.read(span)
        except Exception as error:
            end = min(reader.position + self._feeding.batch_size, span.end)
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
        if (end := span.start + count * self._feeding.batch_size) < span.end:
            self._missing += (Span(span.shard, end, ENDLESS),)
        return [*batches, *[None] * (count - len(batches))]

    def _reader_at(self, span: Span, *, is_in_step: bool) -> Reader:
        assert self._ledger is not None
        with contextlib.nullcontext() if self._loader_cache.is_at(span) else self.seeking(is_in_step):
            return self._loader_cache.reader_at(span, self._ledger)

    def _count(self, batch: Batch | None, *, is_trained: bool) -> None:
        if batch is None:
            self.position = dataclasses.replace(self.position, batches=self.position.batches + 1)
        else:
            labels = batch[1]
            self.position = self.position.after(labels, int((labels != IGNORED_LABEL).sum()) * is_trained)
