"""The training thread: its queue of effects, its place in the data, and a hash for its tensors."""

import math

from msgspec.structs import replace
from simulator import checks, collectives, hosts, stores
from simulator.nodes import Copy, Work
from simulator.world import EFFECT_MODELS, carries_out

from torchtitan_monarch.ft.protocol import data_plan, spans
from torchtitan_monarch.ft.protocol.messages import Failure, Update
from torchtitan_monarch.ft.protocol.pacing import WorkReport
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span

_TRAINER_MODELS = {}
_SLOWDOWN = 4
_NORMS = {"nan_update": math.nan, "huge_update": 1e12}


def trainer_carries_out(effect):
    """Register the decorated function as the model of what the training thread does for this type of effect.

    If the work takes time, the function returns True, and `finish` is called when the work is over.
    """

    def register(function):
        _TRAINER_MODELS[effect] = function
        EFFECT_MODELS[effect] = _queue
        return function

    return register


def _queue(world, process, effect):
    process.queued_effects = (*process.queued_effects, effect)
    _take_next(world, process)


def _take_next(world, process):
    while process.running_effect is None and process.queued_effects and not process.has_crashed:
        process.running_effect = process.queued_effects[0]
        process.queued_effects = process.queued_effects[1:]
        process.busy_since = 0.0 if world.is_timeless else world.now
        if not _TRAINER_MODELS[type(process.running_effect)](world, process, process.running_effect):
            process.running_effect = None
    if not world.is_timeless:
        if process.idle_since is not None:
            process.idle_seconds += world.now - process.idle_since
        process.idle_since = None if process.running_effect else world.now


def finish(world, process, event=None):
    """End the training thread's present effect, start its next, and give the machine the result."""
    process.running_effect = None
    _take_next(world, process)
    if event is not None:
        world.feed(process, event)


def then(world, process, seconds, action, *args):
    """Go on with the present effect after this many seconds. Return True, for the caller to return."""
    world.later(
        seconds, _go_on, process, process.running_effect, action, args, channel=("trainer", process.name)
    )
    return True


def _go_on(world, process, effect, action, args):
    if process.running_effect is effect and not process.has_crashed:
        action(world, process, *args)


def flip(world, copy):
    """Return the copy with a flipped bit."""
    return copy._replace(weights=hash((copy.weights, world.serial)), is_intact=False)


@trainer_carries_out(fx.BecomeMember)
def _become_member(world, process, effect):
    process.slot = effect.member.slot


@trainer_carries_out(fx.RewindToCommit)
def rewind(world, process, _=None):
    if held := process.held:
        process.step = held.commit.step
        process.work = Work(process.slot, held.true_weights, process.step)
    if world.rules.is_per_step:
        process.gradients = "own"
        process.prepared = None


@trainer_carries_out(fx.Train)
def _train(world, process, effect):
    if effect.is_joining:
        return then(world, process, max(0.001, process.seeks_until - world.now), _offer, None)
    process.skips = effect.skips
    seek_seconds = max(0.0, process.seeks_until - world.now)
    if effect.workers is None:
        process.ranges = process.held.commit.assignment.by_slot[process.slot]
        return _go_towards_start(world, process, seek_seconds)

    is_clean = process.gradients == "own" and not process.work.data
    checks.require(is_clean, 1, "a step began with what was left of another")
    shared = data_plan.share_among(process.held.commit, effect.workers.slots, world.rules)
    process.ranges = shared.assignment.by_slot[process.slot]
    process.work = process.work._replace(workers=effect.workers.slots, pieces=process.ranges.pieces or ())
    return then(world, process, seek_seconds, _count)


