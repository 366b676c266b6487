"""A copy store exchanges these messages: with its own host over a Unix socket, and with others over TCP.

Only a Unix socket can carry a `MemoryFile`. Both of its ends ask the kernel who the other is. A TCP
connection proves the job's secret first. No message is stored.
"""

import array
import contextlib
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.memory.parts import CopyStoreError, MemoryFile, NoRoomError, no_forks
from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy

_LENGTH = struct.Struct("!I")
_CREDENTIALS = struct.Struct("iII")
_MAX_FILES = 2
_MAX_READ_BYTES = 1 << 20


class TransferTerms(Struct, frozen=True):
    """A process needs these to read parts from other hosts."""

    secret: str
    transport: Literal["auto", "tcp", "rdma"]
    num_streams: int

    @classmethod
    def of(cls, secret: str, settings: FaultToleranceConfig) -> "TransferTerms":
        return cls(secret, settings.transport, settings.num_streams)


class StoreTerms(Struct, frozen=True, kw_only=True):
    """These tell a store which job it serves, and where it is."""

    job: str
    name: str
    """The roster knows the store by this name, which no other store of the job ever has."""

    host: str
    rack: str = ""
    roster: str
    """The address of the roster's host."""

    roster_secret: str
    transfers: TransferTerms
    interface: str | None


class RankPlace(Struct, frozen=True):
    """This says where a rank runs."""

    rank: int
    position: int
    """The rank's index among those that share its store."""

    num_positions: int
    num_on_machine: int
    """The ranks that share the machine's memory. The local scheduler has several stores on one machine."""


class Footprint(Struct, frozen=True):
    """This is the host memory of a rank that has been built and has warmed up, without its copies."""

    resident_bytes: int
    peak_bytes: int
    """The copies outlive the rank, and its successor will need as much beside them."""


class StoreMessage(Struct, frozen=True, kw_only=True, tag=True):
    """An answer has the number of its request."""

    number: int = 0


# From a launcher.


class Introduce(StoreMessage, frozen=True):
    """Give the store its terms, unless it has some."""

    terms: StoreTerms


# From a rank.


class Attach(StoreMessage, frozen=True):
    """This is a rank's first message, and is answered with `AddressOfStore`."""

    place: RankPlace


class Reserve(StoreMessage, frozen=True):
    """Ask for the rank's two buffers. `Reserved` comes with their files."""

    num_bytes: int
    footprint: Footprint


class ReleaseEmpty(StoreMessage, frozen=True):
    """Free those of the rank's buffers that hold nothing."""


class Unseal(StoreMessage, frozen=True):
    """The rank is about to overwrite this buffer."""

    index: int
    keep: CopyName | None


class Seal(StoreMessage, frozen=True):
    """The buffer holds this part. `Settled` answers, once the next copy need not wait for this one."""

    index: int
    part: RankCopy
    description: bytes


class Leave(StoreMessage, frozen=True):
    """The rank is about to end."""

    is_saved: bool
    """Its state is on disk or with another replica, so the store need not write it.

    Under torchrun the store then ends with its last rank, which gets no answer but the hang-up.
    """


# From a rank, or from another host.


class Describe(StoreMessage, frozen=True):
    """Ask for a sealed part's description. On a Unix socket, `Described` comes with the part's file."""

    part: RankCopy


class DiscardPart(StoreMessage, frozen=True):
    """The part does not match its digest."""

    part: RankCopy


class ReadBytes(StoreMessage, frozen=True):
    """Ask for a range of a part. The bytes follow the answer."""

    part: RankCopy
    offset: int
    num_bytes: int


class OpenStateServer(StoreMessage, frozen=True):
    """Ask for the address at which the store offers its parts over RDMA."""


class HoldPart(StoreMessage, frozen=True):
    """Ask a partner to fetch this part from the sender. It reports its progress, and then `Settled`."""

    part: RankCopy
    position: int
    num_positions: int
    keep: CopyName | None
    sender: str


# From a store.


class Granted(StoreMessage, frozen=True):
    """The request has been carried out."""


