"""What one rank holds of a commit besides its tensors. It travels and is saved with them."""

import bisect
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Spans
from torchtitan_monarch.ft.state.trainable import Additions, TrainingChanges

Bookmarks = dict[int, dict[int, bytes]]
"""By shard and by place in it, the state that a loader had there."""


class Parcel(Struct, frozen=True, omit_defaults=True):
    """What one rank of a member adds to the ledger in a sync."""

    cursor: bytes
    bookmarks: Bookmarks
    changes: TrainingChanges | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


class _ChangesInParcel(Struct):
    changes: TrainingChanges | None = None


def changes_in(parcels: Mapping[int, bytes]) -> dict[int, TrainingChanges]:
    """Return, by slot, what each sender has changed in which weights it trains."""
    decoded = {slot: msgspec.msgpack.decode(each, type=_ChangesInParcel) for slot, each in parcels.items()}
    return {slot: decoded[slot].changes or TrainingChanges() for slot in sorted(decoded)}


class Ledger(Struct, frozen=True):
    commit: Commit
    digests: dict[str, str] = {}
    """By part. Empty after an ordinary per-step commit."""

    cursors: dict[int, bytes] = {}
    """How much each slot has been fed. Rolling back the state rolls these back with it."""

    bookmarks: Bookmarks = {}
    """The last one at or before each stretch of the data that is not done."""

    additions: Additions = Additions()

    def after(self, commit: Commit, digests: dict[str, str], parcels: Mapping[int, bytes]) -> "Ledger":
        cursors, bookmarks = dict(self.cursors), dict(self.bookmarks)
        for slot, encoded in parcels.items():
            parcel = msgspec.msgpack.decode(encoded, type=Parcel)
            cursors[slot] = parcel.cursor
            for shard, new in parcel.bookmarks.items():
                bookmarks[shard] = bookmarks.get(shard, {}) | new
        return Ledger(commit, digests, cursors, _needed(bookmarks, commit.assignment.undone), self.additions)

    def bookmark_before(self, shard: int, position: int) -> tuple[int, bytes | None]:
        """And its place. With None, a new loader is at the start of the shard."""
        marks = self.bookmarks.get(shard, {})
        place = max((place for place in marks if place <= position), default=0)
        return place, marks.get(place)

    def last_bookmark(self, shard: int) -> bytes | None:
        return self.bookmark_before(shard, ENDLESS)[1]


def _needed(bookmarks: Bookmarks, undone: Spans) -> Bookmarks:
    kept: Bookmarks = {}
    places = {shard: sorted(marks) for shard, marks in bookmarks.items()}
    for shard, start, _ in undone:
        if count := bisect.bisect_right(places.get(shard, ()), start):
            place = places[shard][count - 1]
            kept.setdefault(shard, {})[place] = bookmarks[shard][place]
    return kept
