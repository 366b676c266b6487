"""Starts ranks quickly, by forking them from a template: a process that has imported what a rank needs.

Importing torch and TorchTitan takes seconds, so each machine does it once. A rank then starts in three steps:

1. Monarch launches `proxy.py`, which connects to the template's socket.
2. The template forks a keeper, which takes over the proxy's environment and streams.
3. The keeper forks the rank. Monarch has a rank killed when the rank's parent ends, so that parent cannot be
   the template, which all ranks share.

The template holds none of the user's code, no GPU runtime and no Monarch, whose import starts threads. A rank
that finds no template imports for itself. Importing this module does not import torch.
"""

import contextlib
import functools
import gc
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchtitan_monarch import background, net, rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host import proxy, rank_main
from torchtitan_monarch.launcher.host.pid_folder import PidFolder, make_private_folder
from torchtitan_monarch.launcher.patches import compile_keys
from torchtitan_monarch.launcher.patches.torch_gpus import assuming_gpus

_NAME = "titan-template"
_GPU_DRIVERS = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
# The host's agent reads how a rank ended from its zombie.
_ZOMBIE_SECONDS = 0.5


class Template:
    """Owns a template process. The process ends when its owner does, and the forked ranks go on."""

    _forked: "Template | None" = None
    """The template that `fork_ahead` has made, until `start` takes it."""

    def __init__(self, *, is_forked: bool) -> None:
        self._folder = make_private_folder()
        self._lifeline, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None
        # It listens from now on, so the first ranks wait for the imports and do not repeat them.
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._folder / "template"))
            listener.listen(socket.SOMAXCONN)
            if is_forked:
                sys.stdout.flush()
                if (pid := os.fork()) == 0:
                    self._lifeline.close()
                    os.setsid()
                    _run_and_exit(_NAME, lambda: _run_template(listener, theirs))
            else:
                files = (listener.fileno(), theirs.fileno())
                command = [sys.executable, "-m", __name__, *map(str, files)]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=files, start_new_session=True
                )
                pid = self._process.pid
        self._id = processes.identify(pid)

    @classmethod
    def fork_ahead(cls) -> None:
        """Keep a copy of this process for `start`, which saves a second import.

        Call it after `import_for_ranks`, and before any of the user's code has run.
        """
        if find_obstacle() is None:
            with contextlib.suppress(OSError):
                cls._forked = cls(is_forked=True)

    @classmethod
    def discard_unused(cls) -> None:
        """End the template that `fork_ahead` has made, unless `start` has taken it."""
        if cls._forked is not None:
            cls._forked.close()
            cls._forked = None

    @classmethod
    def start(cls, preloader: str) -> "Template | None":
        """Start a template that calls a workload's `preloader`, or return None if none can start here."""
        template, cls._forked = cls._forked, None
        try:
            template = template or cls(is_forked=False)
        except OSError as error:
            _explain_absence(str(error))
            return None
        with contextlib.suppress(OSError):
            template._lifeline.sendall(preloader.encode())
        return template

    @property
    def environment(self) -> dict[str, str]:
        """The variables for the Monarch workers whose ranks this template is to fork."""
        return {proxy.TEMPLATE: str(self._folder / "template")}

    def close(self) -> None:
        """End the template, and the ranks that it has forked."""
        processes.wait_for_exit(processes.kill_tree(self._id))
        self._lifeline.close()
        if self._process is not None:
            self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._id.pid, 0)
        shutil.rmtree(self._folder, ignore_errors=True)


def _explain_absence(why: str) -> None:
    print(f"note: each rank will import torch for itself, which is slower: {why}", file=sys.stderr)


def import_for_ranks(preload: Callable[[], None]) -> None:
    """Call `preload`, without starting a GPU runtime."""
    num_gpus: int | None = None
    with contextlib.suppress(ConfigError):  # The checks before a job report a wrong platform.
        num_found = rocm.count_devices()
        # If we find no GPU and the user has named no platform, torch counts for itself.
        if num_found or rocm.requested_platform(os.environ):
            num_gpus = num_found
    with assuming_gpus(num_gpus):
        preload()


def _run_template(listener: socket.socket, lifeline: socket.socket) -> None:
    """Import what the owner names on `lifeline`, then fork a keeper for each proxy until the owner ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SIGTERM is a preemption notice, meant for the ranks.
    try:
        if not (preloader := lifeline.recv(1024).decode()):
            return
        gc.disable()
        os.environ.setdefault("RUST_LOG", "WARN")  # TorchFT reads it as it is imported.
        try:
            import_for_ranks(pkgutil.resolve_name(preloader))
            if rocm.count_devices():
                import_for_ranks(compile_keys.compute_ahead)
        except Exception as error:  # A rank will meet it too, and report it in full.
            return _explain_absence(repr(error))
        if (obstacle := find_obstacle()) is not None:
            return _explain_absence(obstacle)
        gc.freeze()  # A collection in a rank would otherwise copy every page that holds an object.
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while lifeline not in select.select([listener, lifeline], [], [])[0]:
            if (connection := net.accept(listener)) is None:
                continue
            # If the fork fails, the proxy finds its connection closed, and its rank imports for itself.
            with connection, contextlib.suppress(OSError):
                if os.fork() == 0:
                    listener.close()
                    lifeline.close()
                    _run_and_exit("titan-keeper", functools.partial(_run_keeper, connection))
    finally:
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)


def find_obstacle() -> str | None:
    """Say why a fork of this process could not be a rank, or return None if it could."""
    import torch

    if torch.cuda.is_initialized():
        return "an import has used a GPU"
    for file in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := os.readlink(file)).startswith(_GPU_DRIVERS):
                return f"an import has opened {target}"
    if threading.active_count() > 1 or "monarch" in sys.modules:
        return "an import has started a thread"
    return None


def reseed() -> None:
    """Give a forked process random numbers of its own. Python's `random` does so by itself."""
    import numpy
    import torch

    numpy.random.seed()
    torch.default_generator.seed()


def _run_and_exit(name: str, work: Callable[[], None]) -> NoReturn:
    """Run `work` in a forked process and exit, so that the process never returns into its parent's code."""
    status = 1
    try:
        Path("/proc/self/comm").write_text(name)  # Its command line is still its parent's.
        work()
        status = 0
    except SystemExit as request:
        if request.code is None:
            status = 0
        elif isinstance(request.code, int):
            status = request.code
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _run_keeper(connection: socket.socket) -> None:
    """Fork a rank with the streams, folder and environment of the proxy at the other end.

    When the rank or the proxy ends, so does the other.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams: list[int] = []
    with contextlib.suppress(ConnectionError):
        connection.sendall(b".")
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    if not streams:  # The caller has given up, or only wanted to know that the imports are done.
        return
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
        reseed()
        rank_main.main()

    if (rank := os.fork()) == 0:
        _run_and_exit("titan-rank", be_rank)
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


if __name__ == "__main__":
    sockets = (socket.socket(fileno=int(word)) for word in sys.argv[1:])
    _run_and_exit(_NAME, lambda: _run_template(*sockets))
