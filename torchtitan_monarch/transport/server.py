"""The donor's end of a transfer, which serves chunks from background threads while training goes on."""

import logging
import socket
import threading
import weakref

import torch

from torchtitan_monarch import net
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.transport.blocks import Block, Chunk, StateSource, chunk_bytes, staging_pool
from torchtitan_monarch.transport.rdma import RdmaSender
from torchtitan_monarch.transport.wire import (
    QueuePairAddress,
    RdmaError,
    TransferConnection,
    TransferError,
    purpose_of,
)

logger = logging.getLogger(__name__)


class StateServer:
    """Serves a `StateSource` to the joiners that prove the job's secret.

    Each connection has a thread of its own, which answers one request: for the manifest, or for chunks of one
    block. Any thread may call `close`.
    """

    def __init__(
        self,
        source: StateSource,
        *,
        host: str,
        token: str,
        device: torch.device,
        num_streams: int,
        rdma_sender: RdmaSender | str,
    ) -> None:
        """`rdma_sender` serves the joiners that ask for RDMA, or is the reason for refusing them."""
        self._rdma_sender = rdma_sender
        self._source = source
        self._pool = staging_pool(device)
        self._pool.reserve(num_streams)
        # All joiners share these turns, which bounds the donor's memory.
        self._turns = threading.Semaphore(num_streams)
        # Listing a block's tensors takes the GIL from training, so the streams of a fetch share one list.
        self._blocks: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()
        self._blocks_lock = threading.Lock()
        self._is_closed = False
        self._connections: set[TransferConnection] = set()
        listener = net.listen(host)
        self.address = f"{host}:{listener.getsockname()[1]}"
        self._gate = Gate(
            "state server",
            listener,
            purpose=purpose_of(self.address),
            secret=lambda: token,
            admit=on_own_thread("state server", lambda sock, _: self._serve(sock)),
        )

    def close(self) -> None:
        self._is_closed = True
        self._gate.close()
        for connection in list(self._connections):
            connection.interrupt()

    def _serve(self, sock: socket.socket) -> None:
        connection = TransferConnection(sock)
        self._connections.add(connection)
        try:
            if self._is_closed:  # It passed the gate as the server closed.
                return
            try:
                self._answer(connection)
            except TransferError as error:
                connection.send({"error": str(error), "rdma": isinstance(error, RdmaError)})
            except Exception as error:
                if not isinstance(error, ConnectionError | BlockingIOError):
                    logger.exception("This replica could not serve its state to a joiner.")
                connection.send({"error": f"the donor failed with {error!r}", "rdma": False})
        except OSError as error:
            logger.debug("A joiner's connection ended: %s", error)
        finally:
            self._connections.discard(connection)
            connection.close()

    def _answer(self, connection: TransferConnection) -> None:
        request = connection.receive()
        if "block" not in request:
            connection.send({"manifest": self._source.manifest()})
            return
        with self._blocks_lock:
            name = request["block"]
            block = self._blocks.get(name) or self._source.block(name)
            self._blocks[name] = block
        if block.layout() != request["layout"]:
            raise TransferError(f"the donor's {block.name} has other shapes; both need the same config")
        if "verbs" in request:
            self._send_chunks_over_rdma(connection, block, request["verbs"])
            return
        while True:
            chunk = block.chunk(connection.receive()["chunk"])
            self._send_chunk(connection, block, chunk, request["checks"])

    def _send_chunks_over_rdma(
        self, connection: TransferConnection, block: Block, peer: QueuePairAddress
    ) -> None:
        if isinstance(self._rdma_sender, str):
            raise RdmaError(f"the donor has no RDMA: {self._rdma_sender}")
        with self._rdma_sender.admit(peer) as address:
            connection.send({"verbs": address})
            request = connection.receive()
            while True:
                version = self._before_chunk()
                with self._rdma_sender.offer(block.chunk(request["chunk"]), block.write_count) as header:
                    connection.send({**header, "version": version, "is_due": self._source.is_due()})
                    # The next request, or the connection's end, says that the buffer has been read.
                    request = connection.receive()

    def _send_chunk(self, connection: TransferConnection, block: Block, chunk: Chunk, checks: bool) -> None:
        version = self._before_chunk()
        size = chunk_bytes(chunk)
        with self._turns, self._pool.borrow() as staging:
            staging.read(chunk, block.write_count)
            checksum = staging.checksum(size) if checks else None
            connection.send({"checksum": checksum, "version": version, "is_due": self._source.is_due()})
            connection.send_bytes(staging.memory[:size])

    def _before_chunk(self) -> str:
        """Return the version. It is taken before the chunk, so that a chunk is never older than it says."""
        self._source.before_chunk()
        return self._source.version()
