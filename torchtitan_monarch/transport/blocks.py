"""What a transfer moves: blocks of live tensors, which both ends cut into the same chunks.

A chunk passes through a staging buffer at each end, so training never waits for the network.
"""

import contextlib
import functools
import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
import xxhash

from torchtitan_monarch.transport.wire import TransferError

CHUNK_BYTES = 32 << 20
_READ_TIMEOUT_SECONDS = 20.0

Chunk = list[torch.Tensor]
"""Byte views of live tensors that travel as one message."""


@dataclass(frozen=True)
class Block:
    """A block is named state that both ends hold in contiguous tensors of the same sizes."""

    name: str

    groups: Sequence[Sequence[torch.Tensor]]
    """The tensors of a group have equal lengths, and the same slice of each is in the same chunk."""

    write_count: torch.Tensor | None = None
    """For state that changes while it is read: its writer adds 1 before and after each change.
    A chunk is sent only if it was read between changes, so the writer never waits for a reader."""

    _bytes: dict[int, Chunk] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Byte views by group. Each call of torch takes the GIL from training, so few are made."""

    @property
    def num_chunks(self) -> int:
        return len(self._plan.cuts)

    def layout(self) -> str:
        """Return a text that is equal on two ends exactly when their chunks mean the same."""
        return self._plan.layout

    def chunk(self, index: int) -> Chunk:
        """Return byte views of the slices that make up the chunk."""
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
        length = group[0][0]
        width = sum(dtype.itemsize for _, dtype in group)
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
    """Gives a state server the state that it serves. The server calls it from its own threads."""

    def manifest(self) -> Mapping[str, object]:
        """Describe the state, in JSON values."""

    def block(self, name: str) -> Block:
        """Return the live tensors of a block, or raise `TransferError` if it is not on offer."""

    def before_chunk(self) -> None:
        """Raise `TransferError` if the state is no longer on offer. It is called before each chunk."""

    def is_due(self) -> bool:
        """Say whether a commit is near, so that a joiner that follows the commits must stop reading."""

    def version(self) -> str:
        """Name the version of the state. Donors of equal versions can share a fetch."""


class StagingBuffer:
    """Holds one chunk in host memory, which is pinned if the state is on a GPU.

    Its copies run on a device stream apart from training's. One thread at a time uses a buffer.
    """

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type != "cpu"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buffer = self._allocate(device)
        self._counts = torch.zeros(2, dtype=torch.int64, pin_memory=on_gpu)
        self._count_before, self._count_after = self._counts
        self._counts_read = self._counts.numpy()

    def _allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type != "cpu")

    @functools.cached_property
    def memory(self) -> memoryview:
        return self._buffer.numpy().data

    def checksum(self, size: int) -> str:
        # In xxhash 3, only `update` lets go of the GIL, which the donor's training thread needs.
        hasher = xxhash.xxh3_64()
        hasher.update(self.memory[:size])
        return hasher.hexdigest()

    def read(self, chunk: Chunk, write_count: torch.Tensor | None) -> None:
        """Copy a chunk in, at a moment when it is not being written."""
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        while True:
            with self._on_stream():
                if write_count is not None:
                    self._count_before.copy_(write_count, non_blocking=True)
                for view, staged in zip(chunk, self._split(chunk), strict=True):
                    # Host state must be copied before its count is read again, not queued.
                    staged.copy_(view, non_blocking=view.device.type != "cpu")
                if write_count is not None:
                    self._count_after.copy_(write_count, non_blocking=True)
            before, after = self._counts_read
            if write_count is None or (before == after and before % 2 == 0):
                return
            if time.monotonic() > deadline:
                raise TransferError("the state never stood still for long enough to read a chunk")
            time.sleep(0.002)

    def write(self, chunk: Chunk) -> None:
        """Copy the staged bytes into place."""
        with self._on_stream():
            for view, staged in zip(chunk, self._split(chunk), strict=True):
                view.copy_(staged, non_blocking=True)

    def _split(self, chunk: Chunk) -> list[torch.Tensor]:
        sizes = [view.numel() for view in chunk]
        return list(self._buffer.split_with_sizes([*sizes, self._buffer.numel() - sum(sizes)]))[:-1]

    def _on_stream(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self._stream is not None:
            stack.callback(self._stream.synchronize)
            stack.enter_context(torch.cuda.stream(self._stream))
        return stack


class StagingPool:
    """Lends staging buffers to any thread.

    Pinning memory stalls the device, so a process keeps its buffers, and both donates and joins with them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: queue.LifoQueue[StagingBuffer] = queue.LifoQueue()

    def reserve(self, count: int) -> None:
        """Allocate buffers now, so that a later transfer does not stall training."""
        while self._idle.qsize() < count:
            self._idle.put(StagingBuffer(self._device))

    @contextlib.contextmanager
    def borrow(self) -> Iterator[StagingBuffer]:
        try:
            staging = self._idle.get_nowait()
        except queue.Empty:
            staging = StagingBuffer(self._device)
        try:
            yield staging
        finally:
            self._idle.put(staging)


@functools.cache
def staging_pool(device: torch.device) -> StagingPool:
    return StagingPool(device)
