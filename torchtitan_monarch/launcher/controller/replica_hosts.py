"""One replica's worth of hosts, and the steps that keep processes running on them.

Processes that have failed are restarted in place. If the hosts are lost or unfit, they are exchanged
for a new allocation. Meanwhile the roster gives the slot to a standby, if there is one.
"""

import contextlib
import time
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_BAD_INPUT, ConfigError
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.restart_policy import restart_delay
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster.membership import SURPLUS
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.meshes import AgentMesh, RankMesh
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.rocm import DeviceFault, ReleaseWatch
from torchtitan_monarch.store import events

_CAUSE_SECONDS = 0.5
_MAX_STACKS = 4
_DRAINED_HOST_SECONDS = 30.0


@dataclass
class _Dying:
    mesh: RankMesh
    failure: Failure
    is_being_killed: bool = False

    @property
    def is_provisional(self) -> bool:
        """A killed rank's peers raise, and may say so before its agent has seen it die."""
        return self.failure.cause == "exception" and not self.is_being_killed


class ReplicaHosts:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._is_busy = False
        self._is_lost = False
        self._not_before = 0.0
        self._failed_starts = 0
        self._dying: _Dying | None = None
        self._awaited: str | None = None
        self.is_dismissed = False
        self.rests_until = 0.0
        """Its hosts are slow, and are kept only in case the job runs short."""

        self.hosts: AgentMesh | None = None
        self.mesh: RankMesh | None = None
        self.last_error = ""

    @property
    def is_given_up(self) -> bool:
        return (
            self._failed_starts > self._context.job.monarch.max_restarts
            and self._context.now < self._not_before
        )

    @property
    def is_closed(self) -> bool:
        """It was dismissed, and has given everything back."""
        return self.is_dismissed and self.hosts is None and not self._is_busy

    @property
    def names(self) -> list[str]:
        """Of the meshes whose links are welcome."""
        return [each.name for each in (self.hosts, self.mesh, self._dying and self._dying.mesh) if each]

    def tick(self, *, wants_mesh: bool, are_others_heard: bool) -> None:
        context, now = self._context, self._context.now
        entry = context.roster.state.entries.get(self.mesh.name) if self.mesh else None
        is_built = entry is not None and entry.status is not None
        if self.hosts is not None and not self._is_lost:
            silence = now - min(self.hosts.heard_at)
            patience = max(
                HOST_SILENCE_SECONDS, 0 if are_others_heard else context.roster.state.rules.outage_seconds
            )
            if why := context.scheduler.why_lost(self.hosts.allocation):
                self.lose_hosts(why)
            elif entry is None and silence > patience:  # Hosts that run a replica are the roster's to judge.
                self.lose_hosts(f"{self.silent_host} has been silent for {silence:.0f} s")
            elif (
                self.hosts.allocation.has_notice
                and not self._is_busy
                and not (is_built and entry and entry.member)
            ):
                # A replica that trains has had the notice too, and leaves after its next commit.
                self.lose_hosts("the scheduler is taking its hosts back", "preempted")
        if self._is_on_drained_host and not (entry and entry.member):
            self.end_mesh(SURPLUS)
        timeout_seconds = context.job.monarch.startup_timeout_seconds
        if is_built:
            self._failed_starts = 0
        elif self.mesh is not None and now - self.mesh.started_at > timeout_seconds:
            detail = f"not ready after {timeout_seconds:g} s (monarch.startup_timeout_seconds)"
            self.end_mesh(Failure(cause="startup", detail=detail))
        if self._is_busy or self.mesh is not None:
            return
        if self.hosts is not None and (self._is_lost or self.is_dismissed or self._is_on_drained_host):
            self._release()
        elif wants_mesh and now >= max(self._not_before, self.rests_until) and not self.is_dismissed:
            self._acquire() if self.hosts is None else self._spawn(self.hosts)

    def dismiss(self) -> None:
        """The job can do without it. It must hold no replica with a slot."""
        self.is_dismissed = True
        self.end_mesh(SURPLUS)
        if self._awaited is not None:
            self._context.scheduler.cancel(self._awaited)

    @property
    def _is_on_drained_host(self) -> bool:
        drained = self._context.roster.state.drained_hosts
        return self.hosts is not None and not drained.isdisjoint(self.hosts.allocation.hosts)

    @property
    def silent_host(self) -> str:
        assert self.hosts is not None
        return self.hosts.allocation.hosts[self.hosts.heard_at.index(min(self.hosts.heard_at))]

    def on_rank_died(self, name: str, detail: str, rank: int | None) -> None:
        failure = Failure(cause="signal", detail=detail, rank=rank)
        if self.mesh is not None and name == self.mesh.name:
            self.end_mesh(failure)
        elif self._dying is not None and name == self._dying.mesh.name and self._dying.is_provisional:
            self._dying.failure = failure

    def lose_hosts(self, why: str, cause: str = "host_lost") -> None:
        self._is_lost = True
        self.end_mesh(Failure(cause=cause, detail=why))

    def end_mesh(self, failure: Failure) -> None:
        mesh, self.mesh, context = self.mesh, None, self._context
        if mesh is None:
            return
        dying = self._dying = _Dying(mesh, failure)
        self._is_busy = True
        context.roster.feed(ev.Died(mesh.name))

        def kill() -> list[str]:
            deadline = time.monotonic() + _CAUSE_SECONDS
            while dying.is_provisional and len(mesh.ranks) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            dying.is_being_killed = True
            return mesh.hosts.kill(mesh.ranks, dump_stacks=failure.cause in ("hang", "startup"))

        if failure.cause == "host_lost":
            # For the hosts that are left, if any. It raises for the lost one.
            context.loop.offload(kill, lambda stacks: None)
            self._bury(mesh, failure)
            self._is_busy = False
        else:
            context.loop.offload(kill, lambda stacks: self._after_kill(dying, stacks))

    def blame(self, name: str) -> None:
        context = self._context
        for host in self._hosts_at_fault(name):
            if context.host_record.record_failure(host, context.now):
                self._retire(host, f"{context.job.monarch.max_host_failures} failures within an hour")

    def clear_last_failure(self, name: str) -> None:
        for host in self._hosts_at_fault(name):
            self._context.host_record.clear_last_failure(host)

    def _hosts_at_fault(self, name: str) -> list[str]:
        if (dying := self._dying) is None or dying.mesh.name != name:
            return []
        hosts, rank = dying.mesh.hosts.allocation.hosts, dying.failure.rank
        return hosts if rank is None else [hosts[dying.mesh.host_index(rank)]]

    def _after_kill(self, dying: _Dying, stacks: Future[list[str]]) -> None:
        failure = dying.failure
        if failure.cause not in ("preempted", "surplus") and (
            stacks.exception() is not None or self._is_lost
        ):
            failure = replace(
                failure, cause="host_lost", detail=f"its host does not answer\n{failure.detail}"
            )
        elif failure.cause in ("signal", "hang", "startup"):
            failure = _with_stacks(failure, stacks.result())
        self._is_lost |= stacks.exception() is not None
        self._bury(dying.mesh, failure)
        if self._is_lost:
            self._is_busy = False
        else:
            self._check(dying.mesh.hosts)

    def _bury(self, mesh: RankMesh, failure: Failure) -> None:
        roster = self._context.roster
        mesh.stop()
        if mesh.name not in roster.state.entries:
            roster.add(ev.Arrived(mesh.name, self._location(mesh)), 1)
        entry = roster.state.entries[mesh.name]
        roster.remove(mesh.name, failure)
        self._dying = None
        # A slot's failures count against the slot.
        if entry.member is None and entry.status is None and failure != SURPLUS:
            self._back_off(failure.headline)

    def _check(self, hosts: AgentMesh) -> None:
        """Probe the hosts before anything starts there, and again for as long as held memory falls."""
        context = self._context
        watches: dict[str, ReleaseWatch] = {}

        def settle(faults: Future[dict[str, DeviceFault]]) -> None:
            self._is_busy = False
            if faults.exception() is not None:
                self._is_lost = True
                return
            lasting = {}
            for host, fault in faults.result().items():
                if host not in watches and fault.held_bytes is not None:
                    context.emit(
                        events.NoteEvent(detail=f"Waiting for {host} to free its GPUs: {fault.detail}.")
                    )
                watch = watches.setdefault(host, ReleaseWatch())
                if not watch.is_worth_waiting(fault.held_bytes, context.now):
                    lasting[host] = fault
            for host, fault in lasting.items():
                self._retire(host, fault.detail)
            if faults.result() and not (lasting or self._is_lost or self.is_dismissed):
                probe()

        def probe() -> None:
            self._is_busy = True
            context.loop.offload(hosts.check, settle)

        probe()

    def _retire(self, host: str, why: str) -> None:
        context = self._context
        if context.scheduler.retire(host, context.num_allocations):
            self._is_lost = True
            seconds = context.host_record.retire(host, context.now)
            context.emit(events.HostRetiredEvent(host=host, detail=why, seconds=seconds))
        else:
            context.emit(
                events.WarningEvent(detail=f"{host} is unsound ({why}), but there is no other to use.")
            )

    def _release(self) -> None:
        hosts, self.hosts, self._is_lost, self._is_busy = self.hosts, None, False, True
        assert hosts is not None
        hosts.stop()
        hosts.allocation.is_surplus = self.is_dismissed
        self._context.roster.dismiss(hosts.name)

        def settle(released: Future[None]) -> None:
            self._is_busy = False
            if (error := released.exception()) is not None:
                names = ", ".join(hosts.allocation.hosts)
                self._context.emit(events.WarningEvent(detail=f"Could not give {names} back: {error!r}"))

        self._context.loop.offload(lambda: self._context.scheduler.release(hosts.allocation), settle)

    def _acquire(self) -> None:
        context, name = self._context, f"hosts{next(self._context.numbers)}"

        def acquire() -> AgentMesh:
            allocation = context.scheduler.acquire(name)
            with contextlib.ExitStack() as on_error:
                on_error.callback(context.scheduler.release, allocation)
                hosts = AgentMesh(context.spawners, allocation, context.job, context.address)
                on_error.pop_all()
            return hosts

        def settle(hosts: Future[AgentMesh]) -> None:
            self._is_busy, self._awaited = False, None
            if (error := hosts.exception()) is None:
                self.hosts = hosts.result()
                self.hosts.heard_at = [context.now] * len(self.hosts.allocation.hosts)
                if self._is_on_drained_host:  # Kubernetes may have had no other.
                    self._not_before = context.now + _DRAINED_HOST_SECONDS
                elif any(map(context.host_record.was_retired, self.hosts.allocation.hosts)):
                    self._check(self.hosts)
            elif self.is_dismissed:
                return
            elif isinstance(error, ConfigError) and not context.roster.state.seated:
                context.roster.feed(ev.StopAsked(EXIT_BAD_INPUT, str(error)))
            else:
                context.emit(events.WarningEvent(detail=f"Could not get hosts for a replica: {error}"))
                self._back_off(f"could not get hosts: {error}")

        self._is_busy, self._awaited = True, name
        context.loop.offload(acquire, settle)

    def _spawn(self, hosts: AgentMesh) -> None:
        context = self._context
        if hosts.leave_old_spawner():
            context.roster.dismiss(hosts.name)
            hosts.heard_at = [context.now] * len(hosts.heard_at)
        mesh = self.mesh = RankMesh(f"worker{next(context.numbers)}", hosts, context.now)

        def settle(ranks: Future[list[ProcessId]]) -> None:
            if mesh is not self.mesh:
                mesh.stop()
            elif (error := ranks.exception()) is None:
                mesh.ranks = ranks.result()
                hosts.watch(mesh.name, mesh.ranks)
                context.roster.add(ev.Arrived(mesh.name, self._location(mesh)), len(mesh.ranks))
                mesh.start()
            elif isinstance(error, ConfigError):
                self.end_mesh(Failure(cause="config", detail=str(error)))
            else:
                self.end_mesh(Failure(cause="startup", detail=str(error)))

        context.loop.offload(lambda: mesh.spawn(context.job, context.roster.rules, context.address), settle)

    def _location(self, mesh: RankMesh) -> events.ProcessFields:
        log = str(self._context.job.log_path(mesh.name, None))
        return {
            "pids": [process.pid for process in mesh.ranks],
            "hosts": mesh.hosts.allocation.hosts,
            "log": log,
        }

    def _back_off(self, error: str) -> None:
        monarch = self._context.job.monarch
        self._failed_starts += 1
        self.last_error = error
        delay = restart_delay(self._failed_starts, monarch.max_restarts, monarch.restart_backoff_seconds)
        self._not_before = self._context.now + delay


def _with_stacks(failure: Failure, stacks: list[str]) -> Failure:
    dumps = sorted(
        ((rank, stack) for rank, stack in enumerate(stacks) if stack), key=lambda d: d[0] != failure.rank
    )
    detail = "it crashed" if dumps and failure.detail == processes.UNKNOWN_END else failure.detail
    return replace(
        failure, detail=detail + "".join(f"\n\nrank {n}:\n{stack}" for n, stack in dumps[:_MAX_STACKS])
    )
