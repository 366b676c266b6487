"""The run folder: the last epoch that was claimed, the checkpoints, and a rollback's order."""

from msgspec.structs import replace
from simulator import checks
from simulator.nodes import SEED_WEIGHTS, Copy
from simulator.trainer import does, finish, rewind, then, with_digest
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Unsaved
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

_WRITE_SECONDS = 0.3
_STALLED_SAVE_SECONDS = 10.0
_SUPERSEDED = "a later epoch has been opened"


def find_problem(w):
    storage = w.storage
    if storage.stalled_until > w.now:
        return "the storage does not answer"
    return "no space is left" if max(storage.full_until, storage.read_only_until) > w.now else ""


@does(fx.OpenEpoch)
def _begin(w, p, chore):
    return then(w, p, _WRITE_SECONDS * w.random(), _claim)


def _claim(w, p):
    storage, (task, start, roster) = w.storage, (p.chore.task, p.chore.start, p.chore.roster)
    if max(storage.stalled_until, storage.read_only_until) > w.now:  # A full disk still takes an empty file.
        return then(w, p, 1.0, _claim)
    is_new = start.epoch > storage.epoch
    if not is_new and (start.epoch, roster) != (storage.epoch, storage.claimed_by):
        return finish(w, p, ev.EpochOpened(task, None, storage.epoch))
    storage.epoch, storage.claimed_by = start.epoch, roster
    seed = Copy(Commit(commit_index=CommitIndex(0, 0)), SEED_WEIGHTS, SEED_WEIGHTS)
    if is_new:
        checks.on_epoch_claimed(w, p.held if start.copy else storage.next_start or seed)
    if storage.order is not None and storage.order.after_epoch < start.epoch and not start.copy:
        _obey_order(w)
    if is_new and start.copy and storage.order is None:
        _set_later_ones_aside(storage, p.held.commit)
    earlier = [copy for copy in storage.history if copy.commit.commit_index.epoch < start.epoch] or [seed]
    base = p.held if start.copy else earlier[-1]._replace(branch=storage.branch)
    commit = replace(
        base.commit,
        commit_index=CommitIndex(start.epoch, base.commit.commit_index.index),
        id=f"start of {start.epoch}",
        members=start.members,
        stops=False,
        lighthouse=None,
    )
    p.held = with_digest(base._replace(commit=data_plan.open_epoch(commit, w.rules)))
    checks.on_started(w, p.held, is_new)
    if not start.copy:
        rewind(w, p)
        w.emit("restored", {"replica": p.slot, "step": commit.step})
    finish(w, p, ev.EpochOpened(task, p.held.commit))


def _set_later_ones_aside(storage, commit):
    """The roster may not have heard of a checkpoint that is ahead of the copy that it goes on from."""
    count = sum(
        c.commit.step <= commit.step and c.commit.commit_index.epoch <= commit.commit_index.epoch
        for c in storage.history
    )
    storage.history, storage.aside = storage.history[:count], storage.aside + storage.history[count:]


def _obey_order(w):
    storage = w.storage
    count = storage.history.index(storage.next_start) + 1
    storage.history, storage.aside = storage.history[:count], storage.aside + storage.history[count:]
    storage.carried_out, storage.order, storage.branch = storage.order, None, storage.branch + 1
    w.full_commits = 0
    w.emit("rolled_back", {"step": storage.carried_out.step})


def roll_back_stopped_run(w):
    """The command claims an epoch itself, although replicas that have lost their controller may live on."""
    w.storage.epoch, w.storage.claimed_by = w.storage.epoch + 1, checks.OPERATOR
    _obey_order(w)


