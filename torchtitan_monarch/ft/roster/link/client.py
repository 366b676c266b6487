"""A process's connection to the roster's host. It reconnects by itself, and no sender ever waits."""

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
    def __init__(self, on_message: Callable[[Downward], None], on_death: Callable[[], None]) -> None:
        """Both are called on the client's thread. `on_death` means that the host's process has ended."""
        self._on_message, self._on_death = on_message, on_death
        self._lock = threading.Lock()
        self._wire: LinkSocket[Downward] | None = None
        self._numbers = itertools.count(1)
        self._unacknowledged: deque[Numbered] = deque()
        self._acknowledged: deque[Numbered] = deque(maxlen=_NUM_REMEMBERED)
        self.roster: str | None = None
        """The one that it is connected to."""

        self.problem: OSError | None = None

    def open(self, address: str, secret: str, hello: Callable[[], Hello]) -> None:
        background.keep_running("link", lambda: self._run(address, secret, hello))

    def send(
        self, message: Pulse | wire.ReplicaPulses | Status | wire.StepStarted | wire.RelayedRequest
    ) -> None:
        """For a message that is of no use if it comes late. It may be lost."""
        with self._lock:
            if self._wire is not None and self._wire.backlog < _MAX_BACKLOG_BYTES:
                self._wire.send(message)

    def deliver(
        self, message: wire.EventMessage | Failure | wire.FaultStriking | wire.RankDone | wire.RankDied
    ) -> None:
        """It arrives once and in order, however long the link is down."""
        with self._lock:
            self._unacknowledged.append(numbered := Numbered(number=next(self._numbers), message=message))
            if self._wire is not None:
                self._wire.send(numbered)

    def recent_records(self) -> list[wire.EventMessage]:
        """Those that a host which has died may not have written: the unacknowledged, and a few before."""
        with self._lock:
            messages = [each.message for each in (*self._acknowledged, *self._unacknowledged)]
        return [message for message in messages if isinstance(message, wire.EventMessage)]

    def _run(self, address: str, secret: str, hello: Callable[[], Hello]) -> None:
        was_cut_off = False
        while True:
            try:
                greeting = hello()
                with socket.create_connection(net.split_address(address), _CONNECT_SECONDS) as sock:
                    if sock.getsockname() != sock.getpeername():  # Linux can connect a port to itself.
                        return self._serve(connect(sock, secret), greeting)
            except OSError as error:
                self.problem = error
                if not isinstance(error, ConnectionRefusedError):
                    was_cut_off = not isinstance(
                        error, ConnectionResetError | BrokenPipeError | HandshakeError
                    )
                elif not was_cut_off:  # After a timeout, a refusal may be a firewall's doing.
                    self._on_death()
            finally:
                with self._lock:
                    self._wire = self.roster = None
            time.sleep(_RECONNECT_SECONDS)

    def _serve(self, connection: LinkSocket[Downward], hello: Hello) -> None:
        """Returns if it is refused."""
        connection.send(hello)
        poller = select.poll()
        poller.register(connection.socket, select.POLLIN)
        while True:
            is_readable = poller.poll(_FLUSH_SECONDS * 1000)
            with self._lock:
                connection.flush()
            for message in connection.receive() if is_readable else ():
                with self._lock:
                    if isinstance(message, Welcome):
                        self._wire, self.roster, self.problem = connection, message.roster, None
                        for numbered in self._unacknowledged:
                            connection.send(numbered)
                    elif isinstance(message, Ack):
                        while self._unacknowledged and self._unacknowledged[0].number <= message.number:
                            self._acknowledged.append(self._unacknowledged.popleft())
                self._on_message(message)
                if isinstance(message, LinkRefusal):
                    return
