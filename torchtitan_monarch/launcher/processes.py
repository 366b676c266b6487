"""Identifies, watches and ends the job's own processes, by id."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_EXIT_TIMEOUT_SECONDS = 30.0
UNKNOWN_END = "its process vanished, as after a SIGKILL"


@dataclass(frozen=True)
class ProcessId:
    """Identifies a process. The start time tells the process from a later process with the same pid."""

    pid: int
    started: float


def identify(pid: int) -> ProcessId:
    # Counted from boot, because the wall clock can be stepped.
    return ProcessId(pid, psutil.Process(pid).create_time() - psutil.boot_time())


def is_alive(process: ProcessId) -> bool:
    try:
        is_same = abs(identify(process.pid).started - process.started) < 1.5
        found = psutil.Process(process.pid)
        # The main thread is a zombie while the others are still letting go of the GPU.
        return is_same and (found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def describe_signal(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"killed by {names.get(number, f'signal {number}')}"


def how_ended(process: ProcessId) -> str | None:
    """Say how a process has ended, or return None while its main thread runs.

    The main thread ends seconds before a GPU process has wholly exited.
    """
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return UNKNOWN_END
    except OSError:  # The caller has no free descriptor, say. Its next look will tell.
        return None
    if fields[0] not in "ZX":
        return None
    status = int(fields[-1])
    return describe_signal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else UNKNOWN_END


def kill_tree(process: ProcessId) -> list[ProcessId]:
    """SIGKILL a process and what it started, such as dataloader workers. Returns those to wait for."""
    victims = []
    with contextlib.suppress(psutil.NoSuchProcess):
        if is_alive(process):
            victims.append(process)
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    victims.append(identify(child.pid))
    for victim in sorted(victims, key=lambda victim: victim.pid == os.getpid()):
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim.pid, signal.SIGKILL)
    if not psutil.pid_exists(process.pid):
        # It led a process group, which keeps its number for as long as any orphan is left in it.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    return victims


def wait_for_exit(processes: list[ProcessId], seconds: float = _EXIT_TIMEOUT_SECONDS) -> bool:
    """Wait until all the processes have ended. Returns False if the time runs out first."""
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
