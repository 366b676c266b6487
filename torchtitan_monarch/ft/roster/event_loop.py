"""The roster's host decides on one thread. Whatever can block runs elsewhere, and reports back."""

import contextlib
import queue
import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torchtitan_monarch import background
from torchtitan_monarch.background import in_background

T = TypeVar("T")


class EventLoop:
    """The loop serves sockets and posted calls on the thread that calls `run_for`, so they need no locks.

    Any thread may call `post` and `offload`. Only the loop's own thread calls the other methods.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._selector = selectors.DefaultSelector()
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._wake_sender.setblocking(False)
        self.watch(self._wake_receiver, self._make_calls)

    def post(self, call: Callable[[], None]) -> None:
        """Have the loop make this call. That is safe from any thread, and from a signal handler."""
        self._calls.put(call)
        with contextlib.suppress(BlockingIOError):
            self._wake_sender.send(b".")

    def offload(self, work: Callable[[], T], then: Callable[[Future[T]], None] | None = None) -> None:
        """Do `work` on a new thread, and then give its outcome to `then` on the loop."""
        if then is None:
            background.start("offload", work)
        else:
            in_background("offload", work).add_done_callback(lambda done: self.post(lambda: then(done)))

    def watch(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        self._selector.register(sock, selectors.EVENT_READ, on_readable)

    def unwatch(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def run_for(self, seconds: float) -> None:
        """Serve the calls and the sockets that become ready in that time."""
        deadline = time.monotonic() + seconds
        while (seconds_left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(seconds_left):
                key.data()

    def _make_calls(self) -> None:
        self._wake_receiver.recv(1 << 16)
        while not self._calls.empty():
            self._calls.get()()
