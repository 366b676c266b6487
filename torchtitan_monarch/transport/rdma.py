"""Chunks over RDMA. The donor puts one in a window, and the joiner's NIC reads it from there.

The TCP connection still carries the token, the requests and the checksums.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchtitan_monarch import rocm
from torchtitan_monarch.transport import blocks, verbs
from torchtitan_monarch.transport.blocks import Chunk, chunk_bytes
from torchtitan_monarch.transport.errors import RdmaError
from torchtitan_monarch.transport.window import GpuMemory, RdmaBuffer
from torchtitan_monarch.transport.wire import TransferConnection

_TRIAL_BYTES = 64 << 10
_READ_ONLY = verbs.IBV_ACCESS_REMOTE_READ


class RdmaEndpoint:
    """This process's port, tried out with a read from itself, and the windows that work with it."""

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

    def take_window(self) -> RdmaBuffer:
        try:
            return self._spare.get_nowait()
        except queue.Empty:
            pass
        try:
            return RdmaBuffer(self._device, self._gpu, direct=self.direct)
        except RuntimeError as error:
            raise RdmaError(f"could not allocate a window: {error}") from error

    def return_window(self, window: RdmaBuffer) -> None:
        # Unpinning stalls the device, so host memory is kept. Device memory is too dear to keep.
        if not window.direct:
            self._spare.put(window)

    def _try_read(self) -> None:
        size = min(_TRIAL_BYTES, blocks.CHUNK_BYTES)
        noise = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator())
        with contextlib.ExitStack() as stack:
            source = self.take_window()
            stack.callback(self.return_window, source)
            source.read([noise], None)
            region = stack.enter_context(contextlib.closing(source.register(self.port, _READ_ONLY)))
            donor = stack.enter_context(contextlib.closing(verbs.QueuePair(self.port)))
            reader = stack.enter_context(contextlib.closing(RdmaReader(self)))
            donor.connect(reader.pair.address, readable=True)
            reader.pair.connect(donor.address, readable=False)
            reader.window.read([~noise], None)
            reader.pair.read(region.describe(), reader.region, size, lambda: None)
            if reader.window.checksum(size) != source.checksum(size):
                raise RdmaError(f"a trial read on {self.port.name} returned other bytes")


@functools.cache
def open_endpoint(device: torch.device) -> RdmaEndpoint | str:
    """This process's endpoint for the device, or the reason why it has none."""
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
    """The joiner's end of one stream."""

    def __init__(self, endpoint: RdmaEndpoint) -> None:
        # Undone in reverse: the connection closes first, so no late read lands in a reused window.
        with contextlib.ExitStack() as stack:
            self.window = endpoint.take_window()
            stack.callback(endpoint.return_window, self.window)
            self.region = self.window.register(endpoint.port, verbs.IBV_ACCESS_LOCAL_WRITE)
            stack.callback(self.region.close)
            self.pair = verbs.QueuePair(endpoint.port)
            stack.callback(self.pair.close)
            self._opened = stack.pop_all()

    def read(self, connection: TransferConnection, header: dict[str, Any], size: int) -> None:
        # A donor's death closes its socket long before the NIC runs out of retries.
        self.pair.read(header["region"], self.region, size, connection.require_open)

    def close(self) -> None:
        self._opened.close()


class RdmaSender:
    """The donor's windows. They are registered, for reading only, while a joiner is connected."""

    def __init__(self, endpoint: RdmaEndpoint, num_windows: int) -> None:
        self._port = endpoint.port
        self._idle: queue.LifoQueue[RdmaBuffer] = queue.LifoQueue()
        for _ in range(num_windows):
            self._idle.put(endpoint.take_window())
        self._lock = threading.Lock()
        self._num_readers = 0
        self._regions: dict[RdmaBuffer, verbs.Region] = {}

    @contextlib.contextmanager
    def admit(self, peer: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Connect to a joiner's stream for the length of the block, and give our address."""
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
    def offer(self, chunk: Chunk, write_count: torch.Tensor | None) -> Iterator[dict[str, Any]]:
        """Hold a copy of the chunk in a window, and give the header that says where. Use within `admit`."""
        window = self._idle.get()
        try:
            with self._lock:
                if window not in self._regions:
                    self._regions[window] = window.register(self._port, _READ_ONLY)
                region = self._regions[window]
            window.read(chunk, write_count)
            yield {"checksum": window.checksum(chunk_bytes(chunk)), "region": region.describe()}
        finally:
            self._idle.put(window)
