"""Turns a job's facts into rows of scalars, and feeds them to loggers such as TensorBoard's."""

import contextlib
import errno
import functools
import logging
import queue
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from torchtitan_monarch import background
from torchtitan_monarch.observe.facts import CommitRecord, Fact, Loss, RecipeScalars, Recovery, Scalars
from torchtitan_monarch.observe.job_metrics import HELD_OUT_LOSS, LOSS
from torchtitan_monarch.observe.state import JobState

MAX_QUEUED_ROWS = 200_000
_RETRY_SECONDS = 1.0
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE)
CLOSE_TIMEOUT_SECONDS = 30.0

T = TypeVar("T")

logger = logging.getLogger(__name__)


class ScalarLogger(Protocol):
    """A destination for curves, with the interface of TorchTitan's metric loggers."""

    def log(self, metrics: Scalars, step: int) -> None: ...

    def close(self) -> None: ...


class DashboardRows:
    """Turns a job's facts into rows of scalars. Where every step commits, only some commits get a row."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._last_commit: CommitRecord | None = None
        self._has_new_loss = False

    def of(self, fact: Fact) -> tuple[Scalars, int] | None:
        """Return the scalars that a fact adds, and their step."""
        if isinstance(fact, Loss):
            self._has_new_loss = True
            row = {
                HELD_OUT_LOSS if fact.held_out else LOSS: fact.loss,
                "lr": fact.lr,
                "grad_norm": fact.grad_norm,
                "fault_tolerance/tokens_per_second": fact.tokens_per_second,
            }
            return (fact.scalars or {}) | _known(row), fact.step
        if isinstance(fact, RecipeScalars) and fact.scalars:
            return fact.scalars, fact.step
        if isinstance(fact, CommitRecord):
            return self._of_commit(fact)
        if isinstance(fact, Recovery) and fact.seconds is not None:
            phases = {**fact.phases, "total": fact.seconds}
            row = {f"recovery/{phase}_seconds": value for phase, value in phases.items()}
            return _known(row), self._state.committed_step
        return None

    def _of_commit(self, commit: CommitRecord) -> tuple[Scalars, int] | None:
        last = self._last_commit
        self._last_commit = commit
        is_steady = last and last.step == commit.step - 1 and last.participants == commit.participants
        if is_steady and not self._has_new_loss and commit.step != self._state.total_steps:
            return None
        self._has_new_loss = False
        values = {
            "participants": len(commit.participants),
            "goodput": self._state.time_spent.goodput,
            "failures": self._state.failures_by_cause.total(),
            "blocked_seconds": commit.blocked_seconds,
            "committed_tokens": commit.total_tokens,
        }
        return _known({f"fault_tolerance/{name}": value for name, value in values.items()}), commit.step


def _known(row: Mapping[str, float | None]) -> Scalars:
    return {tag: value for tag, value in row.items() if value is not None}


class BackgroundLogger:
    """Opens and feeds a logger on its own thread, so that its stalls and errors cannot stop the job.

    Rows wait for as long as the storage fails. Any other error ends the logger, with a warning.
    """

    def __init__(self, name: str, open_logger: Callable[[], ScalarLogger]) -> None:
        self._name = name
        self._rows: queue.SimpleQueue[tuple[Scalars, int] | None] = queue.SimpleQueue()
        self._num_dropped = 0
        self._is_given_up = False
        self._thread = background.start(name, lambda: self._run(open_logger))

    def log(self, metrics: Scalars, step: int) -> None:
        if self._rows.qsize() >= MAX_QUEUED_ROWS:
            self._num_dropped += 1
        elif self._thread.is_alive():
            self._rows.put((metrics, step))

    def close(self, seconds: float = CLOSE_TIMEOUT_SECONDS) -> None:
        self._rows.put(None)
        self._thread.join(seconds)
        self._is_given_up = True
        if self._num_dropped:
            logger.warning("%s fell too far behind, and lacks %d rows.", self._name, self._num_dropped)
        if self._thread.is_alive():
            logger.warning(
                "%s did not finish within %.0f s; it may lack the last steps.", self._name, seconds
            )

    def _run(self, open_logger: Callable[[], ScalarLogger]) -> None:
        try:
            with contextlib.closing(self._outlast_storage(open_logger)) as target:
                while row := self._rows.get():
                    self._outlast_storage(functools.partial(target.log, *row))
        except Exception as error:
            logger.warning("%s failed, and training goes on without it: %r", self._name, error)

    def _outlast_storage(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except OSError as error:
                if error.errno not in _STORAGE_ERRORS or self._is_given_up:
                    raise
                time.sleep(_RETRY_SECONDS)


class TensorBoardRun:
    """Logs a job's scalars as one TensorBoard run, by writing every launch to the same folder."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard is slow to import, and most jobs do not use it.
        from torchtitan_monarch.observe.tensorboard_file import TensorBoardFile

        self._logger = TensorBoardFile(folder / "job")
        self._loss_step: int | None = None

    def log(self, metrics: Scalars, step: int) -> None:
        if LOSS in metrics:
            if self._loss_step is None or step <= self._loss_step:
                self._logger.discard_steps_from(step)
            self._loss_step = step
        self._logger.log(metrics, step)

    def close(self) -> None:
        self._logger.close()
