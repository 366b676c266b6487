"""Writes and reads `events.jsonl`, the record of a run."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import MemberDescriptorType
from typing import TypeVar

import msgspec
from msgspec import UnsetType

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.background_file import CLOSE_SECONDS, BackgroundFile
from torchtitan_monarch.store.events import (
    EVENTS_FILE,
    EVENTS_FORMAT,
    SCHEMAS,
    CommitEvent,
    EventsDroppedEvent,
    JobStartedEvent,
    RawEvent,
    RunEvent,
    ScalarsEvent,
    StepEvent,
    name_of,
    to_raw,
)

T = TypeVar("T")

MAX_UNWRITTEN_BYTES = 256 * 2**20
# When memory runs out, the events that come all the time go first.
_PRIORITIES = {name_of(StepEvent): -2, name_of(ScalarsEvent): -2, name_of(CommitEvent): -1}
_MEMBER_LISTS = ("participants", "participant_steps")
_RECENT_BYTES = 16 * 2**20
# An event's time is to the microsecond, and so tells it from all others.
_TIME = re.compile(rb'^{"time": ([\d.]+),.*}$', re.MULTILINE)


class EventLog:
    """Appends events to a run's record. Several threads and processes may write to one file.

    Events are kept in memory, in order, for as long as the storage is frozen, read-only or full.
    """

    def __init__(self, run_dir: str | os.PathLike[str], max_bytes: int = MAX_UNWRITTEN_BYTES) -> None:
        self.path = Path(run_dir) / EVENTS_FILE
        self._file = BackgroundFile(self.path, max_bytes, _describe_gap, has_lines=True)

    def emit(self, event: RunEvent) -> RawEvent:
        """Queue one event, and return the object that is written. It never waits for the storage."""
        return self.append(to_raw(event))

    def append(self, event: RawEvent) -> RawEvent:
        """Do as `emit`, for an event that is a JSON object already."""
        record = {"time": time.time(), "event": event["event"], **event}
        self._file.write(_line(record), _PRIORITIES.get(event["event"], 0))
        return record

    def emit_missing(self, events: list[RawEvent]) -> None:
        """Queue those of these recent events that the log does not have. This reads the storage."""
        known: set[bytes] = set()
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _RECENT_BYTES))
            known = set(_TIME.findall(file.read()))
        oldest = min(map(float, known), default=0.0)
        for event in events:
            if event["time"] >= oldest and repr(event["time"]).encode() not in known:
                self.append(event)

    def flush(self, seconds: float = CLOSE_SECONDS) -> int:
        """Wait that long at most for the events to be written. Return the number that are not."""
        return self._file.flush(seconds)

    def close(self, seconds: float = CLOSE_SECONDS) -> int:
        """Flush and stop. Warn of the events that are lost, and return their number."""
        return self._file.close(seconds)


def _line(event: RawEvent) -> bytes:
    return to_json(event).encode() + b"\n"


def _describe_gap(number: int) -> bytes:
    detail = f"{number} events, `step` events first, were dropped while the run folder could not be written."
    return _line(to_raw(EventsDroppedEvent(time=time.time(), count=number, detail=detail)))


def read_events(run_dir: str | os.PathLike[str]) -> Iterator[RawEvent]:
    """Yield a run's events in file order, leaving out torn lines. Each `commit` has its lists of members."""
    path = Path(run_dir) / EVENTS_FILE
    last_lists: dict[int | None, RawEvent] = {}
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if (event := parse_event(line)) is None:
                    continue
                if _is_of_newer_format(event):
                    raise ConfigError(
                        f"{path} has format {event['format']}, and this version reads format "
                        f"{EVENTS_FORMAT}; upgrade torchtitan-monarch."
                    )
                if schema_of(event) is CommitEvent:
                    _complete_lists(event, last_lists)
                yield event
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); give the dump_folder of a run.") from error


def _complete_lists(commit: RawEvent, last_lists: dict[int | None, RawEvent]) -> None:
    """In a large job, a replica leaves the lists out for as long as they are those that it wrote last."""
    replica = integer(commit, RunEvent.replica)
    if "participants" in commit:
        last_lists[replica] = {key: commit[key] for key in _MEMBER_LISTS if key in commit}
    else:
        commit.update(last_lists.get(replica, {}))


def _is_of_newer_format(event: RawEvent) -> bool:
    return (
        schema_of(event) is JobStartedEvent and (integer(event, JobStartedEvent.format) or 0) > EVENTS_FORMAT
    )


def parse_event(line: str) -> RawEvent | None:
    """Return None for a line that is torn, or is no event."""
    try:
        event = _decode(line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and isinstance(event.get("event"), str) else None


def _decode(line: str) -> object:
    """Msgspec is three times as fast, but refuses a lone surrogate, which an error's text may have."""
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError):
        return json.loads(line)


def to_json(value: object, indent: int | None = None) -> str:
    """Return strict JSON, in which non-finite numbers become the strings `nan`, `inf` and `-inf`."""
    return json.dumps(_plain(value), allow_nan=False, indent=indent)


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


# Reading an event's fields
#
# A line may come from another release, so no reader can count on a field or its type. These accessors read a
# field that is missing, or of another type, as absent. A caller names the field by its schema, as in
# `integer(event, CommitEvent.step)`, so mypy checks that the field exists and has the accessor's type.


def schema_of(event: RawEvent) -> type[RunEvent] | None:
    """Return the event's class, or None if this release does not know the event."""
    return SCHEMAS.get(event["event"])


def _value(event: RawEvent, field: object) -> object:
    """To mypy a field of a class has the field's type. At run time it is a descriptor that knows its name."""
    assert isinstance(field, MemberDescriptorType), "Name a field by its schema, as in CommitEvent.step."
    return event.get(field.__name__)


def integer(event: RawEvent, field: int | None) -> int | None:
    value = _value(event, field)
    return value if type(value) is int else None


def number(event: RawEvent, field: float | None) -> float | None:
    """Return the field as a float, which may be non-finite."""
    return _as_float(_value(event, field))


def numbers(
    event: RawEvent, field: dict[str, float] | None, keys: Iterable[str] | None = None
) -> dict[str, float]:
    """Return the numbers in a field that is an object, or only those under `keys`."""
    table = _value(event, field)
    if not isinstance(table, dict):
        return {}
    values = {key: _as_float(table.get(key)) for key in keys or table}
    return {key: value for key, value in values.items() if value is not None}


def _as_float(value: object) -> float | None:
    if isinstance(value, (float, int)):  # A union of types is made anew at each call, and this is hot.
        return float(value)
    return float(value) if isinstance(value, str) and value in ("nan", "inf", "-inf") else None


def finite(event: RawEvent, field: float | None) -> float | None:
    value = _as_float(_value(event, field))
    return value if value is not None and math.isfinite(value) else None


def flag(event: RawEvent, field: bool) -> bool:
    return _value(event, field) is True


def text(event: RawEvent, field: str | UnsetType | None) -> str:
    value = _value(event, field)
    return "" if value is None else str(value)


def items(event: RawEvent, field: list[T] | UnsetType | None) -> list[T]:
    """Return a list whose items are not checked."""
    value = _value(event, field)
    return list(value) if isinstance(value, list | tuple) else []
