"""A place in a slot's data, which can be committed and returned to."""

from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from torchtitan_monarch.store import cursors


@dataclass(frozen=True)
class Position:
    """How much of a shard has been read."""

    batches: int = 0
    tokens: int = 0
    digest: int = 0
    """A running hash of every label read, so that an audit can prove which samples they were."""

    def after(self, labels: torch.Tensor, num_tokens: int) -> "Position":
        labels = labels.detach().cpu().contiguous()
        digest = xxhash.xxh3_64_intdigest(labels.view(-1).view(torch.uint8).numpy().data, seed=self.digest)
        return Position(self.batches + 1, self.tokens + num_tokens, digest)


@dataclass(frozen=True)
class Cursor:
    position: Position
    loader: dict[str, Any]
    trainer: dict[str, Any]

    def encode(self) -> bytes:
        position = cursors.StoredPosition(self.position.batches, self.position.tokens, self.position.digest)
        return cursors.encode_cursor(cursors.StoredCursor(position, self.loader, self.trainer))

    @classmethod
    def decode(cls, data: bytes) -> "Cursor":
        stored = cursors.decode_cursor(data)
        position = Position(stored.position.batches, stored.position.tokens, stored.position.digest)
        return cls(position, stored.loader, stored.trainer)
