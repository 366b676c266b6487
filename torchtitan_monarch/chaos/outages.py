"""These faults pass after a time. Each strikes the calling process, and none needs root."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from torchtitan_monarch import background

_SO_ATTACH_FILTER = 26
_SO_DETACH_FILTER = 27
# A classic BPF program of one instruction: keep 0 bytes of the packet.
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
_RESCAN_SECONDS = 0.02
_FILE_CALLS = ("open", "os.mkdir", "os.rename", "os.remove", "os.listdir", "os.scandir")


def pause(seconds: float, pid: int | None = None) -> None:
    """Stop a process, and have a timer process continue it.

    The timer is a child of the caller, so killing the caller's tree ends the timer too.
    """
    pid = pid or os.getpid()
    timer = subprocess.Popen(["sh", "-c", 'sleep "$0"; kill -CONT "$1"', f"{seconds:f}", str(pid)])
    background.start("pause", timer.wait)
    os.kill(pid, signal.SIGSTOP)


def hold_the_gil(seconds: float) -> None:
    """Stop every Python thread. A SIGSTOP would also hand the terminal back to the shell."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        ctypes.PyDLL(None).usleep(int(min(left, 1000) * 1e6))


def partition(seconds: float) -> None:
    """Have the kernel drop every packet that comes to any of this process's TCP sockets, old or new."""
    deadline = time.monotonic() + seconds
    program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))

    def keep_cutting() -> None:
        while time.monotonic() < deadline:
            _set_on_tcp_sockets(_SO_ATTACH_FILTER, program)
            time.sleep(_RESCAN_SECONDS)
        _set_on_tcp_sockets(_SO_DETACH_FILTER, struct.pack("i", 0))

    _set_on_tcp_sockets(_SO_ATTACH_FILTER, program)
    background.keep_running("partition", keep_cutting)


def fill_disk(seconds: float) -> None:
    """Make every write to a file fail."""
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, hard))

    def free_disk() -> None:
        time.sleep(seconds)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))

    background.start("full disk", free_disk)


def stall_storage(seconds: float, folder: Path) -> None:
    """Hold up each thread that opens, lists, makes, renames or removes anything under `folder`."""
    deadline = time.monotonic() + seconds
    prefix = str(folder.absolute())

    def wait(call: str, arguments: tuple[object, ...]) -> None:
        if call not in _FILE_CALLS:
            return
        seconds_left = deadline - time.monotonic()
        if seconds_left > 0 and os.path.abspath(str(arguments[0])).startswith(prefix):
            time.sleep(seconds_left)

    sys.addaudithook(wait)


def _set_on_tcp_sockets(option: int, value: bytes) -> None:
    for sock in _tcp_sockets():
        with contextlib.suppress(OSError):  # It may have closed, or have no filter to remove.
            sock.setsockopt(socket.SOL_SOCKET, option, value)


def _tcp_sockets() -> Iterator[socket.socket]:
    for path in Path("/proc/self/fd").iterdir():
        try:
            sock = socket.socket(fileno=int(path.name))
        except OSError:
            continue
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            yield sock
        sock.detach()
