"""Wraps the trainer's checkpointer, validator and metrics, so that TorchTitan's loop drives the session."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.tools import utils

from torchtitan_monarch.adapters.session import Session
from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader, Validator, metrics
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import Batch
from torchtitan_monarch.store import events

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data import TrainingMicrobatch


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


class GlobalValidator:
    """Has the recipe's validator score the weights of the last commit, and not this replica's own."""

    def __init__(self, inner: Validator, session: Session) -> None:
        if isinstance(inner, Validator):
            private.wrap_validation_loader(inner, _EvenLoaderConfig)
        self._inner = inner
        self._session = session

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def should_validate(self, step: int) -> bool:
        session = self._session
        if session.ending is not None or not session.has_whole_copy:
            return False
        # Where a bounded job ends is not known beforehand, so no `validator.freq` could name that step.
        return self._inner.should_validate(step) or session.is_at_bound

    def validate(self, model_parts: Sequence[torch.nn.Module], step: int) -> None:
        with self._session.validation(step):
            self._inner.validate(model_parts, step)


class _EvenLoaderConfig:
    """Builds a validation loader that ends on all ranks at once, however unequal their shards are."""

    def __init__(self, inner: BaseDataLoader.Config) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def build(self, **arguments: object) -> Iterator[TrainingMicrobatch]:
        batches = installed.batches
        loader = batches.build_loader(self._inner, arguments)
        try:
            yield from map(batches.from_pair, _evened(map(batches.to_pair, loader)))
        finally:
            if close := getattr(loader, "close", None):
                close()


def _evened(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Once this rank's data has ended, go on with batches that count for nothing until all ranks' has."""
    batches = iter(loader)
    batch = next(batches, None)
    num_with_data = _count_ranks(batch is not None)
    if not num_with_data:
        raise ConfigError(
            "The held-out data is less than one batch; give validator.dataloader more, "
            "or lower training.local_batch_size."
        )
    sample = batch if num_with_data == dist.get_world_size() else _any_ranks_batch(batch)
    assert sample is not None
    inputs = dict(sample[0])
    labels = sample[1]
    # Only labels that are tokens can be masked. With any others, all ranks end with the first.
    num_needed = dist.get_world_size() if labels.is_floating_point() else 1
    while num_with_data >= num_needed:
        yield batch or (dict(inputs), torch.full_like(labels, IGNORE_INDEX))
        batch = next(batches, None)
        num_with_data = _count_ranks(batch is not None)


def _count_ranks(has_data: bool) -> int:
    count = 1 if has_data else 0
    if dist.get_world_size() == 1:
        return count
    total = torch.tensor(count, device=utils.device_type)
    dist.all_reduce(total)
    return int(total.item())


def _any_ranks_batch(own: Batch | None) -> Batch:
    batches: list[Batch | None] = [None] * dist.get_world_size()
    dist.all_gather_object(batches, own)
    return next(filter(None, batches))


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
