"""The controller's console: one progress line, and a line for everything that a person should know."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

from torchtitan_monarch import background
from torchtitan_monarch.observe.events import flag, integer, schema_of, text
from torchtitan_monarch.observe.notices import describe_event, describe_fact, with_detail
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.wording import (
    count,
    duration,
    has_traceback,
    one_line,
    percent,
    readable,
    speed,
)
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import RawEvent

REDRAW_SECONDS = 0.25
# Off a terminal, the time between progress lines grows with the age of the job, between these bounds.
MIN_PLAIN_SECONDS = 5.0
MAX_PLAIN_SECONDS = 60.0
MAX_TRACEBACK_LINES = 200


class Console:
    """Shows a job's events without ever holding the job up, even if the stream is stalled or closed.

    The controller's thread calls `on_event` and `close`. The console's own thread does all the writing. A
    lock guards the state and the lines that wait.
    """

    def __init__(self, stream: TextIO | None = None, clock: Callable[[], float] = time.time) -> None:
        self._screen = _Screen(stream or sys.stdout)
        self._clock = clock
        self._state = JobState()
        self._opened_at = self._shown_at = clock()
        self._lines: list[str] = []
        self._retried_step: int | None = None
        self._restored: tuple[int | None, str] | None = None
        self._said_once: set[str | None] = set()
        self._was_unsaved = False
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = background.keep_running("console", self._run)

    def on_event(self, event: RawEvent) -> None:
        with self._lock:
            schema = schema_of(event)
            facts = self._state.apply(event)
            for line in (self._describe(event), *map(describe_fact, facts)):
                if line:
                    self._say(line)
            if schema is events.JobStartedEvent and (note := text(event, events.JobStartedEvent.sync_note)):
                self._say(f"note: {note}")
            if schema is events.JobFinishedEvent and has_traceback(self._state.detail):
                self._lines += readable(self._state.detail).splitlines()[-MAX_TRACEBACK_LINES:]
            if schema is events.CheckpointFailedEvent and not self._was_unsaved:
                traceback = text(event, events.CheckpointFailedEvent.traceback)
                self._lines += readable(traceback).splitlines()[-MAX_TRACEBACK_LINES:]
            self._was_unsaved = self._state.unsaved is not None
            # These pile up only while the stream is stalled, and the event log has them all.
            del self._lines[:-1000]

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=5)

    def _run(self) -> None:
        while not self._closing.wait(REDRAW_SECONDS):
            self._draw(last=False)
        self._draw(last=True)

    def _draw(self, *, last: bool) -> None:
        with self._lock:
            now = self._clock()
            progress = "" if last or self._state.finished else self._progress(now)
            if progress and not self._screen.is_terminal:
                interval = min(max((now - self._opened_at) / 10, MIN_PLAIN_SECONDS), MAX_PLAIN_SECONDS)
                if now - self._shown_at >= interval:
                    self._shown_at = now
                    self._say(progress)
                progress = ""
            lines = self._lines
            self._lines = []
        self._screen.show(lines, progress)

    def _say(self, line: str) -> None:
        self._lines.append(f"{time.strftime('%H:%M:%S', time.localtime(self._clock()))}  {one_line(line)}")

    def _progress(self, now: float) -> str:
        state = self._state
        replicas = f"{state.num_up}/{state.num_replicas} replicas"
        if state.status == "starting":
            ready = f"{replicas} ready" if state.launch else "launching"
            return f"starting | {ready} | {max(now - self._opened_at, 0):.0f} s"
        parts = [f"step {state.step}" + (f"/{state.total_steps}" if state.total_steps else "")]
        if state.loss:
            parts.append(f"loss {state.loss.loss:.4f}")
        parts.append(f"{replicas} up")
        if state.status != "running":
            parts.append(state.status)
        elif (seconds := state.seconds_left) is not None:
            parts.append(f"{duration(seconds)} left")
        if state.status == "running" and state.loss and state.loss.tokens_per_second is not None:
            parts.append(speed(state.loss.tokens_per_second, state.loss.mfu))
        return " | ".join(parts)

    def _describe(self, event: RawEvent) -> str | None:
        schema = schema_of(event)
        if schema is events.JobStartedEvent:
            line = f"starting {count(self._state.num_replicas, 'replica')}"
            platform = text(event, events.JobStartedEvent.platform)
            return f"{line} on {platform}" if platform else line
        if schema is events.JobFinishedEvent:
            return with_detail(self._outcome(), self._state.detail)
        if schema is events.JobRestartedEvent:
            self._restored = None
        # Every replica reports the events below, and one line says it for all.
        if schema is events.RestoredEvent:
            step = integer(event, events.RestoredEvent.step)
            source = text(event, events.RestoredEvent.path)
            if flag(event, events.RestoredEvent.is_from_memory):
                source = "a memory copy"
            if source and (step, source) != self._restored:
                self._restored = (step, source)
                return f"resuming at step {step} from {source}"
        notice = describe_event(event)
        if schema in (events.ConfigChangedEvent, events.NoteEvent, events.CheckpointSetAsideEvent):
            if notice in self._said_once:
                return None
            self._said_once.add(notice)
        if schema is events.SyncRetriedEvent:
            step = integer(event, events.SyncRetriedEvent.step)
            if step == self._retried_step:
                return None
            self._retried_step = step
        return notice

    def _outcome(self) -> str:
        state = self._state
        parts = [f"{state.status} at step {state.step} after {duration(self._clock() - self._opened_at)}"]
        if state.loss:
            parts.append(f"loss {state.loss.loss:.4f}")
        parts.append(count(state.failures_by_cause.total(), "failure"))
        if (goodput := state.time_spent.goodput) is not None:
            parts.append(f"goodput {percent(goodput)}")
        return ", ".join(parts)


class _Screen:
    """Shows lines that stay, above a progress line that a terminal rewrites in place."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._progress = ""
        try:
            self.is_terminal = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        except ValueError:
            self.is_terminal = False

    def show(self, lines: list[str], progress: str) -> None:
        if self._stream is None or (not lines and progress == self._progress):
            return
        try:
            output = "".join(f"{line}\n" for line in lines)
            if self.is_terminal:
                # A line that wraps cannot be rewritten. The cursor is left at its start, so that
                # anything else that prints overwrites it.
                columns = os.get_terminal_size(self._stream.fileno()).columns or 80
                output = f"\r\x1b[K{output}{progress[: columns - 1]}\r"
            self._progress = progress
            self._write(self._stream, output)
        except (OSError, ValueError):
            pass  # The reader left or the disk is full. The event log has everything.

    @staticmethod
    def _write(stream: TextIO, output: str) -> None:
        try:
            fd = stream.fileno()
        except OSError:
            stream.write(output)
            return
        # Past the stream's buffer: bytes stuck there would fail the flush at exit, and change the status.
        data = output.encode(stream.encoding or "utf-8", "replace")
        while data:
            data = data[os.write(fd, data) :]
