"""A store passes each part that its ranks seal to its partner, so that the part outlives the host.

The sender asks, and the partner fetches. A rank begins its next copy only once the last has **settled**: the
partner has it, or is not worth waiting for. Training itself waits for nothing here.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from torchtitan_monarch import background
from torchtitan_monarch.ft.memory import transfer, wire
from torchtitan_monarch.ft.memory.budget import in_units
from torchtitan_monarch.ft.memory.buffer_table import BufferTable
from torchtitan_monarch.ft.memory.pacing import network_rest_seconds
from torchtitan_monarch.ft.memory.parts import CopyStoreError, HeldPart, NoRoomError
from torchtitan_monarch.ft.memory.wire import HoldPart, Settled, StoreChannel, TransferTerms

STALL_SECONDS = 3.0
MIN_BYTES_PER_SECOND = 100e6
"""After `STALL_SECONDS`, a partner that takes a rank's part more slowly than this is not waited for."""

_POLL_SECONDS = 0.1
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 4.0
_WARN_SECONDS = 20.0

OnSettled = Callable[[Settled], None]
_UNSENT = Settled()


@dataclass(eq=False)
class _Offer:
    request: HoldPart
    on_settled: OnSettled | None


class PartSender:
    """Sends the newest part of one rank, on a thread of its own. Any thread may call the methods."""

    def __init__(self, buffers: BufferTable, terms: TransferTerms, warn: Callable[[str, str], None]) -> None:
        """`warn` gets a topic and a sentence, and says only the first sentence on each topic."""
        self._buffers = buffers
        self._terms = terms
        self._warn = warn
        self._changed = threading.Condition()
        self._partner: str | None = None
        self._newest: _Offer | None = None
        self._is_sent = False
        self._failing_since: float | None = None
        """While the partner is failing, each part settles as soon as it is sealed."""

        self._retry_seconds = 0.0
        self._not_before = 0.0
        self._is_closed = False
        background.keep_running("partner", self._keep_sending)

    def set_partner(self, address: str | None) -> None:
        """A new partner gets the newest part at once."""
        with self._changed:
            if address == self._partner:
                return
            self._partner = address
            self._is_sent = False
            self._failing_since = None
            self._retry_seconds = 0.0
            self._not_before = 0.0
            self._changed.notify()
        if address is None:
            self._settle()

    def offer(self, request: HoldPart, on_settled: OnSettled) -> None:
        """Send this part next. `on_settled` is called once, on any thread."""
        self._settle()
        with self._changed:
            self._newest = _Offer(request, on_settled)
            self._is_sent = False
            is_worth_waiting = self._partner is not None and self._failing_since is None
            self._changed.notify()
        if not is_worth_waiting:
            self._settle()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _settle(self, only: _Offer | None = None, answer: Settled = _UNSENT) -> None:
        with self._changed:
            offer = self._newest
            if offer is None or only not in (None, offer):
                return
            on_settled = offer.on_settled
            offer.on_settled = None
        if on_settled is not None:
            on_settled(answer)

    def _keep_sending(self) -> None:
        while (work := self._await_work()) is not None:
            partner, offer = work
            answer = _UNSENT
            try:
                answer = self._send(partner, offer)
            except CopyStoreError as error:
                if self._is_wanted(partner, offer):
                    self._retry_later(partner, error)
                    continue
            with self._changed:
                if partner != self._partner or offer is not self._newest:
                    continue
                self._is_sent = True
            self._settle(offer, answer)

    def _await_work(self) -> tuple[str, _Offer] | None:
        with self._changed:
            while not self._is_closed:
                rest_seconds = self._not_before - time.monotonic()
                if self._partner is None or self._newest is None or self._is_sent:
                    self._changed.wait()
                elif rest_seconds > 0:
                    self._changed.wait(rest_seconds)
                else:
                    return self._partner, self._newest
        return None

    def _is_wanted(self, partner: str, offer: _Offer) -> bool:
        """Say whether that store is still the partner, and the part has not been overwritten or dropped."""
        is_held = any(held.part == offer.request.part for held in self._buffers.sealed(is_own=True))
        return is_held and partner == self._partner and not self._is_closed

    def _send(self, partner: str, offer: _Offer) -> Settled:
        """Follow the partner's fetch to its end. One that falls behind goes on, but holds nothing up."""
        began = moved_at = time.monotonic()
        moved_bytes = 0
        with transfer.call(partner, self._terms, STALL_SECONDS) as channel:
            channel.send(offer.request)
            while self._is_wanted(partner, offer):
                answer = channel.receive() if channel.is_readable(_POLL_SECONDS) else None
                now = time.monotonic()
                if isinstance(answer, Settled):
                    self._note_success(partner, now - began, moved_bytes)
                    self._rest_if_behind(partner, offer, answer.network_seconds)
                    return answer
                if isinstance(answer, wire.Declined):
                    raise answer.error()
                if isinstance(answer, wire.HoldProgress) and answer.num_bytes > moved_bytes:
                    moved_bytes = answer.num_bytes
                    moved_at = now
                earned_seconds = moved_bytes / MIN_BYTES_PER_SECOND
                if now - moved_at > 6 * transfer.SILENCE_SECONDS:
                    raise CopyStoreError("it has stopped answering")
                if now - moved_at > STALL_SECONDS or now - began > STALL_SECONDS + earned_seconds:
                    self._stop_waiting(
                        partner, f"it has taken {in_units(moved_bytes)} in {now - began:.0f} s"
                    )
                elif now - began < earned_seconds:
                    self._failing_since = None
        self._rest_if_behind(partner, offer, moved_at - began)
        return _UNSENT

    def _rest_if_behind(self, partner: str, offer: _Offer, network_seconds: float) -> None:
        """A rank does not pace its copies by a partner that is not waited for, so the sender must."""
        request = offer.request
        with self._changed:
            if partner == self._partner and self._failing_since is not None:
                rest_seconds = network_rest_seconds(
                    network_seconds, request.part.num_ranks, request.num_positions
                )
                self._not_before = time.monotonic() + rest_seconds

    def _note_success(self, partner: str, seconds: float, moved_bytes: int) -> None:
        self._retry_seconds = 0.0
        if seconds <= STALL_SECONDS + moved_bytes / MIN_BYTES_PER_SECOND:
            self._failing_since = None
        if seconds > _WARN_SECONDS:
            self._warn(
                "slow partner",
                f"A memory copy took {seconds:.0f} s to reach the partner at {partner}, so a fault loses at "
                "least as much work. fault_tolerance.interface can name a faster network.",
            )

    def _retry_later(self, partner: str, error: CopyStoreError) -> None:
        if isinstance(error, NoRoomError):
            self._warn(f"partner {partner}", str(error))
        with self._changed:
            if partner == self._partner:
                doubled = max(_FIRST_RETRY_SECONDS, 2 * self._retry_seconds)
                self._retry_seconds = min(doubled, _LAST_RETRY_SECONDS)
                self._not_before = time.monotonic() + self._retry_seconds
        self._stop_waiting(partner, str(error))

    def _stop_waiting(self, partner: str, why: str) -> None:
        now = time.monotonic()
        with self._changed:
            if partner != self._partner:
                return
            self._failing_since = failing_since = self._failing_since or now
        self._settle()
        if now - failing_since > _WARN_SECONDS:  # The job replaces a dead partner sooner, and says so itself.
            self._warn(
                f"partner {partner}",
                f"Memory copies do not reach the partner at {partner} in time ({why}), so a lost host may "
                "cost all work since the last checkpoint. Check the network of fault_tolerance.interface.",
            )


