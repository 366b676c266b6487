"""Reads any span of any shard through a recipe's loader, and keeps a few such readers open.

A replica may be given any shard at any commit, so it needs a loader at an arbitrary place. An indexed
loader can seek. A stream cannot: it is built again from a bookmark, which is its `state_dict()` at an earlier
place, and is read forward from there.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol, cast

import torch

from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.spans import Span
from torchtitan_monarch.ft.state.cursor import bookmark_of, loader_state_in
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.cursors import StateDict

Batch = tuple[dict[str, Any], torch.Tensor]
"""The model's inputs, which only the framework knows, and the labels."""

IGNORED_LABEL = -100
# A torchdata loader whose state was taken after its last batch begins a new pass when it is loaded.
_AT_END = b""
_MAX_OPEN = 4
# A loader is built again from a bookmark if that saves discarding this much.
_MAX_DISCARDED_STEPS = 256


class StatefulLoader(Protocol):
    """A dataloader that can save its place, and return to it."""

    def __iter__(self) -> Iterator[Batch]: ...

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state_dict: StateDict) -> None: ...


class SeekableLoader(StatefulLoader, Protocol):
    """An indexed dataloader. It has one order of samples, whatever the number of ranks."""

    @property
    def next_sample(self) -> int: ...

    def seek_sample(self, sample: int) -> None: ...


class StreamReader:
    """Reads one shard of a stream. It goes forward by reading and discarding, and cannot go back."""

    def __init__(self, loader: StatefulLoader, shard: int, position: int, bookmark: bytes | None) -> None:
        self.shard = shard
        self.position = position
        self._loader = loader
        self._is_over = bookmark == _AT_END
        self._ahead: Batch | Exception | None = None
        if bookmark:
            loader.load_state_dict(loader_state_in(bookmark))
        self._batches = iter(() if self._is_over else loader)
        self.has_more()

    def has_more(self) -> bool:
        """Read a batch ahead. An error waits until its batch is wanted, so that the right batch is blamed."""
        if self._ahead is None and not self._is_over:
            try:
                self._ahead = next(self._batches)
            except StopIteration:
                self._is_over = True
            except Exception as error:
                self._ahead = error
        return not self._is_over

    def go_to(self, position: int) -> None:
        while self.position < position and self.has_more() and not isinstance(self._ahead, Exception):
            self._pass_one_batch()
        if self._is_over:
            self.position = position

    def read(self, span: Span) -> list[Batch]:
        """Return the span's batches, or fewer if the shard ends."""
        self.go_to(span.start)
        batches = []
        while self.position < span.end and self.has_more():
            if isinstance(self._ahead, Exception):
                raise self._ahead
            assert self._ahead is not None
            batches.append(self._ahead)
            self._pass_one_batch()
        self.position = span.end
        return batches

    def _pass_one_batch(self) -> None:
        self.position += 1
        self._ahead = None

    def bookmark(self) -> bytes | None:
        """Return a bookmark for the present place, if there can be one.

        Call it straight after `read`: a loader's state may lag a load, and counts a batch that is read ahead.
        """
        if self._ahead is not None:
            return None
        if self._is_over:
            return _AT_END
        state = self._loader.state_dict()
        # A loader that keeps no state can get here only from its start.
        return bookmark_of(state, self.position) if state else None


class IndexedReader:
    """Reads any samples of an indexed loader, whose only shard is 0. It has `StreamReader`'s methods."""

    def __init__(
        self, loader: SeekableLoader, bookmark: bytes | None, batch_size: int, first_row: int
    ) -> None:
        """`batch_size` is in samples of the whole replica, and this rank's begin at `first_row`."""
        if bookmark:
            loader.load_state_dict(loader_state_in(bookmark))  # It refuses other data.
        self.shard = 0
        self.position = loader.next_sample
        self._loader = loader
        self._batches = iter(loader)
        self._batch_size = batch_size
        self._first_row = first_row

    def has_more(self) -> bool:
        """The job's rules know where indexed data ends."""
        return True

    def go_to(self, position: int) -> None:
        if position != self._loader.next_sample:
            self._loader.seek_sample(position)
        self.position = position

    def read(self, span: Span) -> list[Batch]:
        batches = []
        for start in range(span.start, span.end, self._batch_size):
            self.go_to(start)
            inputs, labels = next(self._batches)
            # Rows past the span's end belong to another replica, or to a later step.
            num_rows = max(0, span.end - start - self._first_row)
            if num_rows < len(labels):
                labels = labels.clone()
                labels[num_rows:] = IGNORED_LABEL
            batches.append((inputs, labels))
        self.go_to(span.end)
        return batches

    def bookmark(self) -> bytes | None:
        return bookmark_of(self._loader.state_dict(), self.position)


Reader = StreamReader | IndexedReader


class LoaderCache:
    """Keeps a rank's last few readers open, because building a loader and its workers is slow.

    Every rank of a replica makes the same choices, since a loader may use collectives as it is built. Only
    the rank's `Feed` calls the cache.
    """

    def __init__(
        self, build: Callable[[int, int], StatefulLoader], data_spec: DataSpec, first_row: int
    ) -> None:
        """`build` takes a shard and the number of shards. All replicas must have one random state now."""
        self._build = build
        self._data_spec = data_spec
        self._first_row = first_row
        self._random_state = torch.get_rng_state()
        self._open: list[Reader] = []
        """The reader that was used last is at the end."""

    def is_at(self, span: Span) -> bool:
        """Return whether `reader_at` will be quick for this span."""
        if self._data_spec.is_indexed:
            return bool(self._open)
        return any((each.shard, each.position) == (span.shard, span.start) for each in self._open)

    def reader_at(self, span: Span, ledger: Ledger) -> Reader:
        """Return a reader at the span's start: an open reader that is moved there, or else a new reader."""
        reader = self._nearest(span, ledger) or self._new(span, ledger)
        self._open = [*(each for each in self._open if each is not reader), reader][-_MAX_OPEN:]
        reader.go_to(span.start)
        return reader

    def close(self, *, but: Collection[Reader] = ()) -> None:
        self._open = [each for each in self._open if each in but]

    def close_shards(self, shards: Collection[int]) -> None:
        self._open = [each for each in self._open if each.shard not in shards]

    def _nearest(self, span: Span, ledger: Ledger) -> Reader | None:
        if self._data_spec.is_indexed:
            return next(iter(self._open), None)
        behind = [each for each in self._open if each.shard == span.shard and each.position <= span.start]
        if not behind:
            return None
        nearest = max(behind, key=lambda each: each.position)
        bookmarked_at, _ = ledger.bookmark_before(span.shard, span.start)
        saved_by_bookmark = bookmarked_at - nearest.position
        return None if saved_by_bookmark > _MAX_DISCARDED_STEPS * self._data_spec.step_size else nearest

    def _new(self, span: Span, ledger: Ledger) -> Reader:
        # A loader that draws its order from torch's generator must give every replica the same one.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            loader = self._build(span.shard, len(ledger.commit.assignment.free))
            if self._data_spec.is_indexed:
                return IndexedReader(
                    cast(SeekableLoader, loader),
                    ledger.last_bookmark(0),
                    self._data_spec.batch_size,
                    self._first_row,
                )
            return StreamReader(loader, span.shard, *ledger.bookmark_before(span.shard, span.start))
