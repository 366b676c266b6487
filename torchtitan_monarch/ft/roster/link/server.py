"""The roster's host accepts the link of every rank and agent here."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from torchtitan_monarch.access.gate import Gate, warn
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.link import wire
from torchtitan_monarch.ft.roster.link.wire import Ack, Hello, LinkRefusal, LinkSocket, Numbered, Upward

# A frozen process reads nothing, and all that it is sent will be sent again.
_MAX_BACKLOG_BYTES = 1 << 20


@dataclass(eq=False)
class _Connection:
    wire: LinkSocket[Upward]
    hello: Hello | None = None


class LinkServer:
    """The server knows each connection by the name and rank in its `Hello`.

    It passes on each numbered message once, however often the client repeats it. The gate's thread accepts
    connections and checks their secret. All else, the callbacks and every method, runs on the loop's thread.
    """

    def __init__(
        self,
        name: str,
        listener: socket.socket,
        secret: str,
        loop: EventLoop,
        greet: Callable[[Hello], list[Message]],
        on_message: Callable[[str, int, Message], None],
        report: Callable[[str], None] = warn,
    ) -> None:
        """`greet` gives the answer to a new connection, which ends with a `Welcome` or a `LinkRefusal`.

        `report` is told of connections that lack the secret, on another thread.
        """
        self._loop = loop
        self._greet = greet
        self._on_message = on_message
        self._connections: dict[str, dict[int, _Connection]] = {}
        self._delivered: dict[str, dict[int, int]] = {}
        self._unacknowledged: set[tuple[str, int]] = set()
        self._backlogged: set[_Connection] = set()
        self._gate = Gate(
            name,
            listener,
            purpose=wire.PURPOSE,
            secret=lambda: secret,
            admit=lambda sock, session: loop.post(lambda: self._admit(sock, session)),
            report=report,
        )

    def is_connected(self, name: str) -> bool:
        """Say whether the rank 0 of that name is connected."""
        return 0 in self._connections.get(name, ())

    def send(self, name: str, rank: int, message: Message) -> None:
        """Send without waiting. The message is dropped if the rank is not connected, or is not reading."""
        connection = self._connections.get(name, {}).get(rank)
        if connection is not None and connection.wire.backlog < _MAX_BACKLOG_BYTES:
            connection.wire.send(message)
            if connection.wire.backlog:
                self._backlogged.add(connection)

    def dismiss(self, name: str, detail: str) -> None:
        """Tell every rank of that name that it is no longer part of the job, and hang up."""
        for connection in list(self._connections.get(name, {}).values()):
            connection.wire.send(LinkRefusal(detail=detail))
            self._drop(connection)
        self._connections.pop(name, None)
        self._delivered.pop(name, None)

    def flush(self) -> None:
        """Acknowledge what has been delivered, and send on what the sockets would not take before."""
        for name, rank in self._unacknowledged:
            if name in self._delivered:
                self.send(name, rank, Ack(number=self._delivered[name][rank]))
        self._unacknowledged.clear()
        for connection in self._backlogged:
            connection.wire.flush()
        self._backlogged = {connection for connection in self._backlogged if connection.wire.backlog}

    def close(self) -> None:
        self._gate.close()
        for ranks in self._connections.values():
            for connection in list(ranks.values()):
                self._drop(connection)

    def _admit(self, sock: socket.socket, session: MessageSigner) -> None:
        try:
            connection = _Connection(LinkSocket(sock, session, wire.UPWARD))
        except OSError:
            sock.close()
            return
        self._loop.watch(sock, lambda: self._read(connection))

    def _read(self, connection: _Connection) -> None:
        try:
            messages = connection.wire.receive()
        except OSError:
            self._drop(connection)
            return
        for message in messages:
            if connection.wire.socket.fileno() < 0:
                return
            if isinstance(message, Hello):
                self._on_hello(connection, message)
            elif connection.hello is not None:
                self._deliver(connection.hello.name, connection.hello.rank, message)

    def _on_hello(self, connection: _Connection, hello: Hello) -> None:
        answer = self._greet(hello)
        for message in answer:
            connection.wire.send(message)
        if isinstance(answer[-1], LinkRefusal):
            self._drop(connection)
            return
        older = self._connections.setdefault(hello.name, {}).get(hello.rank)
        if older is not None:
            self._drop(older)
        connection.hello = hello
        self._connections[hello.name][hello.rank] = connection

    def _deliver(self, name: str, rank: int, message: Upward) -> None:
        if not isinstance(message, Numbered):
            self._on_message(name, rank, message)
            return
        delivered = self._delivered.setdefault(name, {})
        self._unacknowledged.add((name, rank))
        if message.number > delivered.get(rank, 0):
            delivered[rank] = message.number
            self._on_message(name, rank, message.message)

    def _drop(self, connection: _Connection) -> None:
        if connection.wire.socket.fileno() < 0:
            return
        self._loop.unwatch(connection.wire.socket)
        connection.wire.socket.close()
        if connection.hello is not None:
            del self._connections[connection.hello.name][connection.hello.rank]
