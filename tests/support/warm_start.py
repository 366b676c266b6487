"""Starts a job's command by a fork of a server that has imported torch, which saves five seconds each time.

The result is a child of the caller like any other, with its own session, environment, signals and exit
status. Unlike processes that start cold, two of them hash strings alike.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import os
import runpy
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

MARK = "TORCHTITAN_MONARCH_TEST_JOB"
"""Tells one job's processes from another's. Its values are all of one length."""

# No import reads these, so a fork can be given other values than the server has.
_READ_LATE = {MARK, "PYTEST_CURRENT_TEST", "TORCHFT_LIGHTHOUSE"}
_READ_LATE |= {"RANK", "LOCAL_RANK", "WORLD_SIZE"}
_READ_LATE |= {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def _read_early(environment):
    return {name: value for name, value in environment.items() if name not in _READ_LATE}


class Server:
    """Its process starts at the first request."""

    def __init__(self, environment):
        self._environment = _read_early(environment)

    def suits(self, environment):
        return _read_early(environment) == self._environment

    def fork(self, command, environment, folder, output):
        """`command` is `python -m MODULE ...` or `python SCRIPT ...`. It appends to the file `output`."""
        late = {name: str(environment[name]) for name in _READ_LATE & environment.keys()}
        connection = self._connection
        connection.recv()  # It is ready.
        # The server's child forks again and ends, which makes the orphan a child of this process.
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            connection.send((command[1:], late, str(folder), str(output)))
            return _Adopted(command, connection.recv())
        finally:
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    @functools.cached_property
    def _connection(self):
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                env={**self._environment, MARK: "-" * 32},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(lambda: (process.kill(), process.wait()))
        return Connection(ours.detach())


class _Adopted(subprocess.Popen):
    def __init__(self, command, pid):
        self._adopted_pid = pid
        super().__init__(command)

    def _execute_child(self, *_):
        self.pid, self._child_created = self._adopted_pid, True


def _serve(connection):
    """Returns in each forked process, with its request."""
    while True:
        connection.send(None)
        try:
            request = connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        reader, writer = os.pipe()
        if (parent := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            _move_in(*request[1:])
            os.write(writer, str(os.getpid()).encode())
            os.close(reader), os.close(writer), connection.close()
            return request[0]
        os.close(writer)
        os.waitpid(parent, 0)
        connection.send(int(os.read(reader, 32)))
        os.close(reader)


def _move_in(environment, folder, output):
    os.setsid()
    os.chdir(folder)
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    # /proc/PID/environ shows the memory that the server started with, so the mark is overwritten there.
    _libc.getenv.restype = ctypes.c_void_p
    ctypes.memmove(_libc.getenv(MARK.encode()), environment[MARK].encode(), len(os.environ[MARK]))
    os.environ.update(environment)


def _run(words):
    from torchtitan_monarch.launcher.host import template

    template.reseed()
    if words[0] != "-m":
        sys.argv, sys.path[0] = words, os.path.dirname(words[0])
        return runpy.run_path(words[0], run_name="__main__")
    sys.argv, sys.path[0] = words[1:], os.getcwd()
    if words[1] == "torchtitan_monarch" and words[2] in ("train", "launch"):
        template.Template.fork_ahead()  # The command does so itself only if it is the first to import torch.
    runpy.run_module(words[1], run_name="__main__", alter_sys=True)


def _run_and_exit(words):
    """Ends as Python does, but without the second that it takes to free torch's modules."""
    try:
        _run(words)
        status = 0
    except SystemExit as request:
        status = request.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status) if isinstance(status, int) else sys.exit(status)


def main():
    gc.disable()
    from torchtitan_monarch.adapters.titan import workload
    from torchtitan_monarch.data import documents
    from torchtitan_monarch.launcher.host import template

    os.environ.setdefault("RUST_LOG", "WARN")  # As the template does, for TorchFT's import.
    template.import_for_ranks(workload.preload)
    importlib.import_module("torchtitan_monarch.launcher.controller.main")
    next(documents.read_python_library())  # It is kept, and every rank would spend half a second on it.
    assert (obstacle := template.find_obstacle()) is None, obstacle
    gc.freeze()
    gc.enable()
    _run_and_exit(_serve(Connection(int(sys.argv[1]))))


if __name__ == "__main__":
    main()
