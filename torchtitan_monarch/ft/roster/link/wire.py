"""The two ends of a link exchange these messages, over a socket that never blocks.

`Upward` lists what a rank, an agent or a copy store sends to the roster's host, and `Downward` the answers.
A message's tag is its class's name. No message is stored, so a class can be renamed if `VERSION` rises.
"""

import socket
import struct
from typing import Generic, NamedTuple, TypeVar

import msgspec

from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, MessageSigner
from torchtitan_monarch.config.schema import Fault
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.memory import StoreOrders, StoreReport
from torchtitan_monarch.ft.protocol.messages import VERSION, Failure, Message, Orders, Status
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Pulse
from torchtitan_monarch.store import events

T = TypeVar("T")

PURPOSE = "link"

_HEADER = struct.Struct(f"!4sI{SIGNATURE_BYTES}s")
_MAGIC = b"ttm" + bytes([VERSION])
_MAX_MESSAGE_BYTES = 64 << 20
# The kernel gives a connection up after this long with no answer, so that a new one is tried. Left
# alone, TCP would notice the end of a long outage up to two minutes late.
_UNREACHABLE_SECONDS = 10


class WrongProtocolError(ConnectionError):
    """What answers there does not speak this version of the link."""


class Peer(Message, frozen=True):
    """Under torchrun a new roster learns of the job's other processes from the run folder's list of peers."""

    name: str
    slot: int
    beacon: str
    has_ended: bool = False
    """The process or its job has ended in good order, so a new launch need not wait for it."""


class JoinRequest(Message, frozen=True):
    """Under torchrun a replica describes itself and its job to the roster, since no controller does."""

    version: str
    member: Member
    rules: Rules
    settings: dict[str, str]
    """The settings that all replicas must share."""

    beacon: str
    num_ranks: int
    location: events.ProcessFields
    job_started: events.JobStartedEvent

    saved_step: int | None = None
    run_dir: str = ""
    size: int | None = None
    """The job's size, as the run folder has it."""

    last_epoch: int = 0
    """The last epoch that has been claimed in the run folder."""

    is_restart: bool = False
    """torchrun has started this process again after a failure."""

    was_admitted: bool = False
    """This roster or an earlier one has admitted the process, so the run's events have its start."""

    peers: tuple[Peer, ...] = ()


class Hello(Message, frozen=True):
    """A client names itself on each new connection, and is answered with `Welcome` or `LinkRefusal`."""

    job: str
    name: str
    rank: int
    join_request: JoinRequest | None = None
    """Only rank 0 under torchrun sends a request."""

    is_store: bool = False
    """The client is a host's copy store."""


class EventMessage(Message, frozen=True):
    """An event for the run's log travels unchecked, so that an odd metric cannot break the link."""

    event: events.RawEvent


class StepStarted(Message, frozen=True):
    """A rank announces each step before it begins, so that a crash can be traced to its data."""

    step: int
    batch: int
    data: Spans = ()


class ReplicaPulses(Message, frozen=True):
    """Rank 0 sends its own pulse together with each other rank's last pulse, and that pulse's age."""

    own: Pulse
    others: dict[int, tuple[Pulse, float]]


class FaultStriking(Message, frozen=True):
    """A [chaos] fault is about to strike."""

    number: int
    step: int


class RankDone(Message, frozen=True):
    """The rank has nothing left to write."""


class RankDied(Message, frozen=True):
    """A host's agent has seen a rank's process end."""

    name: str
    rank: int
    detail: str


class ReportOfStore(Message, frozen=True):
    """A copy store says what it holds. It names its job, since a `lighthouse` command outlives jobs."""

    job: str
    report: StoreReport
    is_leaving: bool = False
    """Under torchrun: the store has saved what it could, and ends as soon as it is dismissed."""


class WarningOfStore(Message, frozen=True):
    """A copy store has something to say to the user."""

    job: str
    detail: str


class OrdersToStore(Message, frozen=True):
    """The roster's orders to a copy store travel in this message."""

    orders: StoreOrders


class Numbered(Message, frozen=True):
    """A message that must not be lost gets a number, and is sent on each new connection until its `Ack`."""

    number: int
    message: EventMessage | Failure | FaultStriking | RankDone | RankDied | WarningOfStore


class Welcome(Message, frozen=True):
    """The connection is accepted, by the roster with this id."""

    roster: str


class LinkRefusal(Message, frozen=True):
    """The process is not, or is no longer, part of the job."""

    detail: str


