"""Reads whole tensors from a checkpoint in one process, however the job that wrote it was sharded."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import schemas
from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.schemas import StoredExtent, StoredShard

_NOT_WEIGHTS = ("outer.", "optimizer.", "ema.state.", "lr_scheduler.", "dataloader.", "train_state.")


def is_weight(key: str) -> bool:
    """Return whether a checkpoint's key is one of the model's own."""
    return not key.startswith(_NOT_WEIGHTS)


class _ChunkLocation(Protocol):
    """Where DCP's metadata says that one chunk of a tensor lies."""

    relative_path: str
    offset: int
    length: int


class DcpReader:
    """Reads a checkpoint in the ordinary form. Torch's loader would read its index again for each tensor."""

    def __init__(self, read_bytes: Callable[[str, int, int], bytes]) -> None:
        """`read_bytes` takes a file's name, an offset, and a length or -1."""
        self._read_bytes = read_bytes
        metadata = pickle.loads(read_bytes(".metadata", 0, -1))
        self._locations: dict[MetadataIndex, _ChunkLocation] = metadata.storage_data
        self.tensors = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    @classmethod
    def at(cls, path: Path) -> "DcpReader":
        """Return a reader that opens a file for each read."""

        def read_bytes(name: str, offset: int, length: int) -> bytes:
            with (path / name).open("rb") as file:
                file.seek(offset)
                return file.read(length)

        return cls(read_bytes)

    def read(self, key: str) -> torch.Tensor:
        entry = self.tensors[key]
        whole = torch.empty(entry.size, dtype=entry.properties.dtype)
        for part, location in self._chunks(key, whole):
            data = io.BytesIO(self._read_bytes(location.relative_path, location.offset, location.length))
            part.copy_(torch.load(data, map_location="cpu", weights_only=True))
        return whole

    def read_text(self, key: str) -> str:
        """Return a value that was saved as a string."""
        location = self._locations[MetadataIndex(key)]
        data = io.BytesIO(self._read_bytes(location.relative_path, location.offset, location.length))
        return torch.load(data, weights_only=True)

    def shards(self, key: str, whole: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield views of `whole`, cut as the stored tensor was, each with a rank that held that shard."""
        for part, location in self._chunks(key, whole):
            # Torch names a rank's files `__RANK_...`.
            digits = itertools.takewhile(str.isdigit, location.relative_path[2:])
            yield int("".join(digits)), part

    def _chunks(self, key: str, whole: torch.Tensor) -> Iterator[tuple[torch.Tensor, _ChunkLocation]]:
        for chunk in self.tensors[key].chunks:
            part = whole[_box(chunk.offsets, chunk.sizes)]
            if part.numel():
                yield part, self._locations[MetadataIndex(key, chunk.offsets)]


class BlockReader:
    """Reads the global weights from a checkpoint of raw blocks, by each rank's index."""

    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        self._checkpoint = checkpoint
        manifest = checkpoint.manifest
        if manifest is None or schemas.block_index_file(0) not in manifest.files:
            raise ConfigError(
                f"{checkpoint.path} was rescued as raw blocks, with no index. Resume its run and stop it, "
                "or name another step."
            )
        self.tensors: dict[str, list[tuple[int, StoredShard]]] = {}
        """For each weight, the ranks that hold a shard of it, with those shards."""

        for rank in range(manifest.layout.num_ranks):
            file = schemas.block_index_file(rank)
            index = schemas.decode(checkpoint.read(file), dict[str, StoredShard], checkpoint.path / file)
            for name, shard in index.items():
                self.tensors.setdefault(name, []).append((rank, shard))

    def read(self, name: str) -> torch.Tensor:
        _, first = self.tensors[name][0]
        whole = torch.empty(first.size, dtype=getattr(torch, first.dtype))
        for rank, shard in self.tensors[name]:
            flat = torch.cat([self._read_extent(rank, extent) for extent in shard.extents])
            whole[_box(shard.starts, shard.lengths)] = flat.view(shard.lengths)
        return whole

    def _read_extent(self, rank: int, extent: StoredExtent) -> torch.Tensor:
        data = self._checkpoint.read(schemas.blocks_file(rank), extent.offset, extent.num_bytes)
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, extent.dtype))


def copy_shard(live: torch.Tensor, whole: torch.Tensor) -> None:
    """Give this rank its part of a tensor that every rank has read. This is no collective."""
    with torch.no_grad():
        if isinstance(live, DTensor):
            shard = distribute_tensor(whole, live.device_mesh, live.placements, src_data_rank=None)
            live.to_local().copy_(shard.to_local())
        else:
            live.copy_(whole)


def _box(starts: Iterable[int], lengths: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
