"""`RUN_DIR/local_hosts.json` lets a later command find the processes that a killed controller left.

People copy run folders, and this file with them. So it also says whose the processes are, and they count as
left behind only in that very folder, once their controller is dead.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host.pid_folder import FOLDER_PREFIX, PidFolder
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.schemas import StoredLocalHosts, StoredOwner, StoredProcess

_FILE = "local_hosts.json"


def write(run_dir: Path, sockets: str) -> None:
    """Record that this process is the run's controller, and keeps its hosts in the folder `sockets`."""
    with contextlib.suppress(OSError):
        process = processes.identify(os.getpid())
        controller = StoredProcess(pid=process.pid, started=process.started)
        record = StoredLocalHosts(owner=_owner(run_dir), controller=controller, sockets=sockets)
        (run_dir / _FILE).write_bytes(msgspec.json.encode(record))


def sockets_left_behind(run_dir: Path) -> str | None:
    """Return the private folder of this run's last controller, if that ran on this machine and is dead."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((run_dir / _FILE).read_bytes(), type=StoredLocalHosts)
        controller = ProcessId(record.controller.pid, record.controller.started)
        if record.owner == _owner(run_dir) and not processes.is_alive(controller):
            return record.sockets
    return None


def has_orphans(run_dir: Path) -> bool:
    """Return whether ranks or hosts have outlived their controller. They save the newest commit, and end."""
    sockets = sockets_left_behind(run_dir)
    folders = [] if sockets is None else pid_folders(sockets)
    return any(folder.alive("rank") or folder.alive("worker") for folder in folders)


def pid_folders(sockets: str) -> list[PidFolder]:
    is_ours = Path(sockets).name.startswith(FOLDER_PREFIX)
    return [PidFolder(folder) for folder in Path(sockets).glob("*.pids")] if is_ours else []


def _owner(run_dir: Path) -> StoredOwner:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    identity = run_folder.identify(run_dir)
    stat = run_dir.stat()
    run = identity.id if identity else None
    machine = boot + os.readlink("/proc/self/ns/pid")
    return StoredOwner(machine=machine, run=run, folder=(stat.st_dev, stat.st_ino))
