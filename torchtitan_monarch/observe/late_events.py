"""Puts events that an outage held back where they belong in time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from torchtitan_monarch.observe.events import RawEvent, finite

# Less than this is the usual disorder between writers, which the fold allows for.
_LATE_SECONDS = 5.0


class LateEvents:
    """Only the late ones are held in memory, so a record that has some is read twice."""

    def __init__(self) -> None:
        self._late: dict[int, tuple[int, float, RawEvent]] = {}
        """By position in the record: the launch, the time and the event."""
        self._num_events = 0

    def __bool__(self) -> bool:
        return bool(self._late)

    def note(self, events: Iterable[RawEvent]) -> Iterator[RawEvent]:
        """The first reading, in the order of the file."""
        # A launch whose commits have no epoch is from a version that held nothing back.
        may_be_late = False
        for position, (launch, latest, event) in enumerate(_with_clock(events)):
            may_be_late = event["event"] != "job_started" and (may_be_late or "epoch" in event)
            if may_be_late and (at := finite(event, "time")) is not None and at < latest - _LATE_SECONDS:
                self._late[position] = (launch, at, event)
            self._num_events = position + 1
            yield event

    def merge(self, events: Iterable[RawEvent]) -> Iterator[RawEvent]:
        """The second reading, of as many events. None moves out of its launch."""
        late = deque(sorted(self._late.values(), key=lambda entry: entry[:2]))
        timed = _with_clock(itertools.islice(events, self._num_events))
        for position, (launch, latest, event) in enumerate(timed):
            if position in self._late:
                continue
            now = (launch, -1.0 if event["event"] == "job_started" else latest)
            while late and late[0][:2] < now:
                yield late.popleft()[2]
            yield event
        yield from (event for _, _, event in late)


def _with_clock(events: Iterable[RawEvent]) -> Iterator[tuple[int, float, RawEvent]]:
    """Each event after its launch's number and the latest time in that launch so far."""
    launch, latest = 0, 0.0
    for event in events:
        if event["event"] == "job_started":
            launch, latest = launch + 1, 0.0
        if event["event"] != "events_dropped":
            latest = max(latest, finite(event, "time") or 0.0)
        yield launch, latest, event
