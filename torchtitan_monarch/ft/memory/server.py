"""A copy store's door to its own host: a Unix socket, at which it hands its memory to the ranks."""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchtitan_monarch import background, net
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.memory import wire
from torchtitan_monarch.ft.memory.budget import MemoryBudget
from torchtitan_monarch.ft.memory.parts import CopyStoreError, MemoryFile
from torchtitan_monarch.ft.memory.store import CopyStore
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreChannel, StoreMessage, StoreTerms
from torchtitan_monarch.ft.protocol.memory import CopyName


@dataclass(eq=False)
class _Caller:
    channel: StoreChannel
    place: RankPlace | None = None
    keep: CopyName | None = None
    """What the rank has asked to keep, as it began its last copy."""

    def answer(self, number: int, message: StoreMessage, files: Sequence[MemoryFile] = ()) -> None:
        with contextlib.suppress(OSError):  # Its own thread will find it gone.
            self.channel.send(wire.numbered(message, number), files)


class CopyStoreServer:
    """The server opens the store once a launcher has brought its terms. A rank that comes earlier waits.

    Each caller has a thread, which takes that caller's requests in order. Any thread may call `close`.
    """

    def __init__(
        self,
        listener: socket.socket,
        budget: MemoryBudget | None = None,
        on_unwanted: Callable[[], None] | None = None,
    ) -> None:
        """`on_unwanted` is called once the last rank has left with its state saved. It need not return."""
        self.store: CopyStore | None = None
        self._listener = listener
        self._budget = budget or MemoryBudget()
        self._on_unwanted = on_unwanted
        self._lock = threading.Lock()
        self._is_introduced = threading.Event()
        self._problem = ""
        """Why the store could not be opened."""

        self._ranks: dict[int, _Caller] = {}
        background.keep_running("copy store", self._keep_accepting)

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    @property
    def has_job_ended(self) -> bool:
        return self.store is not None and self.store.has_job_ended

    def warn(self, detail: str) -> None:
        """Have the job record a warning, if the store knows its job."""
        if self.store is not None:
            self.store.warn(detail)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for caller in list(self._ranks.values()):
            caller.channel.interrupt()
        if self.store is not None:
            self.store.close()

    def _keep_accepting(self) -> None:
        """Any other error leaves the listener open, since the next rank must still find its copies."""
        while True:
            try:
                sock = net.accept(self._listener)
            except OSError:
                return self._listener.close()
            if sock is not None:
                self._admit(sock)

    def _admit(self, sock: socket.socket) -> None:
        if wire.is_trusted(sock):
            background.start("copy store connection", lambda: self._serve(_Caller(StoreChannel(sock))))
        else:
            sock.close()
            net.warn_now_and_then("The copy store refused a connection from another user.")

    def _serve(self, caller: _Caller) -> None:
        try:
            while True:
                request = caller.channel.receive()
                try:
                    self._carry_out(caller, request)
                except CopyStoreError as error:
                    caller.answer(request.number, wire.Declined.of(error))
        except OSError:
            pass
        finally:
            self._forget(caller, is_orderly=False)
            caller.channel.close()

    def _carry_out(self, caller: _Caller, request: StoreMessage) -> None:
        number = request.number
        if isinstance(request, wire.Introduce):
            self._open_store(request.terms)
        self._is_introduced.wait()
        store = self.store
        if store is None:
            raise CopyStoreError(self._problem)
        place = caller.place
        match request:
            case wire.Introduce():
                pass
            case wire.Attach():
                self._attach(caller, request.place)
                return caller.answer(number, wire.AddressOfStore(store.address))
            case wire.Describe(part):
                held = store.buffers.find(part)
                return caller.answer(number, wire.Described(held.description, held.num_bytes), [held.file])
            case wire.DiscardPart(part):
                store.buffers.drop(lambda each: each == part)
            case _ if place is None or self._ranks.get(place.position) is not caller:
                raise CopyStoreError("Another process has this rank's buffers for memory copies.")
            case wire.Reserve():
                background.start("reserve", lambda: _reserve(store, caller, place, request))
                return None
            case wire.ReleaseEmpty():
                store.buffers.free_empty(place.position)
            case wire.Unseal():
                store.buffers.unseal(place.position, request.index)
                caller.keep = request.keep
            case wire.Seal():
                return store.seal(place, request, caller.keep, functools.partial(caller.answer, number))
            case wire.Leave():
                self._forget(caller, is_orderly=request.is_saved)
                if request.is_saved and not self._ranks and self._on_unwanted is not None:
                    self._on_unwanted()
            case _:
                raise CopyStoreError(f"A rank cannot ask for {type(request).__name__}.")
        return caller.answer(number, wire.Granted())

    def _open_store(self, terms: StoreTerms) -> None:
        with self._lock:
            try:
                self.store = self.store or CopyStore(terms, self._budget, self._dismiss_ranks)
            except (OSError, ConfigError, LookupError, ValueError) as error:
                self._problem = f"{terms.host} cannot keep memory copies: {error}"
        self._is_introduced.set()

    def _attach(self, caller: _Caller, place: RankPlace) -> None:
        """A new rank drops nothing: the old parts are what the job restores from."""
        if caller.place is None:
            if older := self._ranks.get(place.position):
                self._forget(older, is_orderly=False)
            with self._lock:
                caller.place = place
                self._ranks[place.position] = caller

    def _forget(self, caller: _Caller, *, is_orderly: bool) -> None:
        place = caller.place
        with self._lock:
            if place is not None and self.store is not None and self._ranks.get(place.position) is caller:
                del self._ranks[place.position]
                self.store.on_rank_gone(place, is_orderly=is_orderly)

    def _dismiss_ranks(self, problem: str) -> None:
        for caller in list(self._ranks.values()):
            caller.answer(0, wire.Declined(problem, is_for_room=True))


def _reserve(store: CopyStore, caller: _Caller, place: RankPlace, request: wire.Reserve) -> None:
    try:
        buffers = store.reserve(place, request)
    except Exception as error:  # The rank waits for an answer, whatever has gone wrong.
        caller.answer(request.number, wire.Declined.of(error))
        return
    files = [buffer.file for buffer in buffers if buffer.file is not None]
    caller.answer(request.number, wire.Reserved(tuple(buffer.part for buffer in buffers)), files)
