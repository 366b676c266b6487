"""Each rank has a link to the roster's host, which carries its pulse, its events and its orders."""

import contextlib
import itertools
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from torchtitan_monarch import background, net
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Failure, Message, Orders
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Activity, Pulse
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.link.client import LinkClient
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import (
    Downward,
    EventMessage,
    Hello,
    ReplicaPulses,
    Score,
    ShareAnswer,
    ShareRequest,
    StepStarted,
    ValidationId,
    Welcome,
)
from torchtitan_monarch.store import events

_COMPILER_FOLDERS = (
    "/torch/_inductor/compile_fx",
    "/torch/_dynamo/convert_frame",
    "/triton/compiler/",
    "/triton/runtime/autotuner",
    "/torch/_inductor/runtime/benchmarking",
)


class _CurrentActivity(NamedTuple):
    activity: Activity
    step: int
    since: float


class RankLink:
    """A rank's link tells the roster's host what the rank is doing, and brings the roster's orders back.

    The training thread makes the link, and calls `set_member`, `report_activity` and `report_step`. Any
    thread may call `emit`, `report_failure` and `note_preemption`. The `pulse` thread reads what the training
    thread has reported, and the client's thread brings the messages. There is no lock, so that a hung trainer
    cannot silence the pulse: each field is replaced whole. Others only read the public fields.

    Each launcher has a subclass, which overrides `_on_message`, `_on_roster_died` or `_record`.
    """

    def __init__(self) -> None:
        self.client = LinkClient(self._on_message, self._on_roster_died)
        self.member: Member | None = None
        self.has_notice = False
        """The rank has been told that its host will be taken away."""

        self.last_step_seconds = 0.0
        self._training_thread = threading.get_ident()
        self._post: Callable[[ev.ReplicaEvent], None] = lambda event: None
        self._orders: Orders | None = None
        self._doing = _CurrentActivity("startup", 0, time.monotonic())
        self._is_timed = True
        self._load = 1.0
        self._is_queue_done: Callable[[], bool] | None = None
        self._compiled_at = 0.0
        self._step_seconds: deque[float] = deque()
        self._has_failed = False
        self._relay: PulseRelay | None = None
        self._to_relay = LinkClient(lambda message: None, lambda: None)
        self._request_numbers = itertools.count()
        self._share_answers: queue.SimpleQueue[ShareAnswer] = queue.SimpleQueue()

    def open(self, address: str, secret: str, hello: Callable[[], Hello], pulse_seconds: float) -> None:
        """Connect, and begin to pulse. From now on a thread's warning becomes an event."""
        self.client.open(address, secret, hello)
        background.on_warning = lambda detail: self.emit(events.WarningEvent(detail=detail))
        background.keep_running("pulse", lambda: self._keep_pulsing(pulse_seconds))

    def open_relay(self, host: str, secret: str) -> str:
        """On rank 0, begin to relay, and return the address that the others give to `pulse_through`."""
        self._relay = PulseRelay(host, secret)
        return self._relay.address

    def pulse_through(self, address: str, secret: str, rank: int) -> None:
        """Send pulses by way of rank 0. While that fails, they go straight to the roster's host."""
        self._to_relay.open(address, secret, lambda: Hello(job="", name="", rank=rank))

    def subscribe(self, post: Callable[[ev.ReplicaEvent], None]) -> None:
        """Pass the roster's orders to the replica's machine, beginning with the last that have come."""
        self._post = post
        if self._orders is not None:
            post(ev.OrdersReceived(self._orders))

    def set_member(self, member: Member) -> None:
        """Record which member this replica has become, so that its events name the member."""
        self.member = member

    def note_preemption(self) -> None:
        """Record that this rank's host will be taken away. That is safe in a signal handler."""
        self.has_notice = True

    def emit(self, event: events.RunEvent) -> None:
        """Record an event for this replica. Only one rank should emit each event."""
        event = replace(event, time=time.time())
        if member := self.member:
            event = replace(event, replica=member.slot, attempt=member.attempt)
        self._record(EventMessage(event=events.to_raw(event)))

    def report_activity(
        self, activity: Activity, step: int, *, is_timed: bool = True, took_seconds: float | None = None
    ) -> None:
        """Say what the training thread does from now on. A timed `compute` counts as a step's duration.

        After `report_queued` the host's clock does not give that duration, and only `took_seconds` can.
        """
        now = time.monotonic()
        previous, _, since = self._doing
        if self._is_queue_done is None:
            took_seconds = now - since
        if (
            previous == "compute"
            and self._is_timed
            and self._compiled_at < since
            and took_seconds is not None
        ):
            self.last_step_seconds = took_seconds
            self._step_seconds.append(took_seconds / self._load)
        self._is_queue_done = None
        self._doing = _CurrentActivity(activity, step, now)
        self._is_timed = is_timed
        if previous == "startup":
            self._pulse()  # Ends start-up's long allowance at once.

    def report_untimed_work(self, step: int, allowed_seconds: float) -> None:
        """Say that the rank works between two steps' passes, which counts as a step once it is overdue."""
        self.report_activity("compute", step, is_timed=False)
        self._doing = _CurrentActivity("compute", step, time.monotonic() + allowed_seconds)

    def report_load(self, load: float) -> None:
        """Say how many usual steps' worth this step computes, so that a busy survivor is not found slow."""
        self._load = load

    def report_queued(self, is_done: Callable[[], bool]) -> None:
        """Say that the step is queued on a GPU. Once `is_done`, which any thread may call, the rank waits."""
        self._is_queue_done = is_done

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a wait for peers in the middle of an activity, whose time then leaves the wait out."""
        activity, step, since = self._doing
        began = time.monotonic()
        self._doing = _CurrentActivity("wait", step, began)
        try:
            yield
        finally:
            self._doing = _CurrentActivity(activity, step, since + time.monotonic() - began)

    def report_step(self, step: int, batch: int, data: Spans = ()) -> None:
        """Say what the next step trains on, so that a crash can be traced to its data."""
        self.client.send(StepStarted(step=step, batch=batch, data=data))

    def report_failure(self, failure: Failure) -> None:
        """Report this rank's first failure, and no later one, since the first tends to cause others."""
        if not self._has_failed:
            self._has_failed = True
            self.client.deliver(failure)

    def ask_for_share(
        self, validation: ValidationId, scores: dict[int, Score], timeout_seconds: float
    ) -> ShareAnswer | None:
        """Ask the roster's host what to score next. Return None if the host is away, or does not answer."""
        if self.client.roster is None:
            return None
        number = next(self._request_numbers)
        self.client.send(ShareRequest(number=number, validation=validation, scores=scores))
        with contextlib.suppress(queue.Empty):
            while True:
                answer = self._share_answers.get(timeout=timeout_seconds)
                if answer.number == number:
                    return answer
        return None

    def _record(self, record: EventMessage) -> None:
        """Get an event into the run's log. By default the roster's host writes it."""
        self.client.deliver(record)

    def _on_message(self, message: Downward) -> None:
        if isinstance(message, Orders):
            if not message.is_renewal:
                self._orders = message
            self._post(ev.OrdersReceived(message))
        elif isinstance(message, ShareAnswer):
            self._share_answers.put(message)

    def _on_roster_died(self) -> None:
        """The roster's host has ended. By default another may take its place, so nothing happens."""

    def _keep_pulsing(self, seconds: float) -> None:
        while True:
            self._pulse()
            time.sleep(seconds)

    def _pulse(self) -> None:
        now = time.monotonic()
        is_compiling = self._is_compiling()
        if is_compiling:
            self._compiled_at = now
        activity, step, since = self._doing
        is_queue_done = self._is_queue_done
        with contextlib.suppress(RuntimeError):  # A GPU's error is the training thread's to report.
            if is_queue_done is not None and is_queue_done():
                activity = "wait"
        finished = self._step_seconds
        self._step_seconds = deque()
        seconds = max(0.0, now - max(since, self._compiled_at))
        if activity == "compute":
            seconds /= max(1.0, self._load)
        pulse = Pulse(activity, step, seconds, is_compiling, tuple(finished))
        if self._relay is not None:
            self.client.send(ReplicaPulses(pulse, self._relay.pulses()))
        elif self._to_relay.roster:
            self._to_relay.send(pulse)
        else:
            self.client.send(pulse)

    def _is_compiling(self) -> bool:
        """Say whether the training thread is inside a compiler, whose time counts against no step."""
        frame = sys._current_frames().get(self._training_thread)
        while frame is not None:
            if any(folder in frame.f_code.co_filename for folder in _COMPILER_FOLDERS):
                return True
            frame = frame.f_back
        return False


class PulseRelay:
    """Rank 0 collects the pulses of its replica's other ranks, so that one message carries them all.

    The `relay` thread stores the pulses, and the `pulse` thread reads a copy of them.
    """

    def __init__(self, host: str, secret: str) -> None:
        self._loop = EventLoop()
        listener = net.listen(host)
        self.address = f"{host}:{listener.getsockname()[1]}"
        self._heard: dict[int, tuple[Pulse, float]] = {}
        self._server = LinkServer(
            "relay of pulses", listener, secret, self._loop, self._greet, self._on_message
        )
        background.keep_running("relay", self._run)

    def pulses(self) -> dict[int, tuple[Pulse, float]]:
        """Return each rank's last pulse, with its age."""
        now = time.monotonic()
        return {rank: (pulse, now - heard_at) for rank, (pulse, heard_at) in self._heard.copy().items()}

    def _greet(self, hello: Hello) -> list[Message]:
        return [Welcome(roster="relay")]

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        if isinstance(message, Pulse):
            self._heard[rank] = (message, time.monotonic())

    def _run(self) -> None:
        while True:
            self._loop.run_for(3600)
