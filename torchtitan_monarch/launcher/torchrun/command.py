"""The `lighthouse` command: the roster and the Lighthouse of one job at a time."""

import functools
import signal
import socket
import sys
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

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
    Welcome,
)
from torchtitan_monarch.launcher.torchrun.peers import ProbeResult, probe
from torchtitan_monarch.observe.alerts import Notifier
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_LOOK_AGAIN_SECONDS = 0.25
# A look at a host that does not answer takes a thread for seconds.
_LOOK_AFAR_AGAIN_SECONDS = 5.0
_TWO_LIGHTHOUSES = (
    "Replica {slot} trains in the same dump_folder under another lighthouse. Give all replicas the same "
    "TORCHFT_LIGHTHOUSE, or each job a dump_folder of its own."
)
_TWO_FOLDERS = (
    "This lighthouse serves replicas with another dump_folder. Give all replicas the same one, on a file "
    "system that they share, or give each job a lighthouse of its own."
)


@dataclass
class _Known:
    peer: Peer
    looked_at: float = float("-inf")
    is_dead: bool = False
    is_unreachable: bool = False


@dataclass
class _Job:
    first: JoinRequest
    host: RosterHost
    alert_monitor: AlertMonitor
    known: dict[str, _Known] = field(default_factory=dict)
    unwritten: deque[EventMessage] = field(default_factory=deque)
    """The roster's events. This process may not see the run folder, so a replica writes them."""

    recorded: set[tuple[int, int]] = field(default_factory=set)
    """Slots and attempts whose start an earlier roster has recorded."""

    last_wait: str = ""
    is_announced: bool = False
    is_finished: bool = False


