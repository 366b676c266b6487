"""Times a worker's passes, so that the job can tell a slow replica and what a missing one costs."""

import time

import torch

from torchtitan_monarch.ft.protocol.pacing import WorkReport


class PassClock:
    """The clock never waits for the device. So what it reports in a step is the time of the step before."""

    def __init__(self, num_parts: int) -> None:
        self.report = WorkReport(num_parts)
        self._passes = 0.0
        self._step_began_at = 0.0
        self._start: torch.cuda.Event | float | None = None
        self._end: torch.cuda.Event | float | None = None

    def begin_step(self, passes: float) -> None:
        """Call this once the step's data is read, with the passes' worth that the step computes."""
        now = time.monotonic()
        seconds = self._pass_seconds()
        self.report = WorkReport(self.report.num_parts)
        if seconds is not None:
            self.report = WorkReport(self.report.num_parts, self._passes, seconds, now - self._step_began_at)
        self._passes = passes
        self._step_began_at = now
        self.begin_passes()

    def begin_passes(self) -> None:
        """Call this after any wait for peers that comes before the passes."""
        self._start = _now()
        self._end = None

    def end_passes(self) -> None:
        """Call this once the passes are queued, and before any wait for peers."""
        if self._end is None:
            self._end = _now()

    def _pass_seconds(self) -> float | None:
        start = self._start
        end = self._end
        if isinstance(start, float) and isinstance(end, float):
            return end - start
        if isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event) and end.query():
            return start.elapsed_time(end) / 1000
        return None


def _now() -> torch.cuda.Event | float:
    """On a GPU the host runs ahead, so the moment is marked in the stream."""
    if not torch.cuda.is_initialized():
        return time.monotonic()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
