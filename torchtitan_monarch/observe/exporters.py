"""Sends job-wide metrics to TensorBoard, Weights & Biases and Prometheus."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

from torchtitan_monarch.observe.events import EVENTS_FILE, Event, read_events
from torchtitan_monarch.observe.prometheus import PrometheusServer
from torchtitan_monarch.observe.scalars import BackgroundLogger, TensorBoardRun, WandBRun, scalars_of
from torchtitan_monarch.observe.state import JobState

logger = logging.getLogger(__name__)


def open_exporters(config: Any, run_dir: str | os.PathLike[str]) -> list["Exporter"]:
    """The exporters that a `Trainer.Config` turns on. Feed each of them every event from here on.

    A malformed `monarch.prometheus_bind` raises `ConfigError`. Any other failure is a warning.
    """
    if config.metrics.enable_tensorboard or config.metrics.enable_wandb or config.monarch.prometheus_bind:
        return [Exporter(config, Path(run_dir))]
    return []


class Exporter:
    """Folds the events once, for all destinations."""

    def __init__(self, config: Any, run_dir: Path) -> None:
        self._lock = threading.RLock()
        self._state = JobState()
        if (run_dir / EVENTS_FILE).exists():
            # Goodput and the counts go on from the earlier launches, as they do in `status`.
            for event in read_events(run_dir):
                self._state.apply(event)

        self._server: PrometheusServer | None = None
        if bind := config.monarch.prometheus_bind:
            try:
                self._server = PrometheusServer(bind, self._state, self._lock)
            except OSError as error:
                logger.warning(
                    "Cannot serve Prometheus at %s, and training goes on without it: %s", bind, error
                )

        folder = run_dir / config.metrics.save_tb_folder
        self._loggers: list[BackgroundLogger] = []
        if config.metrics.enable_tensorboard:
            self._loggers.append(BackgroundLogger("TensorBoard", lambda: TensorBoardRun(folder)))
        if config.metrics.enable_wandb:
            self._loggers.append(BackgroundLogger("W&B", lambda: WandBRun(folder, config.to_dict())))

    def on_event(self, event: Event) -> None:
        with self._lock:
            for fact in self._state.apply(event):
                if self._server:
                    self._server.on_fact(fact)
                if row := scalars_of(fact, self._state):
                    for target in self._loggers:
                        target.log(*row)

    def close(self) -> None:
        for target in self._loggers:
            target.close()
        if self._server:
            self._server.close()
