"""Keeps one replica's processes running on one replica's worth of hosts.

The cycle is: acquire hosts, spawn ranks, and when the ranks fail, kill them, record the exit and probe the
GPUs. The ranks are then restarted in place. If the hosts are lost or unfit, they are released, and the cycle
begins again with a new allocation. Meanwhile the roster gives the slot to a standby, if there is a standby.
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
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.meshes import AgentMesh, Allocation, RankMesh
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.rocm import DeviceFault, ReleaseWatch
from torchtitan_monarch.store import events

_CAUSE_SECONDS = 0.5
_MAX_STACKS = 4
_DRAINED_HOST_SECONDS = 30.0


@dataclass
class _Dying:
    """Holds a mesh of ranks from the decision to kill it until its exit is recorded.

    The loop may replace a provisional `failure`, and the thread that kills sets `is_being_killed`.
    """

    mesh: RankMesh
    failure: Failure
    is_being_killed: bool = False

    @property
    def is_provisional(self) -> bool:
        """Whether a truer cause may yet come: a killed rank's peers can raise before its agent reports."""
        return self.failure.cause == "exception" and not self.is_being_killed


class ReplicaHosts:
    """Holds the hosts of one replica or standby, and the mesh of ranks that runs there.

    Every method runs on the controller's loop. A step that waits runs on another thread, and the object is
    busy until the loop has that step's result.
    """

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self.agents: AgentMesh | None = None
        """The hosts, from the time that they are acquired until they are released."""

        self.mesh: RankMesh | None = None
        """The ranks, from their spawn until the decision to kill them."""

        self.is_dismissed = False
        self.last_error = ""
        self._is_busy = False
        self._is_lost = False
        """The hosts are gone or unfit, and are to be released."""

        self._dying: _Dying | None = None
        self._awaited: str | None = None
        """The name of the allocation that the scheduler has been asked for."""

        self._failed_starts = 0
        self._not_before = 0.0
        """The end of the back-off after a failed start."""

        self._rests_until = 0.0

    @property
    def is_given_up(self) -> bool:
        """Whether too many starts in a row have failed, and the next is not yet due."""
        return (
            self._failed_starts > self._context.job.monarch.max_restarts
            and self._context.now < self._not_before
        )

    @property
    def is_closed(self) -> bool:
        """Whether the replica has been dismissed, and has given everything back."""
        return self.is_dismissed and self.agents is None and not self._is_busy

    @property
    def is_resting(self) -> bool:
        return self._rests_until > self._context.now

    @property
    def names(self) -> list[str]:
        """The names of the meshes whose links are welcome."""
        dying = self._dying.mesh if self._dying else None
        return [mesh.name for mesh in (self.agents, self.mesh, dying) if mesh]

    def tick(self, *, wants_mesh: bool, are_others_heard: bool) -> None:
        """End what has failed, and begin the cycle's next step if none is under way."""
        entry = self._context.roster.state.entries.get(self.mesh.name) if self.mesh else None
        is_built = entry is not None and entry.status is not None
        if self.agents is not None and not self._is_lost:
            self._watch_hosts(self.agents, entry, are_others_heard=are_others_heard)
        if self._is_on_drained_host and not (entry and entry.member):
            self._end_mesh(SURPLUS)
        if is_built:
            self._failed_starts = 0
        else:
            self._watch_startup()
        if self._is_busy or self.mesh is not None:
            return
        if self.agents is not None and (self._is_lost or self.is_dismissed or self._is_on_drained_host):
            self._release()
        elif wants_mesh and self._may_start:
            if self.agents is None:
                self._acquire()
            else:
                self._spawn(self.agents)

    def _watch_hosts(self, agents: AgentMesh, entry: ReplicaEntry | None, *, are_others_heard: bool) -> None:
        """Give up hosts that are gone, silent, or about to be taken back."""
        context = self._context
        silence = context.now - min(agents.heard_at)
        patience = HOST_SILENCE_SECONDS
        if not are_others_heard:  # The controller's own link may be at fault.
            patience = max(patience, context.roster.state.rules.outage_seconds)
        is_training = entry is not None and entry.status is not None and entry.member is not None
        leased = agents.allocation.leased
        if why := next(filter(None, map(context.scheduler.why_lost, leased)), None):
            self._lose_hosts(why)
        elif entry is None and silence > patience:  # Hosts that run a replica are the roster's to judge.
            self._lose_hosts(f"{agents.most_silent_host} has been silent for {silence:.0f} s")
        elif any(host.has_notice for host in leased) and not self._is_busy and not is_training:
            # A replica that trains has had the notice too, and leaves after its next commit.
            self._lose_hosts("the scheduler is taking its hosts back", "preempted")

    def _watch_startup(self) -> None:
        timeout_seconds = self._context.job.monarch.startup_timeout_seconds
        if self.mesh is not None and self._context.now - self.mesh.started_at > timeout_seconds:
            detail = f"not ready after {timeout_seconds:g} s (monarch.startup_timeout_seconds)"
            self._end_mesh(Failure(cause="startup", detail=detail))

    @property
    def _may_start(self) -> bool:
        return self._context.now >= self._not_before and not self.is_resting and not self.is_dismissed

    def rest_until(self, until: float) -> None:
        """Start no ranks before that time, on slow hosts that are kept in case the job runs short."""
        self._rests_until = until

    def dismiss(self) -> None:
        """Give everything back, because the job can do without these hosts. Their ranks must hold no slot."""
        self.is_dismissed = True
        self._end_mesh(SURPLUS)
        if self._awaited is not None:
            self._context.scheduler.cancel(self._awaited)

    @property
    def _is_on_drained_host(self) -> bool:
        drained = self._context.roster.state.drained_hosts
        return self.agents is not None and not drained.isdisjoint(self.agents.allocation.hosts)

    def kill(self, failure: Failure) -> None:
        """End the ranks, as the roster has ordered."""
        if failure.cause == "host_lost":
            assert self.agents is not None
            self._lose_hosts(f"{self.agents.most_silent_host} does not answer: {failure.detail}")
        else:
            self._end_mesh(failure)

    def on_rank_died(self, name: str, detail: str, rank: int | None) -> None:
        """Take an agent's or Monarch's report of a death in the mesh `name`."""
        failure = Failure(cause="signal", detail=detail, rank=rank)
        if self.mesh is not None and name == self.mesh.name:
            self._end_mesh(failure)
        elif self._dying is not None and name == self._dying.mesh.name and self._dying.is_provisional:
            self._dying.failure = failure

    def _lose_hosts(self, why: str, cause: str = "host_lost") -> None:
        self._is_lost = True
        self._end_mesh(Failure(cause=cause, detail=why))

    def _end_mesh(self, failure: Failure) -> None:
        """Kill the ranks. The roster hears of the death at once, and of its cause from `_record_exit`."""
        context = self._context
        mesh, self.mesh = self.mesh, None
        if mesh is None:
            return
        dying = self._dying = _Dying(mesh, failure)
        self._is_busy = True
        context.roster.note_death(mesh.name, failure)

        def kill() -> list[str]:
            deadline = time.monotonic() + _CAUSE_SECONDS
            while dying.is_provisional and len(mesh.ranks) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            dying.is_being_killed = True
            return mesh.agents.kill(mesh.ranks, dump_stacks=failure.cause in ("hang", "startup"))

        if failure.cause == "host_lost":
            # This is for the hosts that are left, if any. It raises for the lost host.
            context.loop.offload(kill, lambda stacks: None)
            self._record_exit(mesh, failure)
            self._is_busy = False
        else:
            context.loop.offload(kill, lambda stacks: self._after_kill(dying, stacks))

    def blame(self, name: str) -> None:
        """Count the failure of the mesh `name` against its hosts, and retire a host that fails too often."""
        context = self._context
        for host in self._hosts_at_fault(name):
            if context.host_failures.record_failure(host, context.now):
                self._retire(host, f"{context.job.monarch.max_host_failures} failures within an hour")

    def clear_last_failure(self, name: str) -> None:
        """Take back the last failure that was counted against those hosts, because the data was at fault."""
        for host in self._hosts_at_fault(name):
            self._context.host_failures.clear_last_failure(host)

    def _hosts_at_fault(self, name: str) -> list[str]:
        dying = self._dying
        if dying is None or dying.mesh.name != name:
            return []
        hosts = dying.mesh.agents.allocation.hosts
        rank = dying.failure.rank
        return hosts if rank is None else [hosts[dying.mesh.host_index(rank)]]

    def _after_kill(self, dying: _Dying, stacks: Future[list[str]]) -> None:
        failure = dying.failure
        if stacks.exception() is not None:
            self._is_lost = True
        if self._is_lost and failure.cause not in ("preempted", "surplus"):
            failure = replace(
                failure, cause="host_lost", detail=f"its host does not answer\n{failure.detail}"
            )
        elif failure.cause in ("signal", "hang", "startup"):
            failure = _with_stacks(failure, stacks.result())
        self._record_exit(dying.mesh, failure)
        if self._is_lost:
            self._is_busy = False
        else:
            self._probe(dying.mesh.agents)

    def _record_exit(self, mesh: RankMesh, failure: Failure) -> None:
        """Tell the roster that the ranks are gone, and why. Back off if they never got as far as a slot."""
        roster = self._context.roster
        mesh.stop()
        if mesh.name not in roster.state.entries:
            roster.add(ev.Arrived(mesh.name, self._location(mesh)), 1)
        entry = roster.state.entries[mesh.name]
        roster.remove(mesh.name, failure)
        self._dying = None
        # The roster counts the failures of a replica that had a slot.
        if entry.member is None and entry.status is None and failure != SURPLUS:
            self._back_off(failure.headline)

    def _probe(self, agents: AgentMesh) -> None:
        """Probe the hosts before anything starts there, and again for as long as held memory falls."""
        context = self._context
        watches: dict[str, ReleaseWatch] = {}

        def on_probed(faults: Future[dict[str, DeviceFault]]) -> None:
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
            context.loop.offload(agents.check, on_probed)

        probe()

    def _retire(self, host: str, why: str) -> None:
        context = self._context
        if context.scheduler.retire(host, context.num_allocations * context.job.monarch.hosts_per_replica):
            self._is_lost = True
            seconds = context.host_failures.retire(host, context.now)
            context.emit(events.HostRetiredEvent(host=host, detail=why, seconds=seconds))
        else:
            context.emit(
                events.WarningEvent(detail=f"{host} is unsound ({why}), but there is no other to use.")
            )

    def _release(self) -> None:
        context = self._context
        agents, self.agents = self.agents, None
        assert agents is not None
        self._is_lost = False
        self._is_busy = True
        agents.stop()
        for host in agents.allocation.leased:
            host.is_surplus = self.is_dismissed
        context.roster.dismiss(agents.name)

        def on_released(released: Future[None]) -> None:
            self._is_busy = False
            error = released.exception()
            if error is not None:
                names = ", ".join(agents.allocation.hosts)
                context.emit(events.WarningEvent(detail=f"Could not give {names} back: {error!r}"))

        context.loop.offload(lambda: self._give_back(agents.allocation), on_released)

    def _give_back(self, allocation: Allocation) -> None:
        for host in allocation.leased:
            self._context.scheduler.release(host)

    def _acquire(self) -> None:
        context = self._context
        name = f"hosts{next(context.numbers)}"

        def acquire() -> AgentMesh:
            allocation = Allocation(
                name, context.scheduler.acquire(name, context.job.monarch.hosts_per_replica)
            )
            with contextlib.ExitStack() as on_error:
                on_error.callback(self._give_back, allocation)
                agents = AgentMesh(context.spawners, allocation, context.job, context.address)
                on_error.pop_all()
            return agents

        self._is_busy = True
        self._awaited = name
        context.loop.offload(acquire, self._after_acquire)

    def _after_acquire(self, acquired: Future[AgentMesh]) -> None:
        context = self._context
        self._is_busy = False
        self._awaited = None
        error = acquired.exception()
        if error is None:
            self.agents = acquired.result()
            self.agents.reset_silence(context.now)
            if self._is_on_drained_host:  # Kubernetes may have had no other.
                self._not_before = context.now + _DRAINED_HOST_SECONDS
            elif any(map(context.host_failures.was_retired, self.agents.allocation.hosts)):
                self._probe(self.agents)
        elif self.is_dismissed:
            return
        elif isinstance(error, ConfigError) and not context.roster.state.seated:
            context.roster.feed(ev.StopAsked(EXIT_BAD_INPUT, str(error)))
        else:
            context.emit(events.WarningEvent(detail=f"Could not get hosts for a replica: {error}"))
            self._back_off(f"could not get hosts: {error}")

    def _spawn(self, agents: AgentMesh) -> None:
        context = self._context
        if agents.leave_old_spawner():
            context.roster.dismiss(agents.name)
            agents.reset_silence(context.now)
        mesh = RankMesh(f"worker{next(context.numbers)}", agents, context.now)
        self.mesh = mesh
        context.loop.offload(
            lambda: mesh.spawn(context.job, context.roster.rules, context.address),
            lambda ranks: self._after_spawn(mesh, ranks),
        )

    def _after_spawn(self, mesh: RankMesh, ranks: Future[list[ProcessId]]) -> None:
        error = ranks.exception()
        if mesh is not self.mesh:  # It was ended while it was being spawned.
            mesh.stop()
        elif error is None:
            mesh.ranks = ranks.result()
            mesh.agents.watch(mesh.name, mesh.ranks)
            self._context.roster.add(ev.Arrived(mesh.name, self._location(mesh)), len(mesh.ranks))
            mesh.start()
        elif isinstance(error, ConfigError):
            self._end_mesh(Failure(cause="config", detail=str(error)))
        else:
            self._end_mesh(Failure(cause="startup", detail=str(error)))

    def _location(self, mesh: RankMesh) -> events.ProcessFields:
        log = str(self._context.job.log_path(mesh.name, None))
        return {
            "pids": [process.pid for process in mesh.ranks],
            "hosts": mesh.agents.allocation.hosts,
            "log": log,
        }

    def _back_off(self, error: str) -> None:
        monarch = self._context.job.monarch
        self._failed_starts += 1
        self.last_error = error
        delay = restart_delay(self._failed_starts, monarch.max_restarts, monarch.restart_backoff_seconds)
        self._not_before = self._context.now + delay


def _with_stacks(failure: Failure, stacks: list[str]) -> Failure:
    """Add a few ranks' stacks to a failure's detail, beginning with the rank at fault."""
    ranks = [rank for rank, stack in enumerate(stacks) if stack]
    ranks.sort(key=lambda rank: rank != failure.rank)
    detail = "it crashed" if ranks and failure.detail == processes.UNKNOWN_END else failure.detail
    for rank in ranks[:_MAX_STACKS]:
        detail += f"\n\nrank {rank}:\n{stacks[rank]}"
    return replace(failure, detail=detail)
