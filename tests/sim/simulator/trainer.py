"""The training thread: its queue of chores, its data cursor, and a hash for its tensors."""

import math

from msgspec.structs import replace
from simulator import checks, data
from simulator.nodes import Copy, Work
from simulator.world import CARRIERS, carries_out

from torchtitan_monarch.ft.protocol import spans
from torchtitan_monarch.ft.protocol.messages import Failure, Update
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

_CHORES = {}
_SLOWDOWN = 4
_NORMS = {"nan_update": math.nan, "huge_update": 1e12}


def does(chore):
    """The function returns True if the chore takes time, and calls `finish` when it is over."""

    def register(function):
        _CHORES[chore], CARRIERS[chore] = function, _queue
        return function

    return register


def _queue(w, p, chore):
    p.chores = (*p.chores, chore)
    _take_next(w, p)


def _take_next(w, p):
    while p.chore is None and p.chores and not p.has_crashed:
        p.chore, p.chores, p.busy_since = p.chores[0], p.chores[1:], 0.0 if w.is_timeless else w.now
        if not _CHORES[type(p.chore)](w, p, p.chore):
            p.chore = None
    if not w.is_timeless:
        p.idle_seconds += 0.0 if p.idle_since is None else w.now - p.idle_since
        p.idle_since = None if p.chore else w.now


def finish(w, p, event=None):
    p.chore = None
    _take_next(w, p)
    if event is not None:
        w.feed(p, event)


def then(w, p, seconds, action, *args):
    """The next part of the present chore."""
    w.later(seconds, work, p, p.chore, action, args, lane=("chore", p.name))
    return True


def work(w, p, chore, action, args):
    if p.chore is chore and not p.has_crashed:
        action(w, p, *args)


def flip(w, copy):
    return copy._replace(weights=hash((copy.weights, w.serial)), is_intact=False)


@does(fx.BecomeMember)
def _take(w, p, chore):
    p.slot = chore.member.slot


@does(fx.RewindToCommit)
def rewind(w, p, _=None):
    if held := p.held:
        p.step = held.commit.step
        p.work = Work(p.slot, held.true_weights, p.step)


@does(fx.Train)
def _train(w, p, chore):
    if chore.is_joining:
        return then(w, p, max(0.001, p.seeks_until - w.now), _offer, None)
    p.skips = chore.skips
    checks.require(not p.has_head_start, 1, "a step began with the last one's all-reduce left in its group")
    p.has_head_start = chore.overlap_divisor is not None and p.group is not None
    return _go_towards_start(w, p, max(0.0, p.seeks_until - w.now))


def _step_seconds(w, p):
    return w.settings.step_seconds * (_SLOWDOWN if p.slow_until > w.now else 1)


def _go_towards_start(w, p, delay=0.0):
    """To save time, a replica that is well takes all its steps at once."""
    is_impaired = max(p.slow_until, p.stuck_until) > w.now
    count = 1 if is_impaired else max(1, p.chore.sync.start - p.step)
    seconds = delay + count * _step_seconds(w, p) * (1 + 0.1 * w.random())
    return then(w, p, seconds, _reach_start, p.step + count, w.now + seconds)


@carries_out(fx.Hurry)
def _hurry(w, p, effect):
    p.hurried = effect.task


