"""The stored form of a place in the data, and the decoding of a rank's record, which holds such places.

A cursor and a bookmark are each a `torch.save` of a list of three things: a position, a dataloader's
`state_dict()` and the trainer's. The ledger holds these bytes as they are, in memory too, so they reach
checkpoints without another conversion. Torch is imported only by a call.
"""

import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import schemas, upgrade
from torchtitan_monarch.store.schemas import Manifest, StoredRecord

StateDict = dict[str, Any]
"""What a user's object returns from `state_dict()`. Only that object knows the keys."""


class StoredPosition(NamedTuple):
    """How much of a shard had been read, with a running hash of the labels."""

    batches: int
    tokens: int
    digest: int


class StoredCursor(NamedTuple):
    """A slot's cursor leaves `loader` empty, and a shard's bookmark leaves `trainer` empty."""

    position: StoredPosition
    loader: StateDict
    trainer: StateDict


def encode_cursor(cursor: StoredCursor) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save([tuple(cursor.position), cursor.loader, cursor.trainer], buffer)
    return buffer.getvalue()


def decode_cursor(data: bytes) -> StoredCursor:
    """Load only tensors and plain values, since the bytes may come from a peer or from a stranger's file."""
    import torch

    try:
        position, loader, trainer = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            "The dataloader's or the trainer's state_dict() holds objects that a replacement cannot "
            "load safely. Use tensors, bytes and plain values, or torch.serialization.add_safe_globals."
        ) from error
    return StoredCursor(StoredPosition(*position), loader, trainer)


def decode_record(checkpoint: Path, manifest: Manifest, text: str) -> StoredRecord:
    """Decode one rank's record from a checkpoint of any format."""

    def upgraded(fields: upgrade.Fields) -> upgrade.Fields:
        return upgrade.record(
            fields,
            format=manifest.format,
            writer=manifest.writer,
            num_slots=manifest.layout.num_replicas,
            batches_read=lambda cursor: decode_cursor(cursor).position.batches,
        )

    return schemas.decode(text, StoredRecord, f"A rank's record in {checkpoint}", upgraded)
