"""A host's part in `doctor --cluster`: it tries the job's storage, and sends to the other hosts."""

import contextlib
import errno
import fcntl
import glob
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan_monarch import net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.config.fitness import Problem
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers.lease import CONNECT_SECONDS, LeaseConnection

_PURPOSE = "doctor"
_BLOCK_BYTES = 1 << 22
_WRITE_BLOCKS = 16
_SEND_SECONDS = 0.5
_POLL_SECONDS = 0.1


def serve(
    wire: LeaseConnection, request: dict[str, Any], secret: str, has_notice: Callable[[], bool]
) -> None:
    """Stands in for the Monarch worker until the host is released. Raises if the wire does."""
    host = wire.socket.getsockname()[0]
    with contextlib.suppress(ConfigError):  # The host's checks have reported it.
        host = net.interface_address(request["interface"]) if request["interface"] else host
    with contextlib.closing(DiscardServer(host, secret)) as sink:
        wire.send(worker=sink.address, num_cores=len(os.sched_getaffinity(0)))
        while not has_notice() and "release" not in (order := wire.poll(_POLL_SECONDS) or {}):
            if order:
                wire.send(**_measure(order, request["survey"]["folder"], secret))


def _measure(order: dict[str, Any], folder: str, secret: str) -> dict[str, Any]:
    trials: dict[str, tuple[Callable[[str], float | None], str | None]] = {
        "controller": (lambda sink: _call(sink, secret).close(), order["controller"]),
        "peer": (lambda sink: _send_rate(sink, secret), order["peer"]),
        "storage": (_write_rate, folder),
    }
    rates, errors = {}, {}
    for name, (trial, target) in trials.items():
        try:
            rates[name] = trial(target) if target else None
        except OSError as error:
            errors[name] = error.strerror or str(error)
    return {"rates": rates, "errors": errors}


def _write_rate(folder: str) -> float:
    """Bytes a second, as far as the storage's own cache."""
    block = os.urandom(_BLOCK_BYTES)
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.monotonic()
        for _ in range(_WRITE_BLOCKS):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return _WRITE_BLOCKS * _BLOCK_BYTES / (time.monotonic() - began)


def lock_problems(held: str) -> Iterator[Problem]:
    """The controller holds the lock of the file `held`, if its own mount has locks."""
    try:
        with open(held, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        why = "A lock on the controller's host does not hold here, so two controllers could share a run"
    except OSError as error:
        if error.errno == errno.EAGAIN:
            return
        why = f"Locks do not work ({error.strerror}), so a restart waits to be sure that a controller is dead"
    yield Problem("locks", False, f"{why}; mount Lustre with `flock`, or NFS without `nolock`.")


def data_problems(paths: dict[str, str]) -> Iterator[Problem]:
    """`paths` are by setting. Each is a file, a folder, a glob, or the start of a Megatron pair's names."""
    for key, path in paths.items():
        named = [name for name in (path, f"{path}.idx") if os.path.exists(name)]
        found = next(iter(named or glob.iglob(path, recursive=True)), None)
        if found is None or not os.access(found, os.R_OK):
            yield Problem("data", True, f"{key} ({path}) cannot be read here; put it on shared storage.")


class DiscardServer:
    """Listens on a free port, as a rank would, and discards what it is sent."""

    def __init__(self, host: str, secret: str) -> None:
        admit = on_own_thread("doctor's port", lambda sock, _: _discard(sock))
        self._gate = Gate(
            "doctor's port", net.listen(host), purpose=_PURPOSE, secret=lambda: secret, admit=admit
        )
        self.address = self._gate.address

    def close(self) -> None:
        self._gate.close()


def _discard(connection: socket.socket) -> None:
    buffer = bytearray(_BLOCK_BYTES)
    with contextlib.suppress(OSError), connection:
        while connection.recv_into(buffer):
            pass


def _send_rate(sink: str, secret: str) -> float:
    """Bytes a second over one TCP connection. Raises `OSError`."""
    block, num_blocks = bytes(_BLOCK_BYTES), 0
    with _call(sink, secret) as connection:
        began = time.monotonic()
        while time.monotonic() - began < _SEND_SECONDS:
            connection.sendall(block)
            num_blocks += 1
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # The sink closes when it has read everything.
        return num_blocks * _BLOCK_BYTES / (time.monotonic() - began)


def _call(sink: str, secret: str) -> socket.socket:
    """Raises `OSError`."""
    with contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(
            socket.create_connection(net.split_address(sink), CONNECT_SECONDS)
        )
        handshake.call(connection, secret, _PURPOSE)
        on_error.pop_all()
    return connection
