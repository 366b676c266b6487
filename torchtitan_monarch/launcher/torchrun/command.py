"""The `lighthouse` command hosts the roster and the Lighthouse of one job at a time.

Unlike the controller, it starts and kills no process, and may not see the run folder. It learns what the job
is from the first replica that asks to join, finds out about deaths by probing each process's beacon, and has
a replica write its events. It can be restarted in mid-job.
"""

import functools
import math
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch import net
from torchtitan_monarch.access.secret_files import user_secret, user_secret_path
from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.lighthouse import Lighthouse
from torchtitan_monarch.ft.protocol.messages import Failure, Message
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry
from torchtitan_monarch.ft.roster.alerts import AlertMonitor
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.host import TICK_SECONDS, RosterHost
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import (
    DoNotRestart,
    EventMessage,
    Hello,
    JoinRequest,
    LinkRefusal,
    Peer,
    RelayedAnswer,
    RelayedRequest,
    ReportOfStore,
    Welcome,
)
from torchtitan_monarch.ft.roster.safeguards import SafeguardMonitor
from torchtitan_monarch.launcher.torchrun.peers import ProbeResult, StoreWatch, probe
from torchtitan_monarch.observe.alerts import Notifier
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_PROBE_AGAIN_SECONDS = 0.25
# A probe of a host that does not answer takes a thread for seconds.
_PROBE_UNREACHABLE_AGAIN_SECONDS = 5.0
_PROCESS_ENDED = Failure(cause="unknown", detail="its process has ended; torchrun's output has the cause")
_TWO_LIGHTHOUSES = (
    "Replica {slot} trains in the same dump_folder under another lighthouse. Give all replicas the same "
    "TORCHFT_LIGHTHOUSE, or each job a dump_folder of its own."
)
_TWO_FOLDERS = (
    "This lighthouse serves replicas with another dump_folder. Give all replicas the same one, on a file "
    "system that they share, or give each job a lighthouse of its own."
)


def serve(bind: str, alerts: AlertsConfig | None = None) -> int:
    """Serve replicas that run under torchrun, until interrupted. Return the exit status."""
    secret = user_secret()
    try:
        host, port = net.split_address(bind)
        is_everywhere = host in ("0.0.0.0", "[::]")
        listener = socket.create_server(("0.0.0.0" if is_everywhere else host, port), backlog=1024)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {bind!r} ({error}); pass --bind HOST:PORT with a free port."
        ) from error
    if is_everywhere:
        host = socket.gethostname()
    service = _Service(listener, host, secret, alerts or AlertsConfig())
    interrupts: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: interrupts.append(number))
    note = f"Replicas need the secret in {user_secret_path()}. Copy it to hosts with another home folder."
    print(f"note: {note}", file=sys.stderr, flush=True)
    print(f"export TORCHFT_LIGHTHOUSE=http://{host}:{listener.getsockname()[1]}", flush=True)
    while not interrupts:
        service.serve_one_tick()
    service.close()
    return EXIT_COMPLETED


@dataclass
class _KnownProcess:
    """The roster keeps track of each process that has connected, or that the run folder names."""

    peer: Peer
    probed_at: float = -math.inf
    """Infinite while a probe is under way."""

    is_dead: bool = False
    is_unreachable: bool = False


