"""What one rank tells the roster's host, and what it hears."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from torchtitan_monarch import background
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Failure, Orders
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Activity, Pulse
from torchtitan_monarch.ft.roster.link.client import LinkClient
from torchtitan_monarch.ft.roster.link.relay import PulseRelay
from torchtitan_monarch.ft.roster.link.wire import Downward, EventMessage, Hello, ReplicaPulses, StepStarted
from torchtitan_monarch.store import events

_COMPILER_FOLDERS = ("/torch/_inductor/compile_fx", "/torch/_dynamo/convert_frame", "/triton/compiler/",
                     "/triton/runtime/autotuner", "/torch/_inductor/runtime/benchmarking")  # fmt: skip


class RankLink:
    """Make it on the training thread. A subclass adds what its launcher needs."""

    def __init__(self) -> None:
        self.client = LinkClient(self._on_message, self._on_roster_died)
        self.member: Member | None = None
        self.has_notice = False
        """The rank has been told that its host will be taken away."""

        self.last_step_seconds = 0.0
        self._training_thread = threading.get_ident()
        self._post: Callable[[ev.ReplicaEvent], None] = lambda event: None
        self._orders: Orders | None = None
        self._doing: tuple[Activity, int, float] = ("startup", 0, time.monotonic())
        self._is_timed = True
        self._compiled_at = 0.0
        self._step_seconds: deque[float] = deque()
        self._has_failed = False
        self._relay: PulseRelay | None = None
        self._to_relay = LinkClient(lambda message: None, lambda: None)

    def open(self, address: str, secret: str, hello: Callable[[], Hello], pulse_seconds: float) -> None:
        self.client.open(address, secret, hello)
        background.on_warning = lambda detail: self.emit(events.WarningEvent(detail=detail))
        background.keep_running("pulse", lambda: self._keep_pulsing(pulse_seconds))

    def open_relay(self, host: str, secret: str) -> str:
        """On rank 0. Returns the address that the other ranks give to `pulse_through`."""
        self._relay = PulseRelay(host, secret)
        return self._relay.address

    def pulse_through(self, address: str, secret: str, rank: int) -> None:
        """While it cannot connect there, its pulses go straight to the roster's host."""
        self._to_relay.open(address, secret, lambda: Hello(job="", name="", rank=rank))

    def subscribe(self, post: Callable[[ev.ReplicaEvent], None]) -> None:
        """The replica's machine is ready for events."""
        self._post = post
        if self._orders is not None:
            post(ev.OrdersReceived(self._orders))

    def emit(self, event: events.RunEvent | str, **fields: object) -> None:
        """Record an event for this replica. One rank calls it."""
        if isinstance(event, str):  # Goes once every caller passes a RunEvent.
            event = events.from_raw({"event": event, **fields})
        event = replace(event, time=time.time())
        if member := self.member:
            event = replace(event, replica=member.slot, attempt=member.attempt)
        self._record(EventMessage(event=events.to_raw(event)))

    def report_activity(self, activity: Activity, step: int, *, is_timed: bool = True) -> None:
        now = time.monotonic()
        previous, _, since = self._doing
        if previous == "compute" and self._is_timed and self._compiled_at < since:
            self.last_step_seconds = now - since
            self._step_seconds.append(now - since)
        self._doing, self._is_timed = (activity, step, now), is_timed
        if previous == "startup":
            self._pulse()  # Ends start-up's long allowance at once.

    def report_step(self, step: int, batch: int, data: Spans = ()) -> None:
        self.client.send(StepStarted(step=step, batch=batch, data=data))

    def report_failure(self, failure: Failure) -> None:
        """Only the first, since it tends to cause others."""
        has_failed, self._has_failed = self._has_failed, True
        if not has_failed:
            self.client.deliver(failure)

    def _record(self, record: EventMessage) -> None:
        self.client.deliver(record)

    def _on_message(self, message: Downward) -> None:
        if isinstance(message, Orders):
            self._orders = self._orders if message.is_renewal else message
            self._post(ev.OrdersReceived(message))

    def _on_roster_died(self) -> None:
        """By default another may take its place."""

    def _keep_pulsing(self, seconds: float) -> None:
        while True:
            self._pulse()
            time.sleep(seconds)

    def _pulse(self) -> None:
        now, is_compiling = time.monotonic(), self._is_compiling()
        if is_compiling:
            self._compiled_at = now
        activity, step, since = self._doing
        finished, self._step_seconds = self._step_seconds, deque()
        pulse = Pulse(activity, step, now - max(since, self._compiled_at), is_compiling, tuple(finished))
        if self._relay is not None:
            self.client.send(ReplicaPulses(pulse, self._relay.pulses()))
        else:
            (self._to_relay if self._to_relay.roster else self.client).send(pulse)

    def _is_compiling(self) -> bool:
        frame = sys._current_frames().get(self._training_thread)
        while frame is not None:
            if any(folder in frame.f_code.co_filename for folder in _COMPILER_FOLDERS):
                return True
            frame = frame.f_back
        return False
