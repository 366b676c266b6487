"""Reads any span of any shard through a recipe's loader, and keeps a few such readers open.

A replica may be given any shard at any commit, so it needs a loader at an arbitrary place. An indexed
loader can seek. A stream cannot: it is built again from a bookmark, which is its `state_dict()` at an earlier
place, and is read forward from there.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol, cast

import torch

from torchtitan_monarch.ft.protocol.assignments import DataSpec, Piece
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


class Cutter(Protocol):
    """Cuts a framework's batches, so that replicas can share one and get the same sum of gradients."""

    num_parts: int
    """The number of equal parts into which it is worth cutting a batch."""

    def cut(self, batch: Batch, piece: Piece) -> list[Batch]:
        """Return a batch for each pass that the piece needs. The pieces of a batch have each token once."""

    def size_of(self, batch: Batch) -> float:
        """Return the work in a batch that this has made, where a whole batch has 1."""

    def filler(self) -> Batch:
        """Return a small batch in which nothing counts, for a rank that needs fewer passes than another."""


class StreamReader:
    """Reads one shard of a stream. It goes forward by reading and discarding, and cannot go back."""

    def __init__(self, loader: StatefulLoader, shard: int, position: int, bookmark: bytes | None) -> None:
        self.shard = shard
        self.position = position
        self._loader = loader
        self._has_loader_ended = bookmark == _AT_END
        self._ahead: deque[Batch | Exception] = deque()
        """An error waits here until its batch is wanted, so that the right batch is blamed."""

        if bookmark:
            loader.load_state_dict(loader_state_in(bookmark))
        self._batches = iter(() if self._has_loader_ended else loader)
        self.has_more()

    def has_more(self) -> bool:
        """Read a batch ahead, to find out."""
        self._read_ahead_to(self.position + 1)
        return bool(self._ahead)

    def read_ahead(self, data: Iterable[Span]) -> None:
        """Have these batches ready. The reader's place stays."""
        self._read_ahead_to(max((span.end for span in data), default=0))

    def _read_ahead_to(self, end: int) -> None:
        while self.position + len(self._ahead) < end and not self._has_loader_ended:
            try:
                self._ahead.append(next(self._batches))
            except StopIteration:
                self._has_loader_ended = True
            except Exception as error:
                self._ahead.append(error)
                self._has_loader_ended = True

    def go_to(self, position: int) -> None:
        while self.position < position and self.has_more() and not isinstance(self._ahead[0], Exception):
            self._pass_one_batch()
        if self._has_loader_ended and not self._ahead:
            self.position = position

    def read(self, span: Span) -> list[Batch]:
        """Return the span's batches, or fewer if the shard ends."""
        self.go_to(span.start)
        batches = []
        while self.position < span.end and self.has_more():
            batch = self._ahead[0]
            if isinstance(batch, Exception):
                raise batch
            batches.append(batch)
            self._pass_one_batch()
        self.position = span.end
        return batches

    def _pass_one_batch(self) -> None:
        self.position += 1
        self._ahead.popleft()

    def bookmark(self) -> bytes | None:
        """Return a bookmark for the present place, if there can be one.

        Call it straight after `read`: a loader's state may lag a load, and counts a batch that is read ahead.
        """
        if self._ahead:
            return None
        if self._has_loader_ended:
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
        self._ahead: dict[int, Batch] = {}

    def has_more(self) -> bool:
        """The job's rules know where indexed data ends."""
        return True

    def go_to(self, position: int) -> None:
        if position != self._loader.next_sample:
            self._loader.seek_sample(position)
        self.position = position

    def read_ahead(self, data: Iterable[Span]) -> None:
        position = self.position
        self._ahead = {}
        try:
            for span in data:
                for start in range(span.start, span.end, self._batch_size):
                    self.go_to(start)
                    self._ahead[start] = next(self._batches)
        except Exception:  # It is raised again when that batch is wanted.
            self._batches = iter(self._loader)
        self.go_to(position)

    def read(self, span: Span) -> list[Batch]:
        batches = []
        for start in range(span.start, span.end, self._batch_size):
            self.go_to(start)
            inputs, labels = self._ahead.pop(start) if start in self._ahead else next(self._batches)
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

        self.num_needed = 0
        """The shards that each step reads. So many readers stay open, however many that is."""

    def is_at(self, span: Span) -> bool:
        """Return whether `reader_at` will be quick for this span."""
        if self._data_spec.is_indexed:
            return bool(self._open)
        return any((each.shard, each.position) == (span.shard, span.start) for each in self._open)

    def reader_at(self, span: Span, ledger: Ledger) -> Reader:
        """Return a reader at the span's start: an open reader that is moved there, or else a new reader."""
        reader = self._nearest(span, ledger) or self._new(span, ledger)
        others = [each for each in self._open if each is not reader]
        self._open = [*others, reader][-max(_MAX_OPEN, self.num_needed) :]
        reader.go_to(span.start)
        return reader

    def read_ahead(self, data: Collection[Span]) -> None:
        """Have the reader that each shard used last read these spans ahead. No loader is built for that."""
        for shard, reader in {each.shard: each for each in self._open}.items():
            reader.read_ahead([span for span in data if span.shard == shard])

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
