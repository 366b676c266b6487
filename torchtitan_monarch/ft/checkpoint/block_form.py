"""The form for a rescue without the trainer: each rank's tensors as raw bytes, end to end."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.ft.checkpoint import block_index
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.methods.part import Part
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store import files
from torchtitan_monarch.store.schemas import Form, block_index_file
from torchtitan_monarch.transport import Block


class BlockCopy:
    """Make it under `state.lock`. The trainer may still be stepping the inner optimizer."""

    form: Form = "blocks"

    def __init__(self, state: SharedState, record: RankRecord, rank: int) -> None:
        self._rank, self._record, self._layout = rank, record, _layout(state)
        self._tensors = [copy for part in _parts(state) for copy in _copies(part.block())]
        if not state.is_per_step:
            self._tensors += _copy_inner(state)
        live = [tensor for block in _blocks(state) for tensor in _tensors(block)]
        self._index = block_index.encode(state, live, len(self._layout))

    def share_out(self, ranks: Ranks) -> None:
        """Each rank writes all that it holds."""

    def write(self, folder: Path) -> tuple[dict[str, str], list[WriteResult]]:
        blocks, record = _paths(folder, self._rank)
        with files.create(blocks) as sink:
            sink.write(self._layout)
            for tensor in self._tensors:
                sink.write(_bytes_of(tensor))
        index = block_index_file(self._rank)
        return {
            blocks.name: sink.checksum,
            index: files.write(folder / index, self._index),
            record.name: files.write(record, self._record.encode().encode()),
        }, []

    def finish(self, folder: Path, results: Sequence[list[WriteResult]]) -> dict[str, str]:
        return {}

    def free(self) -> None:
        self._tensors = []


def fits(folder: Path, state: SharedState, rank: int) -> bool:
    layout = _layout(state)
    with _paths(folder, rank)[0].open("rb") as file:
        return file.readline() == layout


def load(folder: Path, state: SharedState, rank: int) -> None:
    with _paths(folder, rank)[0].open("rb") as file:
        file.readline()
        for tensor in (tensor for block in _blocks(state) for tensor in _tensors(block)):
            buffer = torch.empty_like(tensor, device="cpu")
            file.readinto(_bytes_of(buffer))
            tensor.copy_(buffer)
    state.weights_to_anchors()


def read_record(folder: Path, rank: int) -> str:
    return _paths(folder, rank)[1].read_text()


def _copy_inner(state: SharedState) -> list[torch.Tensor]:
    """Moments that are not finite, or that were caught in mid-step, are saved as zeros."""
    block = state.inner.block()
    assert block.write_count is not None
    before = int(block.write_count)
    copies = _copies(block)
    moments = copies[sum(bool(tensors.local(each).numel()) for each in state.model.copied.values()) :]
    if before % 2 or int(block.write_count) != before or not are_finite(moments):
        for moment in moments:
            moment.zero_()
    return copies


def are_finite(candidates: Sequence[torch.Tensor]) -> bool:
    floats = [tensor for tensor in candidates if tensor.is_floating_point() and tensor.numel()]
    return bool(torch.nn.utils.get_total_norm(floats, float("inf")).isfinite())


def _parts(state: SharedState) -> list[Part]:
    """Weights that are unfrozen and not yet synced have their values of the commit only in their anchors."""
    return [*state.parts, *state.unsynced]


def _blocks(state: SharedState) -> list[Block]:
    """With a sync at every step, the optimizer is in a part's block already."""
    return [part.block() for part in _parts(state)] + ([] if state.is_per_step else [state.inner.block()])


def _layout(state: SharedState) -> bytes:
    return " ".join(f"{block.name}:{block.layout()}" for block in _blocks(state)).encode() + b"\n"


def _tensors(block: Block) -> list[torch.Tensor]:
    return [tensor for group in block.groups for tensor in group if tensor.numel()]


def _copies(block: Block) -> list[torch.Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in _tensors(block)]


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _paths(folder: Path, rank: int) -> tuple[Path, Path]:
    return folder / f"rank-{rank}.blocks", folder / f"rank-{rank}.json"
