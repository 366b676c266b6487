"""One controller to a run folder."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from torchtitan_monarch.errors import ConfigError

_FILE = "controller.lock"


class RunLock:
    """The kernel drops the lock when its holder dies."""

    def __init__(self, run_dir: Path, job: str) -> None:
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            self._file = (run_dir / _FILE).open("a+")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._file.truncate(0)
            self._file.write(f"{job} pid {os.getpid()} on {socket.gethostname()}\n")
            self._file.flush()
        except BlockingIOError:
            holder = (run_dir / _FILE).read_text().partition(" ")[2].strip()
            raise ConfigError(
                f"A controller ({holder}) is already running in {run_dir}; "
                "stop it or choose another dump_folder."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write in {run_dir} ({error.strerror}); choose another dump_folder."
            ) from error

    def release(self) -> None:
        with contextlib.suppress(OSError):  # The lock goes even if the storage has failed.
            self._file.close()
