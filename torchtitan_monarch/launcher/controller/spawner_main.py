"""A spawner is the process that acts as Monarch's client, and owns meshes on the controller's behalf.

`spawners.py` has the controller's end, and says why Monarch runs in a process of its own.
"""

import contextlib
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import monarch.actor

from torchtitan_monarch import background
from torchtitan_monarch.background import in_background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.roster.link.wire import Hello
from torchtitan_monarch.launcher import monarch_access
from torchtitan_monarch.launcher.host import rank_main
from torchtitan_monarch.launcher.host.agent import AgentActor
from torchtitan_monarch.launcher.host.lighthouse_actor import LighthouseActor
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.patches import monarch_internals, monarch_sockets
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.rank.actor import RankActor
from torchtitan_monarch.launcher.schedulers.base import Placement

_STOP_TIMEOUT_SECONDS = 10.0
# Monarch acknowledges messages twice a second. A worker that gets no acknowledgement ends itself in time.
_ACKNOWLEDGE_SECONDS = 2.0


@dataclass
class _Mesh:
    hosts: "monarch.actor.HostMesh"
    procs: "monarch.actor.ProcMesh"
    actors: "monarch.actor.Actor"


class MeshServer:
    """Carries out the controller's calls on meshes, by name. The controller keeps the timeouts.

    Each call that wants an answer runs on a thread of its own, and the other calls run in order on the main
    thread.
    """

    def __init__(self) -> None:
        self._meshes: dict[str, _Mesh] = {}
        # One thread stops them all, because each thread whose stop times out on a lost host leaks a pipe.
        self._stopping: queue.Queue[_Mesh] = queue.Queue()
        background.keep_running("mesh-stopper", self._keep_stopping)

    def spawn_agent(self, name: str, worker: str, hello: Hello, secret: str, controller: str) -> None:
        """Attach to a host's Monarch worker, and spawn an agent there."""
        # Monarch takes no other `ca`. With a tls:// address it checks the certificates all the same.
        hosts = monarch.actor.attach_to_workers(name=name, ca="trust_all_connections", workers=[worker])
        procs = hosts.spawn_procs(name=name)
        self._meshes[name] = _Mesh(hosts, procs, procs.spawn(name, AgentActor, hello, secret, controller))
        self._meshes[name].actors.initialized.get()

    def spawn_ranks(
        self,
        name: str,
        agent: str,
        job: Job,
        rules: Rules,
        replica: str,
        first_rank: int,
        placement: Placement,
        controller: str,
    ) -> None:
        """Spawn one host's ranks of a replica, beside the agent of the mesh `agent`."""
        hosts = self._meshes[agent].hosts
        procs = hosts.spawn_procs(
            {"ranks": job.monarch.procs_per_host},
            name=name,
            bootstrap_command=monarch_internals.bootstrap_command(rank_main.SHELL_LINE),
        )
        actors = procs.spawn(name, RankActor, job, rules, replica, first_rank, placement, controller)
        self._meshes[name] = _Mesh(hosts, procs, actors)

    def spawn_lighthouse(self, name: str, log: Path, hold: str, host: str) -> tuple[ProcessId, str]:
        hosts = monarch.actor.this_host()
        procs = hosts.spawn_procs(name=name)
        actor = procs.spawn(name, LighthouseActor, log, hold)
        self._meshes[name] = _Mesh(hosts, procs, actor)
        return actor.serve.call_one(host).get()

    def call(self, name: str, endpoint: str, *arguments: object) -> list[object]:
        """Call an endpoint on every actor of a mesh, and return the results in the order of the ranks."""
        return list(getattr(self._meshes[name].actors, endpoint).call(*arguments).get().values())

    def broadcast(self, name: str, endpoint: str, *arguments: object) -> None:
        getattr(self._meshes[name].actors, endpoint).broadcast(*arguments)

    def stop(self, name: str) -> None:
        if (mesh := self._meshes.pop(name, None)) is not None:
            self._stopping.put(mesh)

    def finish(self) -> None:
        """Wait until no worker has anything left to tell this process."""
        self._stopping.join()
        time.sleep(_ACKNOWLEDGE_SECONDS)

    def _keep_stopping(self) -> None:
        while True:
            mesh = self._stopping.get()
            with contextlib.suppress(Exception):
                mesh.procs.stop().get(timeout=_STOP_TIMEOUT_SECONDS)
            try:
                monarch_internals.forget_proc_mesh(mesh.hosts, mesh.procs)
            finally:
                self._stopping.task_done()


def _portable(error: BaseException) -> Exception:
    """Return an error that the controller can unpickle without importing Monarch."""
    cause = getattr(error, "exception", error)  # Monarch wraps what an endpoint raised.
    return ConfigError(str(cause)) if isinstance(cause, ConfigError) else RuntimeError(str(error))


def _serve(connection: Connection, folder: Path, transport: str) -> None:
    lock = threading.Lock()

    def send(number: int | None, value: object) -> None:
        with lock, contextlib.suppress(OSError):
            connection.send((number, value))

    def answer(number: int, done: Future[object]) -> None:
        error = done.exception()
        send(number, done.result() if error is None else _portable(error))

    monarch_access.keep_sockets_in(folder)
    monarch_sockets.admit_only_this_user()
    if transport:
        monarch.actor.enable_transport(transport)
    monarch_internals.report_mesh_failures(lambda mesh_name, report: send(None, (mesh_name, report)))
    with monarch_internals.quiet_start():
        monarch.actor.context()
    meshes = MeshServer()
    with contextlib.suppress(EOFError, OSError):
        while True:
            number, method, arguments = connection.recv()
            work: Callable[[], object] = partial(getattr(meshes, method), *arguments)
            if number is not None:
                in_background(method, work).add_done_callback(partial(answer, number))
                continue
            with contextlib.suppress(Exception):  # A mesh that has just died raises. Its agent reports it.
                work()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Monarch's clean-up would end the ranks, which save and end by themselves.


if __name__ == "__main__":
    # A scheduler may send these to every process of the job. They are notices to the controller.
    for notice in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(notice, signal.SIG_IGN)
    _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
