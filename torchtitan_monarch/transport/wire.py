"""The connection between a joiner and a donor, and the ways in which a transfer fails.

After the handshake, a connection serves one request. Each header is JSON, after its length:

| The joiner sends | The donor answers |
|---|---|
| `{}` | `{"manifest"}` |
| `{"block", "layout", "checks"}`, then each `{"chunk"}` | `{"checksum", "version", "is_due"}` and bytes |
| The same, with its `"verbs"` address | Its own `{"verbs"}`, then a `"region"` in place of the bytes |

Any answer may instead be `{"error", "rdma"}`.
"""

import contextlib
import json
import socket
import struct
from collections.abc import Mapping
from typing import TypedDict

from torchtitan_monarch.access import handshake

TIMEOUT_SECONDS = 30
_MAX_HEADER_BYTES = 256 << 20


class TransferError(ConnectionError):
    """The donor is gone, has refused the joiner, or has sent something other than it should."""


class RdmaError(TransferError):
    """Verbs have failed, or the other end has none. TCP to the same donor may still work."""


class QueuePairAddress(TypedDict):
    """Tells a peer how to connect to one end of an RDMA connection, and what that end can do."""

    ethernet: bool
    gid: str
    lid: int
    number: int
    sequence: int
    mtu: int
    max_message_bytes: int
    depth: int


class RegionAddress(TypedDict):
    """Tells a peer's NIC where to read registered memory."""

    address: int
    key: int


class TransferHeader(TypedDict, total=False):
    """Lists every key that a header may have. The module's docstring says which go together."""

    manifest: Mapping[str, object]
    block: str
    layout: str
    checks: bool
    chunk: int
    checksum: str | None
    version: str
    is_due: bool
    verbs: QueuePairAddress
    region: RegionAddress
    error: str
    rdma: bool


def purpose_of(donor: str) -> str:
    """Name the donor in the handshake. The state is not signed, so a proof must not be passed on."""
    return f"state at {donor}"


class TransferConnection:
    """Carries headers and raw bytes over one socket. One thread uses it, and any may `interrupt` it."""

    def __init__(self, sock: socket.socket, timeout_seconds: int = TIMEOUT_SECONDS) -> None:
        # The kernel keeps the time limit, so a whole chunk moves in one call, outside the GIL.
        sock.settimeout(None)
        limit = struct.pack("ll", timeout_seconds, 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):  # The peer may be gone, or the choice forbidden.
            if sock.getpeername()[0] == sock.getsockname()[0]:
                # Within a host nothing is congested, and BBR's pacing would cost a tenth of the speed.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._socket = sock

    def authenticate(self, token: str, donor: str) -> None:
        """Do the joiner's part of the handshake with the donor at that address."""
        try:
            handshake.call(self._socket, token, purpose_of(donor))
        except handshake.HandshakeError as error:
            raise TransferError(f"it is no donor with this job's token: {error}") from error

    def send(self, header: TransferHeader) -> None:
        data = json.dumps(header).encode()
        self.send_bytes(struct.pack("!I", len(data)) + data)

    def receive(self) -> TransferHeader:
        """Return the next header, or raise the error that the peer has sent in its place."""
        (size,) = struct.unpack("!I", self._receive(4))
        if size > _MAX_HEADER_BYTES:
            raise TransferError(f"the peer announced a header of {size} bytes")
        try:
            header = json.loads(self._receive(size))
        except ValueError as error:
            raise TransferError("the peer sent a corrupt header") from error
        if "error" in header:
            kind = RdmaError if header.get("rdma") else TransferError
            raise kind(header["error"])
        return header

    def send_bytes(self, data: bytes | memoryview) -> None:
        self._socket.sendall(data)

    def receive_into(self, memory: memoryview) -> None:
        while memory:
            count = self._socket.recv_into(memory, 0, socket.MSG_WAITALL)
            if not count:
                raise TransferError("the peer closed the connection")
            memory = memory[count:]

    def require_open(self) -> None:
        """Raise if either end has closed the connection. It does not wait."""
        with contextlib.suppress(BlockingIOError):
            if not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                raise TransferError("the peer closed the connection")

    def interrupt(self) -> None:
        """Fail any call in progress on another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _receive(self, size: int) -> bytes:
        data = bytearray(size)
        self.receive_into(memoryview(data))
        return bytes(data)
