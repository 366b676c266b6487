"""A place in a slot's data, which can be committed and returned to."""

import dataclasses
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from torchtitan_monarch.errors import ConfigError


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
        buffer = io.BytesIO()
        torch.save([dataclasses.astuple(self.position), self.loader, self.trainer], buffer)
        return buffer.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> "Cursor":
        try:
            position, loader, trainer = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ConfigError(
                "The dataloader's or the trainer's state_dict() holds objects that a replacement cannot "
                "load safely. Use tensors, bytes and plain values, or torch.serialization.add_safe_globals."
            ) from error
        return cls(Position(*position), loader, trainer)