def _reach_start(w, p, step, due_at):
    sync, is_hurried = p.chore.sync, p.hurried == p.chore.task
    if is_hurried and w.now > due_at:  # It has been stuck or paused, at some step on the way.
        step = p.step + 1 + int(w.random() * (step - p.step))
    if not _compute(w, p, step, _reach_start, step, due_at):
        return
    if p.step < sync.start and not is_hurried:
        return _go_towards_start(w, p)
    p.step = sync.step if p.step < sync.start else p.step
    kind = next((kind for kind in _NORMS if kind in p.pending), None)
    if kind:
        p.pending -= {kind}
        w.strike(kind, p.name)
    size, tokens = len(sync.fragments), spans.size(p.work.data) - p.work.num_skipped
    update = Update(
        tokens=(tokens,) * size,
        norms=(_NORMS.get(kind, 1.0),) * size,
        lr_sums=(1.0,) * size,
        usual_norms=(0.0,) * size,
        new_tokens=tokens,
        num_steps=-(-tokens // p.held.commit.assignment.by_slot[p.slot].passes),
        full_tokens=1,
        overlap_divisor=p.chore.overlap_divisor
        and p.chore.overlap_divisor * (p.has_head_start and "break" not in p.pending),
        num_skipped=p.work.num_skipped,
        data=p.work.data,
        missing=p.work.missing,
    )
    _offer(w, p, update)


def _offer(w, p, update):
    chore, held = p.chore, p.held
    p.offer, p.offered_weights = update and p.work, held.weights if held and held.commit.digest else None
    event = ev.Offered(chore.task, update, held is None or held.is_intact)
    if update is None or p.step >= chore.sync.step:
        return finish(w, p, event)
    then(w, p, (chore.sync.step - p.step) * _step_seconds(w, p), _reach_end)
    w.feed(p, event)


def _reach_end(w, p):
    if _compute(w, p, p.chore.sync.step, _reach_end):
        finish(w, p)


@does(fx.TrainOn)
def _train_on(w, p, chore):
    return p.step < chore.last_step and not p.chores and then(w, p, _step_seconds(w, p), _took_spare_step)


def _took_spare_step(w, p):
    if _compute(w, p, p.step + 1, _took_spare_step) and not _train_on(w, p, p.chore):
        finish(w, p)


def _compute(w, p, last_step, again, *args):
    """False if it is stuck, or has raised."""
    if p.stuck_until > w.now:
        return not then(w, p, p.stuck_until - w.now, again, *args)
    work, ranges = p.work, p.held.commit.assignment.by_slot[p.slot]
    for step in range(p.step + 1, last_step + 1):
        work, taken = data.read_step(w, work, ranges, p.skips)
        for bug, until in w.bugs if taken else ():
            if until > w.now and _is_hit(w, p, bug, step, taken):
                w.strike(bug.kind, p.name)
                detail = f"Traceback (most recent call last):\nValueError: {bug.kind} {bug.number}"
                crash(
                    w,
                    p,
                    Failure(cause="exception", detail=detail, step=step, batch=taken[0].start, data=taken),
                )
                return False
    p.step, p.work = max(p.step, last_step), work
    return True


def _is_hit(w, p, bug, step, taken):
    """A bad batch strikes whoever reads it. Its `slot` names its shard."""
    if bug.kind == "bug":
        return bug.number == step and bug.slot in ("any", "all", p.slot)
    shard = None if bug.slot in ("any", "all") else bug.slot % w.rules.data_spec.num_shards
    return any(batch.start == bug.number and shard in (None, batch.shard) for batch in taken)


def crash(w, p, failure):
    if p.held and w.newest and p.held.weights != w.newest.true_weights:
        checks.on_copy_lost(w, p)  # It will not adopt the commit now. A copy that it has is still there.
    if p.held and isinstance(p.chore, fx.FetchState):
        checks.on_copy_lost(w, p)  # Nothing tells whether the fetch had begun to overwrite it.
        p.held = None
    p.has_crashed = True
    CARRIERS[Failure](w, p, failure)
    w.feed(p, ev.Crashed(failure))


@does(fx.Apply)
def _apply(w, p, chore):
    return p.cancelled != chore.task and then(w, p, 0.01, _applied)


def _applied(w, p):
    chore, parent = p.chore, p.held
    checks.require(p.prepared and p.prepared[0] == chore.commit.id, 1, "a commit was applied unprepared")
    if parent is None:
        checks.require(p.machine.member not in chore.commit.members, 1, "a member has only part of a copy")
        p.partial = (chore.commit.id, p.partial[1])
        w.emit("followed", {"replica": p.slot, "step": chore.commit.step})
        return finish(w, p, ev.Applied(chore.task, None))
    works = p.prepared[1]
    done = spans.joined(sorted([*parent.done, *(span for each in works for span in each.data)]))
    change, num_skipped = hash(works), parent.num_skipped + sum(each.num_skipped for each in works)
    weights, true_weights = hash((parent.weights, change)), hash((parent.true_weights, change))
    new = Copy(chore.commit, weights, true_weights, done, num_skipped, parent.branch)
    if "corrupt_commit" in p.pending:
        p.pending -= {"corrupt_commit"}
        w.strike("corrupt_commit", p.name)
        checks.on_copy_lost(w, p)
        new = flip(w, new)._replace(is_intact=True)
    p.held = new = with_digest(new) if chore.needs_digest else new
    p.prepared, commit = None, new.commit
    checks.on_applied(w, p, parent, new, works)
    if p.offer:
        skipped = p.work.num_skipped - p.offer.num_skipped
        ahead, missing = spans.without(p.work.data, p.offer.data), p.work.missing[len(p.offer.missing) :]
        p.work = Work(p.slot, true_weights, commit.step, ahead, missing, skipped)
    if w.keeps_commits:
        fields = {"replica": p.slot, "step": commit.step, "senders": [each.slot for each in works]}
        fields |= {
            "data": p.offer.data if p.offer else (),
            "steps": commit.member_steps,
            "idle_seconds": p.idle_seconds,
        }
        w.emit(
            "commit",
            fields | {"epoch": commit.commit_index.epoch, "is_sound": new.is_sound},
        )
    finish(w, p, ev.Applied(chore.task, commit.digest))


def with_digest(copy):
    return copy if copy.commit.digest else copy._replace(commit=replace(copy.commit, digest=copy.digest))


@does(fx.Check)
def _check(w, p, chore):
    return then(w, p, 0.005, _checked)


def _checked(w, p):
    if p.held.is_intact:
        p.held = with_digest(p.held)
    finish(w, p, ev.Checked(p.chore.task, p.held.digest, p.held.is_intact))


@carries_out(fx.LogEvent)
def _emit(w, p, effect):
    w.log(effect.event, replica=p.slot)
