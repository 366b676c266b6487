"""Serves a job's state to Prometheus."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.facts import Fact, Recovery
from torchtitan_monarch.observe.state import JobState

PREFIX = "torchtitan_monarch_"
RECOVERY_BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


def parse_bind(bind: str) -> tuple[str, int]:
    host, _, port = bind.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f'monarch.prometheus_bind is "{bind}"; write HOST:PORT, such as "127.0.0.1:9464".')
    return host.strip("[]"), int(port)


class PrometheusServer:
    """Reads `state` at each scrape, holding `lock`."""

    def __init__(self, bind: str, state: JobState, lock: threading.RLock) -> None:
        self._state, self._lock = state, lock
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
    commit, loss, held_out, spent = state.commit, state.loss, state.held_out_loss, state.time_spent
    for name, about, value in (
        ("step", "Furthest step of any replica.", state.step),
        ("total_steps", "Step at which training ends.", state.total_steps),
        ("loss", "Training loss, averaged over replicas.", loss.loss if loss else None),
        ("validation_loss", "Latest held-out loss.", held_out.loss if held_out else None),
        ("replicas", "Slots in the job.", state.num_replicas),
        ("replicas_up", "Replicas that are training.", state.num_up),
        ("participants", "Replicas in the latest commit.", len(commit.participants) if commit else None),
        ("committed_tokens", "Tokens behind the latest commit.", commit.total_tokens if commit else None),
        ("last_commit_timestamp_seconds", "Unix time of the latest commit.", commit.time if commit else None),
        ("checkpoint_step", "Step of the latest checkpoint.", state.checkpoint_step),
        ("goodput_ratio", "Share of slot time after start-up that went into kept steps.", spent.goodput),
    ):
        if value is not None:
            yield GaugeMetricFamily(PREFIX + name, about, value=value)
    yield CounterMetricFamily(f"{PREFIX}commits", "Commits of the job.", value=state.num_commits)
    up = {replica: slot.state == "training" for replica, slot in state.slots.items()}
    yield _labelled(GaugeMetricFamily, "replica_up", "1 while the slot is training.", "replica", up)
    yield _labelled(CounterMetricFamily, "failures", "Failures by cause.", "cause", state.failures_by_cause)
    yield _labelled(CounterMetricFamily, "host_failures", "Failures by host.", "host", state.failures_by_host)


def _labelled(family: Any, name: str, about: str, label: str, values: Mapping[Any, float]) -> Metric:
    metric = family(PREFIX + name, about, labels=[label])
    for key, value in values.items():
        metric.add_metric([str(key)], value)
    return metric