def _count(world, process):
    """Take the step's token counts to the other workers. A replica that is stuck may not get that far."""
    effect = process.running_effect
    if process.stuck_until > world.now and world.random() < 0.5:
        then(world, process, process.stuck_until - world.now, _count)
    elif process.cancelled >= effect.task:
        finish(world, process, ev.CollectiveFailed(effect.task, "it was cancelled"))
    elif len(effect.workers.members) == 1:
        begin_passes(world, process, effect)
    else:
        collectives.exchange_counts(world, process, effect)


def begin_passes(world, process, effect):
    if process.running_effect is not effect or process.has_crashed:
        return
    process.counted = effect.task
    if effect.is_fast:
        process.gradients = "sent"
    _go_towards_start(world, process)
    world.feed(process, ev.CountsExchanged(effect.task))


def _step_seconds(world, process):
    return world.settings.step_seconds * (_SLOWDOWN if process.slow_until > world.now else 1)


def _go_towards_start(world, process, delay=0.0):
    """To save time, a replica that is well takes all its steps at once."""
    is_impaired = max(process.slow_until, process.stuck_until) > world.now
    count = 1 if is_impaired else max(1, process.running_effect.sync.start - process.step)
    seconds = delay + count * _step_seconds(world, process) * (1 + 0.1 * world.random())
    return then(world, process, seconds, _reach_start, process.step + count, world.now + seconds)


@carries_out(fx.Hurry)
def _hurry(world, process, effect):
    process.hurried = effect.task


def _reach_start(world, process, step, due_at):
    sync = process.running_effect.sync
    is_hurried = process.hurried == process.running_effect.task
    if is_hurried and world.now > due_at:  # It has been stuck or paused, at some step on the way.
        step = process.step + 1 + int(world.random() * (step - process.step))
    if not _compute(world, process, step, _reach_start, step, due_at):
        return
    if process.step < sync.start and not is_hurried:
        return _go_towards_start(world, process)
    if process.step < sync.start:
        process.step = sync.step
    _offer(world, process, _take_update(world, process))


def _take_update(world, process):
    sync = process.running_effect.sync
    kind = next((kind for kind in _NORMS if kind in process.pending), None)
    is_fast = process.running_effect.is_fast
    if kind and not (is_fast and world.random() < 0.7):  # Most last until the step is computed carefully.
        process.pending -= {kind}
    if kind:
        world.strike(kind, process.name)
    norm = _NORMS.get(kind, process.work.norm)
    process.work = process.work._replace(norm=norm)
    size = len(sync.fragments)
    tokens = spans.size(process.work.data) - process.work.num_skipped
    return Update(
        tokens=(tokens,) * size,
        norms=() if is_fast else (norm,) * size,
        lr_sums=(1.0,) * size,
        usual_norms=(1.0 if world.rules.is_per_step else 0.0,) * size,
        new_tokens=tokens,
        num_steps=math.ceil(tokens / process.ranges.passes),
        num_skipped=process.work.num_skipped,
        data=process.work.data,
        missing=process.work.missing,
        work_report=_report_work(world, process),
        memory_copy=stores.readiness(world, process),
    )


def _report_work(world, process):
    """Report the time that the passes would have taken. A simulated step is as long with any share."""
    pieces = process.ranges.pieces or ()
    passes = sum(
        spans.size([each.span]) * (each.end_part - each.first_part) / each.num_parts for each in pieces
    )
    seconds = passes * _step_seconds(world, process) / world.settings.passes
    return WorkReport(world.settings.parts, passes, seconds, seconds)


def _offer(world, process, update):
    effect = process.running_effect
    digest = None
    if process.late_digest is not None and process.held and process.late_digest[0] == process.held.commit.id:
        digest = process.late_digest[1]
        process.held = process.held._replace(commit=replace(process.held.commit, digest=digest))
    process.late_digest = None
    held = process.held
    process.offer = update and process.work
    # A fast step finds a flip only as it waits for its sum, and then keeps that from being applied.
    is_intact = held is None or held.is_intact
    process.offered_weights = held.weights if held and held.commit.digest and is_intact else None
    event = ev.Offered(effect.task, update, is_intact or effect.is_fast, digest)
    if update is None or process.step >= effect.sync.step:
        return finish(world, process, event)
    then(world, process, (effect.sync.step - process.step) * _step_seconds(world, process), _reach_end)
    world.feed(process, event)


