"""Runs the roster's machine on what the links bring. The controller and the `lighthouse` command share it."""

import secrets
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.messages import Failure, Message, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import machine
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request
from torchtitan_monarch.ft.protocol.roster.state import JobResult, identity, new_roster
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.watchdog import Pulse, StepTimes, find_long_activity, find_stall, is_late
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import EventMessage, ReplicaPulses, StepStarted
from torchtitan_monarch.ft.roster.vitals import RankPulses
from torchtitan_monarch.store import events

TICK_SECONDS = 0.05
_REST_IN_TICKS = 8
_MAX_REST_SECONDS = 0.4
# Only these can be the data's doing. A SIGKILL comes from outside.
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGBUS", "SIGILL", "Fatal Python error")


class RosterHost:
    def __init__(
        self,
        rules: Rules,
        server: LinkServer,
        emit: events.EventSink,
        carry_out: Callable[[fx.RosterEffect], None],
        saved_step: int | None,
        size: int,
    ) -> None:
        """`carry_out` gets the effects that depend on who launches the processes."""
        self.rules = rules
        """As configured, whatever the job's size."""

        self.state = new_roster(replace(rules, num_replicas=size), secrets.token_hex(4), saved_step)
        self._server, self._emit, self._carry_out = server, emit, carry_out
        self._pace = StepTimes(rules.hang_seconds)
        self._paced_at = self._step_seconds = self._tick_seconds = 0.0
        self._slow: list[str] = []
        self._ranks: dict[str, RankPulses] = {}
        self._sends: list[fx.SendOrders] = []
        self._answers: list[Answer] = []

    @property
    def rest_seconds(self) -> float:
        """Before the next tick. In a large job a tick takes long, and so they come less often."""
        return max(TICK_SECONDS, min(_REST_IN_TICKS * self._tick_seconds, _MAX_REST_SECONDS))

    @property
    def _now(self) -> float:
        return self.state.clock.at(time.monotonic()).seconds

    def feed(self, event: ev.RosterEvent) -> None:
        self.state, effects = machine.step(self.state, event, time.monotonic())
        for effect in effects:
            if isinstance(effect, fx.SendOrders):
                self._sends.append(effect)
            elif isinstance(effect, fx.RecordEvent):
                self._emit(effect.event)
            elif isinstance(effect, fx.Reply):
                self._answers.append(effect.answer)
            else:
                self._carry_out(effect)

    def ask(self, request: Request, capacity: int | None = None) -> Answer:
        self.feed(ev.RequestReceived(request, capacity))
        return self._answers.pop()

    def add(self, arrived: ev.Arrived, num_ranks: int) -> None:
        self.feed(arrived)
        self._ranks[arrived.name] = RankPulses(num_ranks, self.state.now)

    def remove(self, name: str, failure: Failure) -> None:
        ranks, entry = self._ranks.pop(name, None), self.state.entries.get(name)
        if entry is not None and entry.member is not None:
            self._pace.forget(entry.member.slot)
        is_crash = failure.cause == "signal" and any(word in failure.detail for word in _CRASH_SIGNALS)
        if is_crash and ranks and ranks.stepping:
            stepping = ranks.stepping
            failure = replace(failure, step=stepping.step, batch=stepping.batch, data=stepping.data)
        self.dismiss(name)
        self.feed(ev.Gone(name, failure))

    def dismiss(self, name: str) -> None:
        self._server.dismiss(name, "The roster has written this process off.")

    def on_message(self, name: str, rank: int, message: Message) -> None:
        if (ranks := self._ranks.get(name)) is None:
            return
        if (entry := self.state.entries.get(name)) is None:  # Another process has taken its slot.
            return self.feed(ev.StatusReceived(name, message)) if isinstance(message, Status) else None
        match message:
            case Pulse():
                ranks.hear(rank, message, self._now)
                if rank == 0 and entry.member is not None:
                    self._pace.observe(entry.member.slot, message)
            case ReplicaPulses():
                ranks.hear_all(message, self._now)
                if entry.member is not None:
                    self._pace.observe(entry.member.slot, message.own)
            case StepStarted():
                ranks.stepping = message
            case Status():
                self.feed(ev.StatusReceived(name, message))
                if not ranks.is_announced and message.member is not None and entry.member is not None:
                    ranks.is_announced = True
                    if not message.is_used:  # Otherwise an earlier roster has announced it.
                        self._emit(events.ReplicaReadyEvent(**identity(entry)))
            case Failure():
                self.feed(ev.RankRaised(name, replace(message, rank=rank)))
            case EventMessage():
                self._emit(events.from_raw(message.event))

    def decide(
        self,
        host_silence: Callable[[str, int], float | None],
        absent: tuple[int, ...] = (),
        unreachable: tuple[int, ...] = (),
    ) -> None:
        """`host_silence` gives the seconds since the agent beside a rank was heard."""
        began = time.thread_time()
        now, timeout, interval = self._now, self._pace.timeout_seconds, self.state.rules.pulse_seconds
        stalls, long_activities, laggards = {}, {}, set(self._slow)
        for name, ranks in self._ranks.items():
            if now < ranks.well_until:
                continue
            signs = ranks.signs(now, partial(host_silence, name))
            if stall := find_stall(signs, timeout, interval, self._step_seconds):
                stalls[name] = stall
            if is_late(signs, timeout, interval, self._step_seconds):
                laggards.add(name)
            if long_activity := find_long_activity(signs):
                long_activities[name] = long_activity
            if name not in stalls and name not in laggards and not long_activity:
                ranks.well_until = ranks.heard_at + min(2 * interval, timeout)
        self.feed(
            ev.RosterTick(
                stalls, absent, long_activities, frozenset(laggards), self._step_seconds, unreachable
            )
        )
        if now - self._paced_at > interval / 2:
            self._paced_at = now
            self._judge_pace()
        self._tick_seconds = time.thread_time() - began

    def _judge_pace(self) -> None:
        self._step_seconds = self._pace.step_seconds
        slow = self._pace.slow_slots(self.state.rules.schedule.round_steps)
        self._slow = [e.name for e in self.state.entries.values() if e.member and e.member.slot in slow]
        for slot, detail in self._pace.new_stragglers().items():
            self._emit(events.StragglerEvent(replica=slot, detail=detail))
        self.feed(ev.StragglersFound(self._pace.stragglers))

    def send_orders(self) -> None:
        for send in self._sends:
            self._server.send(send.name, 0, send.orders)
        self._sends.clear()
        self._server.flush()

    def finished_event(self, result: JobResult | None = None) -> events.JobFinishedEvent:
        """Return the event that ends the launch. By default the result is the roster's own."""
        state, result = self.state, result or self.state.ending
        assert result is not None
        status = machine.ENDINGS.get(result.exit_status, "failed")
        step = state.newest.step or state.saved_step or 0
        return events.JobFinishedEvent(status=status, step=step, detail=result.detail)
