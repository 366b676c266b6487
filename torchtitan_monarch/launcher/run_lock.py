"""One controller to a run folder."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from torchtitan_monarch.errors import ConfigError

_FILE = "controller.lock"


class RunLock:
    """The kernel drops the lock when its holder dies. The file names the job that may write here."""

    def __init__(self, run_dir: Path) -> None:
        """A dead controller's ranks may still save until `claim`."""
        self._run_dir = run_dir
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            self._file = (run_dir / _FILE).open("a+")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._file.seek(0)
            self.claim(self._file.read().partition(" ")[0] or "none")
        except BlockingIOError:
            holder = (run_dir / _FILE).read_text().partition(" ")[2].strip()
            raise ConfigError(
                f"A controller ({holder}) is already running in {run_dir}; "
                "stop it or choose another dump_folder."
            ) from None
        except OSError as error:
            raise self._unwritable(error) from error

    def claim(self, job: str) -> None:
        try:
            self._file.truncate(0)
            self._file.write(f"{job} pid {os.getpid()} on {socket.gethostname()}\n")
            self._file.flush()
        except OSError as error:
            raise self._unwritable(error) from error

    def release(self) -> None:
        with contextlib.suppress(OSError):  # The lock goes even if the storage has failed.
            self._file.close()

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(f"Cannot write in {self._run_dir} ({error.strerror}); choose another dump_folder.")


def is_superseded(run_dir: Path, job: str) -> bool:
    try:
        words = (run_dir / _FILE).read_text().split()
    except OSError:
        return False
    return bool(words) and words[0] != job
