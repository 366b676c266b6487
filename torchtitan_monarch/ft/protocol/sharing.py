"""Exact mode's constant global batch: which data a step trains on, and which worker computes which rows.

The first depends only on what is done and on the step's number, never on who is present. So a job trains on
the same samples in the same steps, whatever fails. The second only changes the rounding. Start at `deal`.
"""

import heapq
import math
from collections import deque
from collections.abc import Collection

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import assignments, spans
from torchtitan_monarch.ft.protocol.assignments import AssignedRanges, DataAssignment, DataSpec, Piece
from torchtitan_monarch.ft.protocol.pacing import Pacing
from torchtitan_monarch.ft.protocol.spans import Span, Spans


def deal(
    assignment: DataAssignment, workers: Collection[int], step: int, data_spec: DataSpec
) -> DataAssignment:
    """Share the data of the step after `step` among these slots, in place of any earlier shares."""
    assignment = assignments.retire(assignment, {})
    units = _units_of_step(assignment, step, data_spec)
    quotas = _quotas(len(units), sorted(workers), assignment.pacing)
    num_shards = len(assignment.free)
    by_slot = {
        slot: _ranges_of(pieces, slot % num_shards, data_spec)
        for slot, pieces in _hand_out(units, quotas, assignment.pacing.num_parts, num_shards).items()
    }
    free = list(assignment.free)
    for span in spans.joined(units) if by_slot else ():
        free[span.shard] = spans.without(free[span.shard], [span])
    return replace(assignment, free=tuple(free), by_slot=by_slot)


def step_passes(assignment: DataAssignment, data_spec: DataSpec) -> int:
    """Return the passes in the next step of the whole job, if its data lasts."""
    return assignment.pacing.shrunk_passes or data_spec.global_passes


def _units_of_step(assignment: DataAssignment, step: int, data_spec: DataSpec) -> list[Span]:
    """Return the step's data in order, in the units that a worker takes whole if it can.

    As in plain data parallelism, that is the next samples of indexed data, or as many batches from each shard
    of a stream. Shards take long turns at what does not divide, because opening one is slow.
    """
    length = assignment.length(data_spec)
    left = assignment.free
    if length is not None:
        left = (spans.overlap(left[0], [Span(0, 0, length)]),)
    shards = [shard for shard in left if shard]
    if not shards:
        return []
    size = data_spec.passes_together * data_spec.pass_size
    each, num_larger = divmod(step_passes(assignment, data_spec) // data_spec.passes_together, len(shards))
    first_larger = step // data_spec.turn_steps * num_larger
    units = []
    for place, shard in enumerate(shards):
        is_larger = (place - first_larger) % len(shards) < num_larger
        for span in spans.first(shard, (each + is_larger) * size):
            starts = range(span.start, span.end, size)
            units += [Span(span.shard, start, min(start + size, span.end)) for start in starts]
    return units


def _quotas(num_units: int, workers: list[int], pacing: Pacing) -> dict[int, int]:
    """Return how many parts of units each worker takes, so that the last finishes as early as it can."""
    total = num_units * pacing.num_parts
    capacity = sum(map(pacing.speed_of, workers))
    quotas = {slot: math.floor(total * pacing.speed_of(slot) / capacity) for slot in workers}

    def with_one_more(slot: int) -> tuple[float, int, int]:
        return (quotas[slot] + 1) / pacing.speed_of(slot), quotas[slot], slot

    queue = sorted(map(with_one_more, workers))
    for _ in range(total - sum(quotas.values()) if workers else 0):
        slot = queue[0][-1]
        quotas[slot] += 1
        heapq.heapreplace(queue, with_one_more(slot))
    return quotas


def _hand_out(
    units: list[Span], quotas: dict[int, int], num_parts: int, num_shards: int
) -> dict[int, list[Piece]]:
    """Give each worker its quota of parts, in whole units from its own shard as far as that goes."""
    pieces: dict[int, list[Piece]] = {slot: [] for slot in quotas}
    by_shard: list[deque[Span]] = [deque() for _ in range(num_shards)]
    for unit in units:
        by_shard[unit.shard].append(unit)

    def take_whole(slot: int, source: deque[Span]) -> None:
        while source and len(pieces[slot]) < quotas[slot] // num_parts:
            pieces[slot].append(Piece(source.popleft()))

    for slot in quotas:
        take_whole(slot, by_shard[slot % num_shards])
    left = deque(unit for shard in by_shard for unit in shard)
    for slot in quotas:
        take_whole(slot, left)

    first = 0
    for slot, quota in quotas.items():
        wanted = quota % num_parts
        while wanted:
            end = min(num_parts, first + wanted)
            pieces[slot].append(Piece(left[0], first, end, num_parts))
            wanted -= end - first
            first = end % num_parts
            if not first:
                left.popleft()
    return pieces


def _ranges_of(pieces: list[Piece], own_shard: int, data_spec: DataSpec) -> AssignedRanges:
    """Describe a worker's share. The order is that of the data, since a stream cannot be read backwards."""
    whole = spans.joined(sorted(piece.span for piece in pieces if piece.is_whole))
    ordered = sorted([*map(Piece, whole), *(piece for piece in pieces if not piece.is_whole)])
    reported: Spans = spans.joined(piece.span for piece in ordered if piece.is_reported)
    passes = max(1, math.ceil(spans.size(reported) / data_spec.pass_size))
    return AssignedRanges(own_shard, passes, reported, tuple(ordered))
