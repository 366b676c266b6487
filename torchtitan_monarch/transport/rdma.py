"""Moves chunks over RDMA. The donor copies a chunk to a buffer, and the joiner's NIC reads it from there.

The TCP connection still carries the handshake, the requests and the checksums.
"""

import contextlib
import functools
import mmap
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
import xxhash

from torchtitan_monarch import rocm
from torchtitan_monarch.transport import blocks, verbs
from torchtitan_monarch.transport.blocks import Chunk, StagingBuffer, chunk_bytes
from torchtitan_monarch.transport.wire import QueuePairAddress, RdmaError, TransferConnection, TransferHeader

_ROW_WORDS = 512
_ROW_BYTES = 8 * _ROW_WORDS
_TRIAL_BYTES = 64 << 10
_READ_ONLY = verbs.IBV_ACCESS_REMOTE_READ


class GpuMemory(Protocol):
    """Makes memory reachable for a NIC, through the GPU's driver. A failure raises RuntimeError."""

    def pin(self, address: int, size: int) -> Callable[[], None]:
        """Pin host memory, and return the function that unpins it."""

    def export(self, address: int) -> tuple[int, int]:
        """Return a dma-buf descriptor for GPU memory, and the offset of `address` in it."""


class RdmaBuffer(StagingBuffer):
    """Stages a chunk where a NIC can reach it: in GPU memory if `direct`, and otherwise in host memory.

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
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        if self._gpu is not None:
            unpin = self._gpu.pin(memory.data_ptr(), memory.numel())
            # The finalizer holds the tensor, so that its pages outlive their pinning.
            weakref.finalize(self, lambda _: unpin(), memory).atexit = False
        return memory

    def register(self, port: verbs.Port, access: int) -> verbs.Region:
        """Register the buffer with the port. GPU memory goes through dma-buf."""
        address = self._buffer.data_ptr()
        size = self._buffer.numel()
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
        """Hash the row and column sums of the bytes as a table, which a GPU can take in place."""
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


class RdmaEndpoint:
    """Holds this process's port, and lends any thread the buffers that work with it.

    A port can open and still not work, so it is tried out with a read from itself.
    """

    def __init__(self, port: verbs.Port, device: torch.device, gpu: GpuMemory | None) -> None:
        self.port = port
        self._device = device
        self._gpu = gpu
        self._spare: queue.SimpleQueue[RdmaBuffer] = queue.SimpleQueue()
        self.direct = gpu is not None
        self.description = f"{port.name}, from host memory"
        if self.direct:
            try:
                self._try_read()
                self.description = f"{port.name}, from GPU memory through dma-buf"
                return
            except RdmaError as error:
                self.direct = False
                self.description = f"{port.name}, from pinned memory, as dma-buf fails ({error})"
        self._try_read()

    def take_buffer(self) -> RdmaBuffer:
        try:
            return self._spare.get_nowait()
        except queue.Empty:
            pass
        try:
            return RdmaBuffer(self._device, self._gpu, direct=self.direct)
        except RuntimeError as error:
            raise RdmaError(f"could not allocate a buffer: {error}") from error

    def return_buffer(self, buffer: RdmaBuffer) -> None:
        # Unpinning stalls the device, so host memory is kept. Device memory is too dear to keep.
        if not buffer.direct:
            self._spare.put(buffer)

    def _try_read(self) -> None:
        size = min(_TRIAL_BYTES, blocks.CHUNK_BYTES)
        noise = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator())
        with contextlib.ExitStack() as stack:
            source = self.take_buffer()
            stack.callback(self.return_buffer, source)
            source.read([noise], None)
            region = stack.enter_context(contextlib.closing(source.register(self.port, _READ_ONLY)))
            donor = stack.enter_context(contextlib.closing(verbs.QueuePair(self.port)))
            reader = stack.enter_context(contextlib.closing(RdmaReader(self)))
            donor.connect(reader.pair.address, readable=True)
            reader.pair.connect(donor.address, readable=False)
            reader.buffer.read([~noise], None)
            reader.pair.read(region.describe(), reader.region, size, lambda: None)
            if reader.buffer.checksum(size) != source.checksum(size):
                raise RdmaError(f"a trial read on {self.port.name} returned other bytes")


@functools.cache
def open_endpoint(device: torch.device) -> RdmaEndpoint | str:
    """Return this process's endpoint for the device, or the reason why it has none."""
    index = None
    if device.type != "cpu":
        index = torch.cuda.current_device() if device.index is None else device.index
    path = rocm.find_rdma_path(index)
    if isinstance(path, str):
        return path
    try:
        port = verbs.Port(
            path.nic, path.port, path.gid_index, path.service_level, path.traffic_class, path.pkey_index
        )
        return RdmaEndpoint(port, device, path.gpu)
    except RdmaError as error:
        return str(error)


class RdmaReader:
    """Reads the chunks of one stream into a buffer, at the joiner's end. That stream's thread uses it."""

    def __init__(self, endpoint: RdmaEndpoint) -> None:
        # Undone in reverse: the connection closes first, so no late read lands in a reused buffer.
        with contextlib.ExitStack() as stack:
            self.buffer = endpoint.take_buffer()
            stack.callback(endpoint.return_buffer, self.buffer)
            self.region = self.buffer.register(endpoint.port, verbs.IBV_ACCESS_LOCAL_WRITE)
            stack.callback(self.region.close)
            self.pair = verbs.QueuePair(endpoint.port)
            stack.callback(self.pair.close)
            self._opened = stack.pop_all()

    def read(self, connection: TransferConnection, header: TransferHeader, size: int) -> None:
        """Copy the chunk that the header points to into `buffer`."""
        # A donor's death closes its socket long before the NIC runs out of retries.
        self.pair.read(header["region"], self.region, size, connection.require_open)

    def close(self) -> None:
        self._opened.close()


class RdmaSender:
    """Holds the donor's buffers, which are registered, for reading only, while a joiner is connected.

    All the state server's threads share it.
    """

    def __init__(self, endpoint: RdmaEndpoint, num_buffers: int) -> None:
        self._port = endpoint.port
        self._idle: queue.LifoQueue[RdmaBuffer] = queue.LifoQueue()
        for _ in range(num_buffers):
            self._idle.put(endpoint.take_buffer())
        self._lock = threading.Lock()
        self._num_readers = 0
        self._regions: dict[RdmaBuffer, verbs.Region] = {}

    @contextlib.contextmanager
    def admit(self, peer: QueuePairAddress) -> Iterator[QueuePairAddress]:
        """Connect to a joiner's stream for the length of the `with` block, and yield our address."""
        with self._lock:
            self._num_readers += 1
        try:
            with contextlib.closing(verbs.QueuePair(self._port)) as pair:
                pair.connect(peer, readable=True)
                yield pair.address
        finally:
            with self._lock:
                self._num_readers -= 1
                while self._regions and not self._num_readers:
                    self._regions.popitem()[1].close()

    @contextlib.contextmanager
    def offer(self, chunk: Chunk, write_count: torch.Tensor | None) -> Iterator[TransferHeader]:
        """Hold a copy of the chunk in a buffer, and yield the header that says where. Use it in `admit`."""
        buffer = self._idle.get()
        try:
            with self._lock:
                if buffer not in self._regions:
                    self._regions[buffer] = buffer.register(self._port, _READ_ONLY)
                region = self._regions[buffer]
            buffer.read(chunk, write_count)
            yield {"checksum": buffer.checksum(chunk_bytes(chunk)), "region": region.describe()}
        finally:
            self._idle.put(buffer)
