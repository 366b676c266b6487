"""Job-wide curves in TensorBoard and Weights & Biases, through TorchTitan's loggers."""

import contextlib
import logging
import queue
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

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


class TensorBoardRun:
    """Every launch writes to the same folder, which TensorBoard shows as one run."""

    def __init__(self, folder: Path) -> None:
        from torchtitan.components.metrics import TensorBoardLogger

        self._logger = TensorBoardLogger(str(folder / "job"))
        self._loss_step: int | None = None

    def log(self, metrics: Scalars, step: int) -> None:
        if LOSS in metrics:
            if self._loss_step is None or step <= self._loss_step:
                self._drop_from(step)
            self._loss_step = step
        self._logger.log(metrics, step)

    def close(self) -> None:
        self._logger.close()

    def _drop_from(self, step: int) -> None:
        """Tell readers that what was logged for this step and later ones has been undone."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        marker = Event(session_log=SessionLog(status=SessionLog.START))
        self._logger.writer.file_writer.add_event(marker, step)


class WandBRun:
    """One W&B run for all launches in a folder."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import wandb
        from torchtitan.components.metrics import WandBLogger

        # TorchTitan's logger passes none of these, so they go in as the defaults of its `wandb.init`.
        settings = wandb.setup().settings
        settings.console = "off"
        if not (settings.resume_from or settings.fork_from):
            settings.run_id = settings.run_id or _kept_run_id(folder)
            settings.resume = settings.resume or "allow"
        self._wandb = wandb
        self._logger = WandBLogger(str(folder), config_dict=config)
        wandb.define_metric("*", step_metric="step")

    def log(self, metrics: Scalars, step: int) -> None:
        # W&B drops a row whose own step goes back, as ours does after a return to a checkpoint.
        self._logger.log({**metrics, "step": step}, None)

    def close(self) -> None:
        self._logger.close()
        self._wandb.teardown()


def _kept_run_id(folder: Path) -> str:
    path = folder / "wandb_run_id"
    if not path.exists() or not path.read_text().strip():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(uuid.uuid4().hex[:12])
    return path.read_text().strip()


class BackgroundLogger:
    """Opens and feeds a logger on its own thread, so that a stall or an error there stays there."""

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
