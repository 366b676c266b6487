"""A place in a slot's data, which can be committed and returned to."""

from dataclasses import dataclass

import torch
import xxhash

from torchtitan_monarch.store import cursors
from torchtitan_monarch.store.cursors import StateDict


@dataclass(frozen=True)
class Position:
    """A position is how much data a slot has read."""

    batches: int = 0
    tokens: int = 0
    digest: int = 0
    """A running hash of every label read, so that an audit can prove which samples they were."""

    def after(self, labels: torch.Tensor, num_tokens: int) -> "Position":
        """Return the position after one more batch, which has these labels."""
        labels = labels.detach().cpu().contiguous()
        digest = xxhash.xxh3_64_intdigest(labels.view(-1).view(torch.uint8).numpy().data, seed=self.digest)
        return Position(self.batches + 1, self.tokens + num_tokens, digest)


@dataclass(frozen=True)
class Cursor:
    """A cursor is a position, with the loader's and the trainer's own state at that position."""

    position: Position
    loader: StateDict
    trainer: StateDict

    def encode(self) -> bytes:
        position = cursors.StoredPosition(self.position.batches, self.position.tokens, self.position.digest)
        return cursors.encode_cursor(cursors.StoredCursor(position, self.loader, self.trainer))

    @classmethod
    def decode(cls, data: bytes) -> "Cursor":
        stored = cursors.decode_cursor(data)
        position = Position(stored.position.batches, stored.position.tokens, stored.position.digest)
        return cls(position, stored.loader, stored.trainer)


def bookmark_of(loader_state: StateDict, position: int) -> bytes:
    """Encode a loader's state at a place in its shard, from which another loader can go on."""
    return Cursor(Position(position), loader_state, {}).encode()


def loader_state_in(bookmark: bytes | None) -> StateDict:
    return Cursor.decode(bookmark).loader if bookmark else {}