class PartReceiver:
    """Fetches the parts that another store asks this one to hold, each on the thread of its request."""

    def __init__(self, buffers: BufferTable, terms: TransferTerms) -> None:
        self._buffers = buffers
        self._terms = terms
        self._turns: dict[int, threading.Lock] = {}
        self._latest: dict[int, HoldPart] = {}
        """A request calls off the one before it at the same position."""

    def hold(self, channel: StoreChannel, request: HoldPart) -> Settled:
        """Return once the part is sealed here. Raises `OSError`."""
        self._latest[request.position] = request
        with self._turns.setdefault(request.position, threading.Lock()):
            if any(held.part == request.part for held in self._buffers.sealed(is_own=False)):
                return Settled()
            return self._fetch(channel, request)

    def _fetch(self, channel: StoreChannel, request: HoldPart) -> Settled:
        part = request.part
        pieces: list[int] = []

        def is_called_off() -> bool:
            """Also tell the sender how far this has come. It speaks again only by hanging up."""
            try:
                channel.send(wire.HoldProgress(sum(pieces)))
                return channel.is_readable(0) or self._latest[request.position] is not request
            except OSError:
                return True

        def on_allocated(num_bytes: int) -> None:
            pieces.append(num_bytes)
            is_called_off()  # The next part will need this memory, so the allocation goes on.

        info = transfer.describe(request.sender, part, self._terms)
        buffer = self._buffers.begin_receiving(request, info.num_bytes, on_allocated)
        whole = None
        began = time.monotonic()
        try:
            assert buffer.file is not None and buffer.mapping is not None
            transfer.fetch(request.sender, part, buffer.mapping, 0, self._terms, is_called_off, pieces.append)
            # A sender that still has the part sealed has not written to it meanwhile.
            transfer.describe(request.sender, part, self._terms)
            whole = HeldPart(part, info.description, buffer.file, info.num_bytes)
        finally:
            self._buffers.end_receiving(buffer, whole)
        return Settled(time.monotonic() - began)
