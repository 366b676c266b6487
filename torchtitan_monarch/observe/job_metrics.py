"""Combines what each replica has logged at a step into figures for the whole job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchtitan_monarch.observe.events import finite, integer, number, numbers, schema_of
from torchtitan_monarch.observe.facts import Fact, Loss, RecipeScalars, Scalars
from torchtitan_monarch.observe.slots import SlotTracker
from torchtitan_monarch.store.events import RawEvent, RunEvent, ScalarsEvent, StepEvent, ValidationEvent

# These are TorchTitan's tags, so that a plain run's curves share a chart with ours.
LOSS = "loss_metrics/global_avg_loss"
HELD_OUT_LOSS = "validation_metrics/loss"
MFU = "mfu(%)"
TOKENS_SEEN = "n_tokens_seen"

_SPEEDS = ("throughput(tps)", "tflops", MFU)
"""Each of these is for one device. The job's is the mean over all its slots, also those that are down."""

_GREATEST = (
    "loss_metrics/global_max_loss", "memory/", "time_metrics/", "validation_metrics/memory/", TOKENS_SEEN,
)  # fmt: skip
"""For a tag that begins like one of these, the job's value is the greatest. For the rest it is the mean."""

# Replicas are never more than a round apart, so this bounds memory and changes no result.
_MAX_OPEN_ROWS = 4096

# In rounds, one replica may take its first steps while another still loads. The first commit needs them all.
_AT_START = ("training", "starting", "fetching")
_AFTER_A_COMMIT = ("training",)


class _RowKey(NamedTuple):
    """A row is all replicas' reports of one kind at one step."""

    step: int
    schema: type[RunEvent] | None
    tags: frozenset[str] = frozenset()
    """A recipe may log several sets of scalars at one step."""


@dataclass(frozen=True, slots=True)
class _Speed:
    tokens_per_second: float
    by_tag: Scalars


