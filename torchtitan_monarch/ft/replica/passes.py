"""What the watchdog is told of a step whose passes run on after the host has queued them."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.threads import Stopwatch


class Passes:
    """Times one step's forward and backward passes, without a wait for the device.

    The host queues the passes, and then waits for its peers while its GPU still computes. A step that hangs
    on the GPU must count as this replica's, and a wait for a peer must not. So the replica computes until
    the device has passed the end of the passes, whatever the host does meanwhile.
    """

    def __init__(self, link: RankLink, device: torch.device, step: int, on_over: Callable[[], None]) -> None:
        """`on_over` is called once the passes have run without an error, which a GPU may report late."""
        self._on_over = on_over
        self._link = link
        self._step = step
        self._is_on_gpu = device.type != "cpu"
        self._work = tensors.QueuedWork(device)
        self._work.begin()
        self._pauses = Stopwatch()
        self.are_queued = False
        """The host has queued all passes, and has not seen their end yet."""

        self.ended_at = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wrap a wait for peers that comes before the end of the passes."""
        with self._pauses, self._link.waiting():
            yield

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """Wrap a wait for the device after an abort. If that never ends, this replica is the one to blame."""
        self._link.report_activity("compute", self._step, is_timed=False)
        yield
        self.wait()
        self._link.report_activity("wait", self._step)

    def mark_end(self) -> None:
        self._work.end()
        if not self._is_on_gpu:
            self._on_over()

    def hand_over(self) -> None:
        """Call this after `mark_end`, when the host has no work of its own left in the step."""
        self.are_queued = True
        if self._is_on_gpu:
            self._link.report_queued(self._work.is_done)
        else:
            self.wait()

    @property
    def are_running(self) -> bool:
        """Whether the host is ahead of the GPU, which has not finished the passes."""
        return self.are_queued and not self._work.is_done()

    def poll(self) -> None:
        if self.are_queued and self._work.is_done():
            self.wait()

    def wait(self) -> None:
        """Wait for the end of the passes, and tell the watchdog how long they took."""
        if not self.are_queued:
            return
        seconds = max(0.0, self._work.wait() - self._pauses.seconds)
        self._on_over()
        self.are_queued = False
        self.ended_at = time.monotonic()
        self._link.report_activity("wait", self._step, took_seconds=seconds if self._is_on_gpu else None)
