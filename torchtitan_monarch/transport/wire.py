"""A connection between a joiner and a donor, which carries JSON headers and raw bytes."""

import contextlib
import json
import socket
import struct
from typing import Any

from torchtitan_monarch.access import handshake
from torchtitan_monarch.transport.errors import RdmaError, TransferError

TIMEOUT_SECONDS = 30
_MAX_HEADER_BYTES = 256 << 20


def purpose_of(donor: str) -> str:
    """The state is not signed, so the handshake names the donor's address and cannot be passed on."""
    return f"state at {donor}"


class TransferConnection:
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

    def send(self, header: dict[str, Any]) -> None:
        data = json.dumps(header).encode()
        self.send_bytes(struct.pack("!I", len(data)) + data)

    def receive(self) -> dict[str, Any]:
        (size,) = struct.unpack("!I", self._receive(4))
        if size > _MAX_HEADER_BYTES:
            raise TransferError(f"the peer announced a header of {size} bytes")
        try:
            header = json.loads(self._receive(size))
        except ValueError as error:
            raise TransferError("the peer sent a corrupt header") from error
        if "error" in header:
            raise (RdmaError if header.get("rdma") else TransferError)(header["error"])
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
