"""A gate stands in front of a listener, and lets through only the callers that prove a secret."""

import contextlib
import logging
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torchtitan_monarch import background, net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.handshake import Challenge, HandshakeError, MessageSigner
from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_UNPROVED = 128
PROOF_SECONDS = 30.0
REPORT_SECONDS = 60.0
_POLL_SECONDS = 1.0
# A pause after each refusal bounds the share of the process's time that strangers can take.
_PAUSE_SECONDS = 0.002


def warn(message: str) -> None:
    """Record a warning in the job's events, or in the log if this process cannot reach them."""
    (background.on_warning or logger.warning)(message)


class RefusalLog:
    """Reports a listener's first refusal, and then at most one in `REPORT_SECONDS`, with a count."""

    def __init__(self, listener: str, report: Callable[[str], None] = warn) -> None:
        self._listener = listener
        self._report = report
        self._reported_at = float("-inf")
        self._num_unreported = 0

    def add(self, what: str, why: str) -> None:
        if time.monotonic() - self._reported_at < REPORT_SECONDS:
            self._num_unreported += 1
            return
        message = f"{self._listener} refused {what}: {why}."
        if self._num_unreported:
            message += f" It has refused {self._num_unreported} more since its last such message."
        self._reported_at = time.monotonic()
        self._num_unreported = 0
        self._report(message)


@dataclass(eq=False)
class _Caller:
    sock: socket.socket
    host: str
    challenge: Challenge
    deadline: float
    unread: bytes = b""


class Gate:
    """Accepts a listener's connections, and does all their handshakes on one thread.

    A stranger therefore costs no thread, and holds one of at most `MAX_UNPROVED` descriptors for at most
    `PROOF_SECONDS`. Any thread may call `close`. All else, the callbacks too, runs on the gate's own thread.
    """

    def __init__(
        self,
        name: str,
        listener: socket.socket,
        *,
        purpose: str,
        secret: Callable[[], str],
        admit: Callable[[socket.socket, MessageSigner], None],
        report: Callable[[str], None] = warn,
    ) -> None:
        """Start the gate's thread. `name` is for messages.

        `admit` gets each proved connection as a blocking socket, which it then owns, and must not wait.
        `secret` is called for each proof, and may raise `ConfigError`.
        """
        self.address = "{}:{}".format(*listener.getsockname())
        self._listener = listener
        self._purpose = purpose
        self._secret = secret
        self._admit = admit
        self._refusals = RefusalLog(f"The {name} at {self.address}", report)
        self._callers: list[_Caller] = []
        listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        background.keep_running(name, self._run)

    def close(self) -> None:
        """Stop listening at once. The gate's thread then closes the sockets."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        while True:
            # The time is read first, so that a pause of this process counts against no caller.
            now = time.monotonic()
            ready = self._selector.select(_POLL_SECONDS if self._callers else None)
            heard = [key.data for key, _ in ready if key.data is not None]
            for caller in heard:
                self._read_from(caller)
            for caller in [each for each in self._callers if each.deadline < now and each not in heard]:
                self._refuse(caller, f"it proved no secret in {PROOF_SECONDS:.0f} s")
            if len(ready) > len(heard):
                try:
                    self._accept()
                except OSError:
                    break
        self._selector.close()
        self._listener.close()
        for caller in self._callers:
            caller.sock.close()

    def _accept(self) -> None:
        """Raises `OSError` once the gate is closed."""
        sock = net.accept(self._listener)
        if sock is None:
            return
        try:
            sock.setblocking(False)
            host = sock.getpeername()[0]
        except OSError:
            return sock.close()
        if len(self._callers) >= MAX_UNPROVED:
            self._refuse(self._caller_to_drop(), "too many connections have proved no secret")
        caller = _Caller(sock, host, Challenge(self._purpose), time.monotonic() + PROOF_SECONDS)
        self._callers.append(caller)
        self._selector.register(sock, selectors.EVENT_READ, caller)

    def _caller_to_drop(self) -> _Caller:
        """Among the callers from the busiest host, choose the oldest that is silent, or else the oldest."""
        counts = Counter(caller.host for caller in self._callers)
        return min(self._callers, key=lambda caller: (-counts[caller.host], caller.challenge.is_greeted))

    def _read_from(self, caller: _Caller) -> None:
        try:
            signer = self._answer(caller)
        except HandshakeError as error:
            with contextlib.suppress(OSError):
                caller.sock.send(handshake.refusal(error.reason))
            return self._refuse(caller, str(error))
        except ConfigError as error:
            with contextlib.suppress(OSError):
                caller.sock.send(handshake.refusal("secret"))
            return self._refuse(caller, str(error).rstrip("."))
        except BlockingIOError:
            return None
        except OSError:  # This is not reported, because the job's own probes connect and hang up.
            self._forget(caller)
            return caller.sock.close()
        if signer is not None:
            self._forget(caller)
            caller.sock.setblocking(True)
            self._admit(caller.sock, signer)

    def _answer(self, caller: _Caller) -> MessageSigner | None:
        """Read what has come, and answer it if it is a whole line. Returns a signer after the proof."""
        data = caller.sock.recv(handshake.MAX_LINE_BYTES)
        if not data:
            raise ConnectionResetError
        caller.unread += data
        if not handshake.could_be_line(caller.unread):
            raise HandshakeError("protocol")
        if b"\n" not in caller.unread:
            return None
        line = caller.unread
        caller.unread = b""
        if not caller.challenge.is_greeted:
            caller.sock.sendall(caller.challenge.answer_greeting(line))
            return None
        answer, signer = caller.challenge.answer_proof(line, self._secret())
        caller.sock.sendall(answer)
        return signer

    def _forget(self, caller: _Caller) -> None:
        self._selector.unregister(caller.sock)
        self._callers.remove(caller)

    def _refuse(self, caller: _Caller, why: str) -> None:
        self._forget(caller)
        caller.sock.close()
        self._refusals.add(f"a connection from {caller.host}", why)
        time.sleep(_PAUSE_SECONDS)


def on_own_thread(
    name: str, handle: Callable[[socket.socket, MessageSigner], None]
) -> Callable[[socket.socket, MessageSigner], None]:
    """Return an `admit` for a gate, which calls `handle` on a new thread so that `handle` may wait."""

    def handle_one(sock: socket.socket, signer: MessageSigner) -> None:
        with contextlib.ExitStack() as on_error:
            on_error.callback(sock.close)
            handle(sock, signer)
            on_error.pop_all()

    def admit(sock: socket.socket, signer: MessageSigner) -> None:
        try:
            background.start(f"{name} connection", lambda: handle_one(sock, signer))
        except RuntimeError as error:
            net.warn_now_and_then(f"The {name} dropped a connection: {error}")
            sock.close()

    return admit
