"""The joiner's end of a transfer, which fetches a block over parallel streams, straight into its tensors."""

import contextlib
import itertools
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch

from torchtitan_monarch import net
from torchtitan_monarch.transport.blocks import Block, StagingBuffer, chunk_bytes, staging_pool
from torchtitan_monarch.transport.rdma import RdmaEndpoint, RdmaReader
from torchtitan_monarch.transport.wire import (
    TIMEOUT_SECONDS,
    RdmaError,
    TransferConnection,
    TransferError,
    TransferHeader,
)

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 5.0
# Nothing tells us that a helper has frozen, and to do without it costs little.
_HELPER_TIMEOUT_SECONDS = 1
_POLL_SECONDS = 0.05


class BlockFetch:
    """Shares the chunks of one block out among the streams of one fetch.

    Every stream's thread calls it, and the fetching thread calls `stop`. Each change is a single operation
    on a deque, a set or a list, so there is no lock.
    """

    def __init__(
        self, block: Block, done: set[int], after_chunk: Callable[[], None], yields: bool, checks: bool
    ) -> None:
        self.block = block
        self.yields = yields
        self.checks = checks
        self.todo = deque(index for index in range(block.num_chunks) if index not in done)
        self.sizes: list[int] = []
        """The sizes of the chunks that this fetch has put in place."""

        self.version: str | None = None
        """The donor's version, as it sent its first chunk."""

        self.has_begun = threading.Event()
        """The event is set once `version` is known, or will not be needed."""

        self._done = done
        self._after_chunk = after_chunk
        self._is_stopped = False

    @property
    def wants_more(self) -> bool:
        return bool(self.todo) and not self._is_stopped

    def take(self) -> int | None:
        """Return the next chunk to ask for, if any."""
        try:
            return None if self._is_stopped else self.todo.popleft()
        except IndexError:
            return None

    def give_back(self, indices: Sequence[int]) -> None:
        """Take back chunks that a stream has asked for and not got."""
        self.todo.extend(indices)

    def begin(self, version: str) -> None:
        """Note the donor's version, with which the helpers' must agree."""
        if self.version is None:
            self.version = version
            self.has_begun.set()

    def finish(self, index: int, size: int) -> None:
        """Record that a chunk is checked and in place."""
        self._done.add(index)
        self.sizes.append(size)
        self._after_chunk()

    def stop(self) -> None:
        """Give out no more chunks. Those that have been asked for may still arrive."""
        self._is_stopped = True
        self.has_begun.set()


