"""Checks a host at the start of each lease, and does the host's part in `doctor --cluster`.

`examine` runs the checks in a process of their own, since a daemon lasts for days and the GPU libraries
answer only once. For `doctor --cluster` the lease is a survey: `serve_survey` then takes the Monarch worker's
place, tries the job's storage, and sends to the other hosts.
"""

import contextlib
import errno
import fcntl
import glob
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

import msgspec

from torchtitan_monarch import background, net, rocm
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.config.fitness import Fitness, Needs, Problem
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers.lease import (
    CHECK_SECONDS,
    CONNECT_SECONDS,
    LeaseConnection,
    LeaseMessage,
)

_PURPOSE = "doctor"
_BLOCK_BYTES = 1 << 22
_WRITE_BLOCKS = 16
_SEND_SECONDS = 0.5
_POLL_SECONDS = 0.1


def examine(request: LeaseMessage) -> Fitness:
    """Check this host against `request`, the controller's first message."""
    child = subprocess.Popen(
        [sys.executable, "-m", __name__, json.dumps(request)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        answer = child.communicate(timeout=CHECK_SECONDS)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        # A process that is stuck in the kernel driver does not die when killed.
        background.start("reaper", child.communicate)
        return _failed(f"took over {CHECK_SECONDS:.0f} s")
    if child.returncode:
        return _failed(f"ended with status {child.returncode}")
    return msgspec.json.decode(answer.splitlines()[-1], type=Fitness)


def _failed(how: str) -> Fitness:
    message = f"Its checks {how}; read its daemon's log, and look for driver errors in `dmesg`."
    return Fitness("", {}, [Problem("devices", True, message)])


def _judge(request: LeaseMessage) -> Fitness:
    fitness = rocm.judge_this_host(msgspec.convert(request["needs"], Needs))
    try:
        if interface := request.get("interface"):
            net.interface_address(interface)
    except ConfigError as error:
        fitness.problems.append(Problem("network", True, str(error)))
    if asked := request.get("survey"):
        fitness.problems.extend([*_lock_problems(asked["lock"]), *_data_problems(asked["paths"])])
        fitness.facts.update(locks="they hold between hosts", data=", ".join(asked["paths"]) or "no files")
    return fitness


def serve_survey(
    connection: LeaseConnection, request: LeaseMessage, secret: str, has_notice: Callable[[], bool]
) -> None:
    """Take the measurements that the controller asks for, until it releases the host. Raises `OSError`."""
    host = connection.socket.getsockname()[0]
    with contextlib.suppress(ConfigError):  # The host's checks have reported it.
        host = net.interface_address(request["interface"]) if request["interface"] else host
    with contextlib.closing(DiscardServer(host, secret)) as server:
        connection.send(worker=server.address, num_cores=len(os.sched_getaffinity(0)))
        while not has_notice():
            order = connection.poll(_POLL_SECONDS)
            if not order:
                continue
            if "release" in order:
                return
            connection.send(**_measure(order, request["survey"]["folder"], secret))


def _measure(order: LeaseMessage, folder: str, secret: str) -> LeaseMessage:
    trials: dict[str, tuple[Callable[[str], float | None], str | None]] = {
        "controller": (lambda address: _call(address, secret).close(), order["controller"]),
        "peer": (lambda address: _send_rate(address, secret), order["peer"]),
        "storage": (_write_rate, folder),
    }
    rates = {}
    errors = {}
    for name, (trial, target) in trials.items():
        try:
            rates[name] = trial(target) if target else None
        except OSError as error:
            errors[name] = error.strerror or str(error)
    return {"rates": rates, "errors": errors}


def _write_rate(folder: str) -> float:
    """Measure the bytes a second that reach the storage's own cache."""
    block = os.urandom(_BLOCK_BYTES)
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.monotonic()
        for _ in range(_WRITE_BLOCKS):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return _WRITE_BLOCKS * _BLOCK_BYTES / (time.monotonic() - began)


def _lock_problems(held: str) -> Iterator[Problem]:
    """Try to lock the file `held`. The controller holds that lock, if its own mount has locks."""
    try:
        with open(held, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        why = "A lock on the controller's host does not hold here, so two controllers could share a run"
    except OSError as error:
        if error.errno == errno.EAGAIN:
            return
        why = f"Locks do not work ({error.strerror}), so a restart waits to be sure that a controller is dead"
    yield Problem("locks", False, f"{why}; mount Lustre with `flock`, or NFS without `nolock`.")


def _data_problems(paths: dict[str, str]) -> Iterator[Problem]:
    """Look for each setting's path: a file, a folder, a glob, or the start of a Megatron pair's names."""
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


def _send_rate(address: str, secret: str) -> float:
    """Measure the bytes a second over one TCP connection. Raises `OSError`."""
    block = bytes(_BLOCK_BYTES)
    num_blocks = 0
    with _call(address, secret) as connection:
        began = time.monotonic()
        while time.monotonic() - began < _SEND_SECONDS:
            connection.sendall(block)
            num_blocks += 1
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # The server closes when it has read everything.
        return num_blocks * _BLOCK_BYTES / (time.monotonic() - began)


def _call(address: str, secret: str) -> socket.socket:
    """Connect to a `DiscardServer`. Raises `OSError`."""
    with contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(
            socket.create_connection(net.split_address(address), CONNECT_SECONDS)
        )
        handshake.call(connection, secret, _PURPOSE)
        on_error.pop_all()
    return connection


if __name__ == "__main__":
    print(json.dumps(asdict(_judge(json.loads(sys.argv[1])))))
