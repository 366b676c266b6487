"""Sends a process's output to a log file, so that no write waits for the file's storage or fails with it.

The process writes to a pipe. A relay process, `log_relay.py`, drains the pipe into the file.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from torchtitan_monarch import background
from torchtitan_monarch.launcher.host.pid_folder import RELAY_SECONDS, PidFolder
from torchtitan_monarch.store import run_folder

_RELAY = (sys.executable, "-E", "-S", "-m", "torchtitan_monarch.launcher.log_relay")
# How long a dead process's last lines wait for the storage, if the host ends the relay with the job.
_LINGER_SECONDS = 3600.0
_RESTART_SECONDS = 1.0


def redirect_output(path: Path) -> "LogPipe":
    """Send this process's standard output and error, native libraries' too, to a file."""
    log = LogPipe(path, PidFolder.find(os.environ))
    sys.stdout.flush()
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    return log


class LogPipe:
    """Owns a pipe and its relay, which ends when the last writer has ended and all is written.

    Any thread may call the methods. A thread of this class replaces a relay that dies.
    """

    def __init__(self, path: Path, host: PidFolder | None = None) -> None:
        """Without a `host` to end it, the relay waits only briefly for the storage at its end."""
        self._path = path.absolute()
        self._host = host
        self._hold = run_folder.describe_hold(path)
        self._is_closed = False
        self._lock = threading.Lock()
        # With the reading end open here too, the relay's death breaks no write.
        self._reader, self._writer = os.pipe()
        self._control = self._start_relay()
        self._restarter = background.keep_running("log relay", self._restart_dead_relays)

    def fileno(self) -> int:
        return self._writer

    def rename(self, path: Path) -> None:
        """Have the relay rename the file, as soon as the storage allows."""
        with self._lock, contextlib.suppress(OSError):
            if path.absolute() != self._path:
                self._path = path.absolute()
                self._control.send(bytes(self._path), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Wait briefly for the relay to finish. Call this when the other writers have ended."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            os.close(self._writer)
            os.close(self._reader)
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
        self._restarter.join(2 * RELAY_SECONDS)

    def _start_relay(self) -> socket.socket:
        """Return the connection to a new relay, which closes when the relay ends or cannot start."""
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        files = (self._reader, theirs.fileno())
        linger_seconds = RELAY_SECONDS if self._host is None else _LINGER_SECONDS
        # The shell orphans the relay, in a new session, so that killing this process's tree spares it.
        detach = ("/bin/sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh")
        with theirs, contextlib.suppress(OSError, subprocess.CalledProcessError, psutil.NoSuchProcess):
            pid = subprocess.check_output(
                [*detach, *_RELAY, str(self._path), *map(str, files), str(linger_seconds), self._hold],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(__file__).parents[2],
                pass_fds=files,
                start_new_session=True,
            )
            if self._host is not None:
                self._host.add("relay", int(pid))
        return control

    def _restart_dead_relays(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._control.recv(1)
            if not self._is_closed:
                time.sleep(_RESTART_SECONDS)
            with self._lock:
                self._control.close()
                if self._is_closed:
                    return
                self._control = self._start_relay()
