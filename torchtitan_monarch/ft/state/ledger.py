"""What one rank holds of a commit besides its tensors. A heal and a checkpoint carry it with them."""

import bisect
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Spans
from torchtitan_monarch.ft.state.trainable import Additions, TrainingChanges

Bookmarks = dict[int, dict[int, bytes]]
"""By shard and by place in it, the state that a loader had there."""


class DataPosition(Struct, frozen=True, omit_defaults=True):
    """In a sync, each rank of a sender tells the other members how far it has read, for their ledgers."""

    cursor: bytes
    bookmarks: Bookmarks
    changes: TrainingChanges | None = None
    has_gradient: bytes = b""
    """With a sync at every step, a byte for each of the rank's weights, which is 1 if it was used."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


class _OnlyChanges(Struct):
    """Decoding a `DataPosition` as this struct reads its changes, and skips its large fields."""

    changes: TrainingChanges | None = None


def changes_in(data_positions: Mapping[int, bytes]) -> dict[int, TrainingChanges]:
    """Return, by slot, what each sender has changed in which weights it trains."""
    return {
        slot: msgspec.msgpack.decode(data_positions[slot], type=_OnlyChanges).changes or TrainingChanges()
        for slot in sorted(data_positions)
    }


class _OnlyGradients(Struct):
    has_gradient: bytes = b""


def has_gradient_anywhere(data_positions: Mapping[int, bytes], num_weights: int) -> bytes:
    """Return a byte for each weight, which is 1 if any sender has a gradient for it."""
    bits = 0
    for encoded in data_positions.values():
        bits |= int.from_bytes(msgspec.msgpack.decode(encoded, type=_OnlyGradients).has_gradient)
    return bits.to_bytes(num_weights)


class Ledger(Struct, frozen=True):
    """A ledger says which commit a rank's tensors are a copy of, and where that commit stands in the data."""

    commit: Commit
    digests: dict[str, str] = {}
    """Each part's digest, by name. Most of exact mode's commits take no digests, and leave this empty."""

    cursors: dict[int, bytes] = {}
    """How much each slot has been fed. Rolling back the state rolls these back with it."""

    bookmarks: Bookmarks = {}
    """The last bookmark at or before each stretch of the data that is not done."""

    additions: Additions = Additions()

    def after(self, commit: Commit, digests: dict[str, str], data_positions: Mapping[int, bytes]) -> "Ledger":
        """Return the next commit's ledger, given each sender's encoded data position by its slot."""
        cursors = dict(self.cursors)
        bookmarks = dict(self.bookmarks)
        for slot, encoded in data_positions.items():
            position = msgspec.msgpack.decode(encoded, type=DataPosition)
            cursors[slot] = position.cursor
            for shard, new in position.bookmarks.items():
                bookmarks[shard] = bookmarks.get(shard, {}) | new
        return Ledger(commit, digests, cursors, _needed(bookmarks, commit.assignment.undone), self.additions)

    def bookmark_before(self, shard: int, position: int) -> tuple[int, bytes | None]:
        """Return the last bookmark up to `position`, and its place. None is a new loader, at the start."""
        by_place = self.bookmarks.get(shard, {})
        place = max((place for place in by_place if place <= position), default=0)
        return place, by_place.get(place)

    def last_bookmark(self, shard: int) -> bytes | None:
        return self.bookmark_before(shard, ENDLESS)[1]


class Uncommitted(Struct, frozen=True):
    """A checkpoint records how far its writer has trained beyond the last commit, to resume from there."""

    cursor: bytes
    synced_tokens: list[int]
    """For each fragment, the replica's count of tokens at that fragment's last commit."""

    unsynced_lr_sums: list[float]
    """For each fragment, the sum of the learning rates since then."""

    num_steps: int = 0
    data: Spans = ()


def _needed(bookmarks: Bookmarks, undone: Spans) -> Bookmarks:
    """Keep only the last bookmark at or before each stretch of the data that is not done."""
    kept: Bookmarks = {}
    places = {shard: sorted(by_place) for shard, by_place in bookmarks.items()}
    for shard, start, _ in undone:
        if count := bisect.bisect_right(places.get(shard, ()), start):
            place = places[shard][count - 1]
            kept.setdefault(shard, {})[place] = bookmarks[shard][place]
    return kept
