"""The form of a checkpoint for a rescue without the trainer: each rank's tensors as raw bytes, end to end.

A trainer that is stuck or has raised cannot give its `state_dict()`, which may be a collective. The blocks
that a donor serves need no trainer, so they are what is saved. They fit only the same layout of job. An index
says where the global weights lie in them, so that `export` can still read the model.
"""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from torchtitan_monarch.ft.checkpoint.dcp_form import WrittenFiles
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.store import schemas
from torchtitan_monarch.store.folders import write_blocks
from torchtitan_monarch.store.schemas import Form, StoredExtent, StoredShard
from torchtitan_monarch.transport import Block


class BlockCopy:
    """One rank's raw blocks, in host memory. It has the same methods as `DcpCopy`."""

    form: Form = "blocks"

    def __init__(self, state: SharedState, record: RankRecord, rank: int) -> None:
        """Call this under `state.lock`. The trainer may still be stepping the inner optimizer."""
        self._rank = rank
        self._record = record
        self._header = _header(state)
        self._tensors = [copy for block in _shared_blocks(state) for copy in _host_copies(block)]
        for private in state.method.private_state:
            self._tensors += _copy_private(private)
        self._index = _index_of_weights(state, first_offset=len(self._header))

    def drop_redundant(self) -> None:
        """Do nothing, since a resume needs every block."""

    def share_out(self, ranks: Ranks) -> None:
        """Do nothing, since each rank writes all that it holds."""

    def write(self, folder: Path) -> WrittenFiles:
        data: list[bytes | memoryview] = [self._header, *map(_bytes_of, self._tensors)]
        index = msgspec.json.encode(self._index)
        return WrittenFiles(write_blocks(folder, self._rank, data, index, self._record.encode()), [])

    def finish(self, folder: Path, written: Sequence[WrittenFiles]) -> dict[str, str]:
        return {}

    def free(self) -> None:
        self._tensors = []


def describe(state: SharedState) -> tuple[bytes, list[torch.Tensor], bytes]:
    """Return the header of this rank's blocks, the live tensors that follow the header, and their index."""
    header = _header(state)
    return header, _live_tensors(state), msgspec.json.encode(_index_of_weights(state, len(header)))


def fits(folder: Path, state: SharedState, rank: int) -> bool:
    """Return whether the stored blocks have the names and the layout of this rank's."""
    header = _header(state)
    with (folder / schemas.blocks_file(rank)).open("rb") as file:
        return file.readline() == header


def load(folder: Path, state: SharedState, rank: int) -> None:
    with (folder / schemas.blocks_file(rank)).open("rb") as file:
        file.readline()
        for tensor in _live_tensors(state):
            buffer = torch.empty_like(tensor, device="cpu")
            file.readinto(_bytes_of(buffer))
            tensor.copy_(buffer)
    state.restore_committed_weights()
    state.inner.averages.restart_unless_finite()


def are_finite(candidates: Sequence[torch.Tensor]) -> bool:
    floats = [tensor for tensor in candidates if tensor.is_floating_point() and tensor.numel()]
    return bool(torch.nn.utils.get_total_norm(floats, float("inf")).isfinite())


def _copy_private(private: InnerState) -> list[torch.Tensor]:
    """Copy the optimizer's state. Moments that are not finite, or were caught in mid-step, become zeros."""
    block = private.block()
    assert block.write_count is not None
    writes_before = int(block.write_count)
    copies = _host_copies(block)
    unoptimized = [flat for flat in private.unoptimized() if flat.numel()]  # These are kept in any case.
    moments = copies[len(unoptimized) :]
    was_in_mid_step = writes_before % 2 == 1 or int(block.write_count) != writes_before
    if was_in_mid_step or not are_finite(moments):
        for moment in moments:
            moment.zero_()
    return copies


def _index_of_weights(state: SharedState, first_offset: int) -> dict[str, StoredShard]:
    """Find each global weight in the file, by the addresses of the live tensors that were copied into it."""
    written = _live_tensors(state)
    offsets = itertools.accumulate((tensor.nbytes for tensor in written), initial=first_offset)
    places = sorted((tensor.data_ptr(), offset) for tensor, offset in zip(written, offsets, strict=False))

    def extent_of(view: torch.Tensor) -> StoredExtent:
        address, offset = places[bisect.bisect(places, view.data_ptr(), key=lambda place: place[0]) - 1]
        return StoredExtent(
            offset=offset + view.data_ptr() - address, num_bytes=view.nbytes, dtype=_name_of(view.dtype)
        )

    anchors: dict[int, list[torch.Tensor]] = {}
    views = (view for fragment in state.anchored for view in fragment.views())
    for piece, anchor, _ in sorted(views, key=lambda view: view[0].start):
        anchors.setdefault(id(piece.tensor), []).append(anchor)

    weights = state.model.trained | state.model.averaged | state.model.copied
    index = {}
    for item in create_default_local_save_plan(weights, is_coordinator=True).items:
        data = item.tensor_data
        if data is None or not data.chunk.sizes.numel():
            continue
        weight = weights[item.index.fqn]
        global_values = anchors.get(id(weight)) or [tensors.local(weight)]
        index[item.index.fqn] = StoredShard(
            size=tuple(data.size),
            dtype=_name_of(weight.dtype),
            starts=tuple(data.chunk.offsets),
            lengths=tuple(data.chunk.sizes),
            extents=[extent_of(view) for view in global_values],
        )
    return index


def _shared_blocks(state: SharedState) -> list[Block]:
    """Return the commit's blocks. An unfrozen weight that is not synced yet has its anchor among them."""
    return [part.block() for part in (*state.parts, *state.unsynced)]


def _all_blocks(state: SharedState) -> list[Block]:
    return _shared_blocks(state) + [private.block() for private in state.method.private_state]


def _header(state: SharedState) -> bytes:
    return " ".join(f"{block.name}:{block.layout()}" for block in _all_blocks(state)).encode() + b"\n"


def _live_tensors(state: SharedState) -> list[torch.Tensor]:
    return [tensor for block in _all_blocks(state) for tensor in _tensors_in(block)]


def _tensors_in(block: Block) -> list[torch.Tensor]:
    return [tensor for group in block.groups for tensor in group if tensor.numel()]


def _host_copies(block: Block) -> list[torch.Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in _tensors_in(block)]


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
