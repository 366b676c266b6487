"""Where the global weights lie in raw blocks, so that they can be read with no trainer."""

import bisect
import itertools
from collections.abc import Sequence

import msgspec
import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store.schemas import StoredExtent, StoredShard


def encode(state: SharedState, written: Sequence[torch.Tensor], first_offset: int) -> bytes:
    """`written` are the live tensors whose bytes follow each other in the file."""
    offsets = itertools.accumulate((tensor.nbytes for tensor in written), initial=first_offset)
    places = sorted((tensor.data_ptr(), offset) for tensor, offset in zip(written, offsets, strict=False))

    def run_of(view: torch.Tensor) -> StoredExtent:
        address, offset = places[bisect.bisect(places, view.data_ptr(), key=lambda place: place[0]) - 1]
        return StoredExtent(
            offset=offset + view.data_ptr() - address, num_bytes=view.nbytes, dtype=_name(view.dtype)
        )

    anchors: dict[int, list[torch.Tensor]] = {}
    views = (view for fragment in state.anchored for view in fragment.views())
    for piece, anchor, _ in sorted(views, key=lambda view: view[0].start):
        anchors.setdefault(id(piece.tensor), []).append(anchor)
    weights, shards = state.model.trained | state.model.averaged | state.model.copied, {}
    for item in create_default_local_save_plan(weights, is_coordinator=True).items:
        weight, data = weights[item.index.fqn], item.tensor_data
        if data is not None and data.chunk.sizes.numel():
            runs = [run_of(view) for view in anchors.get(id(weight)) or [tensors.local(weight)]]
            shards[item.index.fqn] = StoredShard(
                size=tuple(data.size),
                dtype=_name(weight.dtype),
                starts=tuple(data.chunk.offsets),
                lengths=tuple(data.chunk.sizes),
                extents=runs,
            )
    return msgspec.json.encode(shards)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
