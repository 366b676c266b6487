"""Monarch launches this proxy for each rank. It has the template fork the rank, and lives as long.

Without a template, the proxy becomes the rank itself. It runs as a script without site-packages, to start
fast.
"""

import ctypes
import json
import os
import signal
import socket
import sys

TEMPLATE = "TORCHTITAN_MONARCH_TEMPLATE"
"""The variable that names the template's socket."""

_PR_SET_PDEATHSIG = 1
# Whatever its timeouts say, Monarch 0.7 loses the report of a process that takes over 30 s to call back.
# This leaves half of that for a rank to start without the template.
_ANSWER_SECONDS = 15.0


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, or exit now if the parent already has."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def await_template(seconds: float) -> bool:
    """Return False if this host has a template whose imports are still not done after that long."""
    if TEMPLATE in os.environ:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                _reach_keeper(connection, seconds)
        except OSError as error:
            return not isinstance(error, TimeoutError)
    return True


def _reach_keeper(connection: socket.socket, seconds: float) -> None:
    connection.settimeout(seconds)
    connection.connect(os.environ[TEMPLATE])
    # The keeper speaks first, so that a template that answers too late gets no request.
    if not connection.recv(1):
        raise ConnectionError("it has ended")


def _ask_for_rank() -> socket.socket:
    """Return the connection to the new rank's keeper. The rank is killed when the connection closes."""
    connection = socket.socket(socket.AF_UNIX)
    _reach_keeper(connection, _ANSWER_SECONDS)
    request = {
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "ignores_sigterm": signal.getsignal(signal.SIGTERM) == signal.SIG_IGN,
    }
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps(request).encode() + b"\n")
    connection.settimeout(None)
    if not connection.recv(1):
        raise ConnectionError("it could not fork")
    return connection


def main() -> None:
    die_with_parent(os.getppid())
    if TEMPLATE in os.environ:
        try:
            connection = _ask_for_rank()
        except OSError as error:
            print(f"The template gave no rank ({error}), so this one imports for itself.", file=sys.stderr)
        else:
            status = connection.recv(1)
            sys.exit(status[0] if status else 128 + signal.SIGKILL)
    os.execv(sys.executable, [sys.executable, "-m", "torchtitan_monarch.launcher.host.rank_main"])


if __name__ == "__main__":
    main()
