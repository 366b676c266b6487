"""The SLURM scheduler submits a job for each replica.

The job's nodes call the controller, and the job ends with their leases. SLURM's commands are asked for plain
columns, whose form is the same in every version, and never for JSON.
"""

import contextlib
import functools
import os
import queue
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from torchtitan_monarch import net
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.access.handshake import MessageSigner
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler, SharedPoll, run_name
from torchtitan_monarch.launcher.schedulers.lease import (
    CONNECT_SECONDS,
    HOST_MODULE,
    PURPOSE,
    Lease,
    LeaseConnection,
)
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_POLL_SECONDS = 5.0
_RESUBMIT_SECONDS = 30.0
_DRAIN_SECONDS = 15.0
_TIMEOUT_SECONDS = 120.0
OLDEST_VERSION = (20, 2)
# A controller under sbatch has its own job's shape and GPUs in its environment, and the variables
# for squeue, sinfo and scancel are filters that would hide the run's jobs.
_NOT_INHERITED = re.compile(
    r"SLURM_(?!CONF|JWT$).*|(SLURMD|SRUN|SQUEUE|SINFO|SCANCEL)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)


class SlurmScheduler(ClusterScheduler):
    """Submits jobs whose daemons call back. Each call carries a ticket, which names the `acquire` that waits.

    A thread for each call puts the connection in that ticket's queue.
    """

    def __init__(self, job: Job, report: events.EventSink) -> None:
        super().__init__(job, report)
        self._queue = SharedPoll(functools.partial(_list_jobs, job), _POLL_SECONDS)
        self._submitting = threading.Lock()
        self._address = "CONTROLLER:PORT"
        self._nodes: dict[str, str] = {}
        self._job_ids: dict[str, str] = {}
        self._calls: dict[str, queue.SimpleQueue[tuple[str, LeaseConnection]]] = {}

    def describe(self) -> str:
        return (
            f"{self._job.num_allocations} job(s), one for each replica and standby:\n"
            f"{shlex.join(sbatch_words(self._job))} <<'SCRIPT'\n{self._script('hosts0')}SCRIPT"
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
            check_version(run_command("sbatch", "--version"))
            # Before the trial submission, which a killed controller's jobs could put over a quota.
            run_command("scancel", *_own_jobs(job))
            # --test-only would also refuse a job that only has to wait for drained nodes.
            run_command(*sbatch_words(job), "--begin=now+120", script="#!/bin/sh\n")
            run_command("scancel", *_own_jobs(job))
            self._nodes = _list_nodes(job)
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
        connections: dict[str, LeaseConnection] = {}
        running_since = None
        with contextlib.ExitStack() as on_error:
            while len(connections) < self._job.monarch.hosts_per_replica:
                self._pause(0)
                try:
                    host, connection = calls.get(timeout=_POLL_SECONDS)
                    connections[host] = on_error.enter_context(contextlib.closing(connection))
                except queue.Empty:
                    running_since = self._check_on(name, job_id, running_since)
            for host in sorted(connections):
                leases.append(self._lease(connections[host], host))
            on_error.pop_all()

    def _give_back(self, name: str, leases: list[Lease], silent: list[Lease]) -> None:
        self._calls.pop(self._ticket(name), None)
        if job_id := self._job_ids.pop(name, None):
            with contextlib.suppress(OSError):  # The job ends without it, since its leases have.
                run_command("scancel", job_id)

    def _give_back_all(self) -> None:
        self._gate.close()
        deadline = time.monotonic() + _DRAIN_SECONDS
        cancel = ["scancel", *_own_jobs(self._job)]
        try:
            with self._submitting:
                run_command(*cancel)
            while _list_jobs(self._job) and time.monotonic() < deadline:
                time.sleep(1)
        except OSError as error:
            print(f"warning: jobs may be left ({error}); run: {shlex.join(cancel)}", file=sys.stderr)

    def _submit(self, name: str) -> str:
        """Submit a replica's job, and return its id.

        SLURM took such a job at the start, so a refusal now is an outage or a quota, and will pass.
        """
        while True:
            with self._lock:
                words = sbatch_words(self._job, self._retired)
            try:
                with self._submitting:
                    self._pause(0)
                    output = run_command(*words, script=self._script(name))
                self._job_ids[name] = output.strip().rpartition("\n")[2].partition(";")[0]
                return self._job_ids[name]
            except OSError as error:
                self._say_waiting(str(error))
                self._pause(_RESUBMIT_SECONDS)

    def _check_on(self, name: str, job_id: str, running_since: float | None) -> float | None:
        """Raise if the job's nodes will never call. Returns when the job was first seen running."""
        try:
            state, reason = self._queue.next().get(job_id, ("", ""))
        except OSError as error:
            self._say_waiting(str(error))
            return running_since
        if state in ("", "COMPLETING"):
            if _rejected_options(self._log(name)):
                raise ConfigError(
                    f"The nodes of SLURM job {job_id} have an older release; install torchtitan-monarch "
                    f"{__version__} for {sys.executable} on every node."
                )
            raise RuntimeError(f"SLURM job {job_id} ended before it was used: {_log_tail(self._log(name))}")
        if state != "RUNNING":
            self._say_waiting(f"SLURM has a replica's job {state.lower()} ({reason})")
            return None
        if running_since and time.monotonic() - running_since > self._job.monarch.startup_timeout_seconds:
            raise RuntimeError(f"SLURM job {job_id} runs, but does not call: {_log_tail(self._log(name))}")
        return running_since or time.monotonic()

    def _answer_call(self, sock: socket.socket, signer: MessageSigner) -> None:
        try:
            connection = LeaseConnection(sock, signer)
            hello = connection.receive(CONNECT_SECONDS)
            self._calls[str(hello["ticket"])].put((str(hello["host"]), connection))
        except (OSError, KeyError):
            sock.close()

    def _ticket(self, name: str) -> str:
        return f"{self._job.id}-{name}"

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _script(self, name: str) -> str:
        return batch_script(self._job, self._address, self._ticket(name), self._log(name))


def _rejected_options(log: Path) -> bool:
    """Return whether the daemon's parser has ended it, as happens to a daemon too old for our options."""
    with contextlib.suppress(OSError):
        return f"{HOST_MODULE}: error:" in log.read_text(errors="replace")
    return False


def _log_tail(log: Path) -> str:
    try:
        return " ".join([*log.read_text(errors="replace").strip().splitlines()[-3:], f"(from {log})"])
    except OSError:
        return f"it wrote no {log}, so it was cancelled, or its node does not share dump_folder"


def run_command(*words: str, script: str = "") -> str:
    """Return a command's output. If the command fails, raise `OSError` with what it said."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    try:
        # A new session keeps Ctrl-C from the command.
        result = subprocess.run(
            words, input=script, env=environment, capture_output=True, text=True, errors="replace",
            timeout=_TIMEOUT_SECONDS, start_new_session=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise OSError(f"{words[0]} did not answer in {_TIMEOUT_SECONDS:.0f} s") from None
    if result.returncode:
        raise OSError(" ".join(result.stderr.split()) or f"{words[0]} exited {result.returncode}")
    return result.stdout


def check_version(banner: str) -> None:
    """Raise `ConfigError` if `banner`, the output of `sbatch --version`, shows a SLURM that is too old."""
    found = re.search(r"(\d+)\.(\d+)", banner)
    if found and (int(found[1]), int(found[2])) < OLDEST_VERSION:
        needed = "{}.{:02}".format(*OLDEST_VERSION)
        raise ConfigError(
            f"This cluster has SLURM {found[0]}, and {needed} or later is needed. "
            'On an older one, start daemons in an allocation and use monarch.scheduler = "hosts".'
        )


def _own_jobs(job: Job) -> list[str]:
    """Return the options that select every job of this run, whichever controller submitted it."""
    return [f"--user={os.getuid()}", f"--name={_job_name(job)}"]


def _job_name(job: Job) -> str:
    """Name the jobs with the run's id, so that a new run at the same path cancels no job of the old run."""
    return run_name(job.run_dir) + (f"-{job.run.id}" if job.run else "")


def _list_jobs(job: Job) -> dict[str, tuple[str, str]]:
    """Return the state and its reason, by id, of each job that has not ended."""
    output = run_command("squeue", "--noheader", "--all", "--format=%i|%T|%r", *_own_jobs(job))
    rows = (line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
    return {number: (state, reason) for number, state, reason in rows}


def _list_nodes(job: Job) -> dict[str, str]:
    """Return the address of each node that a job may get, by the node's name."""
    wanted = job.monarch.slurm.partition or os.environ.get("SBATCH_PARTITION")
    output = run_command("sinfo", "--noheader", "--all", "--Node", "--format=%N|%o|%P")
    rows = [line.split("|") for line in output.splitlines() if line.count("|") == 2]

    def is_chosen(partition: str) -> bool:
        if wanted:
            return partition.rstrip("*") in wanted.split(",")
        return partition.endswith("*")  # SLURM stars its default partition.

    chosen = [row for row in rows if is_chosen(row[2])]
    return {name: address for name, address, _ in chosen or rows}


def sbatch_words(job: Job, excluded: Iterable[str] = ()) -> list[str]:
    """Return the `sbatch` command.

    Options go on the command line, where each is one word whatever it holds.
    """
    slurm = job.monarch.slurm
    num_gpus = job.monarch.procs_per_host if slurm.gpus_per_node is None else slurm.gpus_per_node
    extra = [word for word in slurm.extra_args if not word.startswith("--exclude=")]
    excluded_by_user = [word.partition("=")[2] for word in slurm.extra_args if word not in extra]
    options = {
        "job-name": _job_name(job),
        "nodes": job.monarch.hosts_per_replica,
        "ntasks-per-node": 1,
        "output": "/dev/null",  # SLURM would expand % in a path, so the script opens the log.
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time_limit,
        "signal": slurm.notice_seconds and f"TERM@{slurm.notice_seconds}",
        "gres": num_gpus and ":".join(filter(None, ["gpu", slurm.gpu_type, str(num_gpus)])),
        "cpus-per-task": slurm.cpus_per_node,
        "exclude": ",".join([*excluded_by_user, *sorted(excluded)]),
    }
    words = ["sbatch", "--parsable", "--no-requeue", "--export=ALL"]
    words += [f"--{name}={value}" for name, value in options.items() if value]
    if slurm.exclusive:
        words.append("--exclusive")
        if not any(word.startswith("--mem") for word in extra):
            words.append("--mem=0")
    return words + extra


def batch_script(job: Job, controller: str, ticket: str, log: Path) -> str:
    """Return the script of a replica's job, which starts a daemon on each node."""
    slurm = job.monarch.slurm
    srun = ["srun", "--kill-on-bad-exit=1", "--cpu-bind=none"]
    if slurm.cpus_per_node:
        srun.append(f"--cpus-per-task={slurm.cpus_per_node}")
    named = ["sh", "-c", 'exec "$@" --name "$SLURMD_NODENAME"', "sh"]
    daemon = [sys.executable, "-m", HOST_MODULE, "--secret-file", str(job.secret_file)]
    daemon += ["--call", controller, "--ticket", ticket]
    lines = [
        "#!/bin/bash",
        f"exec >>{shlex.quote(str(log))} 2>&1 || exit",
        "set -e",
        slurm.setup.strip(),
        f"exec {shlex.join(srun + named)} \\\n    {shlex.join(daemon)}",
    ]
    return "".join(f"{line}\n" for line in lines if line)
