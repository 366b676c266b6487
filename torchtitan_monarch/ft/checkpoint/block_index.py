"""Where the global weights lie in raw blocks, so that they can be read with no trainer."""

import bisect
import itertools
from collections.abc import Sequence

import msgspec
import torch
from msgspec import Struct
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.pins import Pinned
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state import tensors


class _Run(Struct, frozen=True):
    offset: int
    num_bytes: int
    dtype: str


class _Shard(Struct, frozen=True):
    size: tuple[int, ...]
    """Of the whole weight."""

    dtype: str
    starts: tuple[int, ...]
    lengths: tuple[int, ...]
    runs: list[_Run]


def name_for(rank: int) -> str:
    return f"rank-{rank}.index.json"


def encode(state: SharedState, written: Sequence[torch.Tensor], first_offset: int) -> bytes:
    """`written` are the live tensors whose bytes follow each other in the file."""
    offsets = itertools.accumulate((tensor.nbytes for tensor in written), initial=first_offset)
    places = sorted((tensor.data_ptr(), offset) for tensor, offset in zip(written, offsets, strict=False))

    def run_of(view: torch.Tensor) -> _Run:
        address, offset = places[bisect.bisect(places, view.data_ptr(), key=lambda place: place[0]) - 1]
        return _Run(offset + view.data_ptr() - address, view.nbytes, _name(view.dtype))

    anchors: dict[int, list[torch.Tensor]] = {}
    views = (view for fragment in state.anchored for view in fragment.views())
    for piece, anchor, _ in sorted(views, key=lambda view: view[0].start):
        anchors.setdefault(id(piece.tensor), []).append(anchor)
    weights, shards = state.model.trained | state.model.averaged | state.model.copied, {}
    for item in create_default_local_save_plan(weights, is_coordinator=True).items:
        weight, data = weights[item.index.fqn], item.tensor_data
        if data is not None and data.chunk.sizes.numel():
            runs = [run_of(view) for view in anchors.get(id(weight)) or [tensors.local(weight)]]
            chunk = tuple(data.chunk.offsets), tuple(data.chunk.sizes)
            shards[item.index.fqn] = _Shard(tuple(data.size), _name(weight.dtype), *chunk, runs)
    return msgspec.json.encode(shards)


class StoredBlocks:
    def __init__(self, checkpoint: Pinned) -> None:
        self._checkpoint, manifest = checkpoint, checkpoint.manifest
        if manifest is None or name_for(0) not in manifest.files:
            raise ConfigError(
                f"{checkpoint.path} was rescued as raw blocks, with no index. Resume its run and stop it, "
                "or name another step."
            )
        self.tensors: dict[str, list[tuple[int, _Shard]]] = {}
        for rank in range(manifest.layout.num_ranks):
            index = msgspec.json.decode(checkpoint.read(name_for(rank)), type=dict[str, _Shard])
            for name, shard in index.items():
                self.tensors.setdefault(name, []).append((rank, shard))

    def read(self, name: str) -> torch.Tensor:
        first = self.tensors[name][0][1]
        whole = torch.empty(first.size, dtype=getattr(torch, first.dtype))
        for rank, shard in self.tensors[name]:
            spans = (slice(start, start + n) for start, n in zip(shard.starts, shard.lengths, strict=True))
            whole[tuple(spans)] = torch.cat([self._run(rank, run) for run in shard.runs]).view(shard.lengths)
        return whole

    def _run(self, rank: int, run: _Run) -> torch.Tensor:
        data = self._checkpoint.read(f"rank-{rank}.blocks", run.offset, run.num_bytes)
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, run.dtype))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