def _reach_end(world, process):
    if _compute(world, process, process.running_effect.sync.step, _reach_end):
        finish(world, process)


@trainer_carries_out(fx.TrainOn)
def _train_on(world, process, effect):
    if process.step >= effect.last_step or process.queued_effects:
        return False
    return then(world, process, _step_seconds(world, process), _took_spare_step)


def _took_spare_step(world, process):
    if not _compute(world, process, process.step + 1, _took_spare_step):
        return
    if not _train_on(world, process, process.running_effect):
        finish(world, process)


def _compute(world, process, last_step, again, *args):
    """Train up to `last_step`. Return False if the process has raised, or is stuck and will call `again`."""
    if process.stuck_until > world.now:
        then(world, process, process.stuck_until - world.now, again, *args)
        return False
    work = process.work
    ranges = process.ranges
    for step in range(process.step + 1, last_step + 1):
        work, taken = _read_step(world, work, ranges, process.skips)
        for bug, until in world.bugs:
            if taken and until > world.now and _is_hit(world, process, bug, step, taken):
                world.strike(bug.kind, process.name)
                if bug.kind == "nan_batch":
                    work = work._replace(norm=math.nan)
                    continue
                _crash_on(world, process, bug, step, taken)
                return False
    process.step = max(process.step, last_step)
    process.work = work
    return True


def _crash_on(world, process, bug, step, taken):
    detail = f"Traceback (most recent call last):\nValueError: {bug.kind} {bug.number}"
    failure = Failure(cause="exception", detail=detail, step=step, batch=taken[0].start, data=taken)
    if bug.kind == "deadly_batch":
        checks.on_copy_lost(world, process)
        hosts.die(world, process, replace(failure, cause="signal", detail="it was killed by SIGSEGV"))
    elif bug.kind == "bad_line":
        crash(world, process, replace(failure, cause="data"))
    else:
        crash(world, process, failure)


def _read_step(world, work, ranges, skips):
    """Return the work with one more step in it, and the batches that this step trains on."""
    taken = []
    while len(taken) < ranges.passes:
        unread = spans.without(ranges.spans, work.data + work.missing)
        if not unread:
            break
        batch = Span(unread[0].shard, unread[0].start, unread[0].start + 1)
        end = world.settings.end_of(batch.shard)
        if batch.end >= end and not world.settings.indexed:  # A stream finds its end by reading it.
            past_the_end = Span(batch.shard, max(batch.start, end), ENDLESS)
            work = work._replace(missing=(*work.missing, past_the_end))
        if batch.start >= end:
            checks.require(not world.settings.indexed, 4, f"{batch} was assigned, and lies past the end")
            continue
        work = work._replace(data=spans.joined((*work.data, batch)))
        if skips and spans.overlap((batch,), skips):
            work = work._replace(num_skipped=work.num_skipped + 1)
        else:
            taken.append(batch)
    return work, tuple(taken)


def _is_hit(world, process, bug, step, taken):
    """A bad batch strikes whoever reads it. Its `slot` names its shard."""
    if bug.kind == "bad_host":
        return bug.slot in ("any", "all", process.slot)
    if bug.kind == "bug":
        return bug.number == step and bug.slot in ("any", "all", process.slot)
    shard = None if bug.slot in ("any", "all") else bug.slot % world.rules.data_spec.num_shards
    return any(batch.start == bug.number and shard in (None, batch.shard) for batch in taken)


