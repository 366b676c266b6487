"""A rank, a host's agent or its copy store connects to the roster's host with a `LinkClient`."""

import itertools
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from torchtitan_monarch import background, net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.handshake import HandshakeError
from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.watchdog import Pulse
from torchtitan_monarch.ft.roster.link import wire
from torchtitan_monarch.ft.roster.link.wire import (
    Ack,
    Downward,
    Hello,
    LinkRefusal,
    LinkSocket,
    Numbered,
    Welcome,
)

_CONNECT_SECONDS = 2.0
_RECONNECT_SECONDS = 0.2
_FLUSH_SECONDS = 0.2
_MAX_BACKLOG_BYTES = 1 << 20
_NUM_REMEMBERED = 64


def connect(sock: socket.socket, secret: str) -> LinkSocket[Downward]:
    """Do the handshake. A paused host is waited for, for as long as its kernel answers."""
    wire.keep_alive(sock)
    sock.settimeout(None)
    return LinkSocket(sock, handshake.call(sock, secret, wire.PURPOSE), wire.DOWNWARD)


class LinkClient:
    """Training must go on while the roster is away, so the client reconnects by itself and no sender waits.

    Any thread may send. The client's own thread, `link`, connects, receives, and calls the callbacks. Only
    that thread sets `roster` and `problem`, which others may read.
    """

    def __init__(self, on_message: Callable[[Downward], None], on_death: Callable[[], None]) -> None:
        """`on_death` means that the host's process has ended."""
        self._on_message = on_message
        self._on_death = on_death
        self._lock = threading.Lock()
        self._connection: LinkSocket[Downward] | None = None
        self._numbers = itertools.count(1)
        self._unacknowledged: deque[Numbered] = deque()
        self._acknowledged: deque[Numbered] = deque(maxlen=_NUM_REMEMBERED)
        self._is_closed = False
        self.roster: str | None = None
        """The id of the roster that the client is connected to."""

        self.problem: OSError | None = None
        """Why the last try to connect has failed, while there is no connection."""

    def open(self, address: str, secret: str, hello: Callable[[], Hello]) -> None:
        """Start connecting. Each new connection begins with what `hello` returns at that time."""
        background.keep_running("link", lambda: self._run(address, secret, hello))

    def close(self) -> None:
        """Hang up, and connect no more."""
        self._is_closed = True

    def send(
        self,
        message: Pulse
        | wire.ReplicaPulses
        | Status
        | wire.StepStarted
        | wire.RelayedRequest
        | wire.ShareRequest
        | wire.ReportOfStore,
    ) -> None:
        """Send a message that is of no use if it comes late. It may be lost."""
        with self._lock:
            if self._connection is not None and self._connection.backlog < _MAX_BACKLOG_BYTES:
                self._connection.send(message)

    def deliver(
        self,
        message: wire.EventMessage
        | Failure
        | wire.FaultStriking
        | wire.RankDone
        | wire.RankDied
        | wire.WarningOfStore,
    ) -> None:
        """Send a message that must arrive once and in order, however long the link is down."""
        with self._lock:
            numbered = Numbered(number=next(self._numbers), message=message)
            self._unacknowledged.append(numbered)
            if self._connection is not None:
                self._connection.send(numbered)

    def recent_events(self) -> list[wire.EventMessage]:
        """Return the events that a dead host may not have written: the unacknowledged, and a few before."""
        with self._lock:
            messages = [each.message for each in (*self._acknowledged, *self._unacknowledged)]
        return [message for message in messages if isinstance(message, wire.EventMessage)]

    def _run(self, address: str, secret: str, hello: Callable[[], Hello]) -> None:
        was_cut_off = False
        while not self._is_closed:
            try:
                greeting = hello()
                with socket.create_connection(net.split_address(address), _CONNECT_SECONDS) as sock:
                    if sock.getsockname() != sock.getpeername():  # Linux can connect a port to itself.
                        self._serve(connect(sock, secret), greeting)
                        return
            except OSError as error:
                self.problem = error
                if not isinstance(error, ConnectionRefusedError):
                    has_answered = isinstance(error, ConnectionResetError | BrokenPipeError | HandshakeError)
                    was_cut_off = not has_answered
                elif not was_cut_off:  # After a timeout, a refusal may be a firewall's doing.
                    self._on_death()
            finally:
                with self._lock:
                    self._connection = None
                    self.roster = None
            time.sleep(_RECONNECT_SECONDS)

    def _serve(self, connection: LinkSocket[Downward], hello: Hello) -> None:
        """Return once the host has refused this process. A connection that breaks raises `OSError`."""
        connection.send(hello)
        poller = select.poll()
        poller.register(connection.socket, select.POLLIN)
        while not self._is_closed:
            is_readable = poller.poll(_FLUSH_SECONDS * 1000)
            with self._lock:
                connection.flush()
            if not is_readable:
                continue
            for message in connection.receive():
                if isinstance(message, Welcome):
                    self._on_welcome(connection, message)
                elif isinstance(message, Ack):
                    self._on_ack(message)
                self._on_message(message)
                if isinstance(message, LinkRefusal):
                    return

    def _on_welcome(self, connection: LinkSocket[Downward], welcome: Welcome) -> None:
        with self._lock:
            self._connection = connection
            self.roster = welcome.roster
            self.problem = None
            for numbered in self._unacknowledged:
                connection.send(numbered)

    def _on_ack(self, ack: Ack) -> None:
        with self._lock:
            while self._unacknowledged and self._unacknowledged[0].number <= ack.number:
                self._acknowledged.append(self._unacknowledged.popleft())
