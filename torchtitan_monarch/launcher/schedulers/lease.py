"""A lease is one TCP connection between the controller and a host's daemon.

The daemon runs a Monarch worker for as long as the connection is open. So a controller that ends in any way
frees its hosts, and a host that ends in any way is known to be lost. A live controller sends "release" first.
Without that message the daemon takes the controller for dead, and gives the ranks and the copy store time
to save. After the handshake, each message is a line with a signature and JSON.
"""

import base64
import contextlib
import json
import socket
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import TypedDict, Unpack

import msgspec

from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.config.fitness import Fitness
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.version import __version__

HOST_MODULE = "torchtitan_monarch.launcher.host"
"""`python -m` starts a daemon or a Monarch worker under this name."""

PURPOSE = "lease"
CONNECT_SECONDS = 5.0
CHECK_SECONDS = 120.0
WORKER_START_SECONDS = 120.0
SAVE_SECONDS = 300.0
"""What a lease lasts beyond the outage timeout, at which the ranks begin to save."""

_UNREACHABLE_SECONDS = 60
_MAX_MILLISECONDS = 2**31 - 1
_MAX_MESSAGE_BYTES = 1 << 16


class SurveyTerms(TypedDict):
    """Says what `doctor --cluster` has each host try."""

    folder: str
    """The host measures a write in this folder."""

    lock: str
    """The controller holds this file's lock."""

    paths: dict[str, str]
    """The host must be able to read these paths, which are by setting."""


class CompileCacheTerms(TypedDict):
    """Names a run's compile cache on each host, and the copy that hosts share."""

    name: str
    archive: str


class LeaseTerms(TypedDict, total=False):
    """Says what a scheduler asks of a host."""

    job: str
    needs: dict[str, object]
    """The daemon checks its host against these `Needs`."""

    interface: str | None
    compile_cache: CompileCacheTerms
    preloader: str
    survey: SurveyTerms


class LeaseMessage(LeaseTerms, total=False):
    """Lists every field of every message on a lease, in the order of use. A message has only a few."""

    # A daemon that has called the controller speaks first.
    ticket: str
    host: str

    # The controller asks for the host, with the terms. Or it dismisses a daemon that has no more work.
    identity: str
    marker: str
    software: str
    outage: float
    dismiss: bool

    # The daemon refuses, or it reports on the host's checks.
    unfit: str
    busy: str
    is_checking: bool
    fitness: dict[str, object]
    is_refused: bool

    # The daemon grants the lease.
    worker: str
    num_cores: int
    rack: str | None

    # In a survey, the controller names two addresses to try, and the daemon answers by trial.
    controller: str
    peer: str | None
    rates: dict[str, float | None]
    errors: dict[str, str]

    # The daemon has had SIGTERM, or its worker has ended. The controller releases the host.
    notice: bool
    ended: str
    release: bool


def software() -> str:
    """Describe the software that must be the same on every host, because the job is sent as a pickle."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return f"{python}, torchtitan-monarch {__version__}, torchmonarch {metadata.version('torchmonarch')}"


class UnfitHostError(RuntimeError):
    """The host has failed its checks. Another host may pass them."""

    def __init__(self, host: str, why: str) -> None:
        super().__init__(f"{host} is unfit: {why}")
        self.host = host
        self.why = why


class LeaseConnection:
    """Sends and receives a lease's signed messages, for one thread at a time.

    Every failure is an `OSError`.
    """

    def __init__(self, sock: socket.socket, signer: MessageSigner) -> None:
        self.socket = sock
        self._signer = signer
        self._buffer = b""
        # The kernels exchange the heartbeats, so a busy or suspended process keeps its lease.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _UNREACHABLE_SECONDS // 5)
        self.outlast(_UNREACHABLE_SECONDS)

    def outlast(self, seconds: float) -> None:
        """Stay open until the peer has been unreachable for this long. This overrides the count of probes."""
        milliseconds = int(min(seconds * 1000, _MAX_MILLISECONDS))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    @classmethod
    def dial(cls, address: tuple[str, int], secret: str) -> "LeaseConnection":
        """Connect to the other end. Raises `HandshakeError` unless both prove the secret."""
        sock = socket.socket(socket.AF_INET)
        try:
            sock.settimeout(CONNECT_SECONDS)
            sock.connect(address)
            signer = handshake.call(sock, secret, PURPOSE)
        except OSError:
            sock.close()
            raise
        return cls(sock, signer)

    def send(self, **fields: Unpack[LeaseMessage]) -> None:
        self.socket.settimeout(CONNECT_SECONDS)
        text = json.dumps(fields).encode()
        self.socket.sendall(base64.b64encode(self._signer.sign(text)) + b" " + text + b"\n")

    def poll(self, seconds: float = 0.0) -> LeaseMessage | None:
        """Return the next message, or None if no message comes in that time."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._buffer:
            self.socket.settimeout(max(0.0, deadline - time.monotonic()))
            try:
                data = self.socket.recv(_MAX_MESSAGE_BYTES)
            except BlockingIOError:
                return None
            except TimeoutError as error:
                if error.errno is None:  # Ours, and not the kernel's verdict on the peer.
                    return None
                raise
            if not data or len(self._buffer) > _MAX_MESSAGE_BYTES:
                raise ConnectionError("the connection was closed")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        signature, _, text = line.partition(b" ")
        with contextlib.suppress(ValueError):
            self._signer.check(base64.b64decode(signature), text)
            return json.loads(text)
        raise ConnectionError("something else answers there")

    def receive(self, seconds: float) -> LeaseMessage:
        """Return the next message. Raises `TimeoutError` if no message comes in that time."""
        if (message := self.poll(seconds)) is None:
            raise TimeoutError(f"no answer in {seconds:.0f} s")
        return message

    def close(self) -> None:
        self.socket.close()


