"""Keeps a second controller out of a run folder."""

import contextlib
import errno
import fcntl
import os
import socket
import sys
import threading
import time
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.run_folder import LOCK_FILE

STALE_SECONDS = 120.0
"""An NFS server keeps the locks of a dead client for its lease time, which is 90 s by default."""

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_POLL_SECONDS = 1.0
_BEAT_SECONDS = 5.0
_SILENT_BEATS = 6


class RunLock:
    """Locks a folder for this process. The kernel drops the lock when its holder dies.

    Where there are no locks, as on Lustre mounted `noflock`, the holder keeps rewriting the file instead.
    """

    def __init__(
        self, run_dir: Path, job: str, wait_seconds: float = 0.0, setting: str = "dump_folder"
    ) -> None:
        """Take the lock, or raise `ConfigError` with the name of the `setting` that gives the folder.

        A holder on another host may be dead, so it is waited for up to `wait_seconds`.
        """
        self._path = run_dir / LOCK_FILE
        self._setting = setting
        self._signature = f"{job} pid {os.getpid()} on {socket.gethostname()}\n"
        self._released = threading.Event()
        self._beating: threading.Thread | None = None
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as on_error:
                self._file = on_error.enter_context(self._path.open("a+"))
                self.has_locks = self._lock(wait_seconds)
                if self.has_locks:
                    self._lock_folder(on_error)
                    self._file.truncate(0)
                    self._file.write(self._signature)
                    self._file.flush()
                else:
                    self._take_by_heartbeat()
                self._open_files = on_error.pop_all()
        except OSError as error:
            raise ConfigError(
                f"Cannot write in {run_dir} ({error.strerror}); choose another {setting}."
            ) from error

    def release(self) -> None:
        self._released.set()
        if self._beating is not None:
            self._beating.join(_BEAT_SECONDS)
        with contextlib.suppress(OSError):  # The lock goes even if the storage has failed.
            self._open_files.close()

    def _lock(self, wait_seconds: float) -> bool:
        """Lock the file. Returns False if the file system has no locks."""
        deadline = time.monotonic() + wait_seconds
        has_said = False
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if self._holder().endswith(f" on {socket.gethostname()}") or time.monotonic() >= deadline:
                    raise self._refusal() from None
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    return False
                raise
            if not has_said:
                has_said = True
                self._say_waiting(wait_seconds)
            time.sleep(_POLL_SECONDS)

    def _lock_folder(self, open_files: contextlib.ExitStack) -> None:
        """Lock the folder too, since people delete lock files. That lock holds at least on this host."""
        descriptor = os.open(self._path.parent, os.O_RDONLY)
        open_files.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._refusal() from None
        except OSError:
            pass  # Not every file system can lock a folder.

    def _take_by_heartbeat(self) -> None:
        if before := self._path.read_text():
            self._say_waiting(_SILENT_BEATS * _BEAT_SECONDS)
            deadline = time.monotonic() + _SILENT_BEATS * _BEAT_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                if self._path.read_text() not in (before, ""):
                    raise self._refusal()
        self._write(self._signature)
        time.sleep(_POLL_SECONDS)  # Of two that start together, the later to write wins.
        if self._path.read_text() != self._signature:
            raise self._refusal()
        self._beating = background.keep_running("run lock", self._keep_beating)

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._write(f"{self._signature}{time.time()}\n")
        with contextlib.suppress(OSError):
            self._write("")

    def _write(self, text: str) -> None:
        """Replace the file by a rename, since a rival that read an empty file would think the folder free."""
        path = run_folder.locate(self._path)
        partial = path.with_name(f".{LOCK_FILE}.{socket.gethostname()}.{os.getpid()}")
        partial.write_text(text)
        partial.replace(path)

    def _holder(self) -> str:
        return self._path.read_text().partition("\n")[0].partition(" ")[2] or "on this host"

    def _say_waiting(self, seconds: float) -> None:
        waiting = f"waiting up to {seconds:.0f} s, in case it has died"
        print(f"note: a controller ({self._holder()}) holds {self._path.parent}; {waiting}.", file=sys.stderr)

    def _refusal(self) -> ConfigError:
        return ConfigError(
            f"A controller ({self._holder()}) is already running in {self._path.parent}; "
            f"stop it or choose another {self._setting}."
        )
