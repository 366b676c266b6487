"""Cuts a recipe's microbatches, so that the survivors can share a missing replica's rows evenly.

A cut must leave the sum of the gradients as it is, to rounding. So a microbatch is cut only where a document
begins, and only for a model whose documents are known not to affect each other. `cutter_for` decides that.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torchtitan.config import Configurable

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.ft.protocol.assignments import Piece
    from torchtitan_monarch.ft.protocol.rules import Rules
    from torchtitan_monarch.ft.ranks import Ranks
    from torchtitan_monarch.ft.replica.readers import Batch

_KNOWN_FAMILIES = ("llama3", "qwen3", "gpt_oss", "deepseek_v3")
# These components, and their subclasses, depend on which tokens share a microbatch, or on their number.
_NEED_WHOLE_BATCHES = {
    "AuxLoss", "RoundRobinTokenChoiceTopKRouter", "QuantileBalancedTopKRouter", "TorchAOTokenDispatcher",
    "DeepEPTokenDispatcher", "HybridEPTokenDispatcher", "DistMoeRuntime",
}  # fmt: skip
# Packed documents begin anywhere, so shares of them can be finer than rows.
_PARTS_PER_PACKED_ROW = 8


class MicrobatchCutter:
    """Implements `Cutter`. A piece's tokens are padded to one of a few sizes, none above the usual one."""

    def __init__(self, sample: Batch, row_length: int, rows: Sequence[int], num_parts: int) -> None:
        """`rows` has the sizes that a cut pass may have, in ascending order."""
        self.num_parts = num_parts
        self._sample = sample
        self._row_length = row_length
        self._sizes = [count * row_length for count in rows]
        self._whole = sample[1].numel()

    def cut(self, batch: Batch, piece: Piece) -> list[Batch]:
        starts = installed.batches.document_starts(batch)
        if starts is None or batch[1].numel() != self._whole:  # A loader may yield other kinds of batch too.
            return [batch] if piece.first_part == 0 else []
        bounds = sorted({0, *starts, self._whole})
        first = _nearest(bounds, self._whole * piece.first_part / piece.num_parts)
        last = _nearest(bounds, self._whole * piece.end_part / piece.num_parts)
        return [self._part(batch, *each) for each in self._passes(bounds[first : last + 1])]

    def size_of(self, batch: Batch) -> float:
        return batch[1].numel() / self._whole

    def filler(self) -> Batch:
        return self._part(self._sample, 0, 0, self._sizes[0])

    def small_batch(self) -> Batch:
        """Return the start of the sample as a pass of the least size, for the warm-up."""
        return self._part(self._sample, 0, self._sizes[0], self._sizes[0])

    def _part(self, batch: Batch, start: int, end: int, size: int) -> Batch:
        return installed.batches.part_of(batch, start, end, size, self._row_length)

    def _passes(self, bounds: list[int]) -> list[tuple[int, int, int]]:
        """Put the documents between these bounds into passes. Return each pass's start, end and size."""
        runs: list[tuple[int, int]] = []
        for start, end in itertools.pairwise(bounds):
            if runs and end - runs[-1][0] <= self._sizes[-1]:
                runs[-1] = (runs[-1][0], end)
            else:
                runs.append((start, end))
        sizes = [
            min((size for size in self._sizes if size >= end - start), default=self._whole)
            for start, end in runs
        ]
        if sum(sizes) >= self._whole:
            return [(bounds[0], bounds[-1], self._whole)]
        return [(start, end, size) for (start, end), size in zip(runs, sizes, strict=True)]


def cutter_for(
    config: Trainer.Config, sample: Batch, rules: Rules, ranks: Ranks, *, is_any_shape_free: bool
) -> MicrobatchCutter | None:
    """Return the cutter for a recipe's microbatches, or None if they must stay whole.

    Unless `is_any_shape_free`, each shape costs a compilation at every start. Cut passes then have only one.
    Every rank calls this.
    """
    row_length = as_0_4(config).training.max_context_length
    num_rows, leftover = divmod(sample[1].numel(), row_length)
    starts = installed.batches.document_starts(sample)
    if not ranks.all(starts is not None and not leftover and num_rows > 1 and _may_cut(config, row_length)):
        return None
    is_packed = not ranks.all({row * row_length for row in range(num_rows)} <= set(starts or ()))
    if is_any_shape_free:
        rows: Sequence[int] = range(1, num_rows)
    elif rules.num_replicas > 1:
        rows = [
            _rows_of_cut_pass(
                num_rows, rules.data_spec.global_passes, rules.num_replicas, is_packed=is_packed
            )
        ]
    else:
        return None
    num_parts = num_rows * _PARTS_PER_PACKED_ROW if is_packed else num_rows // rows[0]
    return MicrobatchCutter(sample, row_length, rows, num_parts)


def _rows_of_cut_pass(num_rows: int, global_passes: int, num_replicas: int, *, is_packed: bool) -> int:
    """Choose the size that holds what a survivor has beyond its whole passes, while one replica is away."""
    beyond = global_passes * num_rows / (num_replicas - 1) % num_rows or num_rows
    if is_packed:  # A cut moves to the nearest start of a document, so a piece needs room to spare.
        return min(math.ceil(beyond + 0.5), num_rows // 2 + 1, num_rows - 1)
    divisors = [count for count in range(1, num_rows) if num_rows % count == 0]
    return next((count for count in divisors if count >= beyond), divisors[-1])


def _may_cut(config: Trainer.Config, row_length: int) -> bool:
    """Return whether the model and the loss treat each document by itself, and take any number of rows."""
    parallelism = as_0_4(config).parallelism
    if parallelism.pipeline_parallel_degree > 1 or parallelism.context_parallel_degree > 1:
        return False
    num_chunks = getattr(config.loss, "num_chunks", 1)
    if row_length % math.lcm(parallelism.tensor_parallel_degree, num_chunks):
        return False
    if queries.model_family(config) not in _KNOWN_FAMILIES:
        return False
    for component in _components(
        [as_0_4(config).model, config.loss, getattr(config, "dist_moe_runtime", None)]
    ):
        names = {each.__qualname__.removesuffix(".Config") for each in type(component).__mro__}
        if names & _NEED_WHOLE_BATCHES or not type(component).__module__.startswith("torchtitan."):
            return False
    return True


def _components(value: object) -> Iterator[Configurable.Config]:
    """Yield each config that is nested in the value."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _components(item)
    elif isinstance(value, Configurable.Config):
        yield value
        yield from _components([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def _nearest(bounds: list[int], place: float) -> int:
    """Return the index of the bound that is nearest to the place."""
    index = bisect.bisect_left(bounds, place)
    return index - 1 if index and place - bounds[index - 1] < bounds[index] - place else index
