"""Does what all clusters' schedulers do alike once they have found hosts: lease, check and release them."""

import abc
import contextlib
import hashlib
import re
import resource
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from enum import Enum, auto
from pathlib import Path
from typing import Generic, TypeVar

from torchtitan_monarch import background, net
from torchtitan_monarch.access.secret_files import read_secret, user_secret
from torchtitan_monarch.config.fitness import Fitness, Needs
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.host_names import free_name, node_of
from torchtitan_monarch.launcher import monarch_access
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import LeasedHost, Placement, Scheduler, lease_name
from torchtitan_monarch.launcher.schedulers.lease import (
    CompileCacheTerms,
    Lease,
    LeaseConnection,
    LeaseTerms,
    SurveyTerms,
    UnfitHostError,
    end_leases,
)
from torchtitan_monarch.store import events, run_folder

T = TypeVar("T")

_REPEAT_WAIT_SECONDS = 600.0
_SET_ASIDE_SECONDS = 600.0
_EXTRA_TRIES = 2
_REMOVE_SECONDS = 5.0


def run_name(run_dir: Path) -> str:
    """Return a name that is the same for each controller of a run folder, and is valid on any cluster."""
    stem = re.sub("[^a-z0-9]+", "-", run_dir.name.lower())[:24].strip("-")
    return f"titan-{stem or 'run'}-{hashlib.sha256(bytes(run_dir)).hexdigest()[:8]}"


class Parting(Enum):
    """Says what is known of a host whose lease has ended."""

    REUSABLE = auto()
    """The host seems sound, and the job may soon want a host again."""

    UNWANTED = auto()
    """The host is retired or about to be taken back, or the job has no use for it."""

    SILENT = auto()
    """The host's daemon did not answer the release."""


class SharedPoll(Generic[T]):
    """Lets one query of the cluster serve all the threads that wait, however many replicas there are."""

    def __init__(self, query: Callable[[], T], interval_seconds: float) -> None:
        self._query = query
        self._interval_seconds = interval_seconds
        self._lock = threading.Lock()
        self._asked_at = float("-inf")
        self._answer: T | OSError = OSError()

    def next(self) -> T:
        """Return the answer to a query that began after this call did, or raise the query's `OSError`."""
        called_at = time.monotonic()
        with self._lock:
            if self._asked_at < called_at:
                time.sleep(max(0.0, self._asked_at + self._interval_seconds - time.monotonic()))
                self._asked_at = time.monotonic()
                try:
                    self._answer = self._query()
                except OSError as error:
                    self._answer = error
            if isinstance(self._answer, OSError):
                raise self._answer
            return self._answer


