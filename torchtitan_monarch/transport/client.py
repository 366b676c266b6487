"""The joiner's end: fetches a block over parallel streams, straight into its tensors."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import torch

from torchtitan_monarch import net
from torchtitan_monarch.transport.blocks import Block, Chunk, TransferError, chunk_bytes
from torchtitan_monarch.transport.staging import Staging
from torchtitan_monarch.transport.wire import Connection

_CONNECT_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.05


class StateClient:
    transport = "tcp"
    """What the last fetch went over."""

    def __init__(self, address: str, *, token: str, device: torch.device, num_streams: int) -> None:
        self.address = address
        self.bytes_received = 0
        self._token = token
        self._device = device
        self._num_streams = num_streams
        self._connections: set[Connection] = set()

    def manifest(self) -> dict[str, Any]:
        with self._connect() as connection:
            connection.send({})
            return connection.receive()["manifest"]

    def fetch(
        self,
        block: Block,
        done: set[int],
        *,
        cancelled: Callable[[], bool] = lambda: False,
        after_chunk: Callable[[], None] = lambda: None,
    ) -> None:
        """Fill `block` from the donor's block of the same name.

        Chunks in `done` are skipped, and each is added once it is checked and in place. After a
        `TransferError`, pass the same set to another donor's client to resume. Nothing writes
        to the block after this returns or raises.
        """
        chunks = block.chunks()
        missing = [index for index in range(len(chunks)) if index not in done]
        if not missing:
            return
        todo = deque(missing)
        num_streams = min(self._num_streams, len(todo))
        with ThreadPoolExecutor(num_streams, thread_name_prefix="state-fetch") as pool:
            pending = {
                pool.submit(self._stream, block, chunks, todo, done, after_chunk) for _ in range(num_streams)
            }
            try:
                while pending:
                    finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                    for stream in finished:
                        stream.result()
                    if pending and cancelled():
                        raise TransferError(f"the donor at {self.address} is gone")
            finally:
                todo.clear()
                self.interrupt()
                wait(pending)
                self.bytes_received += sum(chunk_bytes(chunks[index]) for index in missing if index in done)

    def interrupt(self) -> None:
        """Fail the calls in progress on other threads."""
        for connection in list(self._connections):
            connection.interrupt()

    def _stream(
        self,
        block: Block,
        chunks: list[Chunk],
        todo: deque[int],
        done: set[int],
        after_chunk: Callable[[], None],
    ) -> None:
        staging = Staging(self._device)
        with self._connect() as connection:

            def request() -> int | None:
                try:
                    index = todo.popleft()
                except IndexError:
                    return None
                connection.send({"chunk": index})
                return index

            connection.send({"block": block.name, "layout": block.layout()})
            index = request()
            while index is not None:
                size = chunk_bytes(chunks[index])
                checksum = connection.receive().get("checksum")
                connection.receive_into(staging.memory[:size])
                # The donor reads the next chunk while we check this one.
                following = request()
                if staging.checksum(size) != checksum:
                    raise TransferError(f"chunk {index} of {block.name} failed its checksum")
                staging.write(chunks[index])
                done.add(index)
                after_chunk()
                index = following

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            sock = socket.create_connection(net.split_address(self.address), _CONNECT_TIMEOUT_SECONDS)
            connection = Connection(sock)
            self._connections.add(connection)
            try:
                connection.authenticate(self._token, as_donor=False)
                yield connection
            finally:
                self._connections.discard(connection)
                connection.close()
        except OSError as error:
            raise TransferError(f"donor at {self.address}: {error}") from error
