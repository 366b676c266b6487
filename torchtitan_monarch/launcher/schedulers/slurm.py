"""A SLURM job for each replica. Its nodes call the controller, and it ends with their leases."""

import contextlib
import functools
import queue
import shlex
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

from torchtitan_monarch import net
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import slurm_commands as commands
from torchtitan_monarch.launcher.schedulers.cluster import HOST_MODULE, ClusterScheduler, SharedPoll
from torchtitan_monarch.launcher.schedulers.lease import CONNECT_SECONDS, PURPOSE, Lease, LeaseConnection
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_POLL_SECONDS = 5.0
_RESUBMIT_SECONDS = 30.0
_DRAIN_SECONDS = 15.0


class SlurmScheduler(ClusterScheduler):
    def __init__(self, job: Job, report: events.EventSink) -> None:
        super().__init__(job, report)
        self._queue = SharedPoll(functools.partial(commands.queue, job), _POLL_SECONDS)
        self._submitting = threading.Lock()
        self._address = "CONTROLLER:PORT"
        self._nodes: dict[str, str] = {}
        self._job_ids: dict[str, str] = {}
        self._calls: dict[str, queue.SimpleQueue[tuple[str, LeaseConnection]]] = {}

    def describe(self) -> str:
        return (
            f"{self._job.num_allocations} job(s), one for each replica and standby:\n"
            f"{shlex.join(commands.sbatch_words(self._job))} <<'SCRIPT'\n{self._script('hosts0')}SCRIPT"
        )

    def _known_hosts(self) -> set[str]:
        return set(self._nodes)

    def _wants_gpus(self) -> bool:
        return self._job.monarch.slurm.gpus_per_node != 0

    def _prepare(self) -> str:
        job = self._job
        if shutil.which("sbatch") is None:
            raise ConfigError(
                'monarch.scheduler is "slurm", but sbatch is not on PATH; run this on a login node.'
            )
        try:
            commands.check_version(commands.run("sbatch", "--version"))
            # Before the trial submission, which a killed controller's jobs could put over a quota.
            commands.run("scancel", *commands.own_jobs(job))
            # --test-only would also refuse a job that only has to wait for drained nodes.
            commands.run(*commands.sbatch_words(job), "--begin=now+120", script="#!/bin/sh\n")
            commands.run("scancel", *commands.own_jobs(job))
            self._nodes = commands.nodes(job)
        except OSError as error:
            raise ConfigError(
                f"SLURM refuses a replica's job: {error}. Check [monarch.slurm]; --dry-run prints the job."
            ) from None
        host = job.monarch.slurm.controller_address or self._own_address(list(self._nodes.values()))
        try:
            listener = net.listen(host)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {host} ({error.strerror}); set monarch.slurm.controller_address to an "
                "address of this host."
            ) from None
        admit = on_own_thread("port for nodes", self._answer_call)
        self._gate = Gate(
            "port for nodes", listener, purpose=PURPOSE, secret=lambda: self.secret, admit=admit
        )
        self._address = self._gate.address
        return net.split_address(self._address)[0]

    def _find_hosts(self, name: str, leases: list[Lease]) -> None:
        calls = self._calls[self._ticket(name)] = queue.SimpleQueue()
        job_id = self._submit(name)
        wires: dict[str, LeaseConnection] = {}
        running_since = None
        with contextlib.ExitStack() as on_error:
            while len(wires) < self._job.monarch.hosts_per_replica:
                self._pause(0)
                try:
                    host, wire = calls.get(timeout=_POLL_SECONDS)
                    wires[host] = on_error.enter_context(contextlib.closing(wire))
                except queue.Empty:
                    running_since = self._check_on(name, job_id, running_since)
            for host in sorted(wires):
                leases.append(self._lease(wires[host], host))
            on_error.pop_all()

    def _give_back(self, name: str, leases: list[Lease], silent: list[Lease]) -> None:
        self._calls.pop(self._ticket(name), None)
        if job_id := self._job_ids.pop(name, None):
            with contextlib.suppress(OSError):  # The job ends without it, since its leases have.
                commands.run("scancel", job_id)

    def _give_back_all(self) -> None:
        self._gate.close()
        deadline = time.monotonic() + _DRAIN_SECONDS
        cancel = ["scancel", *commands.own_jobs(self._job)]
        try:
            with self._submitting:
                commands.run(*cancel)
            while commands.queue(self._job) and time.monotonic() < deadline:
                time.sleep(1)
        except OSError as error:
            print(f"warning: jobs may be left ({error}); run: {shlex.join(cancel)}", file=sys.stderr)

    def _submit(self, name: str) -> str:
        """SLURM took such a job at the start, so a refusal now is an outage or a quota, and will pass."""
        while True:
            with self._lock:
                words = commands.sbatch_words(self._job, self._retired)
            try:
                with self._submitting:
                    self._pause(0)
                    output = commands.run(*words, script=self._script(name))
                self._job_ids[name] = output.strip().rpartition("\n")[2].partition(";")[0]
                return self._job_ids[name]
            except OSError as error:
                self._say_waiting(str(error))
                self._pause(_RESUBMIT_SECONDS)

    def _check_on(self, name: str, job_id: str, running_since: float | None) -> float | None:
        """Raises if the job's nodes will never call. Returns when it was first seen running."""
        try:
            state, reason = self._queue.next().get(job_id, ("", ""))
        except OSError as error:
            self._say_waiting(str(error))
            return running_since
        if state in ("", "COMPLETING"):
            if _has_older_release(self._log(name)):
                raise ConfigError(
                    f"The nodes of SLURM job {job_id} have an older release; install torchtitan-monarch "
                    f"{__version__} for {sys.executable} on every node."
                )
            raise RuntimeError(f"SLURM job {job_id} ended before it was used: {_last_words(self._log(name))}")
        if state != "RUNNING":
            self._say_waiting(f"SLURM has a replica's job {state.lower()} ({reason})")
            return None
        if running_since and time.monotonic() - running_since > self._job.monarch.startup_timeout_seconds:
            raise RuntimeError(f"SLURM job {job_id} runs, but does not call: {_last_words(self._log(name))}")
        return running_since or time.monotonic()

    def _answer_call(self, connection: socket.socket, session: MessageSigner) -> None:
        try:
            wire = LeaseConnection(connection, session)
            hello = wire.receive(CONNECT_SECONDS)
            self._calls[str(hello["ticket"])].put((str(hello["host"]), wire))
        except (OSError, KeyError):
            connection.close()

    def _ticket(self, name: str) -> str:
        return f"{self._job.id}-{name}"

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _script(self, name: str) -> str:
        return commands.script(self._job, self._address, self._ticket(name), self._log(name))


def _has_older_release(log: Path) -> bool:
    """Release 2's daemon does not know the option for the secret, so its parser ends it."""
    with contextlib.suppress(OSError):
        return f"{HOST_MODULE}: error:" in log.read_text(errors="replace")
    return False


def _last_words(log: Path) -> str:
    try:
        return " ".join([*log.read_text(errors="replace").strip().splitlines()[-3:], f"(from {log})"])
    except OSError:
        return f"it wrote no {log}, so it was cancelled, or its node does not share dump_folder"
