"""The roster's host beside many light replicas: real links and messages, and no model or scheduler.

Targets at 1,000 replicas: half a core, and all hear of a death within 1 s.
"""

import itertools
import multiprocessing
import resource
import socket
import statistics
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec.structs import replace
from runs import parser, print_table

from torchtitan_monarch import net
from torchtitan_monarch.access.secret_files import new_secret
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Addresses, Orders, Status
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.watchdog import Pulse, pulse_seconds
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.host import RosterHost
from torchtitan_monarch.ft.roster.link.client import connect
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import (
    Downward,
    EventMessage,
    Hello,
    Numbered,
    ReplicaPulses,
    StepStarted,
    Welcome,
)
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store import events

_NUM_RANKS = 8
_ROUND_STEPS = 20
_LOG_STEPS = 10
_SETTLING_SECONDS = 5.0
_SECONDS_BETWEEN_DEATHS = 4.0


def _event(schema: type[events.RunEvent], **fields: object) -> events.RawEvent:
    """Return an event with these fields, and nulls for its others."""
    return {**dict.fromkeys(schema.__struct_fields__), "event": events.name_of(schema), **fields}


class LightReplica:
    """Sends what a replica of eight ranks would, with a step each second."""

    def __init__(
        self, loop: EventLoop, address: str, secret: str, name: str, news: dict[int, list[float]]
    ) -> None:
        self._news, self._known = news, set[int]()
        self._status = Status(addresses=Addresses(state=("10.100.100.100:40000",) * _NUM_RANKS))
        self._numbers = itertools.count(1)
        self._wire = connect(socket.create_connection(net.split_address(address)), secret)
        self._wire.send(Hello(job="job", name=name, rank=0))
        loop.watch(self._wire.socket, self._read)

    def pulse(self) -> None:
        pulse = Pulse("compute", self._status.step, 0.5, False, (1.0,))
        self._wire.send(ReplicaPulses(pulse, dict.fromkeys(range(1, _NUM_RANKS), (pulse, 0.1))))
        self._report()

    def step(self, step: int) -> None:
        self._wire.send(StepStarted(step=step, batch=step))
        if step % _LOG_STEPS == 0:
            self._deliver(EventMessage(event=_event(events.StepEvent, step=step, loss=2.5, lr=1e-3)))
        if step % _ROUND_STEPS == 0 and self._status.has_seat:
            self._report(phase="voting")
            self._report(phase="training", step=step, commit_index=CommitIndex(1, step // _ROUND_STEPS))
            self._deliver(EventMessage(event=_event(events.CommitEvent, step=step, digest="0" * 16)))

    def _deliver(self, record: EventMessage) -> None:
        self._wire.send(Numbered(number=next(self._numbers), message=record))

    def _read(self) -> None:
        for message in self._wire.receive():
            self._on_message(message)

    def _report(self, **changes: object) -> None:
        self._status = replace(self._status, **changes)
        self._wire.send(self._status)

    def _on_message(self, orders: Downward) -> None:
        if not isinstance(orders, Orders) or orders.is_renewal:
            return
        for slot in orders.view.excused.keys() - self._known:
            self._news.setdefault(slot, []).append(time.monotonic())
            self._known.add(slot)
        if orders.view.start is not None and not self._status.has_seat:
            self._status = replace(
                self._status, phase="training", commit_index=CommitIndex(1, 0), has_seat=True
            )
        self._report(roster=orders.roster, serial=orders.serial, member=orders.member)


def run_replicas(address: str, secret: str, count: int, interval: float, pipe: Connection) -> None:
    """Sends back, for each death, when the last replica heard of it and how many did."""
    news: dict[int, list[float]] = {}
    loop = EventLoop()
    replicas = [LightReplica(loop, address, secret, f"r{number}", news) for number in range(count)]

    began, step, turn = time.monotonic(), 0, 0
    while not pipe.poll():
        loop.run_for(0.02)
        seconds = time.monotonic() - began
        while turn < seconds / interval * count:
            replicas[turn % count].pulse()
            turn += 1
        if step < int(seconds):
            step += 1
            for replica in replicas:
                replica.step(step)
    pipe.send({slot: (max(times), len(times)) for slot, times in news.items()})


def measure(folder: Path, count: int, num_deaths: int) -> dict[str, str]:
    interval, loop, listener = pulse_seconds(count, None), EventLoop(), net.listen(net.LOOPBACK)
    rules = Rules(
        job="job",
        num_replicas=count,
        min_replicas=1,
        total_steps=10**6,
        schedule=Schedule(_ROUND_STEPS, 1, 2),
        pulse_seconds=interval,
    )
    secret = new_secret()
    ours, theirs = multiprocessing.Pipe()
    address = f"{net.LOOPBACK}:{listener.getsockname()[1]}"
    replicas = multiprocessing.Process(
        target=run_replicas, args=(address, secret, count, interval, theirs), daemon=True
    )
    replicas.start()
    folder.mkdir(parents=True, exist_ok=True)
    log = EventLog(folder)
    server = LinkServer(
        "roster", listener, secret, loop, lambda _: [Welcome(roster="")], lambda *got: host.on_message(*got)
    )

    def emit(event: events.RunEvent) -> None:
        log.emit(event)

    host: RosterHost = RosterHost(rules, server, emit, lambda effect: None, None, count)
    host.feed(ev.LighthouseMoved("http://127.0.0.1:1"))
    for number in range(count):
        host.add(ev.Arrived(f"r{number}"), _NUM_RANKS)

    def serve(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            loop.run_for(host.rest_seconds)
            host.decide(lambda name, rank: 0.0, ev.RosterTick())
            host.send_orders()

    while len(host.state.seated) < count:
        serve(1.0)
    serve(_SETTLING_SECONDS)
    died_at, began, cpu_began = {}, time.monotonic(), time.process_time()
    for slot in range(num_deaths):
        died_at[slot] = time.monotonic()  # Just after a tick, which is the worst moment.
        loop.post(partial(host.feed, ev.Died(f"r{slot}")))
        serve(_SECONDS_BETWEEN_DEATHS)
    load = (time.process_time() - cpu_began) / (time.monotonic() - began)
    ours.send(None)
    news = ours.recv()
    replicas.join()
    server.close()
    log.close()
    assert {slot: heard for slot, (_, heard) in news.items()} == dict.fromkeys(died_at, count)
    delays = [news[slot][0] - died_at[slot] for slot in died_at]
    return {
        "CPU of the roster's host": f"{load:.1%} of a core",
        "A death reaches all, median": f"{statistics.median(delays):.2f} s",
        "A death reaches all, longest": f"{max(delays):.2f} s",
    }


def main() -> None:
    arguments = parser(__doc__, "many_replicas")
    arguments.add_argument("--replicas", type=int, nargs="+", default=[10, 100, 1000])
    arguments.add_argument("--deaths", type=int, default=6, help="one every four seconds")
    options = arguments.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print_table({f"{n} replicas": measure(options.out / str(n), n, options.deaths) for n in options.replicas})


if __name__ == "__main__":
    main()
