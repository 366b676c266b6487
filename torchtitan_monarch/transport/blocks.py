"""What is transferred, and how both ends cut it into the same chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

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

    def chunks(self) -> list[Chunk]:
        chunks: list[Chunk] = [[]]
        room = CHUNK_BYTES
        for group in self.groups:
            flats = [tensor.detach().view(-1) for tensor in group]
            width = sum(flat.element_size() for flat in flats)
            start = 0
            while start < flats[0].numel():
                if room < width:
                    chunks.append([])
                    room = CHUNK_BYTES
                count = min(room // width, flats[0].numel() - start)
                chunks[-1] += [flat[start : start + count].view(torch.uint8) for flat in flats]
                start += count
                room -= count * width
        return chunks if chunks[0] else []

    def layout(self) -> str:
        """Equal on two ends exactly when their chunks mean the same."""
        shapes = [[(tensor.numel(), tensor.dtype) for tensor in group] for group in self.groups]
        return xxhash.xxh3_64_hexdigest(repr((CHUNK_BYTES, shapes)).encode())


def chunk_bytes(chunk: Chunk) -> int:
    return sum(view.numel() for view in chunk)


class Source(Protocol):
    """A donor's state. The server calls it from its own threads."""

    def manifest(self) -> dict[str, Any]:
        """A description of the state, as JSON values."""

    def block(self, name: str) -> Block:
        """The live tensors of a block. Raises `TransferError` if it is not on offer."""

    def before_chunk(self) -> None:
        """Called before each chunk is read. Raises `TransferError` if the offer has ended."""
