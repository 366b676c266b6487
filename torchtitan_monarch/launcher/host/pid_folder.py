"""Which processes are a host's ranks. Forked ones do not descend from its Monarch worker."""

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from torchtitan_monarch.launcher import monarch_settings, processes
from torchtitan_monarch.launcher.messages import ProcessId

Role = Literal["rank", "keeper"]

FOLDER_PREFIX = "ttm-"
_VARIABLE = "TORCHTITAN_MONARCH_PIDS"
_POLL_SECONDS = 0.05


def make_private_folder() -> Path:
    """A new folder that only this user can enter, with a path short enough for sockets."""
    parent = tempfile.gettempdir()
    is_short = monarch_settings.fits_sockets(parent)
    return Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent if is_short else "/tmp"))


class PidFolder:
    """A folder with an empty file for each process, so that it outlasts whoever made it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "PidFolder":
        return cls(Path(environment[_VARIABLE]))

    @property
    def environment(self) -> dict[str, str]:
        """For the host's Monarch worker."""
        return {_VARIABLE: str(self.folder)}

    def add(self, role: Role) -> None:
        """Enter the calling process."""
        process = processes.identify(os.getpid())
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.alive(role)
        (self.folder / f"{role}_{process.pid}_{process.started}").touch()

    def alive(self, role: Role = "rank") -> list[ProcessId]:
        """Also drops the entries of the dead."""
        found = []
        with contextlib.suppress(FileNotFoundError):
            for entry in self.folder.glob(f"{role}_*"):
                _, pid, started = entry.name.split("_")
                if processes.is_alive(process := ProcessId(int(pid), float(started))):
                    found.append(process)
                else:
                    entry.unlink(missing_ok=True)
        return found

    def wait_for_ranks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def kill(self) -> list[ProcessId]:
        """Returns those to wait for."""
        members = [*self.alive("rank"), *self.alive("keeper")]
        return [victim for member in members for victim in processes.kill_tree(member)]
