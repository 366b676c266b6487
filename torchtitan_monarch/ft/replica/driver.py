"""Runs the replica's machine on rank 0, and hands each effect to the thread that carries it out."""

import socket
import threading
import time
from functools import partial

from torchtitan_monarch import background, net
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.protocol.messages import Donor
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica import machine
from torchtitan_monarch.ft.protocol.replica.state import ReplicaState
from torchtitan_monarch.ft.replica.lanes import BroadcastQueue
from torchtitan_monarch.ft.replica.quorum import LighthouseSession
from torchtitan_monarch.ft.roster.link.rank import RankLink

_TICK_SECONDS = 0.1
_PROBE_SECONDS = 2.0


class Driver:
    """Whichever thread has an event runs the machine. No effect blocks that thread."""

    def __init__(
        self,
        state: ReplicaState,
        link: RankLink,
        secret: str,
        chores: BroadcastQueue[fx.TrainerEffect | fx.CollectiveEffect],
        collectives: BroadcastQueue[fx.CollectiveEffect],
        signals: BroadcastQueue[fx.SignalEffect | fx.End],
        reduces_between_steps: bool,
    ) -> None:
        self.state = state
        self.voting_seconds = 0.0
        """Of the last sync."""

        self.hurried = 0
        """The last task that was told to hurry."""

        self._link = link
        self._secret = secret
        self._chores, self._collectives, self._signals = chores, collectives, signals
        self._reduces_between_steps = reduces_between_steps
        self._lock = threading.Lock()
        self._attendance: LighthouseSession | None = None

    def start(self) -> None:
        # The link outlives its errors, but a step of the machine that raised has lost its effects.
        self._link.subscribe(lambda event: background.run_vital("link", lambda: self.post(event)))
        background.start_vital("tick", self._keep_ticking)

    def post(self, event: ev.ReplicaEvent) -> None:
        with self._lock:
            before = self.state
            self.state, effects = machine.step(before, event, time.monotonic())
            if before.phase == "voting":
                self.voting_seconds += self.state.now - before.now
            elif isinstance(event, ev.Offered):
                self.voting_seconds = 0.0
            for effect in effects:
                self._route(effect)

    def _keep_ticking(self) -> None:
        while self.state.phase != "ended":
            self.post(ev.PreemptionNoticed() if self._link.has_notice else ev.ReplicaTick())
            time.sleep(_TICK_SECONDS)

    def _route(self, effect: fx.ReplicaEffect) -> None:
        match effect:
            case fx.ReportStatus(status):
                self._link.client.send(status)
            case fx.LogEvent(event):
                self._link.emit(event)
            case fx.SendHeartbeats(url):
                if self._attendance is not None:
                    self._attendance.leave()
                self._attendance = LighthouseSession(url, self._secret, self._on_heartbeat) if url else None
            case fx.RequestQuorum() if (attendance := self._attendance) is not None:
                background.start_vital("quorum", lambda: self._ask(attendance, effect))
            case fx.Hurry(task):
                self.hurried = task
            case fx.Probe(peers):
                background.start_vital("probe", lambda: self.post(ev.Probed(_find_unreachable(peers))))
            case fx.End():
                self._signals.put(effect)
                self._chores.put(effect)
                self._signals.close()
                self._collectives.close()
            case fx.SignalEffect():
                self._signals.put(effect)
            case fx.Reduce() | fx.Confirm() if self._reduces_between_steps:
                self._chores.put(effect)
            case fx.CollectiveEffect():
                self._collectives.put(effect)
            case fx.TrainerEffect():
                self._chores.put(effect)

    def _on_heartbeat(self, is_answered: bool) -> None:
        self.post(ev.HeartbeatChanged(is_answered))

    def _ask(self, attendance: LighthouseSession, ask: fx.RequestQuorum) -> None:
        if ask.delay_seconds:
            time.sleep(ask.delay_seconds)
        with self._lock:
            is_current = self.state.task == ask.task
        if is_current:
            self.post(ev.QuorumAnswered(ask.task, attendance.ask(ask.ballot)))


def _find_unreachable(peers: tuple[Donor, ...]) -> tuple[int, ...]:
    """The kernel accepts for a paused process too, so this tests the link alone."""

    def connect(address: str) -> None:
        socket.create_connection(net.split_address(address), _PROBE_SECONDS).close()

    tries = {peer.member.slot: in_background("probe", partial(connect, peer.addresses[0])) for peer in peers}
    return tuple(slot for slot, attempt in tries.items() if attempt.exception() is not None)
