"""Job-wide curves, as rows of scalars for a logger such as TensorBoard's."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Protocol

from torchtitan_monarch.observe.facts import Commit, Fact, Loss, Recovery
from torchtitan_monarch.observe.state import JobState

# TorchTitan's names, so that a stock run's curves share a chart with these.
LOSS = "loss_metrics/global_avg_loss"
HELD_OUT_LOSS = "validation_metrics/loss"

MAX_QUEUED_ROWS = 10_000
CLOSE_TIMEOUT_SECONDS = 30.0

Scalars = dict[str, float]

logger = logging.getLogger(__name__)


class ScalarLogger(Protocol):
    def log(self, metrics: Scalars, step: int) -> None: ...

    def close(self) -> None: ...


def scalars_of(fact: Fact, state: JobState) -> tuple[Scalars, int] | None:
    """The scalars that a fact adds, and their step."""
    if isinstance(fact, Loss):
        return {HELD_OUT_LOSS if fact.held_out else LOSS: fact.loss}, fact.step
    if isinstance(fact, Commit):
        values = {
            "participants": len(fact.participants),
            "goodput": state.time_spent.goodput,
            "failures": state.failures_by_cause.total(),
            "blocked_seconds": fact.blocked_seconds,
            "committed_tokens": fact.total_tokens,
        }
        known = {f"fault_tolerance/{name}": value for name, value in values.items() if value is not None}
        return known, fact.step
    if isinstance(fact, Recovery) and fact.seconds is not None:
        phases = {**fact.phases, "total": fact.seconds}
        return {f"recovery/{phase}_seconds": value for phase, value in phases.items()}, state.committed_step
    return None


class BackgroundLogger:
    """Opens and feeds a logger on its own thread, so that its stalls and errors cannot stop the job."""

    def __init__(self, name: str, open_logger: Callable[[], ScalarLogger]) -> None:
        self._name = name
        self._rows: queue.SimpleQueue[tuple[Scalars, int] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(open_logger,), name=name, daemon=True)
        self._thread.start()

    def log(self, metrics: Scalars, step: int) -> None:
        if self._thread.is_alive() and self._rows.qsize() < MAX_QUEUED_ROWS:
            self._rows.put((metrics, step))

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            logger.warning(
                "%s did not finish within %g s; it may lack the last steps.",
                self._name,
                CLOSE_TIMEOUT_SECONDS,
            )

    def _run(self, open_logger: Callable[[], ScalarLogger]) -> None:
        try:
            with contextlib.closing(open_logger()) as target:
                while row := self._rows.get():
                    target.log(*row)
        except Exception as error:
            logger.warning("%s failed, and training goes on without it: %r", self._name, error)
