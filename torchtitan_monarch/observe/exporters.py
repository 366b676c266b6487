"""Sends job-wide metrics to scalar loggers and to Prometheus."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.observe.facts import Fact, Recovery
from torchtitan_monarch.observe.scalars import (
    CLOSE_TIMEOUT_SECONDS,
    BackgroundLogger,
    DashboardRows,
    ScalarLogger,
)
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.store.events import EVENTS_FILE, RawEvent

logger = logging.getLogger(__name__)

PREFIX = "torchtitan_monarch_"
RECOVERY_BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Exporter:
    """Keeps one `JobState` up to date with the events, and feeds every destination from it.

    The controller's thread calls `on_event` and `close`. Prometheus's threads read the state, under the lock.
    """

    def __init__(
        self, run_dir: Path, loggers: Mapping[str, Callable[[], ScalarLogger]], prometheus_bind: str | None
    ) -> None:
        """`loggers` has, by name, the function that opens each logger."""
        self._lock = threading.RLock()
        self._state = JobState(with_scalars=bool(loggers))
        self._rows = DashboardRows(self._state)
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
                if self._loggers and (row := self._rows.of(fact)):
                    for target in self._loggers:
                        target.log(*row)

    def close(self, seconds: float = CLOSE_TIMEOUT_SECONDS) -> None:
        """Wait that long at most for the loggers to finish."""
        deadline = time.monotonic() + seconds
        for target in self._loggers:
            target.close(max(deadline - time.monotonic(), 0))
        if self._server:
            self._server.close()


def parse_bind(bind: str) -> tuple[str, int]:
    """Return the host and the port of `monarch.prometheus_bind`."""
    host, _, port = bind.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f'monarch.prometheus_bind is "{bind}"; write HOST:PORT, such as "127.0.0.1:9464".')
    return host.strip("[]"), int(port)


class PrometheusServer:
    """Serves a job's state to Prometheus. It reads `state` at each scrape, while it holds `lock`."""

    def __init__(self, bind: str, state: JobState, lock: threading.RLock) -> None:
        self._state = state
        self._lock = lock
        registry = CollectorRegistry()
        registry.register(self)
        self._recoveries = Histogram(
            f"{PREFIX}recovery_seconds",
            "Length of recoveries, by phase and in total.",
            ["phase"],
            buckets=RECOVERY_BUCKETS_SECONDS,
            registry=registry,
        )
        host, port = parse_bind(bind)
        self._server, _ = start_http_server(port, host, registry)

    def on_fact(self, fact: Fact) -> None:
        if isinstance(fact, Recovery) and fact.seconds is not None:
            for phase, seconds in {**fact.phases, "total": fact.seconds}.items():
                self._recoveries.labels(phase).observe(seconds)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(_metrics(self._state))


def _metrics(state: JobState) -> Iterator[Metric]:
    commit = state.commit
    loss = state.loss
    held_out = state.held_out_loss
    copy = state.memory_copy
    spent = state.time_spent
    for name, about, value in (
        ("step", "Furthest step of any replica.", state.step),
        ("total_steps", "Step at which training ends.", state.total_steps),
        ("loss", "Training loss over all replicas' tokens.", loss.loss if loss else None),
        ("tokens_per_second", "Tokens per second of all replicas.", loss.tokens_per_second if loss else None),
        ("mfu_ratio", "Model FLOPs utilization of all the job's devices.", loss.mfu if loss else None),
        ("validation_loss", "Latest held-out loss.", held_out.loss if held_out else None),
        ("replicas", "Slots in the job.", state.num_replicas),
        ("replicas_up", "Replicas that are training.", state.num_up),
        ("participants", "Replicas in the latest commit.", len(commit.participants) if commit else None),
        ("committed_tokens", "Tokens behind the latest commit.", commit.total_tokens if commit else None),
        ("last_commit_timestamp_seconds", "Unix time of the latest commit.", commit.time if commit else None),
        ("checkpoint_step", "Step of the latest checkpoint.", state.checkpoint_step),
        ("memory_copy_step", "Step of the latest memory copy.", copy.step if copy else None),
        ("memory_copy_timestamp_seconds", "Unix time of that memory copy.", copy.time if copy else None),
        ("spare_hosts", "Spare hosts that are ready.", len(state.spare_hosts)),
        ("goodput_ratio", "Share of slot time after start-up that went into kept steps.", spent.goodput),
    ):
        if value is not None:
            yield GaugeMetricFamily(PREFIX + name, about, value=value)
    yield CounterMetricFamily(f"{PREFIX}commits", "Commits of the job.", value=state.num_commits)
    for name, about, value in (
        ("memory_restarts", "Times that all replicas went back to a memory copy.", state.num_memory_restarts),
        ("undone_steps", "Steps that the job took and then went back on.", state.num_undone_steps),
    ):
        yield CounterMetricFamily(PREFIX + name, about, value=value)
    up = {str(replica): slot.state == "training" for replica, slot in state.slots.items()}
    yield _labelled(GaugeMetricFamily, "replica_up", "1 while the slot is training.", "replica", up)
    yield _labelled(CounterMetricFamily, "failures", "Failures by cause.", "cause", state.failures_by_cause)
    yield _labelled(CounterMetricFamily, "host_failures", "Failures by host.", "host", state.failures_by_host)


def _labelled(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    about: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    metric = family(PREFIX + name, about, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric
