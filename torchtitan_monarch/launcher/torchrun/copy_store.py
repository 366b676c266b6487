"""Under torchrun, a node's copy store is a small process of its own, which lives as long as the agent.

The first rank starts it, and the ranks that the agent starts later find it. Its socket has an abstract name,
so nothing is left on disk, and the rank that binds that name is the one that starts the process.
"""

import contextlib
import errno
import os
import secrets
import signal
import socket
import subprocess
import sys
import time

import psutil

from torchtitan_monarch import background
from torchtitan_monarch.access.handshake import sign
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.memory import client
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.memory.server import CopyStoreServer
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreTerms, TransferTerms
from torchtitan_monarch.launcher import processes

_SET_BY_AGENT = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RESTART_COUNT")
_POLL_SECONDS = 0.05
# The roster finds a dead replica, asks the stores what they hold, and tells them whether that is needed.
_ROSTER_SECONDS = 3.0


def find_agent() -> int | None:
    """Return the pid of the agent that has started this rank, maybe through a shell script."""
    if _SET_BY_AGENT[0] not in os.environ:
        return None
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            theirs = ancestor.environ()
            if any(theirs.get(name) != os.environ.get(name) for name in _SET_BY_AGENT):
                return ancestor.pid
    return None


class AgentsStore:
    """This is a rank's way to the store of its agent."""

    def __init__(self, agent: int, job: str, secret: str) -> None:
        """Start the store, unless it runs. A failure shows later, as the client's `problem`."""
        self._job = job
        self._secret = secret
        # Two containers may share a network, and have agents with the same pid.
        namespace = os.readlink("/proc/self/ns/pid")
        name = sign(secret, "copy store", namespace, str(agent)).hex()[:16]
        self._path = f"\0torchtitan-monarch-copies-{name}"
        self._process: subprocess.Popen[bytes] | None = None
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._path)
                listener.listen(socket.SOMAXCONN)
                # The agent kills each rank's session, so the store has its own.
                self._process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(listener.fileno()), str(agent)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    print(f"warning: this node's copy store cannot start: {error}", file=sys.stderr)

    def attach(self, roster: str, roster_secret: str, settings: FaultToleranceConfig) -> CopyStoreClient:
        """Call this once every rank has made its `AgentsStore`, since any of them may listen."""
        transfers = TransferTerms.of(self._secret, settings)
        terms = StoreTerms(
            job=self._job,
            name=f"store-{secrets.token_hex(6)}",
            host=socket.gethostname(),
            roster=roster,
            roster_secret=roster_secret,
            transfers=transfers,
            interface=settings.interface,
        )
        client.introduce(self._path, terms)
        num_local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        place = RankPlace(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), num_local, num_local)
        return CopyStoreClient(self._path, place, transfers)


def _serve(listener: socket.socket, agent: int) -> None:
    """Be the store until the agent or the job has ended, and so have the ranks. Save what would be lost."""
    for notice in (signal.SIGTERM, signal.SIGUSR1):  # A scheduler may send these to every process.
        signal.signal(notice, signal.SIG_IGN)
    with open("/proc/self/comm", "w") as comm:
        comm.write("titan-copies")

    def end() -> None:
        try:
            if server.store is not None:
                server.store.save_before_leaving(_ROSTER_SECONDS)
        except Exception as error:
            print(f"warning: this node's memory copy could not be saved: {error!r}", file=sys.stderr)
        sys.stderr.flush()
        os._exit(0)

    server = CopyStoreServer(listener, on_unwanted=end)
    background.on_warning = server.warn
    while processes.how_ended(processes.ProcessId(agent, 0.0)) is None and not server.has_job_ended:
        time.sleep(_POLL_SECONDS)
    while server.has_ranks:  # They may train on without their agent, or take seconds to die with it.
        time.sleep(_POLL_SECONDS)
    end()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