class _Service:
    """The service outlives jobs. It has the sockets, and decides when a new job begins.

    All of it runs on the main thread's event loop. Only the probes run elsewhere, and report back.
    """

    def __init__(self, listener: socket.socket, host: str, secret: str, alerts: AlertsConfig) -> None:
        self._host = host
        self._secret = secret
        self._alerts = alerts
        self._notifier = Notifier(alerts)
        self._loop = EventLoop()
        self._server = LinkServer(
            "lighthouse",
            listener,
            secret,
            self._loop,
            self._greet,
            self._on_message,
            report=lambda detail: self._loop.post(lambda: self._warn(detail)),
        )
        self._bound_to = listener.getsockname()[0]
        self._lighthouse = Lighthouse(self._bound_to)
        self._job: _Job | None = None

    def serve_one_tick(self) -> None:
        self._loop.run_for(self._job.roster.rest_seconds if self._job else TICK_SECONDS)
        job = self._job
        if job is None:
            return
        for process in job.start_due_probes():
            self._loop.offload(
                functools.partial(probe, process.peer, self._secret),
                functools.partial(self._on_probed, job, process),
            )
        job.tick()

    def close(self) -> None:
        self._notifier.close()

    def _greet(self, hello: Hello) -> list[Message]:
        request = hello.join_request
        if request is None:  # This is a copy store, or a rank that follows whatever its rank 0 was told.
            return [Welcome(roster=self._job.roster.state.id if self._job else "")]
        if request.version != __version__:
            versions = f"torchtitan-monarch {request.version}, and the lighthouse has {__version__}"
            return [LinkRefusal(detail=f"This replica has {versions}; install the same on every host.")]
        if self._job is None or self._job.is_replaced_by(hello.name, request):
            self._job = _Job(
                request, self._loop, self._server, self._alerts, self._notifier, self._replace_lighthouse
            )
            self._job.roster.feed(ev.LighthouseMoved(self._new_url()))
        return self._job.greet(hello.name, request)

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        if self._job is not None:
            self._job.on_message(name, rank, message)

    def _on_probed(self, job: "_Job", process: _KnownProcess, outcome: Future[ProbeResult]) -> None:
        result = outcome.result()
        if job is not self._job:
            return
        state = job.roster.state
        job.on_probed(process, result)
        is_under_another_roster = (
            result.roster not in ("", state.id) and process.peer.name not in state.entries
        )
        if is_under_another_roster and not state.epoch:
            for name in state.entries:
                self._server.dismiss(name, _TWO_LIGHTHOUSES.format(slot=process.peer.slot))
            self._job = None

    def _replace_lighthouse(self, roster: RosterHost) -> None:
        self._lighthouse.close()
        self._lighthouse = Lighthouse(self._bound_to)
        moved = ev.LighthouseMoved(self._new_url())
        self._loop.post(lambda: roster.feed(moved))

    def _new_url(self) -> str:
        return self._lighthouse.new_url().replace(self._bound_to, self._host)

    def _warn(self, detail: str) -> None:
        print(f"warning: {detail}", file=sys.stderr, flush=True)
        if self._job is not None:
            self._job.warn(detail)


