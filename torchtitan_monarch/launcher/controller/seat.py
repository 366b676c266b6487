"""One replica's worth of hosts, and the ladder that keeps a worker running on it.

A failed worker is restarted in place. If the hosts are lost or unfit, they are exchanged for a new
allocation. Meanwhile the supervisor gives the slot to a standby, if there is one.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.loop import Loop
from torchtitan_monarch.launcher.controller.meshes import Hosts, Worker
from torchtitan_monarch.launcher.controller.restart_policy import HostRecord, RestartBudget
from torchtitan_monarch.launcher.controller.watchdog import Pulse
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.messages import ProcessId
from torchtitan_monarch.launcher.schedulers.base import Scheduler

_HOST_SILENCE_SECONDS = 15.0
_CAUSE_SECONDS = 0.5


@dataclass
class Failure:
    cause: str
    detail: str
    rank: int | None = None

    @property
    def is_provisional(self) -> bool:
        """A killed rank's peers raise, and may say so before its agent has seen it die."""
        return self.cause == "exception"


@dataclass
class Site:
    """What all seats share."""

    job: Job
    loop: Loop
    scheduler: Scheduler
    controller: str
    reports: Any
    emit: Callable[..., None]
    on_death: Callable[[Worker], None]
    """Called at once, so that the survivors hear of it."""

    on_failure: Callable[[Worker | None, Failure], None]
    """Called when the worker is dead and the cause is known. None is a seat that cannot get hosts."""

    host_record: HostRecord
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)


