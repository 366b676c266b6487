"""`RUN_DIR/local_hosts.json`, from which a later command finds the processes that a killed controller left.

People copy run folders, and this file with them. So it also says whose the processes are, and they count as
left behind only in that very folder, once their controller is dead.
"""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host.pid_folder import FOLDER_PREFIX, PidFolder
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.store import run_folder

_FILE = "local_hosts.json"


class _Owner(Struct, frozen=True):
    machine: str
    """A pid means something only on one boot of one machine, in one namespace."""

    run: str | None
    folder: tuple[int, int]
    """The run folder's device and inode, which a move keeps and a copy does not."""


class _Record(Struct, frozen=True):
    owner: _Owner
    controller: ProcessId
    sockets: str


def write(run_dir: Path, sockets: str) -> None:
    with contextlib.suppress(OSError):
        record = _Record(_owner(run_dir), processes.identify(os.getpid()), sockets)
        (run_dir / _FILE).write_bytes(msgspec.json.encode(record))


def sockets_left_behind(run_dir: Path) -> str | None:
    """The private folder of this run's last controller, if that ran on this machine and is dead."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((run_dir / _FILE).read_bytes(), type=_Record)
        if record.owner == _owner(run_dir) and not processes.is_alive(record.controller):
            return record.sockets
    return None


def has_orphans(run_dir: Path) -> bool:
    """Whether ranks have outlived their controller. They save the newest commit, and end."""
    sockets = sockets_left_behind(run_dir)
    return sockets is not None and any(folder.alive() for folder in pid_folders(sockets))


def pid_folders(sockets: str) -> list[PidFolder]:
    is_ours = Path(sockets).name.startswith(FOLDER_PREFIX)
    return [PidFolder(folder) for folder in Path(sockets).glob("*.pids")] if is_ours else []


def _owner(run_dir: Path) -> _Owner:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    identity, stat = run_folder.identify(run_dir), run_dir.stat()
    run = identity.id if identity else None
    return _Owner(boot + os.readlink("/proc/self/ns/pid"), run, (stat.st_dev, stat.st_ino))
