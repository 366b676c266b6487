"""The roster's host runs the roster's machine on what the links bring, and carries out its effects.

The controller and the `lighthouse` command each make one `RosterHost`. Between two rests of their event loop
they call `decide` and then `send_orders`, and meanwhile they pass on each rank's messages to `on_message`.
"""

import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import watchdog
from torchtitan_monarch.ft.protocol.messages import Failure, Message, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import lifecycle, machine
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request
from torchtitan_monarch.ft.protocol.roster.state import JobResult, RosterState, member_fields, new_roster
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.watchdog import LastPulse, Pulse
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import (
    EventMessage,
    OrdersToStore,
    ReplicaPulses,
    ReportOfStore,
    ShareRequest,
    StepStarted,
    WarningOfStore,
)
from torchtitan_monarch.ft.roster.scoreboard import Scoreboard
from torchtitan_monarch.store import events

TICK_SECONDS = 0.05
_REST_IN_TICKS = 8
_MAX_REST_SECONDS = 0.4
# Only these can be the data's doing. A SIGKILL comes from outside.
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGBUS", "SIGILL", "Fatal Python error")

HostSilence = Callable[[str, int], float | None]
"""Gives the seconds since the agent beside a replica's rank was heard, or None if there is no agent."""


class _WatchedReplica:
    """The host keeps what it has last heard from the ranks of one replica."""

    def __init__(self, num_ranks: int, now: float) -> None:
        self.current_step: StepStarted | None = None
        self.is_announced = False
        """The run's events have this replica's `replica_ready`."""

        self._pulses = [(Pulse(), now)] * num_ranks
        self._relayed: set[int] = set()
        self._well_until = 0.0

    def hear(self, rank: int, pulse: Pulse, now: float) -> None:
        self._pulses[rank] = (pulse, now)
        self._relayed.discard(rank)
        self._well_until = 0.0

    def hear_all(self, pulses: ReplicaPulses, now: float) -> None:
        """Take rank 0's pulse, and those that it relays, unless a rank has itself sent a later pulse."""
        self.hear(0, pulses.own, now)
        for rank, (pulse, age) in pulses.others.items():
            _, heard_at = self._pulses[rank]
            if rank in self._relayed or now - age >= heard_at:
                self._pulses[rank] = (pulse, now - age)
                self._relayed.add(rank)

    def last_pulses(self, now: float, host_silence: Callable[[int], float | None]) -> list[LastPulse]:
        """Return each rank's last pulse. Rank 0's silence says nothing of the ranks that it speaks for."""
        _, relayed_at = self._pulses[0]
        found = []
        for rank, (pulse, heard_at) in enumerate(self._pulses):
            known_at = relayed_at if rank in self._relayed else now
            found.append(LastPulse(pulse, known_at - heard_at, host_silence(rank)))
        return found

    def needs_check(self, now: float) -> bool:
        return now >= self._well_until

    def trust_for(self, seconds: float) -> None:
        """Skip the watchdog's check until the next pulse, or until a rank has been silent that long."""
        self._well_until = min(heard_at for _, heard_at in self._pulses) + seconds


