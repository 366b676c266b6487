"""The host buffer that a chunk passes through, pinned when the state is on a GPU."""

import contextlib
import functools
import queue
import time
from collections.abc import Iterator

import torch
import xxhash

from torchtitan_monarch.transport import blocks
from torchtitan_monarch.transport.blocks import Chunk
from torchtitan_monarch.transport.errors import TransferError

_READ_TIMEOUT_SECONDS = 20.0


class StagingBuffer:
    """One chunk's worth of host memory, with a device stream apart from training's."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type != "cpu"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buffer = self._allocate(device)
        self._counts = torch.zeros(2, dtype=torch.int64, pin_memory=on_gpu)
        self._count_before, self._count_after = self._counts
        self._counts_read = self._counts.numpy()

    def _allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(blocks.CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type != "cpu")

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
    """Pinning stalls the device, so a process keeps its buffers, and both donates and joins with them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: queue.LifoQueue[StagingBuffer] = queue.LifoQueue()

    def reserve(self, count: int) -> None:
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
