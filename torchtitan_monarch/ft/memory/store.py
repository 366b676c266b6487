"""A host's copy store holds the memory copies of its ranks and of one partner, and obeys the roster."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from torchtitan_monarch import background, net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.gate import Gate, on_own_thread
from torchtitan_monarch.ft.memory import transfer, wire
from torchtitan_monarch.ft.memory.budget import MemoryBudget, describe_pressure
from torchtitan_monarch.ft.memory.buffer_table import OWN_COPIES, PARTNERS_COPIES, BufferTable, StoreBuffer
from torchtitan_monarch.ft.memory.partners import OnSettled, PartReceiver, PartSender
from torchtitan_monarch.ft.memory.parts import CopyStoreError, HeldPart, NoRoomError
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreChannel, StoreMessage, StoreTerms
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.memory import CopyName, Spill, SpillResult, StoreOrders, StoreReport
from torchtitan_monarch.ft.roster.link import wire as link
from torchtitan_monarch.ft.roster.link.client import LinkClient

if TYPE_CHECKING:
    from torchtitan_monarch.ft.memory.spill import SealedPart
    from torchtitan_monarch.transport import StateServer

_REPORT_SECONDS = 1.0
_MIN_REPORT_SECONDS = 0.25
_WATCH_SECONDS = 0.5
_PROBE_SECONDS = 2.0
# A roster that cannot go on from a copy has it spilled after a minute, and then needs it no more.
_LINGER_SECONDS = 90.0


class CopyStore:
    """The store decides nothing about the job. It reports what it holds, and the roster sends orders.

    | Thread | Does |
    |---|---|
    | One for each rank, in `server.py` | Calls the methods for ranks |
    | One for each caller from another host | Sends a part, or fetches one to hold |
    | `partner`, for each rank | Has the partner hold that rank's newest part |
    | `link`, `report` | Takes the roster's orders; repeats what the store holds |
    | `memory` | Gives memory back before the host runs out |
    | `spill` | Writes a copy to disk |
    """

    def __init__(self, terms: StoreTerms, budget: MemoryBudget, on_freed: Callable[[str], None]) -> None:
        """`on_freed` is told why the ranks' buffers are gone, and must have the ranks drop theirs."""
        self.terms = terms
        self.has_job_ended = False
        """Only a `lighthouse` command says so. A controller ends the store's process instead."""

        self._on_freed = on_freed
        self._has_changed = threading.Event()
        self.buffers = BufferTable(terms.job, terms.host, budget, self._has_changed.set)
        self._receiver = PartReceiver(self.buffers, terms.transfers)
        self._state_server: StateServer | None = None
        self._opening = threading.Lock()
        self._spilling = threading.Lock()
        self._is_closed = threading.Event()

        self._lock = threading.Condition()
        """It guards the fields below, and is notified of new orders."""

        self._orders = StoreOrders()
        self._spill_result: SpillResult | None = None
        self._is_leaving = False
        self._senders: dict[int, PartSender] = {}
        self._shortages: dict[int, str] = {}
        self._room_bytes = self.buffers.room_for_partner(self.buffers.room())
        self._topics_warned_of: set[str] = set()
        self._training: set[int] = set()
        """The positions whose rank is alive, and holds state at least as new as its parts."""

        self._unsaved: set[int] = set()
        """The positions whose last rank has taken copies, and has not ended in good order."""

        self._link = LinkClient(self._on_link_message, lambda: None)
        roster_host, _ = net.split_address(terms.roster)
        self._ip = (
            net.interface_address(terms.interface) if terms.interface else net.address_towards(roster_host)
        )
        listener = net.listen(self._ip)
        self.address = f"{self._ip}:{listener.getsockname()[1]}"
        self._gate = Gate(
            "copy store",
            listener,
            purpose=transfer.purpose_of(self.address),
            secret=lambda: terms.transfers.secret,
            admit=on_own_thread("copy store", lambda sock, _: self._serve_host(sock)),
            report=self.warn,
        )
        hello = link.Hello(job=terms.job, name=terms.name, rank=0, is_store=True)
        self._link.open(terms.roster, terms.roster_secret, lambda: hello)
        background.keep_running("report", self._keep_reporting)
        background.keep_running("memory", self._keep_watching_memory)

    def warn(self, detail: str) -> None:
        self._link.deliver(link.WarningOfStore(job=self.terms.job, detail=detail))

    def close(self) -> None:
        """Stop serving, in a process that lives on."""
        self._is_closed.set()
        self._gate.close()
        self._link.close()
        with self._lock:
            for sender in self._senders.values():
                sender.close()
        if self._state_server is not None:
            self._state_server.close()

    # For this host's ranks.

    def reserve(self, place: RankPlace, request: wire.Reserve) -> list[StoreBuffer]:
        try:
            buffers = self.buffers.reserve(
                place, request.num_bytes, request.footprint, may_drop_partners=not self._is_needed
            )
        except NoRoomError as error:
            with self._lock:
                self._shortages[place.position] = str(error)
            raise
        room_bytes = self.buffers.room_for_partner(self.buffers.room())
        with self._lock:
            self._shortages.pop(place.position, None)
            self._room_bytes = room_bytes
        return buffers

    def seal(
        self, place: RankPlace, request: wire.Seal, keep: CopyName | None, on_settled: OnSettled
    ) -> None:
        self.buffers.seal(place.position, request.index, request.part, request.description)
        with self._lock:
            self._training.add(place.position)
            self._unsaved.add(place.position)
            sender = self._senders.get(place.position)
            if sender is None:
                sender = PartSender(self.buffers, self.terms.transfers, self._warn_once)
                sender.set_partner(self._orders.partner)
                self._senders[place.position] = sender
        hold = wire.HoldPart(request.part, place.position, place.num_positions, keep, self.address)
        sender.offer(hold, on_settled)

    def on_rank_gone(self, place: RankPlace, *, is_orderly: bool) -> None:
        self.buffers.note_rank_gone(place.position)
        with self._lock:
            self._training.discard(place.position)
            if is_orderly:
                self._unsaved.discard(place.position)

    # For other hosts.

    def _serve_host(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):  # The caller sees what went wrong, and says so.
            channel = transfer.prepare(sock)
            try:
                self._answer_host(channel, channel.receive())
            except CopyStoreError as error:
                channel.send(wire.Declined.of(error))

    def _answer_host(self, channel: StoreChannel, request: StoreMessage) -> None:
        match request:
            case wire.Describe(part):
                held = self.buffers.find(part)
                channel.send(wire.Described(held.description, held.num_bytes))
            case wire.ReadBytes(part):
                transfer.send_bytes(channel, self.buffers.find(part), request)
            case wire.DiscardPart(part):
                self.buffers.drop(lambda each: each == part)
                channel.send(wire.Granted())
            case wire.HoldPart():
                channel.send(self._receiver.hold(channel, request))
            case wire.OpenStateServer():
                channel.send(wire.AddressOfStore(self._open_state_server()))
            case _:
                raise CopyStoreError(f"another host cannot ask for {type(request).__name__}")

    def _open_state_server(self) -> str:
        if not transfer.tries_rdma(self.terms.transfers.transport):
            return ""
        from torchtitan_monarch.ft.memory import over_rdma

        with self._opening:
            if self._state_server is None:
                self._state_server = over_rdma.open_server(self.buffers.find, self._ip, self.terms.transfers)
            return self._state_server.address

    # The roster.

    @property
    def _is_needed(self) -> bool:
        """Whether only the stores hold the job's newest state."""
        return self._orders.needed != NO_COMMIT

    def _on_link_message(self, message: link.Downward) -> None:
        if isinstance(message, link.OrdersToStore):
            self._obey(message.orders)
            self._report()
        elif isinstance(message, link.DoNotRestart):
            self.has_job_ended = True
        elif isinstance(message, link.Welcome):
            self._report()

    def _obey(self, orders: StoreOrders) -> None:
        with self._lock:
            last = self._orders
            if orders.roster == last.roster and orders.serial <= last.serial:
                return
            if orders.void:
                self.buffers.drop(lambda part: part.name in orders.void)
            self._orders = orders
            senders = list(self._senders.values())
            if (orders.roster, orders.spill) != (last.roster, last.spill):
                self._spill_result = None
                if (spill := orders.spill) is not None:
                    background.start("spill", lambda: self._spill(spill, orders.roster))
            self._lock.notify_all()
        for sender in senders:  # This may write to a rank's socket.
            sender.set_partner(orders.partner)

    def _report(self) -> None:
        with self._lock:  # A report that names some orders must not be older than they are.
            report = StoreReport(
                host=self.terms.host,
                address=self.address,
                rack=self.terms.rack,
                own=tuple(held.part for held in self.buffers.sealed(is_own=True)),
                for_partner=tuple(held.part for held in self.buffers.sealed(is_own=False)),
                room_bytes=self._room_bytes,
                part_bytes=self.buffers.part_bytes,
                shortage=next(iter(self._shortages.values()), ""),
                roster=self._orders.roster,
                serial=self._orders.serial,
                sent_at=time.monotonic(),
                spill=self._spill_result,
            )
            self._link.send(
                link.ReportOfStore(job=self.terms.job, report=report, is_leaving=self._is_leaving)
            )

    def _keep_reporting(self) -> None:
        while not self._is_closed.wait(_MIN_REPORT_SECONDS):
            self._has_changed.wait(_REPORT_SECONDS - _MIN_REPORT_SECONDS)
            self._has_changed.clear()
            self._report()

    def _warn_once(self, topic: str, detail: str) -> None:
        with self._lock:
            is_new = topic not in self._topics_warned_of
            self._topics_warned_of.add(topic)
        if is_new:
            self.warn(detail)

    # Memory.

    def _keep_watching_memory(self) -> None:
        """Training may grow after the copies were allowed. It comes first, but the last copy is kept."""
        while not self._is_closed.wait(_WATCH_SECONDS):
            room = self.buffers.room()
            with self._lock:
                self._room_bytes = 0 if room.is_pressed else self.buffers.room_for_partner(room)
                if not room.is_pressed or self._is_needed:
                    continue
                if freed_bytes := self.buffers.free_for_partner():
                    self._warn_once(
                        "pressed", describe_pressure(self.terms.host, PARTNERS_COPIES, freed_bytes, room)
                    )
                    continue
                freed_bytes = self.buffers.free_own(self._training)
                if not freed_bytes:
                    continue
                problem = describe_pressure(self.terms.host, OWN_COPIES, freed_bytes, room)
                self._shortages[0] = problem
            self._on_freed(problem)

    # Spills.

    def _spill(self, order: Spill, roster: str) -> None:
        from torchtitan_monarch.ft.memory import layout, spill

        firsts = [places[0] for places in order.source.places if places]
        wanted = [place.part for place in firsts if place.store == self.terms.name]
        if not wanted:
            return
        with self._spilling:
            parts = []
            try:
                parts = _for_spill(map(self.buffers.find, wanted))
                result = spill.write_ordered(order, roster, parts)
            except Exception as error:  # The roster waits for a result, whatever has gone wrong.
                result = SpillResult(order.epoch, problem=str(error) or repr(error))
            if result.problem:
                bad = [
                    each.part
                    for each in parts
                    if not layout.verify(each.memory, each.description, each.part.digest)
                ]
                self.buffers.drop(lambda part: part in bad)
        with self._lock:
            if (self._orders.roster, self._orders.spill) == (roster, order):
                self._spill_result = result
        self._report()

    def save_if_roster_is_dead(self) -> None:
        """Before this process ends, write to disk what no rank has saved and no roster will ask for."""
        if (self._is_needed or self._unsaved) and not self._is_roster_alive():
            self._save_all()

    def save_before_leaving(self, patience_seconds: float) -> None:
        """As `save_if_roster_is_dead`, but a live roster has that long to find that it needs the copies."""
        if not (self._is_needed or self._unsaved):
            return
        if not self._is_roster_alive():
            return self._save_all()
        with self._lock:
            self._lock.wait_for(lambda: self._is_needed, patience_seconds)
            # Only a lone replica has partners. Its roster may still be waiting for a host that is lost.
            is_alone = self._orders.partner is not None and not self.has_job_ended
        if self._is_needed or is_alone:
            self._save_all()
        if not self.has_job_ended:
            self._await_dismissal()

    def _await_dismissal(self) -> None:
        """The roster knows nothing of that save, so ranks that have joined it must read from here."""
        deadline = time.monotonic() + _LINGER_SECONDS
        with self._lock:
            self._is_leaving = True
            self._report()
            while self._is_needed and self._link.roster is not None and time.monotonic() < deadline:
                self._lock.wait(_MIN_REPORT_SECONDS / 5)

    def _is_roster_alive(self) -> bool:
        """Ask for a handshake, since the link may not have noticed a death yet."""
        try:
            with socket.create_connection(net.split_address(self.terms.roster), _PROBE_SECONDS) as sock:
                handshake.call(sock, self.terms.roster_secret, link.PURPOSE)
        except OSError:
            return False
        return True

    def _save_all(self) -> None:
        from torchtitan_monarch.ft.memory import spill

        with self._spilling:
            held = [*self.buffers.sealed(is_own=True), *self.buffers.sealed(is_own=False)]
            one_of_each = {(each.part.name, each.part.rank): each for each in held}
            spill.write_unsaved(_for_spill(one_of_each.values()), self._orders.epoch, self._orders.roster)


def _for_spill(parts: Iterable[HeldPart]) -> "list[SealedPart]":
    from torchtitan_monarch.ft.memory.spill import SealedPart

    return [SealedPart(held.part, held.description, held.memory) for held in parts]
