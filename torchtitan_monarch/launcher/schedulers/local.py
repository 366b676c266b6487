"""The local scheduler runs replicas on this machine.

A host is here a share of the GPUs and cores, with a Monarch worker of its own.
"""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from torchtitan_monarch import net, rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host.pid_folder import (
    FOLDER_PREFIX,
    PidFolder,
    kill_all,
    make_private_folder,
)
from torchtitan_monarch.launcher.host.template import Template
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.log_pipe import LogPipe
from torchtitan_monarch.launcher.monarch_settings import SPAWN_SECONDS
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.schedulers import local_record
from torchtitan_monarch.launcher.schedulers.base import (
    LeasedHost,
    Placement,
    Scheduler,
    ignore_event,
    lease_name,
)
from torchtitan_monarch.launcher.schedulers.lease import SAVE_SECONDS
from torchtitan_monarch.store import events

_MAX_SHARES_PER_CORE = 8
_LISTENING_SECONDS = 0.2
_POLL_SECONDS = 0.2
_SILENT_WAIT_SECONDS = 3.0


class _Worker(NamedTuple):
    """The Monarch worker that stands for one share's host."""

    share: int
    popen: subprocess.Popen[bytes]
    process: ProcessId


class LocalScheduler(Scheduler):
    """Divides this machine into shares, whose workers listen on Unix sockets in a private folder.

    The threads of `acquire` and `release` change the table of workers under `_lock`.
    """

    def __init__(self, job: Job, report: events.EventSink = ignore_event) -> None:
        super().__init__(job, report)
        self._num_gpus = rocm.count_devices()
        self._check_room_for_spares()
        self._socket_folder = ""
        self._template: Template | None = None
        self._log: LogPipe | None = None
        self._lock = threading.Lock()
        self._workers: dict[str, _Worker] = {}
        self._retired: set[str] = set()
        self._cancelled: set[str] = set()
        self._is_closed = False

    def describe(self) -> str:
        job = self._job
        lines = [f"On this machine, {job.num_allocations} process mesh(es) of {job.num_ranks} rank(s):"]
        for share in range(job.num_hosts):
            placement = self._place(share)
            remarks = [f"GPUs {list(placement.devices)}" if placement.devices else "the CPU"]
            if placement.shares_devices:
                remarks.append("shared")
            if share >= self._num_working_shares:
                remarks.append("a spare host")
            lines.append(f"  {self._name(share)}: {', '.join(remarks)}")
        return "\n".join(lines)

    def start(self) -> str:
        settings = self._job.fault_tolerance
        if settings.interface:
            net.interface_address(settings.interface)
        left_behind = local_record.sockets_left_behind(self._job.run_dir)
        if left_behind is not None:
            self._let_ranks_save(left_behind)
            _kill_all_in(left_behind, [])
        self._socket_folder = str(make_private_folder())
        local_record.write(self._job.run_dir, self._socket_folder)
        self._template = Template.start(self._job.workload.preloader)
        self._log = LogPipe(self._job.run_dir / "logs" / self._job.id / "hosts.log")
        return net.LOOPBACK

    def authority_key(self) -> None:
        """Return None, because Monarch uses only Unix sockets here."""

    def acquire(self, name: str, count: int) -> list[LeasedHost]:
        while (hosts := self._try_to_acquire(name, count)) is None:
            time.sleep(_POLL_SECONDS)
        # Monarch's worker listens a moment before it can answer, and an attach that comes between the
        # two is lost for a minute. It gives no sign of being ready.
        deadline = time.monotonic() + SPAWN_SECONDS
        for host in hosts:
            socket_path = os.path.join(self._socket_folder, host.name)
            while not (os.path.exists(socket_path) or self.why_lost(host) or time.monotonic() > deadline):
                time.sleep(_LISTENING_SECONDS / 4)
        time.sleep(_LISTENING_SECONDS)
        return hosts

    def cancel(self, name: str) -> None:
        self._cancelled.add(name)

    def capacity(self) -> int:
        """Count the shares that this machine has room for.

        A job that began with a GPU for each rank uses NCCL, so ranks that come later cannot share a GPU.
        """
        job = self._job
        num_shares = self._num_gpus // job.monarch.procs_per_host
        if num_shares >= job.num_hosts:
            return sum(self._name(share) not in self._retired for share in range(num_shares))
        return max(job.num_hosts, _MAX_SHARES_PER_CORE * len(os.sched_getaffinity(0)))

    def _try_to_acquire(self, name: str, count: int) -> list[LeasedHost] | None:
        with self._lock:
            if self._is_closed or self._log is None or name in self._cancelled:
                raise RuntimeError("the job no longer wants a host")
            taken = {worker.share for worker in self._workers.values()}
            # A retired share may still be held for its memory copies. `capacity` has left it out already.
            if sum(self._name(share) not in self._retired for share in taken) + count > self.capacity():
                return None
            free = (n for n in itertools.count() if n not in taken and self._name(n) not in self._retired)
            return [self._start_worker(lease_name(name, n), next(free), self._log) for n in range(count)]

    def _start_worker(self, name: str, share: int, log: LogPipe) -> LeasedHost:
        address = f"ipc://{self._socket_folder}/{name}"
        template = self._template.environment if self._template else {}
        grace = f"--grace-seconds={self._job.fault_tolerance.outage_timeout_seconds}"
        # A new session keeps Ctrl-C from the worker, which exits when the controller's pipe closes.
        worker = subprocess.Popen(
            [sys.executable, "-m", "torchtitan_monarch.launcher.host", address, "--lifeline", grace],
            env=os.environ | self._pid_folder(name).environment | template,
            stdin=subprocess.PIPE,
            stdout=log.fileno(),
            stderr=log.fileno(),
            start_new_session=True,
        )
        self._workers[name] = _Worker(share, worker, processes.identify(worker.pid))
        self._pid_folder(name).add("worker", worker.pid)
        return LeasedHost(name, address, self._name(share), placement=self._place(share))

    def why_lost(self, host: LeasedHost) -> str | None:
        worker = self._workers.get(host.name)
        status = None if worker is None else worker.popen.poll()
        return None if status is None else f"its Monarch worker ended with status {status}"

    def retire(self, host: str, num_hosts_needed: int) -> bool:
        procs = self._job.monarch.procs_per_host
        num_left = self._num_gpus // procs - len(self._retired | {host})
        leaves_too_few = num_hosts_needed > 0 and num_left < num_hosts_needed
        if self._num_gpus and leaves_too_few:
            return False
        self._retired.add(host)
        return True

    def reinstate(self, host: str) -> None:
        self._retired.discard(host)

    def release(self, host: LeasedHost) -> None:
        if (worker := self._workers.get(host.name)) is None:
            return
        ranks = self._pid_folder(host.name)
        processes.wait_for_exit([*processes.kill_tree(worker.process), *ranks.kill()])
        shutil.rmtree(ranks.folder, ignore_errors=True)
        with self._lock:  # The share's GPUs are free only now.
            if self._workers.pop(host.name, None) is not None:
                worker.popen.communicate()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            _kill_all_in(self._socket_folder, [worker.process for worker in self._workers.values()])
            for worker in self._workers.values():
                worker.popen.communicate()
            self._workers.clear()
            if self._template is not None:
                self._template.close()
                self._template = None
            if self._log is not None:
                self._log.close()

    def _let_ranks_save(self, sockets: str) -> None:
        seconds = self._job.fault_tolerance.outage_timeout_seconds
        deadline = time.monotonic() + seconds
        folders = local_record.pid_folders(sockets)
        if pids := [str(rank.pid) for ranks in folders for rank in ranks.alive()]:
            print(
                f"note: the ranks of a dead controller (pid {', '.join(pids)}) are still saving; "
                f"waiting up to {seconds:.0f} s for them to end",
                file=sys.stderr,
                flush=True,
            )
        for ranks in folders:
            ranks.wait_for_ranks(deadline - time.monotonic())
        # A worker ends after its ranks, once it has written any memory copy that is not on disk.
        workers = [worker for folder in folders for worker in folder.alive("worker")]
        if not processes.wait_for_exit(workers, _SILENT_WAIT_SECONDS):
            print("note: the hosts of a dead controller are still saving", file=sys.stderr, flush=True)
            processes.wait_for_exit(workers, SAVE_SECONDS)

    def _pid_folder(self, name: str) -> PidFolder:
        return PidFolder(Path(self._socket_folder, f"{name}.pids"))

    def _name(self, share: int) -> str:
        return f"{socket.gethostname()}/{share}"

    @property
    def _num_working_shares(self) -> int:
        return self._job.num_hosts - self._job.num_spare_hosts

    def _check_room_for_spares(self) -> None:
        """Refuse spare hosts that would make ranks share GPUs, which sends NCCL's traffic through sockets."""
        job = self._job
        procs = job.monarch.procs_per_host
        num_ranks = self._num_working_shares * procs
        if 1 < num_ranks <= self._num_gpus < job.num_hosts * procs:
            raise ConfigError(
                f"The job's ranks take {num_ranks} of this machine's {self._num_gpus} GPUs, which leaves too "
                f"few for {job.num_spare_hosts} spare host(s) of {procs}; lower monarch.num_spare_hosts."
            )

    def _place(self, share: int) -> Placement:
        """Return a share's GPUs and threads. Shares take the GPUs in order, and go round if there are few."""
        procs = self._job.monarch.procs_per_host
        num_threads = len(os.sched_getaffinity(0)) // (self._num_working_shares * procs)
        environment = {"OMP_NUM_THREADS": str(max(1, num_threads))}
        if self._num_gpus == 0:
            return Placement(environment=environment)
        devices = tuple(dict.fromkeys((share * procs + rank) % self._num_gpus for rank in range(procs)))
        return Placement(devices, self._job.num_hosts * procs > self._num_gpus, environment)


def _kill_all_in(sockets: str, workers: list[ProcessId]) -> None:
    """Kill those workers and every process that the folder `sockets` records, and remove the folder."""
    folders = local_record.pid_folders(sockets)
    workers = [*workers, *(worker for folder in folders for worker in folder.alive("worker"))]
    victims = [victim for worker in workers for victim in processes.kill_tree(worker)]
    processes.wait_for_exit(victims + kill_all(folders))
    if Path(sockets).name.startswith(FOLDER_PREFIX):
        shutil.rmtree(sockets, ignore_errors=True)
