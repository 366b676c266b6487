"""Wraps the trainer's checkpointer and metrics, so that TorchTitan's loop drives the session."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.session import Session
from torchtitan_monarch.adapters.titan.upstream import metrics
from torchtitan_monarch.store import events

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager


class JoiningCheckpointer:
    """Stands in for the checkpointer. The job, not the trainer, decides what to load and when to save."""

    def __init__(self, inner: CheckpointManager, session: Session) -> None:
        self._inner = inner
        self._session = session

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def load(self, step: int = -1) -> bool:
        """Join the job, where TorchTitan would load a checkpoint."""
        self._session.join()
        return True

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """Save nothing, because one replica saves for all, at a commit."""
        return False


class EventLogger(metrics.BaseLogger):
    """Turns TorchTitan's metrics into the job's `step` and `validation` events."""

    def __init__(self, emit: events.EventSink) -> None:
        self._emit = emit

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if (loss := metrics.get("validation_metrics/loss")) is not None:
            self._emit(events.ValidationEvent(step=step, loss=loss))
        elif (loss := metrics.get("loss_metrics/global_avg_loss")) is not None:
            tokens = metrics.get("n_tokens_seen")
            peak_gib = metrics.get("memory/max_reserved(GiB)", 0)
            self._emit(
                events.StepEvent(
                    step=step,
                    loss=loss,
                    tokens=tokens,  # type: ignore[arg-type]
                    lr=next((value for name, value in metrics.items() if name.startswith("lr/")), None),
                    grad_norm=metrics.get("grad_norm"),
                    peak_memory_bytes=round(peak_gib * 2**30) if peak_gib > 0 else None,
                )
            )
