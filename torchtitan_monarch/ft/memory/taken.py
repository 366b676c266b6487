"""One rank's part of one memory copy, from its beginning until the store has it or it is given up."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchtitan_monarch.ft.memory.buffers import CopyBuffer
from torchtitan_monarch.ft.memory.contents import AddressBook, spanned_bytes
from torchtitan_monarch.ft.memory.layout import CopyLayout
from torchtitan_monarch.ft.protocol.memory import CopyName
from torchtitan_monarch.ft.state import tensors


@dataclass(frozen=True)
class Destination:
    """This says where a copy's tensors go."""

    index: int
    """The store's number for the buffer."""

    buffer: CopyBuffer
    layout: CopyLayout
    addresses: list[int]
    """Where the live tensor of each extent was."""


class TakenCopy:
    """A taken copy is what a checkpoint gets as its `HeldCopy`. Any thread may call any method."""

    def __init__(
        self,
        name: CopyName,
        began_at: float,
        destination: Destination,
        device: torch.device,
        stream: tensors.SideStream,
    ) -> None:
        self.name = name
        self.destination = destination
        self.began_at = began_at
        self.is_held = False
        self.is_sealed = False
        self._device = device
        self._stream = stream
        self._lock = threading.Lock()
        self._is_over = threading.Event()
        self._problem = ""
        self._digests: dict[str, str] = {}

    @property
    def is_over(self) -> bool:
        return self._is_over.is_set()

    def seal(self, digests: dict[str, str], seal_in_store: Callable[[], None]) -> None:
        """Declare the copy sound, unless it has been given up: a later copy may be in its buffer by now."""
        with self._lock:
            if not self.is_over:
                seal_in_store()
                self._digests = digests
                self.is_sealed = True
                self._is_over.set()

    def give_up(self, problem: str) -> bool:
        """Make sure that the copy is never sealed. Return False if it is too late for that."""
        with self._lock:
            if self.is_over:
                return False
            self._problem = problem
            self._is_over.set()
            return True

    # `HeldCopy` describes the rest.

    def host_view(self, live: torch.Tensor) -> torch.Tensor | None:
        offset = self._address_book.find(live)
        if offset is None:
            return None
        spanned = self.destination.buffer.bytes[offset : offset + spanned_bytes(live)]
        return spanned.view(live.dtype).as_strided(live.shape, live.stride())

    def wait(self) -> str:
        self._is_over.wait()
        return self._problem

    def verify(self) -> bool:
        destination = self.destination
        with self._stream.use():
            found = destination.buffer.digests(destination.layout, self._device)
        return self.is_sealed and found.items() <= self._digests.items()

    def release(self) -> None:
        self.is_held = False

    @functools.cached_property
    def _address_book(self) -> AddressBook:
        return AddressBook(self.destination.addresses, self.destination.layout)