class Seat:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._budget = RestartBudget(site.job.monarch.max_restarts, site.job.monarch.restart_backoff_seconds)
        self._is_busy = False
        self._not_before = 0.0
        self._dying: tuple[Worker, Failure] | None = None
        self._is_lost = False
        self.hosts: Hosts | None = None
        self.worker: Worker | None = None
        self.is_given_up = False

    def tick(self, now: float, *, wants_worker: bool) -> None:
        if self.hosts is not None and not self._is_lost:
            if why := self._site.scheduler.why_lost(self.hosts.allocation):
                self.lose_hosts(why)
            elif now - min(self.hosts.heard_at) > _HOST_SILENCE_SECONDS:
                host = self.hosts.allocation.hosts[self.hosts.heard_at.index(min(self.hosts.heard_at))]
                self.lose_hosts(f"{host} has been silent for {_HOST_SILENCE_SECONDS:.0f} s")
            elif self.hosts.allocation.has_notice and not self._is_busy:
                is_training = self.worker and self.worker.member and self.worker.is_ready
                if not is_training:  # One that is leaves by itself, at its next commit.
                    self.lose_hosts("the scheduler is taking its hosts back")
        if self.worker is not None and self.worker.is_ready:
            self._budget.failures_in_a_row = 0
        if self._is_busy or self.worker is not None or self.is_given_up:
            return
        if self._is_lost:
            self._release()
        elif wants_worker and now >= self._not_before:
            self._acquire() if self.hosts is None else self._spawn(self.hosts, now)

    def on_mesh_failure(self, name: str, detail: str) -> None:
        if self.hosts is not None and name == self.hosts.name:
            self.lose_hosts(f"its agent failed: {detail}")
        else:
            self.on_crash(name, detail)

    def on_crash(self, worker_name: str, detail: str, rank: int | None = None) -> None:
        if self.worker is not None and worker_name == self.worker.name:
            self.fail(Failure("signal", detail, rank))
        elif self._dying and worker_name == self._dying[0].name and self._dying[1].is_provisional:
            failure = self._dying[1]
            failure.cause, failure.detail, failure.rank = "signal", detail, rank

    def lose_hosts(self, why: str) -> None:
        self._is_lost = True
        self.fail(Failure("host_lost", why))

    def fail(self, failure: Failure) -> None:
        worker, self.worker = self.worker, None
        if worker is None:
            return
        self._is_busy, self._dying = True, (worker, failure)
        self._site.on_death(worker)

        def put_down() -> list[str]:
            deadline = time.monotonic() + _CAUSE_SECONDS
            while failure.is_provisional and len(worker.ranks) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            self._dying = None  # Deaths from here on are of our own doing.
            return worker.hosts.put_down(worker.ranks, dump_stacks=failure.cause in ("hang", "startup"))

        if failure.cause == "host_lost":
            self._site.loop.offload(put_down)  # For the hosts that are left, if any.
            worker.stop()
            self._is_busy = False
            self._site.on_failure(worker, failure)
        else:
            self._site.loop.offload(put_down, lambda stacks: self._after_death(worker, failure, stacks))

    def _after_death(self, worker: Worker, failure: Failure, stacks: Future[list[str]]) -> None:
        site = self._site
        worker.stop()
        if stacks.exception() is not None or self._is_lost:
            self._is_lost = True
            failure.cause, failure.detail = "host_lost", f"its host does not answer\n{failure.detail}"
        elif failure.cause in ("signal", "hang", "startup"):
            dumps = [(rank, stack) for rank, stack in enumerate(stacks.result()) if stack]
            if dumps and failure.detail == processes.UNKNOWN_END:
                failure.detail = "it crashed"
            dumps.sort(key=lambda dump: dump[0] != failure.rank)
            failure.detail += "".join(f"\n\nrank {rank}:\n{stack}" for rank, stack in dumps[:4])
        site.on_failure(worker, failure)
        if worker.member is None and not worker.is_ready:  # A slot's failures are its own budget's.
            self._back_off(failure.detail)
        if not worker.is_struck and failure.cause in ("signal", "hang", "exception", "startup"):
            blamed = worker.hosts.allocation.hosts if failure.rank is None else [worker.host_of(failure.rank)]
            for host in blamed:
                if site.host_record.record_failure(host, time.monotonic()):
                    self._retire(host, f"{site.job.monarch.max_host_failures} failures within an hour")
        if self._is_lost:
            self._is_busy = False
        else:
            site.loop.offload(worker.hosts.check, self._after_check)

    def _after_check(self, problems: Future[dict[str, str]]) -> None:
        self._is_busy = False
        if problems.exception() is not None:
            self._is_lost = True
            return
        for host, problem in problems.result().items():
            self._retire(host, problem)

    def _retire(self, host: str, why: str) -> None:
        if self._site.scheduler.retire(host):
            self._is_lost = True
            self._site.emit("host_retired", host=host, detail=why)
        else:
            self._site.emit("warning", detail=f"{host} is unsound ({why}), but there is no other to use.")

    def _release(self) -> None:
        hosts, self.hosts, self._is_lost, self._is_busy = self.hosts, None, False, True
        assert hosts is not None
        hosts.stop()
        self._site.loop.offload(
            lambda: self._site.scheduler.release(hosts.allocation), lambda _: setattr(self, "_is_busy", False)
        )

    def _acquire(self) -> None:
        site, name = self._site, f"hosts{next(self._site.numbers)}"

        def acquire() -> Hosts:
            allocation = site.scheduler.acquire(name)
            with contextlib.ExitStack() as on_error:
                on_error.callback(site.scheduler.release, allocation)
                hosts = Hosts(allocation, site.reports)
                on_error.pop_all()
            return hosts

        def settle(hosts: Future[Hosts]) -> None:
            self._is_busy = False
            if (error := hosts.exception()) is None:
                self.hosts = hosts.result()
            elif isinstance(error, ConfigError):
                self.is_given_up = True
                site.on_failure(None, Failure("config", str(error)))
            else:
                site.emit("warning", detail=f"Could not get hosts for a replica: {error}")
                self._back_off(f"could not get hosts: {error}")

        self._is_busy = True
        site.loop.offload(acquire, settle)

    def _spawn(self, hosts: Hosts, now: float) -> None:
        site = self._site
        worker = self.worker = Worker(f"worker{next(site.numbers)}", hosts, now)

        def settle(ranks: Future[list[ProcessId]]) -> None:
            if worker is not self.worker:
                worker.stop()
            elif (error := ranks.exception()) is None:
                worker.ranks = ranks.result()
                worker.pulses = [(Pulse(), time.monotonic())] * len(worker.ranks)
                hosts.watch(worker.name, worker.ranks)
            else:
                cause = getattr(error, "exception", error)  # Monarch wraps what an endpoint raised.
                is_config = isinstance(cause, ConfigError)
                self.fail(Failure("config", str(cause)) if is_config else Failure("startup", str(error)))

        site.loop.offload(lambda: worker.spawn(site.job, site.controller, site.reports), settle)

    def _back_off(self, detail: str) -> None:
        seconds = self._budget.record_failure(0)
        if seconds is None:
            self.is_given_up = True
            self._site.on_failure(None, Failure("startup", detail))
        else:
            self._not_before = time.monotonic() + seconds
