"""A store's buffers as a rank uses them: as tensors, and on a GPU as pinned memory."""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from torchtitan_monarch import background
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.memory.lanes import hash_rows_on_device
from torchtitan_monarch.ft.memory.layout import ROW_BYTES, CopyLayout, digests_in
from torchtitan_monarch.ft.state.digest import hash_rows_on_host

CHUNK_BYTES = 1 << 28
"""A buffer is pinned in chunks, as a GPU's driver does little else meanwhile. No copy may span two."""

_NUM_THREADS = 4
_MADV_POPULATE_WRITE = 23


class CopyBuffer:
    """This is one of the two buffers that the host's store keeps for this rank."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def map_pages(self) -> None:
        """Fill the page tables, which is most of the work of pinning, and needs no driver."""
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

        def map_chunk(chunk: torch.Tensor) -> None:
            if madvise(chunk.data_ptr(), chunk.nbytes, _MADV_POPULATE_WRITE):  # It needs Linux 5.14.
                chunk.numpy()[:: mmap.PAGESIZE].max()

        with ThreadPoolExecutor(_NUM_THREADS, "map") as pool:
            list(pool.map(map_chunk, self.bytes.split(CHUNK_BYTES)))

    def pin(self, device: torch.device) -> int:
        """Let the GPU copy to the buffer beside its kernels. Return the driver's error, or 0.

        ROCm's torch has the same calls. Pages that are not pinned still work, but training waits for them.
        """
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            for chunk in self.bytes.split(CHUNK_BYTES):
                if error := int(runtime.cudaHostRegister(chunk.data_ptr(), chunk.nbytes, 0)):
                    return error
                weakref.finalize(self, _unpin, chunk).atexit = False
        return 0

    def hash_rows(self, offsets: range, device: torch.device) -> bytes:
        """Return the hash of each whole row there. A GPU reads them back, which spares the GIL."""
        rows = self.bytes[offsets.start : offsets.stop - len(offsets) % ROW_BYTES]
        if device.type == "cpu" or not len(rows):
            return hash_rows_on_host([rows])
        return hash_rows_on_device(rows, device)

    def digests(self, layout: CopyLayout, device: torch.device) -> dict[str, str]:
        return digests_in(self.memory, layout, self.hash_rows(range(layout.num_bytes), device))


def _unpin(chunk: torch.Tensor) -> None:
    """The finalizer holds the chunk, so the pages stay mapped until now."""
    torch.cuda.cudart().cudaHostUnregister(chunk.data_ptr())  # type: ignore[no-untyped-call]


class BufferPair:
    """A pair gets a rank's two buffers ready in the background, which takes seconds for a large model.

    The training thread makes all calls.
    """

    def __init__(self, store: CopyStoreClient, num_bytes: int) -> None:
        def reserve() -> list[CopyBuffer]:
            return [CopyBuffer(memory) for memory in store.reserve(num_bytes)]

        self.num_bytes = num_bytes
        self.reserved = background.in_background("reserve", reserve)
        """Its error, if any, is a `CopyStoreError` that says why the rank has no buffers."""

        self.pinned: list[Future[int]] = []
        """Once pinning has begun, each buffer's result of `CopyBuffer.pin`."""

    def pin(self, device: torch.device, first: int, on_error: Callable[[int], None]) -> None:
        """Pin the buffers as soon as they are reserved: the one of that index, and then the other."""
        reserved = self.reserved

        def pin(index: int, after: Future[int] | None) -> int:
            buffer = reserved.result()[index]
            error = after.result() if after else 0
            buffer.map_pages()
            if not error:
                error = buffer.pin(device)
                if error:
                    on_error(error)
            return error

        sooner = background.in_background("pin", lambda: pin(first, None))
        later = background.in_background("pin", lambda: pin(1 - first, sooner))
        self.pinned = [later, sooner] if first else [sooner, later]
