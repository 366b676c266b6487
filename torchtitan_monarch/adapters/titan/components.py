"""Wrappers for the trainer's components, through which TorchTitan's own loop drives the protocol."""

from collections.abc import Callable
from typing import Any

from torchtitan_monarch.adapters.titan import validation
from torchtitan_monarch.adapters.titan.upstream import metrics
from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.store import events


class _Wrapper:
    def __init__(self, inner: Any, replica: ReplicaRuntime) -> None:
        self._inner = inner
        self._replica = replica

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class JoiningCheckpointer(_Wrapper):
    def load(self, step: int = -1) -> bool:
        """Where TorchTitan would load a checkpoint, join the job."""
        self._replica.start()
        return True

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """One replica saves for all, at a commit."""
        return False


class GlobalValidator(_Wrapper):
    """Scores the weights of the last commit, and not this replica's own."""

    def __init__(self, inner: Any, replica: ReplicaRuntime, link: RankLink) -> None:
        validation.keep_ranks_in_step(inner)
        super().__init__(inner, replica)
        self._link = link

    def should_validate(self, step: int) -> bool:
        is_training = self._replica.ending is None and not (
            self._replica.is_joining or self._replica.is_following
        )
        # Where a bounded job ends is not known beforehand, so no `validator.freq` could name that step.
        return is_training and (self._inner.should_validate(step) or self._replica.is_at_bound)

    def validate(self, model_parts: Any, step: int) -> None:
        self._link.report_activity("validate", step)
        with self._replica.state.global_weights():
            self._inner.validate(model_parts, step)


class _EventLogger(metrics.BaseLogger):
    def __init__(self, link: RankLink) -> None:
        self._link = link

    def log(self, metrics: dict[str, Any], step: int) -> None:
        if (loss := metrics.get("validation_metrics/loss")) is not None:
            self._link.emit(events.ValidationEvent(step=step, loss=loss))
        elif (loss := metrics.get("loss_metrics/global_avg_loss")) is not None:
            peak_gib = metrics.get("memory/max_reserved(GiB)", 0)
            self._link.emit(
                events.StepEvent(
                    step=step,
                    loss=loss,
                    tokens=metrics.get("n_tokens_seen"),
                    lr=next((value for name, value in metrics.items() if name.startswith("lr/")), None),
                    grad_norm=metrics.get("grad_norm"),
                    peak_memory_bytes=round(peak_gib * 2**30) if peak_gib > 0 else None,
                )
            )


def report_metrics(processor: Any, link: RankLink | None, is_throwaway: Callable[[], bool]) -> None:
    """Send the metrics to `link` too, and log none for steps that are thrown away."""
    should_log = processor.should_log
    processor.should_log = lambda step: not is_throwaway() and should_log(step)
    if link is not None:
        loggers = metrics.LoggerContainer()
        loggers.add_logger(processor.logger)
        loggers.add_logger(_EventLogger(link))
        processor.logger = loggers
