"""Sends all that TorchTitan logs to the job's events, from which the controller makes its dashboards."""

from __future__ import annotations

import contextlib
import numbers
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from torchtitan_monarch.adapters.session import Session, StepDropped
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.upstream import metrics
from torchtitan_monarch.ft.state.tallies import Tally
from torchtitan_monarch.observe.job_metrics import HELD_OUT_LOSS, LOSS, TOKENS_SEEN
from torchtitan_monarch.store import events

if TYPE_CHECKING:
    from torchtitan.observability.metrics import MetricsProcessor


class MetricsReporter(metrics.BaseLogger):
    """Is one more of TorchTitan's loggers, and first corrects the figures that a replica would get wrong.

    TorchTitan times a step from its start, and the data from its own iterator. But a replica reads its data,
    and may wait for a commit, between two steps. Both would be left out, and the speed would look too good.

    TorchTitan's loss is that of one replica. In exact mode the job's comes with the gradients, in its place.
    """

    def __init__(
        self, processor: MetricsProcessor, session: Session, emit: events.EventSink, *, knows_loss: bool
    ) -> None:
        """Every rank makes a reporter. In a pipeline, only the ranks of the last stage know the loss."""
        self._processor = processor
        self._session = session
        self._emit = emit
        self._window_began_at: float | None = None
        self._read_seconds = 0.0
        """The time for which the replica has read data in the present window."""

        self._loss_tokens: int | None = None
        self._knows_loss = knows_loss
        self._loss_share: torch.Tensor | None = None
        """This rank's part of the job's loss, which the step's sync sums over the replicas."""

        self._num_copies = 1
        private.before_metrics_log(processor, self._correct)
        self._is_reporting = session.ranks.gather(knows_loss).index(True) == session.ranks.rank
        private.add_metrics_logger(processor, self)

    def loss_tally(self, device: torch.device, num_copies: int) -> Tally:
        """Log the job's loss from now on. `num_copies` ranks compute each part, as in tensor parallelism."""
        self._loss_share = torch.zeros(1, device=device)
        self._num_copies = num_copies
        return Tally(self._loss_share)

    def add_loss(self, share: torch.Tensor) -> None:
        """Take the loss of some of the step's passes, divided by the job's tokens."""
        if self._loss_share is not None and self._knows_loss:
            self._loss_share += share.detach().sum()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wrap TorchTitan's step, once the session has begun it."""
        session = self._session
        if not session.is_idle:
            self._read_seconds += session.read_seconds
            if self._window_began_at is None:
                self._window_began_at = time.perf_counter() - session.read_seconds
        if self._loss_share is not None:
            self._loss_share.zero_()
        num_tokens = self._processor.ntokens_since_last_log
        try:
            yield
        except StepDropped:
            self._processor.ntokens_since_last_log = num_tokens
            raise

    def log(self, metrics: Mapping[str, object], step: int) -> None:
        if not self._session.is_attached:
            return
        scalars = {tag: value for tag, each in metrics.items() if (value := _as_number(each)) is not None}
        event: events.RunEvent
        if LOSS in scalars:
            event = self._step_event(scalars, step)
        elif HELD_OUT_LOSS in scalars:
            event = events.ValidationEvent(step=step, loss=scalars.pop(HELD_OUT_LOSS), scalars=scalars)
        else:
            event = events.ScalarsEvent(step=step, scalars=scalars)
        if not isinstance(event, events.ScalarsEvent):
            self._window_began_at = time.perf_counter()
            self._read_seconds = 0.0
        if self._is_reporting and metrics:
            self._emit(event)

    def _correct(self, loss: float) -> float:
        """Run on every rank, before TorchTitan works out a step's figures. Return the loss to log."""
        processor = self._processor
        if self._window_began_at is None:  # The recipe logs before the replica has joined.
            return loss
        processor.time_last_log = self._window_began_at
        if processor.data_loading_times:
            processor.data_loading_times[-1] += self._read_seconds
        self._loss_tokens = self._session.count_step_tokens()
        if self._loss_share is None:
            return loss
        return sum(self._session.ranks.gather(self._loss_share.item())) / self._num_copies

    def _step_event(self, scalars: dict[str, float], step: int) -> events.StepEvent:
        own_tokens = scalars.get(TOKENS_SEEN)
        if own_tokens is not None:
            scalars[TOKENS_SEEN] = self._session.tokens_seen_by_job
        per_device = scalars.get("throughput(tps)")
        peak_gib = scalars.get("memory/max_reserved(GiB)", 0)
        return events.StepEvent(
            step=step,
            loss=scalars.pop(LOSS),
            tokens=None if own_tokens is None else int(own_tokens),
            lr=next((value for tag, value in scalars.items() if tag.startswith("lr/")), None),
            grad_norm=scalars.pop("grad_norm", None),
            peak_memory_bytes=round(peak_gib * 2**30) if peak_gib > 0 else None,
            loss_tokens=self._loss_tokens,
            tokens_per_second=None if per_device is None else per_device * self._session.ranks.size,
            scalars=scalars,
        )


def _as_number(value: object) -> float | None:
    """A recipe may also log a tensor, or something that only W&B can show."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None
