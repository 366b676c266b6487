"""The SLURM scheduler submits a job for each request: a replica's hosts, a spare host or a replacement.

A job's nodes call the controller, and each is leased by itself. The job outlives the loss of a node
(`--no-kill`), gives back the nodes that the controller no longer wants, and ends with its last lease. So one
job can come to serve parts of several replicas, and one replica can span several jobs.
"""

import contextlib
import functools
import queue
import shlex
import shutil
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_monarch import background, net
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import slurm_commands as commands
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler, Parting, SharedPoll
from torchtitan_monarch.launcher.schedulers.lease import (
    CONNECT_SECONDS,
    HOST_MODULE,
    PURPOSE,
    Lease,
    LeaseConnection,
)
from torchtitan_monarch.launcher.schedulers.slurm_commands import run_command
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_POLL_SECONDS = 5.0
_CALL_POLL_SECONDS = 0.2
_RESUBMIT_SECONDS = 30.0
_DRAIN_SECONDS = 15.0
_REUSE_SECONDS = 60.0


@dataclass(eq=False)
class _SlurmJob:
    """Holds what the controller knows of one of its jobs. The scheduler's lock guards the last three."""

    ticket: str
    log: Path
    id: str = ""
    calls: queue.SimpleQueue[tuple[str, LeaseConnection]] = field(default_factory=queue.SimpleQueue)
    """The nodes' first calls, for the `acquire` that submitted the job."""

    in_use: set[str] = field(default_factory=set)
    """The nodes that are leased, or about to be. It is empty only until all nodes have called."""

    idle: dict[str, LeaseConnection] = field(default_factory=dict)
    """The nodes that have called again after a lease."""

    kept_until: dict[str, float] = field(default_factory=dict)
    """For each sound node that has been released, when it goes back to SLURM."""