class _Job:
    """A launch has a roster, the processes that it knows of, and events that are yet to be written."""

    def __init__(
        self,
        first: JoinRequest,
        loop: EventLoop,
        server: LinkServer,
        alerts: AlertsConfig,
        notifier: Notifier,
        replace_lighthouse: Callable[[RosterHost], None],
    ) -> None:
        """`first` is the request of the replica that came first, which all others must match."""
        self._first = first
        self._server = server
        self._alerts = alerts
        self._replace_lighthouse = replace_lighthouse
        size = first.size or first.rules.num_replicas
        self.roster = RosterHost(first.rules, server, self._emit, self._carry_out, first.saved_step, size)
        self._alert_monitor = AlertMonitor(alerts, notifier, first.run_dir, self._emit)
        self._safeguards = SafeguardMonitor("torchrun", self._emit)
        self._processes: dict[str, _KnownProcess] = {}
        self._stores = StoreWatch(loop, server, self.roster.remove_store)

        self._unwritten: deque[EventMessage] = deque()
        self._recorded_starts: set[tuple[int, int]] = set()
        """The slots and attempts whose start an earlier roster has recorded."""

        self._may_write_events = False
        """The roster knows whether the job is new, and so whether `job_started` must come first."""

        self._printed_wait = ""
        self._is_finished = False

    # Joining.

    def is_replaced_by(self, name: str, request: JoinRequest) -> bool:
        """Say whether a process begins a new launch, and is not a restart by torchrun within this job."""
        state = self.roster.state
        if name in state.entries:
            return False
        is_restart = request.is_restart and request.rules.job == state.rules.job
        if state.ending is None:
            # torchrun counts no restart when a new node joins, but the other nodes' stores show the job.
            is_in_memory = state.memory.need is not None and request.rules.job == state.rules.job
            return not (state.entries or is_restart or is_in_memory)
        exit_status = state.ending.result.exit_status
        if exit_status == EXIT_FAILED and request.is_restart and request.run_dir == self._first.run_dir:
            is_restart = True  # A folder that was deleted comes back with a new id.
        was_preempted = exit_status == EXIT_STOPPED and not state.is_stopped_by_command
        return not is_restart or was_preempted

    def greet(self, name: str, request: JoinRequest) -> list[Message]:
        """Answer a rank 0 that has connected, for the first time or again."""
        state = self.roster.state
        is_new = name not in state.entries
        if is_new and state.ending is not None and state.ending.result.exit_status != EXIT_COMPLETED:
            unwritten = list(self._unwritten)  # There may be no other process left to write them.
            self._unwritten.clear()
            return [*unwritten, LinkRefusal(detail=f"The job has ended. {state.ending.result.detail}")]
        if problem := _find_mismatch(self._first, request):
            return [LinkRefusal(detail=problem)]
        for peer in request.peers:
            process = self._processes.setdefault(peer.name, _KnownProcess(peer))
            if peer.has_ended:
                process.peer = peer
        if is_new:
            self._add(name, request)
        return [Welcome(roster=state.id)]

    def _add(self, name: str, request: JoinRequest) -> None:
        slot, attempt, _ = request.member
        self._processes[name] = _KnownProcess(Peer(name=name, slot=slot, beacon=request.beacon))
        if request.was_admitted:
            self._recorded_starts.add((slot, attempt))
        arrived = ev.Arrived(name, request.location, slot, attempt, request.last_epoch, request.was_admitted)
        self.roster.add(arrived, request.num_ranks)

    # Running the roster.

    def on_message(self, name: str, rank: int, message: Message) -> None:
        if isinstance(message, ReportOfStore) and message.job == self._first.rules.job:
            if message.is_leaving and not self.roster.state.entries:
                return self.roster.remove_store(name)  # The next launch is a new job, which reads the disk.
            self._stores.hear(name, message.report, self.roster.state.now)
            if self.roster.state.ending is not None:  # Its agent may restart refused ranks for a long time.
                self._server.send(name, rank, DoNotRestart())
        if not isinstance(message, RelayedRequest):
            self.roster.on_message(name, rank, message)
        elif name in self.roster.state.entries:
            answer = self.roster.ask(message.request)
            self._server.send(name, rank, RelayedAnswer(number=message.number, answer=answer))

    def tick(self) -> None:
        """Let the roster decide, and then send its events and, after those, its orders."""
        before = self.roster.state
        absent = []
        unreachable = []
        for name, process in self._processes.items():
            if process.is_dead or name in before.entries:
                continue
            if not process.is_unreachable:
                absent.append(process.peer.slot)
            elif not process.peer.has_ended:
                unreachable.append(process.peer.slot)
        self._stores.probe_the_absent(before.now)
        silent_hosts = self._stores.silent_hosts(before.now)
        facts = ev.RosterTick(absent=tuple(absent), unreachable=tuple(unreachable), silent_hosts=silent_hosts)
        self.roster.decide(lambda name, rank: None, facts)
        self._alert_monitor.watch(self.roster.state)
        self._safeguards.watch(self.roster.state)
        self._announce_start_and_end()
        told_to_quit = {name for name, orders in before.outbox.sent.items() if orders.quit}
        self._send_events(told_to_quit)
        self.roster.send_orders()

    def _carry_out(self, effect: fx.LauncherEffect) -> None:
        match effect:
            case fx.Kill(name):  # The process obeys its order to quit, and torchrun may start another.
                state = self.roster.state
                entry = state.entries.get(name)
                if entry is not None and entry.is_leaving and membership.is_unwanted(state, entry):
                    for rank in range(self._first.num_ranks):
                        self._server.send(name, rank, DoNotRestart())
            case fx.ReplaceLighthouse():
                self._replace_lighthouse(self.roster)
            case fx.BlameHost() | fx.ClearHostFailure() | fx.ReleaseHosts() | fx.BarHost():
                pass  # The user chooses the hosts.
            case _:
                assert_never(effect)

    # Probing the processes that are not connected.

    def start_due_probes(self) -> list[_KnownProcess]:
        """Return the processes to probe now. None is due again until `on_probed` has had its result."""
        now = time.monotonic()
        due = []
        for name, process in self._processes.items():
            is_lost = process.is_unreachable and name not in self.roster.state.entries
            if process.is_dead or self._server.is_connected(name) or (is_lost and process.peer.has_ended):
                continue
            interval = _PROBE_UNREACHABLE_AGAIN_SECONDS if is_lost else _PROBE_AGAIN_SECONDS
            if now - process.probed_at > interval:
                process.probed_at = math.inf
                due.append(process)
        return due

    def on_probed(self, process: _KnownProcess, result: ProbeResult) -> None:
        process.probed_at = time.monotonic()
        process.is_dead = result.state == "dead"
        process.is_unreachable = result.state == "unreachable"
        entry = self.roster.state.entries.get(process.peer.name)
        if process.is_dead and entry is not None:
            self.roster.remove(entry.name, entry.failure or _PROCESS_ENDED)

    # Having the events written.

    def warn(self, detail: str) -> None:
        if not self._is_finished:
            self._emit(events.WarningEvent(detail=detail))

    def _emit(self, event: events.RunEvent) -> None:
        is_start = isinstance(event, events.ReplicaStartedEvent)
        if is_start and (event.replica, event.attempt) in self._recorded_starts:
            return
        if isinstance(event, events.FaultCostEvent):
            print(f"note: {event.detail}", file=sys.stderr, flush=True)
        self._unwritten.append(EventMessage(event={"time": time.time(), **events.to_raw(event)}))

    def _announce_start_and_end(self) -> None:
        state = self.roster.state
        if state.epoch and not self._may_write_events:
            self._may_write_events = True
            start = state.epochs.start
            is_from_disk = start is not None and start.copy is None and start.memory is None
            if is_from_disk and not self._first.is_restart:
                self._put_job_started_first()
        waiting = state.progress.waiting
        if not self._may_write_events and waiting != self._printed_wait:
            self._printed_wait = waiting
            if waiting:
                print(f"note: {waiting}", file=sys.stderr, flush=True)
        if state.ending is not None and not self._is_finished:
            self._is_finished = True
            self._may_write_events = True
            self._emit(self.roster.finished_event(state.ending.result))

    def _put_job_started_first(self) -> None:
        started = replace(
            self._first.job_started,
            time=self._unwritten[0].event["time"] if self._unwritten else time.time(),
            stall_seconds=self._alerts.stall_seconds,
            short_seconds=self._alerts.short_seconds,
        )
        self._unwritten.appendleft(EventMessage(event=events.to_raw(started)))

    def _send_events(self, told_to_quit: set[str]) -> None:
        """Send the unwritten events to the replica that is likeliest to get them into the run folder."""
        state = self.roster.state
        able = [e for e in state.entries.values() if e.stall is None and self._server.is_connected(e.name)]
        if state.ending is None:  # A replica that was told to quit may have closed its log. Others will come.
            able = [entry for entry in able if entry.name not in told_to_quit]
        if not able or not self._may_write_events:
            return
        writer = max(able, key=_fitness_to_write)
        while self._unwritten:
            self._server.send(writer.name, 0, self._unwritten.popleft())


def _fitness_to_write(entry: ReplicaEntry) -> tuple[bool, bool]:
    """A replica that has closed is waiting for the roster's final orders, so its log is open."""
    has_closed = entry.status is not None and entry.status.ending is not None
    return has_closed, not entry.is_dying


def _find_mismatch(first: JoinRequest, other: JoinRequest) -> str | None:
    """Return why a replica cannot train with the one that came first, if it cannot."""
    if first.rules.job != other.rules.job:
        return _TWO_FOLDERS
    differences = [
        f"{key} is {other.settings.get(key, 'unset')} here and {first.settings.get(key, 'unset')} there"
        for key in sorted(first.settings.keys() | other.settings.keys())
        if first.settings.get(key) != other.settings.get(key)
    ]
    if not differences:
        return None
    is_resized = any(difference.startswith("fault_tolerance.num_replicas") for difference in differences)
    hint = " To grow the job, run `torchtitan-monarch scale` and keep num_replicas." if is_resized else ""
    return (
        f"This replica's settings differ from those of replica {first.member.slot}, which came first: "
        f"{'; '.join(differences[:8])}. Give all replicas the same.{hint}"
    )