class RelayedRequest(Message, frozen=True):
    """A replica under torchrun passes on an operator's request that it has found in the run folder."""

    number: int
    request: Request


class RelayedAnswer(Message, frozen=True):
    """The roster answers the `RelayedRequest` with this number."""

    number: int
    answer: Answer


class DoNotRestart(Message, frozen=True):
    """The replica that is about to be ended should not be started again. To a store: the job has ended."""


class Ack(Message, frozen=True):
    """The host has received every `Numbered` message up to this number."""

    number: int


class SlotAssignment(Message, frozen=True):
    """The controller tells every rank its slot, and the [chaos] faults that are armed for it."""

    member: Member | None = None
    faults: dict[int, Fault] = msgspec.field(default_factory=dict)
    job_step: int = 0
    runs_epilogue: bool = False


class Score(NamedTuple):
    """The loss on some held-out data is kept as a sum, so that the scores of its shares add up."""

    loss_sum: float
    num_tokens: int


class ValidationId(NamedTuple):
    """Replicas share a validation only if they score the same weights on the same data."""

    commit: str
    step: int
    dataset: int
    """Tells apart the sets of data that are scored at one step."""

    num_shares: int


class ShareRequest(Message, frozen=True):
    """A replica gives its scores so far, by their shares, and asks what to score next."""

    number: int
    validation: ValidationId
    scores: dict[int, Score]


class ShareAnswer(Message, frozen=True):
    """This answers the `ShareRequest` with this number. With nothing else set, the replica asks again."""

    number: int
    share: int | None = None
    total: Score | None = None
    is_called_off: bool = False
    """Other replicas report this step's validation."""


Upward = (
    Hello
    | Numbered
    | Pulse
    | ReplicaPulses
    | Status
    | StepStarted
    | RelayedRequest
    | ShareRequest
    | ReportOfStore
)
Downward = (
    Welcome
    | LinkRefusal
    | Ack
    | Orders
    | SlotAssignment
    | EventMessage
    | RelayedAnswer
    | DoNotRestart
    | ShareAnswer
    | OrdersToStore
)
UPWARD: msgspec.msgpack.Decoder[Upward] = msgspec.msgpack.Decoder(Upward)
DOWNWARD: msgspec.msgpack.Decoder[Downward] = msgspec.msgpack.Decoder(Downward)


def keep_alive(sock: socket.socket) -> None:
    """Have the kernel send at once, and give up soon on a peer that does not answer."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _UNREACHABLE_SECONDS // 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_SECONDS * 1000)


class LinkSocket(Generic[T]):
    """The socket carries signed messages after the handshake. Every failure is an `OSError` from `receive`.

    What the kernel will not take stays in a backlog for `flush`. The owner lets one thread send at a time.
    """

    def __init__(
        self, sock: socket.socket, session: MessageSigner, decoder: "msgspec.msgpack.Decoder[T]"
    ) -> None:
        sock.setblocking(False)
        keep_alive(sock)
        self._session = session
        self.socket = sock
        self._decoder = decoder
        self._unsent = bytearray()
        self._unread = bytearray()
        self._error: OSError | None = None

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message, enc_hook=_plain)
        self._unsent += _HEADER.pack(_MAGIC, len(body), self._session.sign(body)) + body
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            self._error = self._error or error
            self._unsent.clear()

    def receive(self) -> list[T]:
        """Return the messages that have arrived whole. Call this when the socket is readable."""
        try:
            data = self.socket.recv(1 << 20)
        except BlockingIOError:
            return []
        if not data:
            raise self._error or ConnectionResetError("the other end closed the connection")
        self._unread += data
        messages = []
        while len(self._unread) >= _HEADER.size:
            magic, size, signature = _HEADER.unpack_from(self._unread)
            if magic != _MAGIC or size > _MAX_MESSAGE_BYTES:
                raise WrongProtocolError("it speaks another protocol, or another version of this one")
            end = _HEADER.size + size
            if len(self._unread) < end:
                break
            body = bytes(self._unread[_HEADER.size : end])
            self._session.check(signature, body)
            try:
                messages.append(self._decoder.decode(body))
            except msgspec.DecodeError as error:
                raise WrongProtocolError(f"it sent a message that cannot be read: {error}") from error
            del self._unread[:end]
        return messages


def _plain(value: object) -> object:
    """A recipe's metrics may be NumPy's or torch's numbers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