class JobMetrics:
    """Holds a step's reports until every replica that trains has sent its own, or has gone past that step.

    It is the part of a `JobState` that knows the losses and the speed.
    """

    def __init__(self, slots: Mapping[int, SlotTracker], facts: list[Fact], *, with_scalars: bool) -> None:
        """`slots` and `facts` are the job's own. Only dashboards need `with_scalars`, which is slower."""
        self._slots = slots
        self._facts = facts
        self._with_scalars = with_scalars
        self._open: dict[_RowKey, dict[int | None, RawEvent]] = {}
        self._speeds: dict[int | None, _Speed] = {}
        """Each slot's latest speed. With uneven rounds, a slow replica does not report every step."""

        self._awaited_states: tuple[str, ...] = _AT_START
        self.num_replicas = 0
        self.loss: Loss | None = None
        self.held_out_loss: Loss | None = None

    def add(self, event: RawEvent, step: int, now: float) -> None:
        """Take in a `step`, `validation` or `scalars` event."""
        schema = schema_of(event)
        if schema is ScalarsEvent:
            if not self._with_scalars:
                return
            key = _RowKey(step, schema, frozenset(numbers(event, ScalarsEvent.scalars)))
        else:
            is_late = schema is StepEvent and self.loss is not None and step <= self.loss.step
            if is_late or number(event, StepEvent.loss) is None:
                return
            key = _RowKey(step, schema)
        reports = self._open.setdefault(key, {})
        reports[integer(event, RunEvent.replica)] = event
        if not self._awaited(reports):
            self._close([other for other in self._open if other[1:] == key[1:] and other.step <= step], now)
        elif len(self._open) > _MAX_OPEN_ROWS:
            self._close([next(iter(self._open))], now)

    def close_passed(self, committed_step: int, now: float) -> None:
        """Wait no longer for a replica that has gone past a committed step without a report."""
        self._awaited_states = _AFTER_A_COMMIT
        passed = [
            key
            for key, reports in self._open.items()
            if key.step <= committed_step
            and all((slot.step or 0) > key.step for slot in self._awaited(reports))
        ]
        self._close(passed, now)

    def close_all(self, now: float) -> None:
        """Close every row, because the launch or the record ends, or the job goes back."""
        self._close(list(self._open), now)
        self._awaited_states = _AT_START

    def _awaited(self, reports: Mapping[int | None, RawEvent]) -> list[SlotTracker]:
        slots = self._slots.values()
        return [slot for slot in slots if slot.state in self._awaited_states and slot.replica not in reports]

    def _close(self, keys: list[_RowKey], now: float) -> None:
        for key in sorted(keys, key=lambda key: key.step):
            reports = self._open.pop(key)
            if key.schema is ScalarsEvent:
                self._facts.append(RecipeScalars(key.step, self._scalars_of(reports)))
            elif key.schema is ValidationEvent:
                loss = _mean_of(reports, StepEvent.loss)
                assert loss is not None
                self.held_out_loss = Loss(key.step, loss, now, True, scalars=self._scalars_of(reports))
                self._facts.append(self.held_out_loss)
            elif self.loss is None or key.step > self.loss.step:
                self.loss = self._loss_of(key.step, reports, now)
                self._facts.append(self.loss)

    def _loss_of(self, step: int, reports: Mapping[int | None, RawEvent], now: float) -> Loss:
        speed = self._speed_after(reports)
        scalars = self._scalars_of(reports)
        if scalars and speed:
            scalars |= speed.by_tag
        loss = _mean_of(reports, StepEvent.loss)
        assert loss is not None
        mfu_percent = speed.by_tag.get(MFU) if speed else None
        return Loss(
            step,
            loss,
            now,
            lr=finite(next(iter(reports.values())), StepEvent.lr),
            grad_norm=_mean_of(reports, StepEvent.grad_norm),
            tokens_per_second=speed.tokens_per_second if speed else None,
            mfu=None if mfu_percent is None else mfu_percent / 100,
            scalars=scalars,
        )

    def _speed_after(self, reports: Mapping[int | None, RawEvent]) -> _Speed | None:
        """Return the job's speed, from each training slot's latest."""
        silent = [slot.replica for slot in self._awaited(reports)]
        self._speeds = {replica: self._speeds[replica] for replica in silent if replica in self._speeds}
        for replica, event in reports.items():
            tokens_per_second = finite(event, StepEvent.tokens_per_second)
            if tokens_per_second is not None:
                self._speeds[replica] = _Speed(tokens_per_second, numbers(event, StepEvent.scalars, _SPEEDS))
        speeds = list(self._speeds.values())
        if not speeds:
            return None
        num_slots = max(self.num_replicas, len(speeds))
        tags = [tag for tag in _SPEEDS if all(tag in speed.by_tag for speed in speeds)]
        by_tag = {tag: sum(speed.by_tag[tag] for speed in speeds) / num_slots for tag in tags}
        return _Speed(sum(speed.tokens_per_second for speed in speeds), by_tag)

    def _scalars_of(self, reports: Mapping[int | None, RawEvent]) -> Scalars | None:
        if not self._with_scalars:
            return None
        by_tag: dict[str, list[tuple[float, int | None]]] = {}
        for event in reports.values():
            weight = integer(event, StepEvent.loss_tokens)
            for tag, value in numbers(event, StepEvent.scalars).items():
                by_tag.setdefault(tag, []).append((value, weight))
        return {
            tag: _greatest(values) if tag.startswith(_GREATEST) else _mean(values)
            for tag, values in by_tag.items()
        }


def _mean_of(reports: Mapping[int | None, RawEvent], field: float | None) -> float | None:
    values = [(number(event, field), integer(event, StepEvent.loss_tokens)) for event in reports.values()]
    known = [(value, weight) for value, weight in values if value is not None]
    return _mean(known) if known else None


def _mean(values: Sequence[tuple[float, int | None]]) -> float:
    """Weigh each value by its replica's tokens, if all have given those. Equal values are not rounded."""
    first = values[0][0]
    if all(value == first for value, _ in values):
        return first
    counted = [(value, weight) for value, weight in values if weight]
    if not counted or any(weight is None for _, weight in values):
        counted = [(value, 1) for value, _ in values]
    return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)


def _greatest(values: Sequence[tuple[float, int | None]]) -> float:
    """A replica whose labels were all masked has no loss of its own."""
    return max([value for value, weight in values if weight != 0] or [values[0][0]])
