"""The donor's end: serves chunks from background threads while training goes on."""

import contextlib
import logging
import queue
import socket
import threading

import torch

from torchtitan_monarch import net
from torchtitan_monarch.transport.blocks import Block, Chunk, Source, TransferError, chunk_bytes
from torchtitan_monarch.transport.staging import Staging
from torchtitan_monarch.transport.wire import Connection

logger = logging.getLogger(__name__)

_MAX_CONNECTIONS = 256


class StateServer:
    def __init__(
        self, source: Source, *, host: str, token: str, device: torch.device, num_streams: int
    ) -> None:
        self._source = source
        self._token = token
        # All joiners share these, which bounds the donor's memory. Pinning stalls the device, so do it now.
        self._staging: queue.LifoQueue[Staging] = queue.LifoQueue()
        for _ in range(num_streams):
            self._staging.put(Staging(device))
        self._connections: set[Connection] = set()
        self._listener = net.listen(host)
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, name="state-server", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in list(self._connections):
            connection.interrupt()

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._listener.accept()
            except ConnectionAbortedError:
                continue
            except OSError:
                return
            if len(self._connections) >= _MAX_CONNECTIONS:
                sock.close()
                continue
            connection = Connection(sock)
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection,), name="state-stream", daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        try:
            connection.authenticate(self._token, as_donor=True)
            try:
                self._answer(connection)
            except TransferError as error:
                connection.send({"error": str(error)})
        except OSError as error:
            logger.debug("A joiner's connection ended: %s", error)
        finally:
            self._connections.discard(connection)
            connection.close()

    def _answer(self, connection: Connection) -> None:
        request = connection.receive()
        if "block" not in request:
            connection.send({"manifest": self._source.manifest()})
            return
        block = self._source.block(request["block"])
        if block.layout() != request["layout"]:
            raise TransferError(f"the donor's {block.name} has other shapes; both need the same config")
        chunks = block.chunks()
        while True:
            self._send_chunk(connection, block, chunks[connection.receive()["chunk"]])

    def _send_chunk(self, connection: Connection, block: Block, chunk: Chunk) -> None:
        self._source.before_chunk()
        size = chunk_bytes(chunk)
        staging = self._staging.get()
        try:
            staging.read(chunk, block.write_count)
            connection.send({"checksum": staging.checksum(size)})
            connection.send_bytes(staging.memory[:size])
        finally:
            self._staging.put(staging)
