"""Writes and reads `events.jsonl`, the record of a run."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan_monarch.errors import ConfigError

EVENTS_FORMAT = 1
EVENTS_FILE = "events.jsonl"

Event = dict[str, Any]

logger = logging.getLogger(__name__)


class EventLog:
    """Appends events to a run's record. Several threads and processes may write to one file."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.path = Path(run_dir) / EVENTS_FILE
        # Re-entrant, because a signal handler may emit while its own thread holds the lock.
        self._lock = threading.RLock()
        self._fd: int | None = None
        self._closed = False
        self._failing = False

    def emit(self, event: str, **fields: Any) -> Event:
        """Append one event and return it. An event that cannot be written is dropped with a warning."""
        with self._lock:
            record = {"time": time.time(), "event": event, **fields}
            if self._closed:
                return record
            try:
                self._append(to_json(record).encode() + b"\n")
                self._failing = False
            except OSError as error:
                if not self._failing:
                    logger.warning("Cannot write %s (%s); events are lost until it can.", self.path, error)
                self._failing = True
        return record

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._fd is not None:
                with contextlib.suppress(OSError):  # NFS reports a full disk on close.
                    os.close(self._fd)
                self._fd = None

    def _append(self, line: bytes) -> None:
        if self._fd is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        # Checked on every write: a full disk or another writer's death can tear a line at any time.
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            line = b"\n" + line
        if os.write(self._fd, line) < len(line):
            raise OSError("short write")


def read_events(run_dir: str | os.PathLike[str]) -> Iterator[Event]:
    """Yield a run's events in file order, leaving out torn lines."""
    path = Path(run_dir) / EVENTS_FILE
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                try:
                    event = json.loads(line)
                except ValueError:
                    continue
                if not isinstance(event, dict) or not isinstance(event.get("event"), str):
                    continue
                if event["event"] == "job_started" and (integer(event, "format") or 0) > EVENTS_FORMAT:
                    raise ConfigError(
                        f"{path} has format {event['format']}, and this version reads format "
                        f"{EVENTS_FORMAT}; upgrade torchtitan-monarch."
                    )
                yield event
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); give the dump_folder of a run.") from error


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: non-finite numbers become the strings `nan`, `inf` and `-inf`."""
    return json.dumps(_plain(value), allow_nan=False, indent=indent)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


# Readers take fields through these, so that one which is missing or of another type reads as absent.


def integer(event: Event, key: str) -> int | None:
    value = event.get(key)
    return value if type(value) is int else None


def number(event: Event, key: str) -> float | None:
    """The field as a float, which may be non-finite."""
    value = event.get(key)
    if isinstance(value, float | int) or value in ("nan", "inf", "-inf"):
        return float(value)  # type: ignore[arg-type]
    return None


def finite(event: Event, key: str) -> float | None:
    value = number(event, key)
    return value if value is not None and math.isfinite(value) else None


def text(event: Event, key: str) -> str:
    value = event.get(key)
    return "" if value is None else str(value)


def items(event: Event, key: str) -> list[Any]:
    value = event.get(key)
    return list(value) if isinstance(value, list | tuple) else []
