"""A pipe that ends in a log file, and takes output at once whatever state the file's storage is in."""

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


class LogPipe:
    """A relay process drains it, and ends when the last writer has and all is written."""

    def __init__(self, path: Path, host: PidFolder | None = None) -> None:
        """Without a `host` to end it, the relay waits only briefly for the storage at its end."""
        self._path, self._host = path.absolute(), host
        self._hold = run_folder.describe_hold(path)
        self._is_closed = False
        self._lock = threading.Lock()
        # With the reading end open here too, the relay's death breaks no write.
        self._reader, self._writer = os.pipe()
        self._control = self._start_relay()
        self._keeper = background.keep_running("log relay", self._keep_relay)

    def fileno(self) -> int:
        return self._writer

    def rename(self, path: Path) -> None:
        """The file gets its new name as soon as the storage allows."""
        with self._lock, contextlib.suppress(OSError):
            if path.absolute() != self._path:
                self._path = path.absolute()
                self._control.send(bytes(self._path), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Call it when the other writers have ended. It waits briefly for the relay to finish."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            os.close(self._writer)
            os.close(self._reader)
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
        self._keeper.join(2 * RELAY_SECONDS)

    def _start_relay(self) -> socket.socket:
        """The connection to the relay, which closes when that ends or cannot start."""
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        files = (self._reader, theirs.fileno())
        linger_seconds = RELAY_SECONDS if self._host is None else _LINGER_SECONDS
        # The shell orphans it, in a session of its own, so that killing this process's tree spares it.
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

    def _keep_relay(self) -> None:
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
