"""Sends job-wide metrics to scalar loggers and to Prometheus."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from torchtitan_monarch.observe.events import EVENTS_FILE, RawEvent, read_events
from torchtitan_monarch.observe.prometheus import PrometheusServer
from torchtitan_monarch.observe.scalars import (
    CLOSE_TIMEOUT_SECONDS,
    BackgroundLogger,
    ScalarLogger,
    scalars_of,
)
from torchtitan_monarch.observe.state import JobState

logger = logging.getLogger(__name__)


class Exporter:
    """Keeps one `JobState` up to date with the events, and feeds every destination from it."""

    def __init__(
        self, run_dir: Path, loggers: Mapping[str, Callable[[], ScalarLogger]], prometheus_bind: str | None
    ) -> None:
        """`loggers` has, by name, the function that opens each logger."""
        self._lock = threading.RLock()
        self._state = JobState()
        if (run_dir / EVENTS_FILE).exists():
            # Goodput and the counts go on from the earlier launches, as they do in `status`.
            for event in read_events(run_dir):
                self._state.apply(event)

        self._server: PrometheusServer | None = None
        if bind := prometheus_bind:
            try:
                self._server = PrometheusServer(bind, self._state, self._lock)
            except OSError as error:
                logger.warning(
                    "Cannot serve Prometheus at %s, and training goes on without it: %s", bind, error
                )

        self._loggers = [BackgroundLogger(name, open_logger) for name, open_logger in loggers.items()]

    def on_event(self, event: RawEvent) -> None:
        with self._lock:
            for fact in self._state.apply(event):
                if self._server:
                    self._server.on_fact(fact)
                if row := scalars_of(fact, self._state):
                    for target in self._loggers:
                        target.log(*row)

    def close(self, seconds: float = CLOSE_TIMEOUT_SECONDS) -> None:
        """Wait that long at most for the loggers to finish."""
        deadline = time.monotonic() + seconds
        for target in self._loggers:
            target.close(max(deadline - time.monotonic(), 0))
        if self._server:
            self._server.close()