def crash(world, process, failure):
    """Raise an error in the training thread. The process and its tensors stay."""
    if process.held and world.newest and process.held.weights != world.newest.true_weights:
        # The replica will not adopt the newest commit now. A copy that it has is still there.
        checks.on_copy_lost(world, process)
    if process.held and isinstance(process.running_effect, fx.FetchState):
        checks.on_copy_lost(world, process)  # Nothing tells whether the fetch had begun to overwrite it.
        process.held = None
    process.has_crashed = True
    EFFECT_MODELS[Failure](world, process, failure)
    world.feed(process, ev.Crashed(failure))


@trainer_carries_out(fx.Apply)
def _apply(world, process, effect):
    if process.cancelled == effect.task:
        return False
    return then(world, process, 0.01, _applied)


def _applied(world, process):
    effect = process.running_effect
    parent = process.held
    checks.require(
        process.prepared and process.prepared[0] == effect.commit.id, 1, "a commit was applied unprepared"
    )
    process.gradients = "own"
    if parent is None:
        checks.require(
            process.machine.member not in effect.commit.members, 1, "a member has only part of a copy"
        )
        process.partial = (effect.commit.id, process.partial[1])
        world.emit("followed", {"replica": process.slot, "step": effect.commit.step})
        return finish(world, process, ev.Applied(effect.task, None))
    works = process.prepared[1]
    done = spans.joined(sorted([*parent.done, *(span for each in works for span in each.data)]))
    change = hash(tuple(each._replace(norm=0.0) for each in works))
    num_skipped = parent.num_skipped + sum(each.num_skipped for each in works)
    weights = hash((parent.weights, change))
    true_weights = hash((parent.true_weights, change))
    new = Copy(
        effect.commit, weights, true_weights, done, num_skipped, parent.branch, is_finite=parent.is_finite
    )
    for kind in ("corrupt_commit", "nan_commit"):
        if kind in process.pending:
            process.pending -= {kind}
            world.strike(kind, process.name)
            checks.on_copy_lost(world, process)
            new = flip(world, new)._replace(is_intact=True, is_finite=new.is_finite and kind != "nan_commit")
    if effect.needs_digest:
        new = with_digest(new)
    elif effect.wants_digest:
        process.late_digest = (effect.commit.id, new.digest)
    process.held = new
    process.prepared = None
    commit = new.commit
    checks.on_applied(world, process, parent, new, works)
    if process.offer:  # The steps since the offer belong to the next sync.
        skipped = process.work.num_skipped - process.offer.num_skipped
        ahead = spans.without(process.work.data, process.offer.data)
        missing = process.work.missing[len(process.offer.missing) :]
        process.work = Work(process.slot, true_weights, commit.step, ahead, missing, skipped)
    if world.keeps_commits:
        fields = {
            "replica": process.slot,
            "step": commit.step,
            "senders": [each.slot for each in works],
            "is_fast": process.machine.sync.is_fast,
            "data": process.offer.data if process.offer else (),
            "steps": commit.member_steps,
            "idle_seconds": process.idle_seconds,
            "epoch": commit.commit_index.epoch,
            "is_sound": new.is_sound,
        }
        world.emit("commit", fields)
    finish(world, process, ev.Applied(effect.task, commit.digest))


@trainer_carries_out(fx.TakeCopy)
def _take_copy(world, process, effect):
    checks.require(process.held.index == effect.commit.commit_index, 1, "a memory copy is of another commit")
    stores.take_copy(world, process, effect)


def with_digest(copy):
    return copy if copy.commit.digest else copy._replace(commit=replace(copy.commit, digest=copy.digest))


@trainer_carries_out(fx.Check)
def _check(world, process, effect):
    return then(world, process, 0.005, _checked)


def _checked(world, process):
    if process.held.is_intact:
        process.held = with_digest(process.held)
    event = ev.Checked(process.running_effect.task, process.held.digest, process.held.is_intact)
    finish(world, process, event)


@carries_out(fx.LogEvent)
def _log_event(world, process, effect):
    world.log(effect.event, replica=process.slot)
