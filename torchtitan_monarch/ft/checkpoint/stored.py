"""Whole tensors from a checkpoint in the ordinary form, in one process, however it was sharded."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

_NOT_WEIGHTS = ("outer.", "optimizer.", "lr_scheduler.", "dataloader.", "train_state.")


def is_weight(key: str) -> bool:
    return not key.startswith(_NOT_WEIGHTS)


class Stored:
    """Torch's loader would read the checkpoint's whole index again for each tensor."""

    def __init__(self, read_bytes: Callable[[str, int, int], bytes]) -> None:
        """`read_bytes` takes a file's name, an offset, and a length or -1."""
        self._read_bytes = read_bytes
        metadata = pickle.loads(read_bytes(".metadata", 0, -1))
        self._places: dict[MetadataIndex, Any] = metadata.storage_data
        self.tensors = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    @classmethod
    def at(cls, path: Path) -> "Stored":
        def read_bytes(name: str, offset: int, length: int) -> bytes:
            with (path / name).open("rb") as file:
                file.seek(offset)
                return file.read(length)

        return cls(read_bytes)

    def read(self, key: str) -> torch.Tensor:
        entry = self.tensors[key]
        whole = torch.empty(entry.size, dtype=entry.properties.dtype)
        for part, place in self._chunks(key, whole):
            data = io.BytesIO(self._read_bytes(place.relative_path, place.offset, place.length))
            part.copy_(torch.load(data, map_location="cpu", weights_only=True))
        return whole

    def shards(self, key: str, whole: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Views of `whole`, cut as that tensor was, each with a rank that held it."""
        for part, place in self._chunks(key, whole):
            # Torch names a rank's files `__RANK_...`.
            yield int("".join(itertools.takewhile(str.isdigit, place.relative_path[2:]))), part

    def _chunks(self, key: str, whole: torch.Tensor) -> Iterator[tuple[torch.Tensor, Any]]:
        for chunk in self.tensors[key].chunks:
            spans = (slice(start, start + n) for start, n in zip(chunk.offsets, chunk.sizes, strict=True))
            if (part := whole[tuple(spans)]).numel():
                yield part, self._places[MetadataIndex(key, chunk.offsets)]


def copy_shard(live: torch.Tensor, whole: torch.Tensor) -> None:
    """Give this rank its part of a tensor that every rank has read. It is no collective."""
    with torch.no_grad():
        if isinstance(live, DTensor):
            shard = distribute_tensor(whole, live.device_mesh, live.placements, src_data_rank=None)
            live, whole = live.to_local(), shard.to_local()
        live.copy_(whole)