def _publish(w, p, copy, is_rescue=False):
    """Says what kept it from doing so."""
    storage, commit_index = w.storage, copy.commit.commit_index
    if (
        storage.checkpoint
        and storage.checkpoint.commit.commit_index >= commit_index
        and storage.stalled_until <= w.now
    ):
        return ""
    if problem := find_problem(w):
        return problem
    if commit_index.epoch < storage.epoch:
        return _SUPERSEDED
    checks.on_published(w, p, copy, is_rescue)
    storage.history += (copy,)
    w.emit("checkpoint", {"replica": p.slot, "step": copy.commit.step, "is_sound": copy.is_sound})
    w.soon(tell, p, ev.Published(commit_index, copy.commit.step), lane=("storage", p.name))
    return ""


def tell(w, p, event):
    w.feed(p, event)


@does(fx.Snapshot)
def _snapshot(w, p, chore):
    if p.is_writing:
        return
    if p.held.is_intact:
        p.staged = p.held
    else:
        _report_failure(w, p, p.held, "it fails its digest check", is_storage=False)


def _report_failure(w, p, copy, problem, is_storage):
    w.note_mishap()
    unsaved = Unsaved(
        commit_index=copy.commit.commit_index, step=copy.commit.step, detail=problem, is_storage=is_storage
    )
    w.soon(tell, p, ev.SaveFailed(unsaved), lane=("storage", p.name))


@carries_out(fx.PublishDecision)
def _release(w, p, effect):
    if effect.is_confirmed and p.staged:
        p.is_writing = True
        w.later(_WRITE_SECONDS, _write, p, p.staged, lane=("storage", p.name))
    p.staged = None


def _write(w, p, copy):
    if w.storage.stalled_until > w.now:
        return w.later(w.storage.stalled_until - w.now, _write, p, copy)
    p.is_writing = False
    if problem := _publish(w, p, copy):
        _report_failure(w, p, copy, problem, is_storage=problem != _SUPERSEDED)


def _set_aside(w, p, copy):
    if problem := find_problem(w):
        return problem
    checks.on_set_aside(w, copy)
    w.storage.aside += (copy,)
    w.emit("checkpoint_set_aside", {"replica": p.slot, "step": copy.commit.step, "is_sound": copy.is_sound})
    return ""


def _save(w, p, task, rescue=None):
    if p.held is None or not p.held.is_intact:
        return ev.Saved(task, "it fails its digest check", is_hopeless=True)
    if rescue and rescue.sets_aside:
        problem = _set_aside(w, p, with_digest(p.held))
    else:
        problem = _publish(w, p, with_digest(p.held), is_rescue=rescue is not None)
    if problem:
        w.note_mishap()
    if not problem or p.cannot_save_since is None:
        waited = _STALLED_SAVE_SECONDS if w.storage.stalled_until > w.now else 0.0
        p.cannot_save_since = w.now - waited if problem else None
    return ev.Saved(task, problem, is_hopeless=problem == _SUPERSEDED)


def _save_seconds(w, effect):
    is_stalled = w.storage.stalled_until > w.now + effect.delay_seconds + _STALLED_SAVE_SECONDS
    return effect.delay_seconds + (_STALLED_SAVE_SECONDS if is_stalled else _WRITE_SECONDS)


@does(fx.SaveLast)
def _save_last(w, p, chore):
    return then(w, p, _save_seconds(w, chore), _saved_last)


@does(fx.HelpSave)
def _help_save(w, p, chore):
    """The simulated model is too small to be shared out."""


def _saved_last(w, p):
    finish(w, p, _save(w, p, p.chore.task))


@carries_out(fx.Rescue)
def _rescue(w, p, effect):
    w.later(_save_seconds(w, effect), _rescued, p, effect, lane=("storage", p.name))


def _rescued(w, p, rescue):
    w.feed(p, _save(w, p, rescue.task, rescue))


@carries_out(fx.Examine)
def _examine(w, p, effect):
    w.later(0.005, _examined, p, effect, lane=("storage", p.name))


def _examined(w, p, effect):
    is_fit = p.held is not None and p.held.is_intact and p.held.commit.commit_index == effect.commit_index
    w.feed(p, ev.Examined(effect.task, p.held.digest if is_fit else ""))
