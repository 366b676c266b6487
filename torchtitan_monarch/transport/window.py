"""The buffer that a chunk passes through on its way to or from an RDMA NIC."""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
import xxhash

from torchtitan_monarch.transport import blocks, verbs
from torchtitan_monarch.transport.errors import RdmaError
from torchtitan_monarch.transport.staging import StagingBuffer

_ROW_WORDS = 512
_ROW_BYTES = 8 * _ROW_WORDS


class GpuMemory(Protocol):
    """What the GPU's driver does for a window. A failure raises RuntimeError."""

    def pin(self, address: int, size: int) -> Callable[[], None]: ...

    def export(self, address: int) -> tuple[int, int]: ...


class RdmaBuffer(StagingBuffer):
    """Staging that a NIC can reach: GPU memory through dma-buf when `direct`, else host memory.

    The NIC never reads live tensors, which training may change under it, and never writes them
    before the checksum has passed.
    """

    def __init__(self, device: torch.device, gpu: GpuMemory | None, *, direct: bool) -> None:
        self.direct = direct
        self._gpu = gpu
        super().__init__(device)

    def _allocate(self, device: torch.device) -> torch.Tensor:
        if self.direct:
            # From this stream's own pool: training's freed memory may still be in use by its kernels.
            with self._on_stream():
                return torch.empty(blocks.CHUNK_BYTES, dtype=torch.uint8, device=device)
        # A shared mapping, so a forked data loader cannot make the kernel move pages from under the NIC.
        pages = mmap.mmap(-1, blocks.CHUNK_BYTES)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        if self._gpu is not None:
            unpin = self._gpu.pin(buffer.data_ptr(), buffer.numel())
            # The finalizer holds the buffer, so that its pages outlive their pinning.
            weakref.finalize(self, lambda _: unpin(), buffer).atexit = False
        return buffer

    def register(self, port: verbs.Port, access: int) -> verbs.Region:
        address, size = self._buffer.data_ptr(), self._buffer.numel()
        if self._gpu is None or not self.direct:
            return port.register(address, size, access)
        try:
            descriptor, offset = self._gpu.export(address)
        except RuntimeError as error:
            raise RdmaError(f"could not export GPU memory: {error}") from error
        try:
            return port.register_dmabuf(descriptor, offset, size, access)
        finally:
            os.close(descriptor)

    def checksum(self, size: int) -> str:
        """A hash of the row and column sums of the bytes as a table, which a GPU can take in place."""
        padded = -(-size // _ROW_BYTES) * _ROW_BYTES
        if self.direct:
            with self._on_stream():
                self._buffer[size:padded].zero_()
                table = self._buffer[:padded].view(torch.int64).view(-1, _ROW_WORDS)
                sums = torch.cat([table.sum(0), table.sum(1)]).cpu().numpy().tobytes()
        else:
            # NumPy keeps to this thread; torch would compete with training for every core.
            data = self._buffer.numpy()[:padded]
            data[size:] = 0
            words = data.view("int64").reshape(-1, _ROW_WORDS)
            sums = words.sum(0).tobytes() + words.sum(1).tobytes()
        return xxhash.xxh3_64_hexdigest(sums)
