"""The template: a process that has imported what a rank needs, and from which a machine's ranks are forked.

It holds none of the user's code, no GPU runtime and no Monarch, whose import starts threads. A rank
that finds no template imports for itself.
"""

import contextlib
import functools
import gc
import os
import pkgutil
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from torchtitan_monarch import net, rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host import forking, keeper, proxy
from torchtitan_monarch.launcher.host.pid_folder import make_private_folder

_NAME = "titan-template"


class Template:
    """Its owner's handle. The process ends when its owner does, and the ranks that it forked go on."""

    _forked: "Template | None" = None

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
                    keeper.run_and_exit(_NAME, lambda: _serve(listener, theirs))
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
        if forking.find_obstacle() is None:
            with contextlib.suppress(OSError):
                cls._forked = cls(is_forked=True)

    @classmethod
    def discard_unused(cls) -> None:
        if cls._forked is not None:
            cls._forked.close()
            cls._forked = None

    @classmethod
    def start(cls, preloader: str) -> "Template | None":
        """`preloader` is a workload's. None if this machine cannot have one."""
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
        """For the Monarch workers whose ranks it is to fork."""
        return {proxy.TEMPLATE: str(self._folder / "template")}

    def close(self) -> None:
        """Ends its ranks too."""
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
        # With no GPU found and none ruled out, torch has the last word.
        num_gpus = rocm.count_devices() or (0 if rocm.requested_platform(os.environ) else None)
    with forking.assuming_gpus(num_gpus):
        preload()


def _serve(listener: socket.socket, lifeline: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is a notice to the ranks.
    try:
        if not (preloader := lifeline.recv(1024).decode()):
            return
        gc.disable()
        os.environ.setdefault("RUST_LOG", "WARN")  # TorchFT reads it as it is imported.
        try:
            import_for_ranks(pkgutil.resolve_name(preloader))
        except Exception as error:  # A rank will meet it too, and report it in full.
            return _explain_absence(repr(error))
        if (obstacle := forking.find_obstacle()) is not None:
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
                    keeper.run_and_exit("titan-keeper", functools.partial(keeper.keep, connection))
    finally:
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)


if __name__ == "__main__":
    keeper.run_and_exit(_NAME, lambda: _serve(*(socket.socket(fileno=int(word)) for word in sys.argv[1:])))
