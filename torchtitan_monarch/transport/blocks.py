"""What is transferred, and how both ends cut it into the same chunks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import xxhash

CHUNK_BYTES = 32 << 20

Chunk = list[torch.Tensor]
"""Byte views of live tensors that travel as one message."""


@dataclass(frozen=True)
class Block:
    """Named state that both ends hold in contiguous tensors of the same sizes."""

    name: str

    groups: Sequence[Sequence[torch.Tensor]]
    """The tensors of a group have equal lengths, and the same slice of each is in the same chunk."""

    write_count: torch.Tensor | None = None
    """For state that changes while it is read: its writer adds 1 before and after each change.
    A chunk is sent only if it was read between changes, so the writer never waits for a reader."""

    _bytes: dict[int, Chunk] = field(default_factory=dict, init=False, repr=False, compare=False)
    """By group. Each call of torch passes the GIL back and forth with training, so few are made."""

    @property
    def num_chunks(self) -> int:
        return len(self._plan.cuts)

    def layout(self) -> str:
        """Equal on two ends exactly when their chunks mean the same."""
        return self._plan.layout

    def chunk(self, index: int) -> Chunk:
        # Views are made as they are needed: making all of them at once holds the GIL for too long.
        views = []
        for group, start, stop in self._plan.cuts[index]:
            tensors = self.groups[group]
            if group not in self._bytes:
                self._bytes[group] = [_as_bytes(tensor) for tensor in tensors]
            for tensor, raw in zip(tensors, self._bytes[group], strict=True):
                width = tensor.element_size()
                views.append(raw if stop - start == tensor.numel() else raw[start * width : stop * width])
        return views

    @functools.cached_property
    def _plan(self) -> "_Plan":
        shapes = tuple(tuple((tensor.numel(), tensor.dtype) for tensor in group) for group in self.groups)
        return _plan_for(shapes, CHUNK_BYTES)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    is_flat = tensor.dim() == 1 and not tensor.requires_grad
    return (tensor if is_flat else tensor.detach().view(-1)).view(torch.uint8)


class _Plan(NamedTuple):
    layout: str
    cuts: list[list[tuple[int, int, int]]]
    """For each chunk, its slices: a group's index, a start and a stop."""


@functools.cache
def _plan_for(shapes: tuple[tuple[tuple[int, torch.dtype], ...], ...], limit: int) -> _Plan:
    cuts: list[list[tuple[int, int, int]]] = []
    room = 0
    for index, group in enumerate(shapes):
        length, width = group[0][0], sum(dtype.itemsize for _, dtype in group)
        start = 0
        while start < length:
            if room < width:
                cuts.append([])
                room = limit
            count = min(room // width, length - start)
            cuts[-1].append((index, start, start + count))
            start += count
            room -= count * width
    # Checkpoints store the layout, so a change to this text is a new checkpoint format.
    text = repr((limit, [list(group) for group in shapes]))
    return _Plan(xxhash.xxh3_64_hexdigest(text.encode()), cuts)


def chunk_bytes(chunk: Chunk) -> int:
    return sum(view.numel() for view in chunk)


class StateSource(Protocol):
    """A donor's state. The server calls it from its own threads."""

    def manifest(self) -> dict[str, Any]:
        """A description of the state, as JSON values."""

    def block(self, name: str) -> Block:
        """The live tensors of a block. Raises `TransferError` if it is not on offer."""

    def before_chunk(self) -> None:
        """Called before each chunk is read. Raises `TransferError` if the offer has ended."""

    def is_due(self) -> bool:
        """Whether a commit is near, which a joiner that follows commits must turn to."""

    def version(self) -> str:
        """Donors of equal versions can share a fetch."""