class RosterHost:
    """The host owns the roster's state, and runs the watchdog. Others read `state`, and call `feed`.

    Only the event loop's thread may call the host, which makes its callbacks on that thread.
    """

    def __init__(
        self,
        rules: Rules,
        server: LinkServer,
        emit: events.EventSink,
        carry_out: Callable[[fx.LauncherEffect], None],
        saved_step: int | None,
        size: int,
    ) -> None:
        """`carry_out` gets the effects that depend on who launches the processes."""
        self.rules = rules
        """The rules as configured, whatever the job's size."""

        self._state = new_roster(replace(rules, num_replicas=size), secrets.token_hex(4), saved_step)
        self._server = server
        self._emit = emit
        self._carry_out = carry_out
        self._unsent: list[fx.SendOrders] = []
        self._answers: list[Answer] = []
        self._tick_seconds = 0.0

        self._replicas: dict[str, _WatchedReplica] = {}
        self._step_times = watchdog.StepTimes(rules.hang_seconds)
        self._times_judged_at = 0.0
        self._step_seconds = 0.0
        self._slow_names: list[str] = []
        self._scoreboard = Scoreboard()

    @property
    def state(self) -> RosterState:
        return self._state

    @property
    def rest_seconds(self) -> float:
        """Return the time until the next tick. In a large job a tick takes long, so ticks are rarer."""
        return max(TICK_SECONDS, min(_REST_IN_TICKS * self._tick_seconds, _MAX_REST_SECONDS))

    def feed(self, event: ev.RosterEvent) -> None:
        """Run the machine on one event, and carry out its effects. Orders wait for `send_orders`."""
        self._state, effects = machine.step(self._state, event, time.monotonic())
        for effect in effects:
            match effect:
                case fx.SendOrders():
                    self._unsent.append(effect)
                case fx.SendStoreOrders():
                    self._server.send(effect.name, 0, OrdersToStore(effect.orders))
                case fx.RecordEvent():
                    self._emit(effect.event)
                case fx.Reply():
                    self._answers.append(effect.answer)
                case _ if isinstance(effect, fx.LauncherEffect):
                    self._carry_out(effect)
                case _:
                    assert_never(effect)

    def ask(self, request: Request, supply: ev.HostSupply | None = None) -> Answer:
        """Answer an operator's request."""
        self.feed(ev.RequestReceived(request, supply or ev.HostSupply()))
        return self._answers.pop()

    def add(self, arrived: ev.Arrived, num_ranks: int) -> None:
        """Begin to watch a replica whose processes have started."""
        self.feed(arrived)
        self._replicas[arrived.name] = _WatchedReplica(num_ranks, self._state.now)

    def note_death(self, name: str, failure: Failure) -> None:
        """Report that one of a replica's processes is dead. `failure` is the cause as far as it is known."""
        traced = self._trace_to_step(name, failure)
        self.feed(ev.Died(name, traced if traced.data else None))

    def remove(self, name: str, failure: Failure) -> None:
        """Forget a replica whose processes have ended."""
        failure = self._trace_to_step(name, failure)
        self._replicas.pop(name, None)
        entry = self._state.entries.get(name)
        if entry is not None and entry.member is not None:
            self._step_times.forget(entry.member.slot)
        self.dismiss(name)
        self.feed(ev.Gone(name, failure))

    def remove_store(self, name: str) -> None:
        """Forget a copy store that has ended for good, with all that it held."""
        self.dismiss(name)
        self.feed(ev.StoreGone(name))

    def _trace_to_step(self, name: str, failure: Failure) -> Failure:
        """Add to a crash the step that the replica was in, and that step's data."""
        replica = self._replicas.get(name)
        current = replica.current_step if replica else None
        is_crash = failure.cause == "signal" and any(word in failure.detail for word in _CRASH_SIGNALS)
        if not is_crash or current is None:
            return failure
        return replace(failure, step=current.step, batch=current.batch, data=current.data)

    def dismiss(self, name: str) -> None:
        """Hang up on every process of that name, and tell each that it is no longer part of the job."""
        self._server.dismiss(name, "The roster has written this process off.")

    def on_message(self, name: str, rank: int, message: Message) -> None:
        """Take a message from a rank or a store. Those that only a launcher understands are ignored."""
        if isinstance(message, ReportOfStore) and message.job == self.rules.job:
            self.feed(ev.StoreReported(name, message.report))
        elif isinstance(message, WarningOfStore) and message.job == self.rules.job:
            self._emit(events.WarningEvent(detail=message.detail))
        replica = self._replicas.get(name)
        if replica is None:
            return
        entry = self._state.entries.get(name)
        if entry is None:  # Another process has taken its slot, and the machine may tell it to quit.
            if isinstance(message, Status):
                self.feed(ev.StatusReceived(name, message))
            return
        match message:
            case Pulse():
                replica.hear(rank, message, self._now())
                if rank == 0 and entry.member is not None:
                    self._step_times.observe(entry.member.slot, message)
            case ReplicaPulses():
                replica.hear_all(message, self._now())
                if entry.member is not None:
                    self._step_times.observe(entry.member.slot, message.own)
            case StepStarted():
                replica.current_step = message
            case ShareRequest():
                self._server.send(name, rank, self._scoreboard.answer(name, message, self._now()))
            case Status():
                self.feed(ev.StatusReceived(name, message))
                if not replica.is_announced and message.member is not None and entry.member is not None:
                    replica.is_announced = True
                    if not message.is_used:  # Otherwise an earlier roster has announced it.
                        self._emit(events.ReplicaReadyEvent(**member_fields(entry.member)))
            case Failure():
                self.feed(ev.RankRaised(name, replace(message, rank=rank)))
            case EventMessage():
                self._emit(events.from_raw(message.event))

    def decide(self, host_silence: HostSilence, facts: ev.RosterTick) -> None:
        """Run the watchdog, and give the machine a tick. `facts` has what only the launcher knows."""
        began = time.thread_time()
        now = self._now()
        timeout = self._step_times.timeout_seconds
        interval = self._state.rules.pulse_seconds
        stalls = {}
        long_activities = {}
        laggards = set(self._slow_names)
        for name, replica in self._replicas.items():
            if not replica.needs_check(now):
                continue
            ranks = replica.last_pulses(now, partial(host_silence, name))
            if stall := watchdog.find_stall(ranks, timeout, interval, self._step_seconds):
                stalls[name] = stall
            if watchdog.is_late(ranks, timeout, interval, self._step_seconds):
                laggards.add(name)
            if activity := watchdog.find_long_activity(ranks):
                long_activities[name] = activity
            if not stall and not activity and name not in laggards:
                replica.trust_for(min(2 * interval, timeout))
        tick = replace(
            facts,
            stalls=stalls,
            long_activities=long_activities,
            laggards=frozenset(laggards),
            step_seconds=self._step_seconds,
        )
        self.feed(tick)
        if now - self._times_judged_at > interval / 2:
            self._times_judged_at = now
            self._judge_step_times()
        self._tick_seconds = time.thread_time() - began

    def send_orders(self) -> None:
        """Send the orders that the machine has given since the last call."""
        for unsent in self._unsent:
            self._server.send(unsent.name, 0, unsent.orders)
        self._unsent.clear()
        self._server.flush()

    def finished_event(self, result: JobResult) -> events.JobFinishedEvent:
        """Return the event that ends the launch."""
        step = self._state.newest.step or self._state.saves.saved_step or 0
        return events.JobFinishedEvent(status=lifecycle.ending_of(result), step=step, detail=result.detail)

    def _now(self) -> float:
        """Return the time by the machine's clock, which stands still while this process is paused."""
        return self._state.clock.at(time.monotonic()).seconds

    def _judge_step_times(self) -> None:
        self._step_seconds = self._step_times.step_seconds
        slow = self._step_times.slow_slots(self._state.rules.schedule.round_steps)
        self._slow_names = [
            e.name for e in self._state.entries.values() if e.member and e.member.slot in slow
        ]
        for slot, detail in self._step_times.new_stragglers().items():
            self._emit(events.StragglerEvent(replica=slot, detail=detail))
        self.feed(ev.StragglersFound(self._step_times.stragglers))
