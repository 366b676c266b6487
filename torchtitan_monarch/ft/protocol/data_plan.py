"""What a commit does to the data: it retires what is done, foresees the end, and assigns a round ahead."""

import math
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import assignments, pacing, sharing, spans
from torchtitan_monarch.ft.protocol.assignments import DataAssignment, DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, DataProgress
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.rules import ROUND_STEPS_PER_SPARE_STEP, Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span, Spans
from torchtitan_monarch.store import events


def with_data(rules: Rules, data_spec: DataSpec, is_batch_constant: bool | None) -> Rules:
    """Give the rules a job's data, and its `enable_constant_global_batch`, whose default is the method's."""
    keeps_global_batch = rules.is_per_step if is_batch_constant is None else is_batch_constant
    data_spec = replace(
        data_spec,
        keeps_global_batch=keeps_global_batch,
        shares_steps=keeps_global_batch and rules.is_per_step,
        shrink_seconds=pacing.SHRINK_SECONDS if is_batch_constant is None else None,
    )
    return replace(rules, data_spec=data_spec)


def new_assignment(data_spec: DataSpec) -> DataAssignment:
    """Return the assignment of a run that has trained on nothing yet."""
    return assignments.starting_at([0] * data_spec.num_shards, data_spec.samples_per_epoch)


def open_epoch(commit: Commit, rules: Rules) -> Commit:
    """Assign data to an epoch's first members, whatever their number. A slot that had ranges keeps them."""
    assignment = commit.assignment if commit.assignment.free else new_assignment(rules.data_spec)
    assignment = assignments.retire(assignment, {member.slot: () for member in commit.members})
    commit = replace(commit, assignment=assignment, is_winding_up=False)
    commit = replace(commit, bound_step=_bound_step(commit, rules.data_spec, commit.step))
    # A checkpoint's writer goes on from the steps that it had taken while the commit was under way.
    since = max(0, commit.step - rules.schedule.delay_steps)
    return _assign(commit, rules, {member.slot: since for member in commit.members}, ())


def advance(
    commit: Commit, sync: Sync, updates: Mapping[int, Update], rules: Rules, suspects: Spans
) -> Commit:
    """Complete a new commit, which comes with its parent's assignment, progress and end.

    `updates` are by slot. `suspects` is data that has crashed a replica, and is assigned last. A shared
    step puts nothing off, since the job would then train another model.
    """
    done = {slot: update.data for slot, update in updates.items()}
    missing = tuple(span for update in updates.values() for span in update.missing)
    assignment = assignments.retire(commit.assignment, done, missing)
    if rules.data_spec.shares_steps:
        assignment = replace(assignment, pacing=_next_pacing(commit, updates, rules))

    tokens = sum(update.new_tokens for update in updates.values())
    amount = sum(spans.size(data) for data in done.values())
    tokens_per_unit = tokens / amount if tokens else commit.data_progress.tokens_per_unit
    commit = replace(commit, assignment=assignment, data_progress=DataProgress(sync.start, tokens_per_unit))

    # Before the job ends, a sync must cover every fragment and every step.
    earliest_end = sync.step if sync.is_last or rules.is_per_step else sync.step + 1
    is_over = any(update.wants_end for update in updates.values()) or _is_used_up(assignment)
    if is_over and commit.data_end_step is None:
        commit = replace(commit, data_end_step=earliest_end)
    commit = replace(commit, bound_step=_bound_step(commit, rules.data_spec, earliest_end))

    # A member that sent an update has trained on since the sync's start. A joiner begins at the commit.
    since = {member.slot: sync.start if member.slot in updates else sync.step for member in commit.members}
    return _assign(commit, rules, since, suspects)


def share_among(commit: Commit, workers: Collection[int], rules: Rules) -> Commit:
    """Return the commit with its next step's data shared among these slots, in place of its members."""
    if set(workers) == set(commit.assignment.by_slot):
        return commit
    assignment = assignments.retire(commit.assignment, dict.fromkeys(workers, ()))
    since = dict.fromkeys(sorted(workers), commit.step)
    return _assign(replace(commit, assignment=assignment), rules, since, ())


def news_of_batch(parent: Commit, commit: Commit, data_spec: DataSpec) -> list[events.RunEvent]:
    """Return the events that tell the user how a commit has changed the batch, or the shares of it."""
    before = parent.assignment.pacing
    after = commit.assignment.pacing
    news: list[events.RunEvent] = []
    for slot in sorted(after.slow.keys() - before.slow.keys()):
        speed = after.speed_of(slot)
        detail = f"Replica {slot} runs at {speed:.0%} of the others' speed, so it gets that much of a share."
        news.append(events.NoteEvent(detail=detail))
    num_shares = data_spec.global_passes // data_spec.passes_together * after.num_parts
    if data_spec.shares_steps and len(parent.members) <= num_shares < len(commit.members):
        detail = (
            f"A step's batch can be shared by {num_shares} replica(s) at most, so further ones are spares "
            "and add no speed. For a batch that grows with the job, set "
            "fault_tolerance.enable_constant_global_batch = false."
        )
        news.append(events.NoteEvent(detail=detail))
    if after.shrunk_passes == before.shrunk_passes:
        return news
    if after.shrunk_passes is None:
        return [*news, events.BatchRestoredEvent(step=commit.step)]
    percent = round(100 * after.shrunk_passes / data_spec.global_passes)
    return [*news, events.BatchShrunkEvent(step=commit.step, percent=percent)]


