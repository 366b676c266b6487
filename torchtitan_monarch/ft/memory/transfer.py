"""Moves a part's bytes between hosts: to a partner, or to a rank whose own host does not have the part.

A part is one run of bytes that stands still, so over TCP the kernel sends it straight from its file, and the
reader receives it straight into place. That needs no staging and no torch. `over_rdma.py` has the other way.
"""

import contextlib
import functools
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, wait

from torchtitan_monarch import net, rocm
from torchtitan_monarch.access import handshake
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.memory import wire
from torchtitan_monarch.ft.memory.parts import CopyStoreError, HeldPart, PartInfo
from torchtitan_monarch.ft.memory.wire import StoreChannel, TransferTerms
from torchtitan_monarch.ft.protocol.memory import RankCopy

SILENCE_SECONDS = 10.0
"""A connection that moves nothing for this long has failed."""

_POLL_SECONDS = 0.1
_MIN_STREAM_BYTES = 16 << 20
_BULK_PRIORITY = 2  # Linux's TC_PRIO_BULK: where a NIC's queue has bands, training's packets go first.

_without_rdma: set[str] = set()
"""The stores that this process could not read over RDMA. To find that out again may take seconds."""


def purpose_of(address: str) -> str:
    """Name the store in the handshake. What follows is not signed, so a proof must not be passed on."""
    return f"memory copies at {address}"


def prepare(sock: socket.socket, seconds: float = SILENCE_SECONDS) -> StoreChannel:
    """Return a channel for either end of a TCP connection."""
    sock.settimeout(seconds)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, _BULK_PRIORITY)
    return StoreChannel(sock)


@contextlib.contextmanager
def call(address: str, terms: TransferTerms, seconds: float = SILENCE_SECONDS) -> Iterator[StoreChannel]:
    """Connect to another host's store, for one request. Every failure becomes a `CopyStoreError`."""
    try:
        with socket.create_connection(net.split_address(address), seconds) as sock:
            channel = prepare(sock, seconds)
            handshake.call(sock, terms.secret, purpose_of(address))
            yield channel
    except CopyStoreError:
        raise
    except OSError as error:
        raise CopyStoreError(f"the copy store at {address} cannot be read: {error}") from error


def describe(address: str, part: RankCopy, terms: TransferTerms) -> PartInfo:
    """Raise `CopyStoreError` unless that store holds the part, sealed."""
    with call(address, terms) as channel:
        described = channel.ask(wire.Describe(part))
    assert isinstance(described, wire.Described)
    return PartInfo(described.description, described.num_bytes)


def discard(address: str, part: RankCopy, terms: TransferTerms) -> None:
    with call(address, terms) as channel:
        channel.ask(wire.DiscardPart(part))


@functools.cache
def tries_rdma(transport: str) -> bool:
    return transport == "rdma" or (transport == "auto" and not isinstance(rocm.find_rdma_path(None), str))


def fetch(
    address: str,
    part: RankCopy,
    into: memoryview,
    offset: int,
    terms: TransferTerms,
    cancelled: Callable[[], bool],
    on_progress: Callable[[int], None] = lambda num_bytes: None,
) -> None:
    """Fill `into` with the part's bytes from `offset` on. Nothing writes there after this has ended.

    This thread calls `cancelled` several times a second. Others call `on_progress` with each piece's size.
    """
    if tries_rdma(terms.transport) and address not in _without_rdma:
        from torchtitan_monarch.ft.memory import over_rdma

        if server := _find_state_server(address, terms):
            if over_rdma.fetch(server, part, into, offset, terms, cancelled, on_progress) != "rdma":
                _without_rdma.add(address)
            return
    num_streams = max(1, min(terms.num_streams, len(into) // _MIN_STREAM_BYTES))
    span = max(1, -(-len(into) // num_streams))
    is_stopped = threading.Event()

    def read(start: int) -> None:
        piece = into[start : start + span]
        with call(address, terms) as channel:
            channel.ask(wire.ReadBytes(part, offset + start, len(piece)))
            _receive_into(channel, piece, is_stopped, on_progress)

    streams = [in_background("fetch copy", functools.partial(read, at)) for at in range(0, len(into), span)]
    try:
        pending = set(streams)
        while pending:
            finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
            for stream in finished:
                stream.result()
            if pending and cancelled():
                raise CopyStoreError("the fetch was called off")
    finally:
        is_stopped.set()
        wait(streams)


def _find_state_server(address: str, terms: TransferTerms) -> str:
    """Return where that store offers RDMA. The address is empty if it has none, and TCP is allowed."""
    with call(address, terms, 6 * SILENCE_SECONDS) as channel:  # It may have to import torch.
        answer = channel.ask(wire.OpenStateServer())
    assert isinstance(answer, wire.AddressOfStore)
    return answer.address


def _receive_into(
    channel: StoreChannel, into: memoryview, is_stopped: threading.Event, on_progress: Callable[[int], None]
) -> None:
    heard_at = time.monotonic()
    while into and not is_stopped.is_set():
        if channel.is_readable(_POLL_SECONDS):
            count = channel.socket.recv_into(into)
            if not count:
                raise ConnectionResetError("it has hung up")
            into = into[count:]
            on_progress(count)
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > SILENCE_SECONDS:
            raise TimeoutError(f"it has sent nothing for {SILENCE_SECONDS:.0f} s")


def send_bytes(channel: StoreChannel, held: HeldPart, request: wire.ReadBytes) -> None:
    """Answer a reader, at the end that has the part."""
    offset = request.offset
    end = offset + request.num_bytes
    if not 0 <= offset <= end <= held.num_bytes:
        raise CopyStoreError(f"the part has {held.num_bytes} bytes, and not {end}")
    channel.send(wire.Granted())
    poller = select.poll()
    poller.register(channel.socket, select.POLLOUT)
    while offset < end:
        if not poller.poll(SILENCE_SECONDS * 1000):
            raise TimeoutError("the reader has stopped")
        with contextlib.suppress(BlockingIOError):
            offset += os.sendfile(channel.socket.fileno(), held.file.fd, offset, end - offset)
