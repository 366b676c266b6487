"""The readers that one rank keeps open, because building a loader and its workers is slow."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.spans import Span
from torchtitan_monarch.ft.replica.readers import IndexedReader, Reader, StreamReader
from torchtitan_monarch.ft.state.ledger import Ledger

_MAX_OPEN = 4
# A loader is built again from a bookmark if that saves discarding this much.
_MAX_DISCARDED_STEPS = 256


class LoaderCache:
    """Every rank of a replica makes the same choices, since a loader may use collectives as it is built."""

    def __init__(self, build: Callable[[int, int], Any], data_spec: DataSpec, first_row: int) -> None:
        """`build` takes a shard and the number of shards. All replicas must have one random state now."""
        self._build, self._feeding, self._first_row = build, data_spec, first_row
        self._random_state = torch.get_rng_state()
        self._open: list[Reader] = []
        """The one that was used last is last."""

    def is_at(self, span: Span) -> bool:
        if self._feeding.is_indexed:
            return bool(self._open)
        return any((each.shard, each.position) == (span.shard, span.start) for each in self._open)

    def reader_at(self, span: Span, ledger: Ledger) -> Reader:
        reader = self._nearest(span, ledger) or self._new(span, ledger)
        self._open = [*(each for each in self._open if each is not reader), reader][-_MAX_OPEN:]
        reader.go_to(span.start)
        return reader

    def close(self, *, but: Collection[Reader] = ()) -> None:
        self._open = [each for each in self._open if each in but]

    def close_shards(self, shards: Collection[int]) -> None:
        self._open = [each for each in self._open if each.shard not in shards]

    def _nearest(self, span: Span, ledger: Ledger) -> Reader | None:
        if self._feeding.is_indexed:
            return next(iter(self._open), None)
        behind = [each for each in self._open if each.shard == span.shard and each.position <= span.start]
        if not behind:
            return None
        nearest = max(behind, key=lambda each: each.position)
        saved = ledger.bookmark_before(span.shard, span.start)[0] - nearest.position
        return nearest if saved <= _MAX_DISCARDED_STEPS * self._feeding.step_size else None

    def _new(self, span: Span, ledger: Ledger) -> Reader:
        # A loader that draws its order from torch's generator must give every replica the same one.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            loader = self._build(span.shard, len(ledger.commit.assignment.free))
            if self._feeding.is_indexed:
                return IndexedReader(
                    loader, ledger.last_bookmark(0), self._feeding.batch_size, self._first_row
                )
            return StreamReader(loader, span.shard, *ledger.bookmark_before(span.shard, span.start))
