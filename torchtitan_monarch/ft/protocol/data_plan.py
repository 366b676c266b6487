"""What a commit does to the data: it retires what is done, foresees the end, and deals a round ahead."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import assignments, spans
from torchtitan_monarch.ft.protocol.assignments import DataAssignment, DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, DataProgress
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans


def new_assignment(data_spec: DataSpec) -> DataAssignment:
    return assignments.starting_at([0] * data_spec.num_shards, data_spec.samples_per_epoch)


def open_epoch(commit: Commit, rules: Rules) -> Commit:
    """For the first members of an epoch, whatever their number. A slot that had a hand keeps it."""
    assignment = commit.assignment if commit.assignment.free else new_assignment(rules.data_spec)
    assignment = assignments.retire(assignment, {member.slot: () for member in commit.members})
    commit = replace(commit, assignment=assignment, is_winding_up=False)
    commit = replace(commit, bound_step=_bound_step(commit, rules, commit.step))
    # A checkpoint's writer goes on from the steps that it had taken while the commit was under way.
    since = max(0, commit.step - rules.schedule.delay_steps)
    return _deal(commit, rules, {member.slot: since for member in commit.members}, ())


def advance(
    commit: Commit, sync: Sync, updates: Mapping[int, Update], rules: Rules, suspects: Spans
) -> Commit:
    """`commit` comes with its parent's deal, pace and end. `updates` are by slot."""
    missing = tuple(span for update in updates.values() for span in update.missing)
    done = {slot: update.data for slot, update in updates.items()}
    assignment = assignments.retire(commit.assignment, done, missing)
    tokens, amount = sum(each.new_tokens for each in updates.values()), sum(map(spans.size, done.values()))
    data_progress = DataProgress(
        sync.start, tokens / amount if tokens else commit.data_progress.tokens_per_unit
    )
    # Before the job ends, a sync must cover every fragment and every step.
    earliest_end = sync.step if sync.is_last or rules.is_per_step else sync.step + 1
    is_over = any(update.wants_end for update in updates.values()) or _is_used_up(assignment)
    data_end_step = earliest_end if is_over and commit.data_end_step is None else commit.data_end_step
    commit = replace(commit, assignment=assignment, data_progress=data_progress, data_end_step=data_end_step)
    commit = replace(commit, bound_step=_bound_step(commit, rules, earliest_end))
    since = {m.slot: sync.start if m.slot in updates else sync.step for m in commit.members}
    return _deal(commit, rules, since, suspects)


def planned_steps(data_spec: DataSpec) -> int:
    """The length of a job that is bounded by its tokens or its data, if it keeps its size."""
    if data_spec.max_tokens is not None:
        return math.ceil(data_spec.max_tokens / (data_spec.global_passes * data_spec.pass_tokens))
    length = new_assignment(data_spec).length(data_spec)
    assert length is not None
    return math.ceil(length / (data_spec.global_passes * data_spec.pass_size))


def planned_step(commit: Commit, step: int, data_spec: DataSpec) -> float:
    """When a job that kept its size would have trained on as much as this one has after `step`."""
    per_step = _amount_per_step(commit, data_spec)
    if data_spec.max_tokens is not None:
        done, per_step = commit.total_tokens, per_step * _tokens_per_unit(commit, data_spec)
        planned = data_spec.global_passes * data_spec.pass_tokens
    else:
        done, planned = (
            ENDLESS - spans.size(commit.assignment.undone),
            data_spec.global_passes * data_spec.pass_size,
        )
    return (done + (step - commit.data_progress.step) * per_step) / planned


def _deal(commit: Commit, rules: Rules, since: Mapping[int, int], withheld: Spans) -> Commit:
    """Members train on while a sync is under way, and a little further if it is late."""
    end = commit.end_step(rules.total_steps)
    until = min(end, rules.sync_after(commit).step + rules.schedule.round_steps // 4)
    steps = {slot: until - step for slot, step in since.items()}
    return replace(commit, assignment=assignments.top_up(commit.assignment, steps, rules.data_spec, withheld))


def _is_used_up(assignment: DataAssignment) -> bool:
    return not any(assignment.free) and not any(ranges.spans for ranges in assignment.by_slot.values())


def _bound_step(commit: Commit, rules: Rules, earliest_end: int) -> int | None:
    """Each commit works it out again, so a job that has lost work goes on past its first last sync."""
    data_spec, ends = rules.data_spec, []
    per_step = _amount_per_step(commit, data_spec)
    if data_spec.max_tokens is not None:
        ends.append(
            (data_spec.max_tokens - commit.total_tokens) / (per_step * _tokens_per_unit(commit, data_spec))
        )
    if (length := commit.assignment.length(data_spec)) is not None:
        left = spans.size(spans.overlap(commit.assignment.undone, [Span(0, 0, length)]))
        by_slot = (
            spans.size(ranges.spans) / (ranges.passes * data_spec.pass_size)
            for ranges in commit.assignment.by_slot.values()
        )
        ends.append(left and max([left / per_step, *by_slot]))
    if not ends:
        return None
    return (
        earliest_end
        if min(ends) <= 0
        else max(commit.step + 1, commit.data_progress.step + math.ceil(min(ends)))
    )


def _amount_per_step(commit: Commit, data_spec: DataSpec) -> float:
    count = len(commit.members)
    return data_spec.pass_size * sum(data_spec.passes_of(place, count) for place in range(count))


def _tokens_per_unit(commit: Commit, data_spec: DataSpec) -> float:
    return commit.data_progress.tokens_per_unit or data_spec.pass_tokens / data_spec.pass_size