class Lease:
    """Holds one host for the controller. `host` is the name under which the scheduler can retire the host."""

    def __init__(
        self,
        connection: LeaseConnection,
        host: str,
        marker: Path,
        outage_seconds: float,
        **terms: Unpack[LeaseTerms],
    ) -> None:
        """Ask the daemon for its host, and wait until the host's Monarch worker listens.

        `marker` is a file that the host must see. Raises `OSError` if the host may yet come up.
        """
        from monarch.job import new_service_proc_id

        self.host = host
        self.connection = connection
        self.has_notice = False
        self.fitness: Fitness | None = None
        self.rack: str | None = None
        self._why_lost: str | None = None
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            # Monarch takes a worker with an old identity at an old address for the dead worker.
            identity = str(new_service_proc_id())
            connection.send(
                identity=identity, **terms, marker=str(marker), software=software(), outage=outage_seconds
            )
            reply = self._receive_after_checks()
            match reply:
                case {"worker": str(worker), "num_cores": int(num_cores)}:
                    self.worker: str = worker
                    self.num_cores: int = num_cores
                    self.rack = reply.get("rack")
                    connection.outlast(outage_seconds + SAVE_SECONDS)
                    on_error.pop_all()
                case {"unfit": why}:
                    raise ConfigError(f"{host} {why}")
                case {"ended": why}:
                    raise RuntimeError(f"{host}: {why}")
                case _:
                    raise ConnectionError(reply.get("busy", "something else answers there"))

    def _receive_after_checks(self) -> LeaseMessage:
        """Return the daemon's first message that is not about its checks. Raises if the host fails them."""
        seconds = max(CHECK_SECONDS, WORKER_START_SECONDS) + CONNECT_SECONDS
        reply = self.connection.receive(seconds)
        while "is_checking" in reply:
            reply = self.connection.receive(seconds)
        if "fitness" in reply:
            self.fitness = msgspec.convert(reply["fitness"], Fitness)
            if reply["is_refused"]:
                raise UnfitHostError(self.host, self.fitness.why_unfit)
            reply = self.connection.receive(seconds)
        return reply

    def why_lost(self) -> str | None:
        """Read what the daemon has sent, without waiting, and say why the host is lost if it is."""
        try:
            while self._why_lost is None and (message := self.connection.poll()) is not None:
                self.has_notice |= "notice" in message
                if "ended" in message:
                    self._why_lost = f"{self.host}: {message['ended']}"
        except OSError as error:
            self._why_lost = f"the daemon on {self.host} is gone ({error.strerror or error})"
        return self._why_lost


def end_leases(leases: list[Lease], seconds: float = 10.0) -> list[Lease]:
    """Release the hosts, and return the leases whose hosts did not answer.

    On the rest, every process has ended.
    """
    for lease in leases:
        with contextlib.suppress(OSError):
            lease.connection.send(release=True)
            lease.connection.socket.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + seconds
    silent = []
    for lease in leases:
        with contextlib.suppress(OSError), contextlib.closing(lease.connection):
            while lease.connection.poll(deadline - time.monotonic()) is not None:
                pass
            silent.append(lease)
    return silent