def planned_steps(data_spec: DataSpec) -> int:
    """Return the length of a job that is bounded by its tokens or its data, if the job keeps its size."""
    if data_spec.max_tokens is not None:
        return math.ceil(data_spec.max_tokens / (data_spec.global_passes * data_spec.pass_tokens))
    length = new_assignment(data_spec).length(data_spec)
    if length is None:
        raise ValueError("Only a job with max_tokens or max_epochs has a planned length.")
    return math.ceil(length / (data_spec.global_passes * data_spec.pass_size))


def planned_step(commit: Commit, step: int, data_spec: DataSpec) -> float:
    """Return the step by which a job that kept its size would have done what this job has after `step`."""
    per_step = _amount_per_step(commit, data_spec)
    if data_spec.max_tokens is not None:
        done = commit.total_tokens
        per_step *= _tokens_per_unit(commit, data_spec)
        planned_per_step = data_spec.global_passes * data_spec.pass_tokens
    else:
        done = ENDLESS - spans.size(commit.assignment.undone)
        planned_per_step = data_spec.global_passes * data_spec.pass_size
    return (done + (step - commit.data_progress.step) * per_step) / planned_per_step


def tokens_seen(commit: Commit, step: int, data_spec: DataSpec) -> int:
    """Return the tokens, masked or not, of the data that the job has done after `step`."""
    undone = commit.assignment.undone
    num_shards = len(commit.assignment.free)
    done: float = num_shards * ENDLESS - spans.size(undone)
    if sum(span.end == ENDLESS for span in undone) < num_shards:  # An ended shard has no known length.
        done = commit.total_tokens / _tokens_per_unit(commit, data_spec)
    done += (step - commit.data_progress.step) * _amount_per_step(commit, data_spec)
    return round(done * data_spec.pass_tokens / data_spec.pass_size)


def _next_pacing(commit: Commit, updates: Mapping[int, Update], rules: Rules) -> pacing.Pacing:
    data_spec = rules.data_spec
    rule = pacing.BatchRule(
        global_passes=data_spec.global_passes,
        passes_together=data_spec.passes_together,
        launch_size=rules.num_replicas,
        size=max((update.job_size for update in updates.values()), default=0) or rules.num_replicas,
        shrink_seconds=data_spec.shrink_seconds,
    )
    reports = {slot: update.work_report for slot, update in updates.items()}
    members = [member.slot for member in commit.members]
    return pacing.after_commit(commit.assignment.pacing, reports, members, rule)


def _assign(commit: Commit, rules: Rules, since: Mapping[int, int], withheld: Spans) -> Commit:
    """Give each slot data from its step in `since` to the next commit, and for the spare steps."""
    if rules.data_spec.shares_steps:
        return replace(
            commit, assignment=sharing.deal(commit.assignment, since, commit.step, rules.data_spec)
        )
    spare_steps = rules.schedule.round_steps // ROUND_STEPS_PER_SPARE_STEP
    until = min(commit.end_step(rules.total_steps), rules.sync_after(commit).step + spare_steps)
    steps = {slot: until - step for slot, step in since.items()}
    return replace(commit, assignment=assignments.top_up(commit.assignment, steps, rules.data_spec, withheld))


def _is_used_up(assignment: DataAssignment) -> bool:
    return not any(assignment.free) and not any(ranges.spans for ranges in assignment.by_slot.values())


def _bound_step(commit: Commit, data_spec: DataSpec, earliest_end: int) -> int | None:
    """Return the step at which the job's tokens or samples run out, or None if it has no such bound.

    Each commit works this out again, so a job that has lost work goes on past what was to be its last sync.
    """
    per_step = _amount_per_step(commit, data_spec)
    steps_left = []
    if data_spec.max_tokens is not None:
        tokens_left = data_spec.max_tokens - commit.total_tokens
        steps_left.append(tokens_left / (per_step * _tokens_per_unit(commit, data_spec)))
    length = commit.assignment.length(data_spec)
    if length is not None:
        steps_left.append(_steps_to_finish(commit.assignment, length, per_step, data_spec))
    if not steps_left:
        return None
    if min(steps_left) <= 0:
        return earliest_end
    return max(commit.step + 1, commit.data_progress.step + math.ceil(min(steps_left)))


def _steps_to_finish(assignment: DataAssignment, length: int, per_step: float, data_spec: DataSpec) -> float:
    """The job needs the steps for all that is left, and each member needs those for its own ranges."""
    left = spans.size(spans.overlap(assignment.undone, [Span(0, 0, length)]))
    if not left:
        return 0.0
    steps = left / per_step
    if data_spec.shares_steps:
        return steps
    for ranges in assignment.by_slot.values():
        steps = max(steps, spans.size(ranges.spans) / (ranges.passes * data_spec.pass_size))
    return steps


def _amount_per_step(commit: Commit, data_spec: DataSpec) -> float:
    if data_spec.shares_steps:
        return data_spec.pass_size * sharing.step_passes(commit.assignment, data_spec)
    count = len(commit.members)
    return data_spec.pass_size * sum(data_spec.passes_of(place, count) for place in range(count))


def _tokens_per_unit(commit: Commit, data_spec: DataSpec) -> float:
    return commit.data_progress.tokens_per_unit or data_spec.pass_tokens / data_spec.pass_size
