"""Defines the controller's handles on spawners, the processes in which Monarch spawns its meshes.

Monarch 0.7 keeps about 0.4 MB for each mesh until the process that spawned it ends. So a spawner takes a
fixed number of meshes, and ends when the last of them has. Replicas outlive a spawner that is killed.
"""

import contextlib
import itertools
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection

from torchtitan_monarch import background
from torchtitan_monarch.launcher import monarch_access, processes
from torchtitan_monarch.launcher.host.pid_folder import make_private_folder
from torchtitan_monarch.launcher.job import Job

MODULE = "torchtitan_monarch.launcher.controller.spawner_main"
MESHES_PER_SPAWNER = 32
"""A spawner takes this many meshes for each of a replica's hosts, beyond each host's first two."""

_FINISH_SECONDS = 600.0


class Spawner:
    """Starts a spawner's process, and calls the methods of its `MeshServer` by name.

    Any thread may call the methods. Two threads of this class write the requests and read the answers.
    """

    def __init__(
        self, host: str, authority_key: bytes | None, on_mesh_failure: Callable[[str, str], None]
    ) -> None:
        self._folder = make_private_folder()
        transport = ""
        certificates = {}
        if authority_key is not None:
            transport = f"tls://{host}:0"
            certificates = monarch_access.write_certificates(self._folder, authority_key, host)
        ours, theirs = socket.socketpair()
        with theirs:
            # A new session keeps Ctrl-C from the spawner, which exits when the controller's socket closes.
            self._process = subprocess.Popen(
                [sys.executable, "-m", MODULE, str(theirs.fileno()), str(self._folder), transport],
                env=os.environ | certificates,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._id = processes.identify(self._process.pid)
        self._connection = Connection(ours.detach())
        self._on_mesh_failure = on_mesh_failure
        self._requests: queue.SimpleQueue[tuple[int | None, str, tuple[object, ...]] | None] = (
            queue.SimpleQueue()
        )
        self._answers: dict[int, Future[object]] = {}
        self._numbers = itertools.count()
        self.has_ended = False
        self._writing = background.keep_running("spawner-writer", self._keep_writing)
        background.keep_running("spawner-reader", self._keep_reading)

    def ask(self, method: str, *arguments: object, seconds: float) -> object:
        """Call a method and return its result. Raises the method's error, or `TimeoutError`."""
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        try:
            if self.has_ended:
                raise self._ended()
            self._requests.put((number, method, arguments))
            return answer.result(seconds)
        except TimeoutError:
            raise TimeoutError(f"Monarch gave no answer in {seconds:g} s") from None
        finally:
            del self._answers[number]

    def tell(self, method: str, *arguments: object) -> None:
        """Call a method without waiting or raising. Such calls are carried out in order."""
        self._requests.put((None, method, arguments))

    def finish(self) -> None:
        """End the process once its workers have nothing left to tell it."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self.ask("finish", seconds=_FINISH_SECONDS)
        self.kill()

    def kill(self) -> None:
        processes.wait_for_exit(processes.kill_tree(self._id))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ended(self) -> RuntimeError:
        return RuntimeError(f"the process that runs Monarch ended with status {self._process.returncode}")

    def _keep_writing(self) -> None:
        while (request := self._requests.get()) is not None:
            with contextlib.suppress(ConnectionError):  # The reader finds that the spawner has ended.
                self._connection.send(request)

    def _keep_reading(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, value = self._connection.recv()
                if number is None:
                    self._on_mesh_failure(*value)
                else:
                    self._pass_answer(number, value)
        self._process.wait()
        self.has_ended = True
        for answer in list(self._answers.values()):
            if not answer.done():
                answer.set_exception(self._ended())
        self._requests.put(None)
        self._writing.join()
        self._connection.close()

    def _pass_answer(self, number: int, value: object) -> None:
        answer = self._answers.get(number)
        if answer is None:  # Its caller has timed out.
            return
        if isinstance(value, Exception):
            answer.set_exception(value)
        else:
            answer.set_result(value)


class SpawnerPool:
    """Holds the newest spawner, and each older spawner that still owns a mesh. Any thread may call it."""

    def __init__(
        self,
        host: str,
        authority_key: bytes | None,
        job: Job,
        on_mesh_failure: Callable[[str, str], None],
    ) -> None:
        """Workers reach a spawner at `host` over TLS, or with no `authority_key` through a Unix socket."""
        self._start = lambda: Spawner(host, authority_key, on_mesh_failure)
        self._limit = 2 * job.num_hosts + MESHES_PER_SPAWNER * job.monarch.hosts_per_replica
        self._lock = threading.Lock()
        self._is_closed = False
        self._owned: dict[Spawner, set[str]] = {}
        self._finishing: set[Spawner] = set()
        self._renew()

    def is_newest(self, spawner: Spawner) -> bool:
        return spawner is self._newest and not spawner.has_ended

    def take(self, name: str, spawner: Spawner | None = None) -> Spawner:
        """Assign a new mesh to `spawner`, or else to the newest spawner, and return that spawner."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the job has ended")
            if self._newest.has_ended:
                self._renew()
            spawner = spawner or self._newest
            self._owned[spawner].add(name)
            if spawner is self._newest:
                self._num_taken += 1
            if self._num_taken >= self._limit:
                self._renew()  # Early, so that no restart waits for the new spawner's imports.
            return spawner

    def stop(self, name: str, spawner: Spawner) -> None:
        """Stop a mesh without waiting. A second stop does no harm."""
        spawner.tell("stop", name)
        with self._lock:
            self._owned.get(spawner, set()).discard(name)
            self._finish_idle()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            spawners = [*self._owned, *self._finishing.copy()]
        for spawner in spawners:
            spawner.kill()

    def _renew(self) -> None:
        self._newest = self._start()
        self._num_taken = 0
        self._owned[self._newest] = set()
        self._finish_idle()

    def _finish_idle(self) -> None:
        idle = [each for each, names in self._owned.items() if not names and each is not self._newest]
        for spawner in idle:
            del self._owned[spawner]
            self._finishing.add(spawner)
            background.start("spawner-finisher", partial(self._finish, spawner))

    def _finish(self, spawner: Spawner) -> None:
        spawner.finish()
        self._finishing.discard(spawner)
