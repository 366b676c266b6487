"""A lease is one TCP connection between the controller and a host's daemon.

The daemon runs a Monarch worker for as long as it is open. So a controller that ends in any way frees
its hosts, and a host that ends in any way is known to be lost. A live controller sends "release" first.
Without that it is taken for dead, and its ranks get time to save. After the handshake, each message is a
line with a signature and JSON.
"""

import base64
import contextlib
import json
import socket
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.config.fitness import Fitness
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.version import __version__

PURPOSE = "lease"
CONNECT_SECONDS = 5.0
CHECK_SECONDS = 120.0
WORKER_START_SECONDS = 120.0
SAVE_SECONDS = 300.0
"""What a lease lasts beyond the outage timeout, at which the ranks begin to save."""

_UNREACHABLE_SECONDS = 60
_MAX_MILLISECONDS = 2**31 - 1
_MAX_MESSAGE_BYTES = 1 << 16


def software() -> str:
    """What must be the same on every host, because the job is sent as a pickle."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return f"{python}, torchtitan-monarch {__version__}, torchmonarch {metadata.version('torchmonarch')}"


class UnfitHostError(RuntimeError):
    """The host has failed its checks. Another may pass them."""

    def __init__(self, host: str, why: str) -> None:
        super().__init__(f"{host} is unfit: {why}")
        self.host, self.why = host, why


class LeaseConnection:
    """Every failure is an `OSError`."""

    def __init__(self, connection: socket.socket, session: MessageSigner) -> None:
        self.socket = connection
        self._session = session
        self._buffer = b""
        # The kernels exchange the heartbeats, so a busy or suspended process keeps its lease.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _UNREACHABLE_SECONDS // 5)
        self.outlast(_UNREACHABLE_SECONDS)

    def outlast(self, seconds: float) -> None:
        """Stay open until the peer has been unreachable for this long. It overrides the count of probes."""
        milliseconds = int(min(seconds * 1000, _MAX_MILLISECONDS))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    @classmethod
    def dial(cls, address: tuple[str, int], secret: str) -> "LeaseConnection":
        """Raises `HandshakeError` if the two ends do not prove the secret to each other."""
        connection = socket.socket(socket.AF_INET)
        try:
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(address)
            session = handshake.call(connection, secret, PURPOSE)
        except OSError:
            connection.close()
            raise
        return cls(connection, session)

    def send(self, **fields: Any) -> None:
        self.socket.settimeout(CONNECT_SECONDS)
        text = json.dumps(fields).encode()
        self.socket.sendall(base64.b64encode(self._session.sign(text)) + b" " + text + b"\n")

    def poll(self, seconds: float = 0.0) -> dict[str, Any] | None:
        """The next message, or None if none comes in that time."""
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
            self._session.check(base64.b64decode(signature), text)
            return json.loads(text)
        raise ConnectionError("something else answers there")

    def receive(self, seconds: float) -> dict[str, Any]:
        if (message := self.poll(seconds)) is None:
            raise TimeoutError(f"no answer in {seconds:.0f} s")
        return message

    def close(self) -> None:
        self.socket.close()


class Lease:
    """The controller's end. `host` is the name that the scheduler can retire."""

    def __init__(
        self, wire: LeaseConnection, host: str, marker: Path, outage_seconds: float, **terms: Any
    ) -> None:
        """Raises `OSError` if the host may yet come up. `marker` is a file that the host must see.

        `terms` go to the daemon. It checks the host against `needs`, and keeps the `compile_cache`.
        """
        from monarch.job import new_service_proc_id

        self.host, self.wire = host, wire
        self.has_notice = False
        self.fitness: Fitness | None = None
        self._why_lost: str | None = None
        with contextlib.ExitStack() as on_error:
            on_error.callback(wire.close)
            # Monarch takes a worker with an old identity at an old address for the dead one.
            identity = str(new_service_proc_id())
            terms |= {"marker": str(marker), "software": software(), "outage": outage_seconds}
            wire.send(identity=identity, **terms)
            seconds = max(CHECK_SECONDS, WORKER_START_SECONDS) + CONNECT_SECONDS
            reply = wire.receive(seconds)
            while "is_checking" in reply:
                reply = wire.receive(seconds)
            if "fitness" in reply:
                self.fitness = Fitness.from_json(reply["fitness"])
                if reply["is_refused"]:
                    raise UnfitHostError(host, self.fitness.why_unfit)
                reply = wire.receive(seconds)
            match reply:
                case {"worker": str(worker), "num_cores": int(num_cores)}:
                    self.worker, self.num_cores = worker, num_cores
                    wire.outlast(outage_seconds + SAVE_SECONDS)
                    on_error.pop_all()
                case {"unfit": why}:
                    raise ConfigError(f"{host} {why}")
                case {"ended": why}:
                    raise RuntimeError(f"{host}: {why}")
                case _:
                    raise ConnectionError(reply.get("busy", "something else answers there"))

    def why_lost(self) -> str | None:
        try:
            while self._why_lost is None and (message := self.wire.poll()) is not None:
                self.has_notice |= "notice" in message
                if "ended" in message:
                    self._why_lost = f"{self.host}: {message['ended']}"
        except OSError as error:
            self._why_lost = f"the daemon on {self.host} is gone ({error.strerror or error})"
        return self._why_lost


def end_leases(leases: list[Lease], seconds: float = 10.0) -> list[Lease]:
    """Returns those whose hosts did not answer. On the others, every process has ended."""
    for lease in leases:
        with contextlib.suppress(OSError):
            lease.wire.send(release=True)
            lease.wire.socket.shutdown(socket.SHUT_WR)
    deadline, silent = time.monotonic() + seconds, []
    for lease in leases:
        with contextlib.suppress(OSError), contextlib.closing(lease.wire):
            while lease.wire.poll(deadline - time.monotonic()) is not None:
                pass
            silent.append(lease)
    return silent
