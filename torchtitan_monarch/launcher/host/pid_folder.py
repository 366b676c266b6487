"""Records which processes belong to a host. Forked ranks do not descend from the host's Monarch worker."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from torchtitan_monarch import background
from torchtitan_monarch.launcher import monarch_settings, processes
from torchtitan_monarch.launcher.host import frozen_ranks
from torchtitan_monarch.launcher.processes import ProcessId

Role = Literal["rank", "keeper", "relay", "worker"]

FOLDER_PREFIX = "ttm-"
_VARIABLE = "TORCHTITAN_MONARCH_PIDS"
_POLL_SECONDS = 0.05
_FROZEN_POLL_SECONDS = 1.0
RELAY_SECONDS = 2.0
"""At a job's end, how long a relay may take to write a log's last lines."""


def make_private_folder() -> Path:
    """Make a folder that only this user can enter, with a path short enough for sockets."""
    parent = tempfile.gettempdir()
    is_short = monarch_settings.fits_sockets(parent)
    return Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent if is_short else "/tmp"))


class PidFolder:
    """Keeps a file for each of a host's processes, so that the list outlasts whoever made it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "PidFolder":
        """Return the folder that the environment names."""
        return cls(Path(environment[_VARIABLE]))

    @classmethod
    def find(cls, environment: Mapping[str, str]) -> "PidFolder | None":
        """Return the folder that the environment names, or None outside a host's processes."""
        return cls.of(environment) if _VARIABLE in environment else None

    @property
    def environment(self) -> dict[str, str]:
        """The variables that name this folder to the host's Monarch worker and its processes."""
        return {_VARIABLE: str(self.folder)}

    def add(self, role: Role, pid: int | None = None) -> Path:
        """Record that process, or the calling process. Returns the process's file."""
        process = processes.identify(pid or os.getpid())
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.alive(role)  # Or the files of the dead would pile up.
        path = self._file_of(role, process)
        path.touch()
        return path

    def _file_of(self, role: Role, process: ProcessId) -> Path:
        return self.folder / f"{role}_{process.pid}_{process.started}"

    def alive(self, role: Role = "rank") -> list[ProcessId]:
        """Return the live processes with that role, and remove the files of the dead."""
        found = []
        with contextlib.suppress(FileNotFoundError):
            for entry in self.folder.glob(f"{role}_*"):
                _, pid, started = entry.name.split("_")
                process = ProcessId(int(pid), float(started))
                if processes.is_alive(process):
                    found.append(process)
                else:
                    entry.unlink(missing_ok=True)
        return found

    def wait_for_ranks(self, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Let the ranks of a dead controller save and end. A frozen rank is ended once that loses nothing."""
        deadline = time.monotonic() + seconds
        is_over = threading.Event()

        def keep_ending_frozen() -> None:
            while not is_over.is_set():
                for rank in self.alive():
                    frozen_ranks.end_if_saved(rank, self._file_of("rank", rank))
                is_over.wait(_FROZEN_POLL_SECONDS)

        # This needs a thread because it reads the run folder, which can hang.
        background.keep_running("frozen ranks", keep_ending_frozen)
        try:
            while self.alive() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                meanwhile()
        finally:
            is_over.set()

    def kill(self) -> list[ProcessId]:
        """Kill the host's ranks and relays. Returns the processes to wait for."""
        return kill_all([self])


def kill_all(folders: Sequence[PidFolder]) -> list[ProcessId]:
    """Kill the ranks, and then the relays of their logs. Returns the processes to wait for."""
    members = [member for folder in folders for member in (*folder.alive("rank"), *folder.alive("keeper"))]
    victims = [victim for member in members for victim in processes.kill_tree(member)]
    relays = [relay for folder in folders for relay in folder.alive("relay")]
    if not processes.wait_for_exit(relays, RELAY_SECONDS):
        for relay in relays:
            processes.kill_tree(relay)
        # A relay that is inside a write to frozen storage exits only when that thaws.
        processes.wait_for_exit(relays, RELAY_SECONDS / 4)
    return victims
