"""The `logs` command: what the replicas printed, over all their attempts."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from torchtitan_monarch.errors import EXIT_COMPLETED, ConfigError
from torchtitan_monarch.observe.events import finite, integer, parse_event, schema_of, text
from torchtitan_monarch.observe.notices import describe_event, describe_fact, with_detail
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import status_of
from torchtitan_monarch.observe.wording import closing_line, printable
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import EVENTS_FILE, RawEvent, RunEvent

_POLL_SECONDS = 0.5
# A process's last lines reach its log a moment after the record says that it has ended.
_LINGER_SECONDS = 2.0
# Under torchrun the replicas wind down after the job's end. One that is killed then never closes its log.
_WIND_DOWN_SECONDS = 60.0


class _Tail:
    """Follows a growing file. It is opened for each look, which makes NFS show another host's writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self.last_line = ""

    def new_lines(self, *, is_last: bool) -> Iterator[str]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") and not is_last:
                    return
                self._offset += len(line)
                self.last_line = line.decode(errors="replace").rstrip("\r\n")
                yield self.last_line


class _Logs:
    """Follows a run's events, and the log of each attempt that the events name."""

    def __init__(self, run_dir: Path, replica: int | None) -> None:
        self.state = JobState()
        self._run_dir = run_dir
        self._replica = replica
        self._events = _Tail(run_dir / EVENTS_FILE)
        self._tails: dict[str, tuple[str, _Tail]] = {}

    @property
    def is_winding_down(self) -> bool:
        """A controller, which gives its `pid`, records the end only after its replicas have gone."""
        if "pid" in self.state.launch or self.state.status not in ("completed", "stopped"):
            return False
        running = {slot.log for slot in self.state.slots.values() if slot.pids}
        last = closing_line(self.state.status)
        return any(log in running and tail.last_line != last for log, (_, tail) in self._tails.items())

    def new_lines(self, *, is_last: bool) -> Iterator[str]:
        new_events = filter(None, map(parse_event, self._events.new_lines(is_last=False)))
        notices = [line for event in new_events for line in self._take_in(event)]
        for label, tail in self._tails.values():
            try:
                yield from (f"{label} | {printable(line)}" for line in tail.new_lines(is_last=is_last))
            except FileNotFoundError:
                if is_last:
                    yield f"{label} | [There is no {tail.path}.]"
        yield from notices

    def _take_in(self, event: RawEvent) -> Iterator[str]:
        """Yield what the job's console says of the event."""
        schema = schema_of(event)
        replica = integer(event, RunEvent.replica)
        facts = self.state.apply(event)
        if self._replica not in (None, replica):
            return
        if schema is events.ReplicaStartedEvent:
            log = text(event, events.ReplicaStartedEvent.log)
            is_in_run_folder = not os.path.normpath(log).startswith(("..", "/"))
            if log and is_in_run_folder:
                label = f"replica {replica}.{integer(event, RunEvent.attempt) or 0}"
                self._tails.setdefault(log, (label, _Tail(self._run_dir / log)))
        lines = [describe_event(event), *map(describe_fact, facts)]
        if schema is events.JobStartedEvent:
            lines.append(f"started at step {integer(event, events.JobStartedEvent.step) or 0}")
        elif schema is events.JobFinishedEvent:
            step = integer(event, events.JobFinishedEvent.step) or 0
            lines.append(with_detail(f"{self.state.status} at step {step}", self.state.detail))
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(finite(event, RunEvent.time) or 0))
        yield from (f"job | {when} {line}" for line in lines if line)


def main(run_dir: str, replica: int | None, follow: bool) -> int:
    """Print the logs. With `follow`, go on until the job ends."""
    logs = _Logs(Path(run_dir), replica)

    def show(*, is_last: bool) -> None:
        for line in logs.new_lines(is_last=is_last):
            print(line, flush=follow)

    def has_no_job() -> bool:
        return status_of(logs.state, time.time(), Path(run_dir)) in ("crashed", "copied")

    try:
        show(is_last=not follow)
        may_appear = follow and not logs.state.slots
        if replica is not None and replica not in logs.state.slots and not may_appear:
            raise ConfigError(f"The run has had no replica {replica}, only {sorted(logs.state.slots)}.")
        while follow and not logs.state.finished and not has_no_job():
            time.sleep(_POLL_SECONDS)
            show(is_last=False)
        if follow:
            ended_at = min(logs.state.time, time.time())  # The job's clock may be ahead.
            while logs.is_winding_down and time.time() < ended_at + _WIND_DOWN_SECONDS:
                time.sleep(_POLL_SECONDS)
                show(is_last=False)
            time.sleep(max(0.0, ended_at + _LINGER_SECONDS - time.time()))
            show(is_last=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(
            f"Cannot read {error.filename} ({error.strerror}); give the dump_folder of a run of yours."
        ) from error
    return EXIT_COMPLETED
