"""Captures a rank's Python stacks, as the rank crashes or when its agent asks. Writing them needs no GIL."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.processes import ProcessId

_THIS_THREAD = signal.SIGUSR2
_ALL_THREADS = signal.SIGRTMAX - 1
_DUMP_SECONDS = 0.2
_MAX_CHARACTERS = 20_000


def _path(pid: int) -> Path:
    return Path(tempfile.gettempdir(), f"torchtitan-monarch-{os.getuid()}-{pid}.stack")


class StackWriter:
    """Has the rank's process dump its stacks to a file, whose first line is the id of the training thread."""

    def __init__(self) -> None:
        path = _path(os.getpid())
        path.unlink(missing_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        faulthandler.register(_THIS_THREAD, self._file, all_threads=False)
        faulthandler.register(_ALL_THREADS, self._file)
        self.catch_crashes()

    def catch_crashes(self) -> None:
        """Send the stacks of a crash to the file. Repeat this if other code enables `faulthandler`."""
        faulthandler.enable(self._file)

    def name_training_thread(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._file, b"%d\n" % threading.get_native_id())


class StackReader:
    """Reads a rank's stacks in the agent on the same host.

    The reader unlinks the file once both have it open, so that nothing is left behind.
    """

    def __init__(self, process: ProcessId) -> None:
        self.process = process
        try:
            self._file = _path(process.pid).open("rb")
        except OSError:
            self._file = Path(os.devnull).open("rb")  # noqa: SIM115
        _path(process.pid).unlink(missing_ok=True)

    def read(self) -> tuple[int, str]:
        """Return the id of the training thread, and what has been dumped."""
        self._file.seek(0)
        text = self._file.read().decode(errors="replace")
        first, _, rest = text.partition("\n")
        return (int(first), rest) if first.isdigit() else (self.process.pid, text)

    def take(self) -> str:
        """Return the cause of a crash, the thread that crashed or trains, and the rest."""
        with self._file:
            threads = self.read()[1].strip().split("\n\n")
        threads.sort(key=lambda text: not text.startswith(("Fatal", "Stack", "Current thread")))
        return "\n\n".join(threads)[:_MAX_CHARACTERS]


def request(readers: list[StackReader]) -> None:
    """Have live ranks dump their stacks, frozen ones too."""
    live = [reader for reader in readers if processes.is_alive(reader.process)]
    for reader in live:
        # Sent to the training thread itself, so that it cannot move on while its stack is written.
        ctypes.CDLL(None).tgkill(reader.process.pid, reader.read()[0], _THIS_THREAD)
        with contextlib.suppress(ProcessLookupError):
            os.kill(reader.process.pid, signal.SIGCONT)
    time.sleep(_DUMP_SECONDS)
    # This comes second, because reading the stacks of running threads can crash the process. It also
    # shows a training thread that is stuck in a driver, and so takes no signal.
    for reader in live:
        with contextlib.suppress(ProcessLookupError):
            os.kill(reader.process.pid, _ALL_THREADS)
    time.sleep(_DUMP_SECONDS)
