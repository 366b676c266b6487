"""A recipe's loader, open on one shard, from which spans are read."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch

from torchtitan_monarch.ft.protocol.spans import Span
from torchtitan_monarch.ft.state.cursor import bookmark_of, loader_state_in

Batch = tuple[dict[str, Any], torch.Tensor]
"""The model's inputs, and the labels."""

IGNORED_LABEL = -100
# A torchdata loader whose state was taken after its last batch begins a new pass when it is loaded.
_AT_END = b""


class StatefulLoader(Protocol):
    def __iter__(self) -> Iterator[Batch]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class SeekableLoader(StatefulLoader, Protocol):
    """It reads one order of samples, whatever the number of ranks."""

    @property
    def next_sample(self) -> int: ...

    def seek_sample(self, sample: int) -> None: ...


class StreamReader:
    """It goes forward by reading and discarding, and cannot go back."""

    def __init__(self, loader: StatefulLoader, shard: int, position: int, bookmark: bytes | None) -> None:
        self.shard, self.position = shard, position
        self._loader = loader
        self._is_over = bookmark == _AT_END
        self._ahead: Batch | Exception | None = None
        if bookmark:
            loader.load_state_dict(loader_state_in(bookmark))
        self._batches = iter(() if self._is_over else loader)
        self.has_more()

    def has_more(self) -> bool:
        """Reads ahead. An error waits until its batch is wanted, so that the right one is blamed."""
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
            self.position, self._ahead = self.position + 1, None
        if self._is_over:
            self.position = position

    def read(self, span: Span) -> list[Batch]:
        """Fewer batches than the span has, if the shard ends."""
        self.go_to(span.start)
        batches = []
        while self.position < span.end and self.has_more():
            if isinstance(self._ahead, Exception):
                raise self._ahead
            assert self._ahead is not None
            batches.append(self._ahead)
            self.position, self._ahead = self.position + 1, None
        self.position = span.end
        return batches

    def bookmark(self) -> bytes | None:
        """Only straight after `read`. A state may lag a load, and it counts a batch that is read ahead."""
        if self._ahead is not None:
            return None
        if self._is_over:
            return _AT_END
        state = self._loader.state_dict()
        # A loader that keeps no state can get here only from its start.
        return bookmark_of(state, self.position) if state else None


class IndexedReader:
    def __init__(
        self, loader: SeekableLoader, bookmark: bytes | None, batch_size: int, first_row: int
    ) -> None:
        """`batch_size` is in samples of the whole replica, and this rank's begin at `first_row`."""
        if bookmark:
            loader.load_state_dict(loader_state_in(bookmark))  # It refuses other data.
        self.shard, self.position = 0, loader.next_sample
        self._loader, self._batches = loader, iter(loader)
        self._batch_size, self._first_row = batch_size, first_row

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
            if (num_rows := max(0, span.end - start - self._first_row)) < len(labels):
                labels = labels.clone()
                labels[num_rows:] = IGNORED_LABEL
            batches.append((inputs, labels))
        self.go_to(span.end)
        return batches

    def bookmark(self) -> bytes | None:
        return bookmark_of(self._loader.state_dict(), self.position)


Reader = StreamReader | IndexedReader