class ClusterScheduler(Scheduler):
    """Holds a cluster's hosts by leases on their daemons, and keeps track of the hosts that are unfit.

    A subclass implements `describe` and the abstract methods below, which start the daemons and stop them.
    Its `_find_hosts` passes each connection to `_lease`, waits only through `_pause`, and explains a wait
    through `_say_waiting`.

    The threads of `acquire` and `release` share the sets of hosts and leases with the controller's loop,
    under `_lock`.
    """

    starts_daemons = True
    """Daemons that are started for a job read its secret from the run folder. Others hold the user's."""

    def __init__(self, job: Job, report: events.EventSink) -> None:
        super().__init__(job, report)
        self.secret = job.token
        """What this controller and its daemons prove to each other."""

        self.survey: SurveyTerms | None = None
        """What `doctor --cluster` asks of each host. With it, unfit hosts are leased too, and none trains."""

        self._logs = job.run_dir / "logs" / job.id
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._is_started = False
        self._leases: dict[str, Lease] = {}
        """The lease of each `LeasedHost`, by its name."""

        self._host_names: dict[str, str] = {}
        self._gathered: dict[str, list[Lease]] = {}
        """The leases that each `acquire` has so far, by the request's name."""

        self._retired: set[str] = set()
        self._unfit: set[str] = set()
        """The retired hosts that will be checked again."""

        self._num_failed_checks = 0
        self._platform: str | None = None
        """The platform of the first host to pass its checks."""

        self._warnings: set[str] = set()
        self._waits_reported_at: dict[str, float] = {}
        self._cancelled: set[str] = set()
        self._acquiring = threading.local()

    @abc.abstractmethod
    def _known_hosts(self) -> set[str] | None:
        """Return all the hosts that the job could get, if that is known."""

    @abc.abstractmethod
    def _wants_gpus(self) -> bool | None:
        """Return whether the job asks the cluster for GPUs, or None if it has no way to ask."""

    @abc.abstractmethod
    def _prepare(self) -> str:
        """Check the set-up and clear what a killed controller left. Returns this host's address."""

    @abc.abstractmethod
    def _find_hosts(self, name: str, count: int, leases: list[Lease]) -> None:
        """Wait for `count` hosts, and append a lease for each.

        If it raises, it first gives back whatever it has asked for and not appended.
        """

    @abc.abstractmethod
    def _give_back(self, lease: Lease, parting: Parting) -> None:
        """Give back one host, whose lease has ended."""

    @abc.abstractmethod
    def _give_back_all(self) -> None:
        """Give back all that the job holds or has asked for. Every lease has ended."""

    def start(self) -> str:
        # Every host and rank has connections to this process, and the usual soft limit is 1,024 files.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        address = self._prepare()
        self._is_started = True
        self._logs.mkdir(parents=True, exist_ok=True)
        if self.starts_daemons:
            self._write_secret()
        else:
            self.secret = user_secret()
        return address

    def authority_key(self) -> bytes:
        return monarch_access.authority_key(self.secret, self._job.id)

    def acquire(self, name: str, count: int) -> list[LeasedHost]:
        leases: list[Lease] = []
        self._acquiring.name = name
        with self._lock:
            self._gathered[name] = leases
        try:
            self._find_hosts(name, count, leases)
            self._pause(0)
        except BaseException:
            with self._lock:
                unused = self._gathered.pop(name, [])
            self._end(unused, is_surplus=name in self._cancelled)
            raise
        with self._lock:
            if self._gathered.pop(name, None) is None:
                raise RuntimeError("the job has ended")
            return [self._hold(lease_name(name, index), lease) for index, lease in enumerate(leases)]

    def lease_of(self, host: LeasedHost) -> Lease:
        return self._leases[host.name]

    def cancel(self, name: str) -> None:
        self._cancelled.add(name)

    def capacity(self) -> int | None:
        hosts = self._known_hosts()
        return None if hosts is None else len(hosts - self._retired)

    def retire(self, host: str, num_hosts_needed: int) -> bool:
        hosts = self._known_hosts()
        node = node_of(host)
        with self._lock:
            if hosts is not None and len(hosts - self._retired - {node}) < num_hosts_needed:
                return False
            self._retired.add(node)
            self._unfit.discard(node)
        return True

    def reinstate(self, host: str) -> None:
        with self._lock:
            self._retired.discard(node_of(host))

    def why_lost(self, host: LeasedHost) -> str | None:
        if (lease := self._leases.get(host.name)) is None:
            return None
        why = lease.why_lost()
        host.has_notice = lease.has_notice
        return why

    def release(self, host: LeasedHost) -> None:
        with self._lock:
            lease = self._leases.pop(host.name, None)
            self._host_names.pop(host.name, None)
        if lease is not None:
            self._end([lease], is_surplus=host.is_surplus)

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set() or not self._is_started:
                return
            self._closed.set()
            leases = [*self._leases.values(), *(lease for held in self._gathered.values() for lease in held)]
            self._leases.clear()
            self._gathered.clear()
        end_leases(leases)
        self._give_back_all()
        if self.starts_daemons:
            background.start("secret remover", self._remove_secret).join(_REMOVE_SECONDS)

    def _hold(self, name: str, lease: Lease) -> LeasedHost:
        """On a retired node a host gets the node's own name, by which the controller knows a drained node."""
        taken = () if lease.host in self._retired else set(self._host_names.values())
        self._leases[name] = lease
        self._host_names[name] = free_name(lease.host, taken)
        return LeasedHost(
            name, lease.worker, self._host_names[name], lease.rack, self._place(lease.num_cores)
        )

    def _end(self, leases: list[Lease], *, is_surplus: bool) -> None:
        silent = end_leases(leases)
        for lease in leases:
            if lease in silent:
                self._give_back(lease, Parting.SILENT)
            elif is_surplus or lease.has_notice or lease.host in self._retired:
                self._give_back(lease, Parting.UNWANTED)
            else:
                self._give_back(lease, Parting.REUSABLE)

    def _write_secret(self) -> None:
        """Write the job's secret, over a file that a killed job left or that came with a copied folder."""
        path = self._job.secret_file
        try:
            path.unlink(missing_ok=True)
            path.touch(mode=0o600, exist_ok=False)
            path.write_text(f"{self.secret}\n")
            mode = path.stat().st_mode
        except OSError as error:
            raise ConfigError(f"Cannot write {path} ({error.strerror}); check dump_folder.") from None
        if mode & 0o007:
            detail = f"The storage keeps no permissions, so whoever can read {path} can run code as you."
            self._report(events.WarningEvent(detail=detail))

    def _remove_secret(self) -> None:
        """Remove the file only if it holds this job's secret. The folder may be another run's by now."""
        with contextlib.suppress(OSError, ConfigError):
            path = run_folder.locate(self._job.secret_file)
            if read_secret(path) == self.secret:
                path.unlink()

    def _lease(self, connection: LeaseConnection, host: str) -> Lease:
        """Lease a daemon's host. A host that fails its checks is set aside, with `UnfitHostError`."""
        outage_seconds = self._job.fault_tolerance.outage_timeout_seconds
        if self.survey is not None:
            return Lease(connection, host, self._logs, 0.0, **self._terms())
        try:
            lease = Lease(connection, host, self._logs, outage_seconds, **self._terms())
            with contextlib.ExitStack() as on_error:
                on_error.callback(end_leases, [lease])
                assert lease.fitness is not None
                self._admit(host, lease.fitness)
                on_error.pop_all()
        except UnfitHostError as error:
            self._set_aside(error)
            raise
        return lease

    def _terms(self) -> LeaseTerms:
        job = self._job
        settings = job.fault_tolerance
        needs = Needs(
            job.monarch.procs_per_host, self._wants_gpus(), settings.process_group, settings.transport
        )
        archive = job.run_dir / "compile_cache.zip"
        terms = LeaseTerms(
            job=job.id,
            needs=asdict(needs),
            interface=settings.interface,
            compile_cache=CompileCacheTerms(name=run_name(job.run_dir), archive=str(archive)),
            preloader=job.workload.preloader,
        )
        if self.survey is not None:
            terms["survey"] = self.survey
        return terms

    def _admit(self, host: str, fitness: Fitness) -> None:
        """Raise unless the host has the platform of the others. Each warning is given for one host only."""
        with self._lock:
            is_first = self._platform is None
            self._platform = self._platform or fitness.platform
            warnings = sorted({problem.message for problem in fitness.problems} - self._warnings)
            self._warnings.update(warnings)
        if fitness.platform != self._platform:
            why = f"It would train on {fitness.platform}, and the other hosts on {self._platform}"
            raise UnfitHostError(host, f"{why}; give all the same build of torch and GPU_PLATFORM.")
        if is_first:
            self._report(
                events.HostsCheckedEvent(
                    host=host, platform=fitness.platform, detail=fitness.facts["devices"]
                )
            )
        for warning in warnings:
            self._report(events.WarningEvent(detail=f"{host}: {warning}"))

    def _set_aside(self, error: UnfitHostError) -> None:
        """Retire an unfit host for a while.

        Raises `ConfigError` if no host has passed, and none seems likely to.
        """
        job = self._job
        hosts = self._known_hosts()
        seconds = _SET_ASIDE_SECONDS
        with self._lock:
            is_new = error.host not in self._retired
            if is_new:
                self._retired.add(error.host)
                self._unfit.add(error.host)
            self._num_failed_checks += 1
            num_needed = job.fault_tolerance.min_replica_size * job.monarch.hosts_per_replica
            num_requests = job.num_allocations + job.num_spare_hosts
            has_tried_enough = self._num_failed_checks >= num_requests + _EXTRA_TRIES
            are_too_few_left = hosts is not None and len(hosts - self._retired) < num_needed
            is_hopeless = self._platform is None and (has_tried_enough or are_too_few_left)
        if is_new:
            self._report(events.HostRetiredEvent(host=error.host, detail=error.why, seconds=seconds))
            background.start("set aside", lambda: self._try_again_later(error.host, seconds))
        if is_hopeless:
            raise ConfigError(f"No host has passed its checks. {error}")

    def _try_again_later(self, host: str, seconds: float) -> None:
        if not self._closed.wait(seconds):
            self._try_again(host)

    def _try_again(self, host: str) -> None:
        with self._lock:
            if host not in self._unfit:
                return
            self._unfit.discard(host)
            self._retired.discard(host)
        self._report(events.HostReinstatedEvent(host=host))

    def _pause(self, seconds: float) -> None:
        """Wait inside `acquire`, and raise if the job has ended or that `acquire` is cancelled."""
        if self._closed.wait(seconds):
            raise RuntimeError("the job has ended")
        if getattr(self._acquiring, "name", None) in self._cancelled:
            raise RuntimeError("the job no longer wants these hosts")

    def _say_waiting(self, why: str) -> None:
        """Report why an `acquire` waits, unless the same reason was reported lately."""
        with self._lock:
            now = time.monotonic()
            if now - self._waits_reported_at.get(why, float("-inf")) < _REPEAT_WAIT_SECONDS:
                return
            self._waits_reported_at[why] = now
        self._report(events.QueuedEvent(detail=why))

    def _own_address(self, peers: list[str]) -> str:
        """Return an address of this host that those hosts can reach."""
        if interface := self._job.fault_tolerance.interface:
            with contextlib.suppress(ConfigError):  # A login node need not be on the training fabric.
                return net.interface_address(interface)
        for peer in peers:
            with contextlib.suppress(OSError):
                return net.address_towards(peer)
        raise ConfigError(
            f"This host cannot resolve or has no route to {', '.join(peers[:3]) or 'any node'}; "
            "run the controller on the cluster's network."
        )

    def _place(self, num_cores: int) -> Placement:
        num_threads = max(1, num_cores // self._job.monarch.procs_per_host)
        return Placement(environment={"OMP_NUM_THREADS": str(num_threads)})