class StateClient:
    """Fetches blocks from one donor, with other donors as helpers.

    One thread calls `fetch`, which runs each stream on a thread of its own. Any thread may call `manifest`
    and `interrupt`.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str,
        device: torch.device,
        num_streams: int,
        endpoint: RdmaEndpoint | str,
        may_fall_back: bool,
        helpers: Sequence[str] = (),
    ) -> None:
        """`endpoint` is how to read over RDMA, or the reason for TCP.

        `helpers` are other donors, which share the streams with this one. A stream goes back to this
        donor when its helper fails or holds another version, so a fetch needs none of them.
        """
        self._helpers = helpers
        self._failed_helpers: set[str] = set()
        self._endpoint = endpoint
        self._may_fall_back = may_fall_back
        self.address = address
        self.bytes_received = 0
        self._token = token
        self._device = device
        self._num_streams = num_streams
        self._connections: set[TransferConnection] = set()

    @property
    def transport(self) -> str:
        """What the last fetch went over, "rdma" or "tcp"."""
        return "tcp" if isinstance(self._endpoint, str) else "rdma"

    @property
    def reason(self) -> str:
        """Why the transport is TCP, or which NIC and memory RDMA uses."""
        return self._endpoint if isinstance(self._endpoint, str) else self._endpoint.description

    def manifest(self) -> Mapping[str, object]:
        """Ask the donor to describe its state."""
        with self._connect(self.address, TIMEOUT_SECONDS) as connection:
            connection.send({})
            return connection.receive()["manifest"]

    def fetch(
        self,
        block: Block,
        done: set[int],
        *,
        cancelled: Callable[[], bool] = lambda: False,
        after_chunk: Callable[[], None] = lambda: None,
        yields: bool = False,
        checks: bool = True,
    ) -> None:
        """Fill `block` from the donor's block of the same name.

        Chunks in `done` are skipped, and each is added once it is checked and in place. After a
        `TransferError`, pass the same set to another donor's client to resume. Nothing writes
        to the block after this returns or raises.

        With `yields` it returns early, with `done` partial, once the donor says that a commit is due.
        Each call still fetches at least one chunk.

        A caller that compares the whole block with a digest can turn `checks` off, which saves both ends
        a third of their work. RDMA keeps its checksums, since they decide the fall back to TCP.
        """
        try:
            self._run(BlockFetch(block, done, after_chunk, yields, checks), cancelled)
        except RdmaError as error:
            if not self._may_fall_back:
                raise
            logger.warning("Fetching over TCP instead of RDMA: %s", error)
            self._endpoint = str(error)
            self._run(BlockFetch(block, done, after_chunk, yields, checks), cancelled)

    def interrupt(self) -> None:
        """Fail the calls in progress on other threads."""
        for connection in list(self._connections):
            connection.interrupt()

    def _run(self, fetch: BlockFetch, cancelled: Callable[[], bool]) -> None:
        if not fetch.todo:
            return
        helpers = [helper for helper in self._helpers if helper not in self._failed_helpers]
        sources = itertools.cycle([None, *helpers])
        num_streams = min(self._num_streams, len(fetch.todo))
        with ThreadPoolExecutor(num_streams, thread_name_prefix="state-fetch") as pool:
            pending = {pool.submit(self._stream, fetch, next(sources)) for _ in range(num_streams)}
            try:
                while pending:
                    finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                    for stream in finished:
                        stream.result()
                    if pending and cancelled():
                        raise TransferError(f"the donor at {self.address} is gone")
            finally:
                fetch.stop()
                while pending:  # A stream may have been connecting.
                    self.interrupt()
                    pending = wait(pending, _POLL_SECONDS).not_done
                self.bytes_received += sum(fetch.sizes)

    def _stream(self, fetch: BlockFetch, helper: str | None) -> None:
        """Read from the helper, if there is one, for as long as that works, and then from the donor."""
        if helper is not None:
            fetch.has_begun.wait()
            try:
                self._read(fetch, helper, _HELPER_TIMEOUT_SECONDS)
            except TransferError as error:
                logger.info("A helper's share of the fetch goes to the donor: %s", error)
                self._failed_helpers.add(helper)
        self._read(fetch, self.address, TIMEOUT_SECONDS)

    def _read(self, fetch: BlockFetch, address: str, timeout_seconds: int) -> None:
        """Take chunks from one source. Those that it asks for and does not get go back to `fetch`."""
        if not fetch.wants_more:
            return
        block = fetch.block
        asked = deque[int]()
        with contextlib.ExitStack() as stack:
            stack.callback(fetch.give_back, asked)
            reader = stack.enter_context(self._open_reader())
            staging: StagingBuffer
            if reader is None:
                staging = stack.enter_context(staging_pool(self._device).borrow())
            else:
                staging = reader.buffer
            connection = stack.enter_context(self._connect(address, timeout_seconds))

            def ask() -> None:
                if (index := fetch.take()) is not None:
                    asked.append(index)
                    connection.send({"chunk": index})

            checks = fetch.checks or reader is not None
            opening: TransferHeader = {"block": block.name, "layout": block.layout(), "checks": checks}
            if reader is None:
                connection.send(opening)
            else:
                connection.send({**opening, "verbs": reader.pair.address})
                reader.pair.connect(connection.receive()["verbs"], readable=False)
            ask()
            while asked:
                chunk = block.chunk(asked[0])
                size = chunk_bytes(chunk)
                header = connection.receive()
                if address != self.address and header["version"] != fetch.version:
                    return
                if fetch.yields and header["is_due"]:
                    fetch.stop()
                fetch.begin(header["version"])
                if reader is None:
                    connection.receive_into(staging.memory[:size])
                else:
                    reader.read(connection, header, size)
                ask()  # The source reads the next chunk while we check this one.
                if checks and staging.checksum(size) != header.get("checksum"):
                    failure = TransferError if reader is None else RdmaError
                    raise failure(f"chunk {asked[0]} of {block.name} failed its checksum")
                staging.write(chunk)
                fetch.finish(asked.popleft(), size)

    def _open_reader(self) -> contextlib.AbstractContextManager[RdmaReader | None]:
        if isinstance(self._endpoint, str):
            return contextlib.nullcontext()
        return contextlib.closing(RdmaReader(self._endpoint))

    @contextlib.contextmanager
    def _connect(self, address: str, timeout_seconds: int) -> Iterator[TransferConnection]:
        try:
            limit = min(timeout_seconds, _CONNECT_TIMEOUT_SECONDS)
            connection = TransferConnection(
                socket.create_connection(net.split_address(address), limit), timeout_seconds
            )
            self._connections.add(connection)
            try:
                connection.authenticate(self._token, address)
                yield connection
            finally:
                self._connections.discard(connection)
                connection.close()
        except OSError as error:
            failure = RdmaError if isinstance(error, RdmaError) else TransferError
            raise failure(f"donor at {address}: {error}") from error