class _Service:
    def __init__(self, listener: socket.socket, host: str, secret: str, alerts: AlertsConfig) -> None:
        self._alerts, self.notifier = alerts, Notifier(alerts)
        self.loop = EventLoop()
        self._secret = secret
        self._server = LinkServer(
            "lighthouse",
            listener,
            secret,
            self.loop,
            self._greet,
            self._on_message,
            report=lambda detail: self.loop.post(lambda: self._warn(detail)),
        )
        self._bound_to, self._host = listener.getsockname()[0], host
        self._lighthouse = Lighthouse(self._bound_to)
        self._job: _Job | None = None

    @property
    def rest_seconds(self) -> float:
        return self._job.host.rest_seconds if self._job else TICK_SECONDS

    def tick(self) -> None:
        if (job := self._job) is None:
            return
        self._look_for_absentees(job)
        entries = job.host.state.entries
        absent = [known for name, known in job.known.items() if not known.is_dead and name not in entries]
        strangers = tuple(known.peer.slot for known in absent if not known.is_unreachable)
        unreachable = tuple(
            known.peer.slot for known in absent if known.is_unreachable and not known.peer.has_ended
        )
        quitting = {name for name, orders in job.host.state.sent.items() if orders.quit}
        job.host.decide(lambda name, rank: None, strangers, unreachable)
        state = job.host.state
        job.alert_monitor.watch(state)
        if state.epoch and not job.is_announced:
            job.is_announced = True
            if state.start is not None and state.start.copy is None and not job.first.is_restart:
                started = replace(
                    job.first.job_started,
                    time=job.unwritten[0].event["time"] if job.unwritten else time.time(),
                    stall_seconds=self._alerts.stall_seconds,
                    short_seconds=self._alerts.short_seconds,
                )
                job.unwritten.appendleft(EventMessage(event=events.to_raw(started)))
        if not job.is_announced and state.waiting != job.last_wait:  # No event can be written yet.
            job.last_wait = state.waiting
            if state.waiting:
                print(f"note: {state.waiting}", file=sys.stderr, flush=True)
        if state.ending is not None and not job.is_finished:
            job.is_finished = job.is_announced = True
            self._emit(job.host.finished_event())
        able = [e for e in state.entries.values() if e.stall is None and self._server.is_connected(e.name)]
        if state.ending is None:  # One that was told to quit may have closed its log. Others will come.
            able = [entry for entry in able if entry.name not in quitting]
        if able and job.is_announced:
            writer = min(able, key=lambda entry: (not (entry.status and entry.status.ending), entry.is_dying))
            while job.unwritten:
                self._server.send(writer.name, 0, job.unwritten.popleft())
        job.host.send_orders()

    def _greet(self, hello: Hello) -> list[Message]:
        job, application = self._job, hello.application
        if application is None:
            return [Welcome(roster=job.host.state.id if job else "")]
        if application.version != __version__:
            versions = f"torchtitan-monarch {application.version}, and the lighthouse has {__version__}"
            return [LinkRefusal(detail=f"This replica has {versions}; install the same on every host.")]
        if job is None or self._is_new_launch(job, hello.name, application):
            job = self._job = self._new_job(application)
        ending = job.host.state.ending
        if (
            ending is not None
            and ending.exit_status != EXIT_COMPLETED
            and hello.name not in job.host.state.entries
        ):
            records, job.unwritten = job.unwritten, deque()
            return [*records, LinkRefusal(detail=f"The job has ended. {ending.detail}")]
        if problem := _find_mismatch(job.first, application):
            return [LinkRefusal(detail=problem)]
        for peer in application.peers:
            known = job.known.setdefault(peer.name, _Known(peer))
            if peer.has_ended:
                known.peer = peer
        if hello.name not in job.host.state.entries:
            job.known[hello.name] = _Known(
                Peer(name=hello.name, slot=application.member.slot, beacon=application.beacon)
            )
            slot, attempt, _ = application.member
            if application.was_admitted:
                job.recorded.add((slot, attempt))
            arrived = ev.Arrived(
                hello.name,
                application.location,
                slot,
                attempt,
                application.last_epoch,
                application.was_admitted,
            )
            job.host.add(arrived, application.num_ranks)
        return [Welcome(roster=job.host.state.id)]

    def _is_new_launch(self, job: _Job, name: str, application: JoinRequest) -> bool:
        """As opposed to a process that torchrun has restarted, which belongs to the job that it left."""
        state = job.host.state
        if name in state.entries:
            return False
        is_restart = application.is_restart and application.rules.job == state.rules.job
        if state.ending is not None:
            if state.ending.exit_status == EXIT_FAILED:  # A folder that was deleted comes back with a new id.
                is_restart |= application.is_restart and application.run_dir == job.first.run_dir
            was_preempted = state.ending.exit_status == EXIT_STOPPED and not state.is_stopped_by_command
            return not is_restart or was_preempted
        return not state.entries and not is_restart

    def _new_job(self, application: JoinRequest) -> _Job:
        rules, saved_step = application.rules, application.saved_step
        size = application.size or rules.num_replicas
        host = RosterHost(rules, self._server, self._emit, self._carry_out, saved_step, size)
        host.feed(ev.LighthouseMoved(self._lighthouse.new_url().replace(self._bound_to, self._host)))
        return _Job(
            application, host, AlertMonitor(self._alerts, self.notifier, application.run_dir, self._emit)
        )

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        if (job := self._job) is None:
            return
        if not isinstance(message, RelayedRequest):
            job.host.on_message(name, rank, message)
        elif name in job.host.state.entries:
            self._server.send(
                name, rank, RelayedAnswer(number=message.number, answer=job.host.ask(message.request))
            )

    def _emit(self, event: events.RunEvent) -> None:
        assert self._job is not None
        if (
            isinstance(event, events.ReplicaStartedEvent)
            and (event.replica, event.attempt) in self._job.recorded
        ):
            return
        self._job.unwritten.append(EventMessage(event={"time": time.time(), **events.to_raw(event)}))

    def _warn(self, detail: str) -> None:
        print(f"warning: {detail}", file=sys.stderr, flush=True)
        if self._job is not None and not self._job.is_finished:
            self._emit(events.WarningEvent(detail=detail))

    def _carry_out(self, effect: fx.RosterEffect) -> None:
        if (job := self._job) is None:
            return
        if isinstance(effect, fx.Kill) and (entry := job.host.state.entries.get(effect.name)):
            if entry.is_leaving and membership.is_unwanted(job.host.state, entry):
                for rank in range(job.first.num_ranks):
                    self._server.send(entry.name, rank, DoNotRestart())
        elif isinstance(effect, fx.ReplaceLighthouse):
            self._lighthouse.close()
            self._lighthouse = Lighthouse(self._bound_to)
            url = self._lighthouse.new_url().replace(self._bound_to, self._host)
            self.loop.post(lambda: job.host.feed(ev.LighthouseMoved(url)))

    def _look_for_absentees(self, job: _Job) -> None:
        now = time.monotonic()
        for name, known in job.known.items():
            is_afar = known.is_unreachable and name not in job.host.state.entries
            if is_afar and known.peer.has_ended:
                continue
            is_due = now - known.looked_at > (_LOOK_AFAR_AGAIN_SECONDS if is_afar else _LOOK_AGAIN_SECONDS)
            if is_due and not known.is_dead and not self._server.is_connected(name):
                known.looked_at = float("inf")
                self.loop.offload(
                    functools.partial(probe, known.peer, self._secret),
                    functools.partial(self._on_sighting, job, known),
                )

    def _on_sighting(self, job: _Job, known: _Known, result: Future[ProbeResult]) -> None:
        known.looked_at, sighting, state = time.monotonic(), result.result(), job.host.state
        if job is not self._job:
            return
        entry = state.entries.get(known.peer.name)
        if sighting.state == "dead" and entry is not None:
            unknown = Failure(
                cause="unknown", detail="its process has ended; torchrun's output has the cause"
            )
            job.host.remove(entry.name, entry.failure or unknown)
        known.is_dead = sighting.state == "dead"
        known.is_unreachable = sighting.state == "unreachable"
        if sighting.roster not in ("", state.id) and entry is None and not state.epoch:
            for name in state.entries:
                self._server.dismiss(name, _TWO_LIGHTHOUSES.format(slot=known.peer.slot))
            self._job = None


def _find_mismatch(first: JoinRequest, other: JoinRequest) -> str | None:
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


def serve(bind: str, alerts: AlertsConfig | None = None) -> int:
    """Serve replicas that run under torchrun, until interrupted."""
    secret = user_secret()
    try:
        host, port = net.split_address(bind)
        is_everywhere = host in ("0.0.0.0", "[::]")
        listener = socket.create_server(("0.0.0.0" if is_everywhere else host, port), backlog=1024)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {bind!r} ({error}); pass --bind HOST:PORT with a free port."
        ) from error
    host = socket.gethostname() if is_everywhere else host
    service, interrupts = _Service(listener, host, secret, alerts or AlertsConfig()), []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: interrupts.append(number))
    note = f"Replicas need the secret in {user_secret_path()}. Copy it to hosts with another home folder."
    print(f"note: {note}", file=sys.stderr, flush=True)
    print(f"export TORCHFT_LIGHTHOUSE=http://{host}:{listener.getsockname()[1]}", flush=True)
    while not interrupts:
        service.loop.run_for(service.rest_seconds)
        service.tick()
    service.notifier.close()
    return EXIT_COMPLETED