class SlurmScheduler(ClusterScheduler):
    """Submits jobs whose daemons call back. Each call carries a ticket, which names the job.

    A released node that is sound stays in its job for a minute and calls again, so a host whose daemon or
    worker has crashed is replaced with no wait in SLURM's queue. SLURM never takes back the node that runs a
    job's script, so that node is on offer for as long as its job lasts.
    """

    def __init__(self, job: Job, report: events.EventSink) -> None:
        super().__init__(job, report)
        self._queue = SharedPoll(functools.partial(commands.list_jobs, job), _POLL_SECONDS)
        self._submitting = threading.Lock()
        self._resizing = threading.Lock()
        """Keeps an idle node from being taken while its job is giving it back."""

        self._address = "CONTROLLER:PORT"
        self._nodes: dict[str, str] = {}
        self._jobs: dict[str, _SlurmJob] = {}
        """The jobs that have not been cancelled, by ticket."""

        self._job_of: dict[Lease, _SlurmJob] = {}

    def describe(self) -> str:
        job = self._job
        words = commands.sbatch_words(job, job.monarch.hosts_per_replica)
        spares = f", and {job.num_spare_hosts} more with --nodes=1 for the spare host(s)"
        return (
            f"{job.num_allocations} job(s), one for each replica and standby"
            f"{spares if job.num_spare_hosts else ''}:\n"
            f"{shlex.join(words)} <<'SCRIPT'\n{self._script(self._new_job('hosts0'))}SCRIPT"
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
            commands.check_version(run_command("sbatch", "--version"))
            # Before the trial submission, which a killed controller's jobs could put over a quota.
            run_command("scancel", *commands.own_jobs(job))
            self._try_submitting(job.monarch.hosts_per_replica)
            self._nodes = commands.list_nodes(job)
        except OSError as error:
            raise ConfigError(
                f"SLURM refuses a replica's job: {error}. Check [monarch.slurm]; --dry-run prints the job."
            ) from None
        if job.num_spare_hosts:
            self._check_spares()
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

    def _try_submitting(self, num_nodes: int) -> None:
        # --test-only would also refuse a job that only has to wait for drained nodes.
        run_command(*commands.sbatch_words(self._job, num_nodes), "--begin=now+120", script="#!/bin/sh\n")
        run_command("scancel", *commands.own_jobs(self._job))

    def _check_spares(self) -> None:
        """Raise `ConfigError` if the spare hosts could never come."""
        job = self._job
        if len(self._nodes) < job.num_hosts:
            raise ConfigError(
                f"With {job.num_spare_hosts} spare host(s) the job needs {job.num_hosts} nodes, but its "
                f"partition has {len(self._nodes)}; lower monarch.num_spare_hosts."
            )
        try:
            self._try_submitting(1)
        except OSError as error:
            raise ConfigError(
                f"SLURM refuses a spare host's job of one node: {error}. Set monarch.num_spare_hosts to 0."
            ) from None

    def _find_hosts(self, name: str, count: int, leases: list[Lease]) -> None:
        num_submitted = 0
        while (num_missing := count - len(leases)) > 0:
            if (idle := self._take_idle_node()) is not None:
                with contextlib.suppress(OSError):  # Its daemon may have ended since it called.
                    self._lease_nodes(*idle, leases)
                continue
            slurm_job = self._new_job(f"{name}.{num_submitted}" if num_submitted else name)
            num_submitted += 1
            with contextlib.ExitStack() as unless_started:
                unless_started.callback(self._cancel, slurm_job)
                if self._submit(slurm_job, num_missing) and (calls := self._await(slurm_job, num_missing)):
                    unless_started.pop_all()
                    self._lease_nodes(slurm_job, calls, leases)

    def _give_back(self, lease: Lease, parting: Parting) -> None:
        slurm_job = self._job_of.pop(lease)
        if parting is Parting.REUSABLE:
            with self._lock:
                slurm_job.kept_until[lease.host] = time.monotonic() + _REUSE_SECONDS
            background.start("idle node", lambda: self._trim_later(slurm_job))
        self._stop_using(slurm_job, {lease.host})

    def _give_back_all(self) -> None:
        self._gate.close()
        deadline = time.monotonic() + _DRAIN_SECONDS
        cancel = ["scancel", *commands.own_jobs(self._job)]
        try:
            with self._submitting:
                run_command(*cancel)
            while commands.list_jobs(self._job) and time.monotonic() < deadline:
                time.sleep(1)
        except OSError as error:
            print(f"warning: jobs may be left ({error}); run: {shlex.join(cancel)}", file=sys.stderr)

    def _new_job(self, name: str) -> _SlurmJob:
        return _SlurmJob(f"{self._job.id}-{name}", self._logs / f"{name}.log")

    def _script(self, slurm_job: _SlurmJob) -> str:
        return commands.batch_script(self._job, self._address, slurm_job.ticket, slurm_job.log)

    def _submit(self, slurm_job: _SlurmJob, num_nodes: int) -> bool:
        """Submit a job. Returns False if an idle node turns up before SLURM has taken the job.

        SLURM took such a job at the start, so a refusal now is an outage or a quota, and will pass.
        """
        with self._lock:
            self._jobs[slurm_job.ticket] = slurm_job
        while self._find_idle_node() is None:
            with self._lock:
                words = commands.sbatch_words(self._job, num_nodes, self._retired)
            try:
                with self._submitting:
                    self._pause(0)
                    output = run_command(*words, script=self._script(slurm_job))
                slurm_job.id = output.strip().rpartition("\n")[2].partition(";")[0]
                return True
            except OSError as error:
                self._say_waiting(str(error))
                self._pause(_RESUBMIT_SECONDS)
        return False

    def _await(self, slurm_job: _SlurmJob, num_nodes: int) -> dict[str, LeaseConnection] | None:
        """Return the calls of all of a job's nodes, or None if an idle node turns up while it is queued."""
        calls: dict[str, LeaseConnection] = {}
        running_since = None
        checked_at = time.monotonic()
        with contextlib.ExitStack() as on_error:
            while len(calls) < num_nodes:
                self._pause(0)
                with contextlib.suppress(queue.Empty):
                    node, connection = slurm_job.calls.get(timeout=_CALL_POLL_SECONDS)
                    calls[node] = on_error.enter_context(contextlib.closing(connection))
                    continue
                if not calls and running_since is None and self._find_idle_node() is not None:
                    return None
                if time.monotonic() - checked_at > _POLL_SECONDS:
                    running_since = self._check_on(slurm_job, running_since)
                    checked_at = time.monotonic()
            on_error.pop_all()
        with self._lock:
            slurm_job.in_use |= calls.keys()
        return calls

    def _check_on(self, slurm_job: _SlurmJob, running_since: float | None) -> float | None:
        """Raise if the job's nodes will never all call. Returns when the job was first seen running."""
        try:
            state, reason = self._queue.next().get(slurm_job.id, ("", ""))
        except OSError as error:
            self._say_waiting(str(error))
            return running_since
        job_id, log = slurm_job.id, slurm_job.log
        if state in ("", "COMPLETING") or _has_logged(log, commands.NODE_ENDED):
            if _has_logged(log, f"{HOST_MODULE}: error:"):  # Its parser does not know our options.
                raise ConfigError(
                    f"The nodes of SLURM job {job_id} have an older release; install torchtitan-monarch "
                    f"{__version__} for {sys.executable} on every node."
                )
            raise RuntimeError(f"SLURM job {job_id} ended before it was used: {_log_tail(log)}")
        if state != "RUNNING":
            self._say_waiting(f"SLURM has a job for hosts {state.lower()} ({reason})")
            return None
        if running_since and time.monotonic() - running_since > self._job.monarch.startup_timeout_seconds:
            raise RuntimeError(f"SLURM job {job_id} runs, but does not call: {_log_tail(log)}")
        return running_since or time.monotonic()

    def _lease_nodes(
        self, slurm_job: _SlurmJob, calls: dict[str, LeaseConnection], leases: list[Lease]
    ) -> None:
        """Lease the nodes that have called. After an error, the job no longer has a use for the rest."""
        try:
            for node in sorted(calls):
                lease = self._lease(calls[node], node)
                del calls[node]
                lease.rack = (lease.rack or "").rstrip(".") or None
                self._job_of[lease] = slurm_job
                leases.append(lease)
        finally:
            for connection in calls.values():
                connection.close()
            if calls:
                self._stop_using(slurm_job, set(calls))

    def _answer_call(self, sock: socket.socket, signer: MessageSigner) -> None:
        try:
            connection = LeaseConnection(sock, signer)
            hello = connection.receive(CONNECT_SECONDS)
            node = str(hello["host"])
            with self._lock:
                slurm_job = self._jobs[str(hello["ticket"])]
                if not slurm_job.in_use:
                    return slurm_job.calls.put((node, connection))
                if (older := slurm_job.idle.get(node)) is not None:
                    older.close()
                slurm_job.idle[node] = connection
        except (OSError, KeyError):
            sock.close()

    def _find_idle_node(self) -> tuple[_SlurmJob, str] | None:
        with self._lock:
            for slurm_job in self._jobs.values():
                # A node can call again before the controller has released its last lease.
                for node in slurm_job.idle.keys() - slurm_job.in_use - self._retired:
                    return slurm_job, node
        return None

    def _take_idle_node(self) -> tuple[_SlurmJob, dict[str, LeaseConnection]] | None:
        with self._resizing:
            if (found := self._find_idle_node()) is None:
                return None
            slurm_job, node = found
            with self._lock:
                slurm_job.in_use.add(node)
                slurm_job.kept_until.pop(node, None)
                return slurm_job, {node: slurm_job.idle.pop(node)}

    def _stop_using(self, slurm_job: _SlurmJob, nodes: set[str]) -> None:
        """Cancel the job if these were its last nodes in use. Otherwise shrink it."""
        with self._resizing:
            with self._lock:
                slurm_job.in_use -= nodes
            if not slurm_job.in_use:
                return self._cancel(slurm_job)
        self._trim(slurm_job)

    def _trim_later(self, slurm_job: _SlurmJob) -> None:
        if not self._closed.wait(_REUSE_SECONDS):
            self._trim(slurm_job)

    def _trim(self, slurm_job: _SlurmJob) -> None:
        """Give SLURM back the job's nodes that are neither in use nor kept for another lease."""
        with self._resizing:
            with self._lock:
                if slurm_job.ticket not in self._jobs:
                    return
                now = time.monotonic()
                kept = slurm_job.in_use | {node for node, end in slurm_job.kept_until.items() if end > now}
            try:
                staying = commands.shrink(self._job, slurm_job.id, kept)
            except OSError as error:
                detail = f"SLURM job {slurm_job.id} keeps its unused nodes until it ends: {error}"
                return self._report(events.NoteEvent(detail=detail))
            with self._lock:
                for node in slurm_job.idle.keys() - staying:
                    slurm_job.idle.pop(node).close()

    def _cancel(self, slurm_job: _SlurmJob) -> None:
        with self._lock:
            self._jobs.pop(slurm_job.ticket, None)
            unanswered = list(slurm_job.idle.values())
        while not slurm_job.calls.empty():
            unanswered.append(slurm_job.calls.get()[1])
        for connection in unanswered:
            connection.close()
        if slurm_job.id:
            with contextlib.suppress(OSError):  # A job also ends when the controller hangs up on its nodes.
                run_command("scancel", slurm_job.id)


def _has_logged(log: Path, text: str) -> bool:
    with contextlib.suppress(OSError):
        return text in log.read_text(errors="replace")
    return False


def _log_tail(log: Path) -> str:
    try:
        return " ".join([*log.read_text(errors="replace").strip().splitlines()[-4:], f"(from {log})"])
    except OSError:
        return f"it wrote no {log}, so it was cancelled, or its node does not share dump_folder"
