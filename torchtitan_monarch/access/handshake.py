"""In this handshake, both ends of a connection prove a secret without sending it.

It takes four lines of JSON:

1. The caller sends the connection's purpose and a nonce.
2. The listener sends a nonce.
3. The caller sends its proof, an HMAC of the purpose and both nonces.
4. The listener sends its own proof.

The listener may send a refusal in place of either line. A stranger who holds a port could pass these lines
between two honest ends, and then write to either. So a connection either signs each later message with its
`MessageSigner`, or has the listener's address in its purpose. Nothing is encrypted.
"""

import contextlib
import hmac
import json
import secrets
import socket
from typing import Literal

from torchtitan_monarch.version import __version__

SIGNATURE_BYTES = 16
MAX_LINE_BYTES = 1 << 14

Reason = Literal["secret", "purpose", "protocol"]

_REASONS: dict[Reason, str] = {
    "secret": "it holds another secret",
    "purpose": "it belongs to another kind of connection",
    "protocol": "it is an older release of torchtitan-monarch, or another program",
}


class HandshakeError(ConnectionError):
    """One end of a connection has not proved itself to the other."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(_REASONS[reason])
        self.reason = reason


def sign(secret: str, *parts: str | bytes) -> bytes:
    """Return a signature of the parts. The first part says what is signed, so no signature serves twice."""
    mac = hmac.new(secret.encode(), digestmod="sha256")
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        mac.update(len(data).to_bytes(8))
        mac.update(data)
    return mac.digest()


class MessageSigner:
    """Signs the messages that one end of a connection sends, and checks the messages that it receives.

    Each signature covers the message's number, so nobody can repeat or reorder messages.
    One thread at a time may sign, and one may check.
    """

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key = sending_key
        self._receiving_key = receiving_key
        self._num_sent = 0
        self._num_received = 0

    def sign(self, message: bytes) -> bytes:
        self._num_sent += 1
        return _sign_numbered(self._sending_key, self._num_sent, message)

    def check(self, signature: bytes, message: bytes) -> None:
        """Raise `HandshakeError` unless this is the next message that the other end has signed."""
        self._num_received += 1
        expected = _sign_numbered(self._receiving_key, self._num_received, message)
        if not hmac.compare_digest(signature, expected):
            raise HandshakeError("secret")


def _sign_numbered(key: bytes, number: int, message: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + message, "sha256")[:SIGNATURE_BYTES]


def call(sock: socket.socket, secret: str, purpose: str) -> MessageSigner:
    """Do the caller's part on a blocking socket, within the socket's own timeout. Raises `OSError`."""
    nonce = secrets.token_hex(16)
    # A daemon too old for this handshake answers a line with other `software`, which shows what it is.
    sock.sendall(_line(software=f"torchtitan-monarch {__version__}", purpose=purpose, nonce=nonce))
    terms = (purpose, nonce, _field(_receive_line(sock), "nonce"))
    sock.sendall(_line(proof=sign(secret, "caller's proof", *terms).hex()))
    _check_proof(_receive_line(sock), sign(secret, "listener's proof", *terms))
    return MessageSigner(sign(secret, "caller's key", *terms), sign(secret, "listener's key", *terms))


class Challenge:
    """Does the listener's part of a handshake.

    It does no I/O, so that one thread can hold many handshakes.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._terms: tuple[str, ...] = ()

    @property
    def is_greeted(self) -> bool:
        return bool(self._terms)

    def answer_greeting(self, line: bytes) -> bytes:
        """Take the first line, and return the second."""
        if _field(line, "purpose") != self._purpose:
            raise HandshakeError("purpose")
        nonce = secrets.token_hex(16)
        self._terms = (self._purpose, _field(line, "nonce"), nonce)
        return _line(nonce=nonce)

    def answer_proof(self, line: bytes, secret: str) -> tuple[bytes, MessageSigner]:
        """Take the third line, and return the fourth with the signer for later messages."""
        terms = self._terms
        _check_proof(line, sign(secret, "caller's proof", *terms))
        signer = MessageSigner(sign(secret, "listener's key", *terms), sign(secret, "caller's key", *terms))
        return _line(proof=sign(secret, "listener's proof", *terms).hex()), signer


def refusal(reason: Reason) -> bytes:
    """Return the line that a stranger gets."""
    if reason != "protocol":
        return _line(refused=reason)
    # A controller too old for this handshake prints `unfit` after the host's name, so its user gets the fix.
    advice = f"has torchtitan-monarch {__version__}, and serves only that version; install the same."
    return _line(refused=reason, unfit=advice)


def _line(**fields: str) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _field(line: bytes, name: str) -> str:
    message: object = None
    with contextlib.suppress(ValueError, RecursionError):
        message = json.loads(line)
    if not isinstance(message, dict):
        raise HandshakeError("protocol")
    if message.get("refused") in ("secret", "purpose"):
        raise HandshakeError(message["refused"])
    if not isinstance(message.get(name), str):
        raise HandshakeError("protocol")
    return message[name]


def _check_proof(line: bytes, expected: bytes) -> None:
    proof = _field(line, "proof")
    if not (proof.isascii() and hmac.compare_digest(proof, expected.hex())):
        raise HandshakeError("secret")


def _receive_line(sock: socket.socket) -> bytes:
    """Read one line, and nothing of what follows it."""
    line = b""
    while not line.endswith(b"\n"):
        waiting = sock.recv(MAX_LINE_BYTES, socket.MSG_PEEK)
        if not waiting:
            raise ConnectionResetError("the other end closed the connection")
        line += sock.recv(waiting.find(b"\n") + 1 or len(waiting))
        if not could_be_line(line):
            raise HandshakeError("protocol")
    return line


def could_be_line(start: bytes) -> bool:
    """Return whether a line of the handshake can begin so. If not, there is no need to wait for its end."""
    return start.startswith(b"{") and len(start) <= MAX_LINE_BYTES
