"""The parent of one forked rank.

Monarch has a rank killed when its parent ends, so that parent cannot be the template, which all ranks share.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchtitan_monarch import background
from torchtitan_monarch.launcher.host import forking, proxy, rank_main
from torchtitan_monarch.launcher.host.pid_folder import PidFolder

# The host's agent reads how a rank ended from its zombie.
_ZOMBIE_SECONDS = 0.5


def run_and_exit(name: str, work: Callable[[], None]) -> NoReturn:
    """The whole life of a forked process, which must never return into its parent's code."""
    status = 1
    try:
        Path("/proc/self/comm").write_text(name)  # Its command line is still its parent's.
        work()
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def keep(connection: socket.socket) -> None:
    """Fork a rank in the likeness of the proxy at the other end. When either ends, so does the other."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.sendall(b".")
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    PidFolder.of(os.environ).add("keeper")
    keeper = os.getpid()

    def be_rank() -> None:
        connection.close()
        os.setpgid(0, 0)
        proxy.die_with_parent(keeper)
        signal.signal(signal.SIGTERM, signal.SIG_IGN if request["ignores_sigterm"] else signal.SIG_DFL)
        del sys.argv[1:]
        forking.reseed()
        rank_main.main()

    if (rank := os.fork()) == 0:
        run_and_exit("titan-rank", be_rank)
    os.setpgid(rank, rank)

    def kill_when_proxy_ends() -> None:
        with contextlib.suppress(OSError):
            connection.sendall(b".")
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGKILL)

    background.start_vital("proxy watch", kill_when_proxy_ends)
    os.waitid(os.P_PID, rank, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(rank, signal.SIGKILL)  # What it started, such as dataloader workers.
    time.sleep(_ZOMBIE_SECONDS)
    status = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(bytes([status if status >= 0 else 128 - status]))