class Declined(StoreMessage, frozen=True):
    """The request has failed. With the number 0, the store takes no more copies from this rank."""

    detail: str
    is_for_room: bool = False

    @classmethod
    def of(cls, error: Exception, number: int = 0) -> "Declined":
        return cls(str(error), isinstance(error, NoRoomError), number=number)

    def error(self) -> CopyStoreError:
        return NoRoomError(self.detail) if self.is_for_room else CopyStoreError(self.detail)


class AddressOfStore(StoreMessage, frozen=True):
    """This answers `Attach` and `OpenStateServer`."""

    address: str


class Reserved(StoreMessage, frozen=True):
    """This says what each of the rank's buffers holds."""

    held: tuple[RankCopy | None, ...]


class Described(StoreMessage, frozen=True):
    """This answers `Describe`."""

    description: bytes
    num_bytes: int


class HoldProgress(StoreMessage, frozen=True):
    """The partner has allocated or received so many bytes for a `HoldPart`."""

    num_bytes: int


class Settled(StoreMessage, frozen=True):
    """This answers `Seal` and `HoldPart`."""

    network_seconds: float = 0.0
    """How long the part's bytes were on their way to the partner. 0 if that is not known."""


_MESSAGES: "msgspec.msgpack.Decoder[StoreMessage]" = msgspec.msgpack.Decoder(
    Introduce | Attach | Reserve | ReleaseEmpty | Unseal | Seal | Leave
    | Describe | DiscardPart | ReadBytes | OpenStateServer | HoldPart
    | Granted | Declined | AddressOfStore | Reserved | Described | HoldProgress | Settled
)  # fmt: skip


def numbered(message: StoreMessage, number: int) -> StoreMessage:
    return msgspec.structs.replace(message, number=number)


def is_trusted(sock: socket.socket) -> bool:
    """Say whether the other end of a Unix socket is this user, or root."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] in (0, os.geteuid())


class StoreChannel:
    """Carries messages over one socket. Any thread may send, and one receives. Every failure is an `OSError`.

    A fork does not inherit the socket, so the other end sees this process die.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._sending = threading.Lock()
        self._files: list[MemoryFile] = []
        _channels.add(self)

    def send(self, message: StoreMessage, files: Sequence[MemoryFile] = ()) -> None:
        body = msgspec.msgpack.encode(message)
        data = _LENGTH.pack(len(body)) + body
        with self._sending:
            num_sent = socket.send_fds(self.socket, [data], [file.fd for file in files]) if files else 0
            self.socket.sendall(memoryview(data)[num_sent:])

    def is_readable(self, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def receive(self) -> StoreMessage:
        """Return the next message. `take_files` then has the files that came with it."""
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        try:
            return _MESSAGES.decode(self._read(size))
        except msgspec.DecodeError as error:
            raise CopyStoreError(f"it sent a message that cannot be read: {error}") from error

    def take_files(self) -> list[MemoryFile]:
        files = self._files
        self._files = []
        return files

    def ask(self, request: StoreMessage) -> StoreMessage:
        """Send a request and return its answer, on a channel that only this thread uses."""
        self.send(request)
        answer = self.receive()
        if isinstance(answer, Declined):
            raise answer.error()
        return answer

    def interrupt(self) -> None:
        """Fail the calls in progress at both ends."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            piece = self._read_some(min(size - len(data), _MAX_READ_BYTES))
            if not piece:
                raise ConnectionResetError("it has hung up")
            data += piece
        return bytes(data)

    def _read_some(self, size: int) -> bytes:
        if self.socket.family != socket.AF_UNIX:
            return self.socket.recv(size)
        self.is_readable(None)
        descriptors = array.array("i")
        space = socket.CMSG_SPACE(_MAX_FILES * descriptors.itemsize)
        with no_forks:
            piece, extras, _, _ = self.socket.recvmsg(size, space, socket.MSG_CMSG_CLOEXEC)
            for _, _, packed in extras:
                descriptors.frombytes(packed)
            self._files += map(MemoryFile, descriptors)
        return piece


_channels: "weakref.WeakSet[StoreChannel]" = weakref.WeakSet()


def _close_in_child() -> None:
    for channel in list(_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_in_child)
