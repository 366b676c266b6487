"""The run folder: the last epoch that was claimed, the checkpoints, and a rollback's order."""

from msgspec.structs import replace
from simulator import checks, memory_checks, stores
from simulator.nodes import SEED_WEIGHTS, Copy
from simulator.trainer import finish, rewind, then, trainer_carries_out, with_digest
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.memory import Spill, SpillResult
from torchtitan_monarch.ft.protocol.messages import Unsaved
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

_WRITE_SECONDS = 0.3
_STALLED_SAVE_SECONDS = 10.0
_SUPERSEDED = "a later epoch has been opened"


def find_problem(world):
    """Return what keeps the run folder from being written now, or an empty string."""
    storage = world.storage
    if storage.stalled_until > world.now:
        return "the storage does not answer"
    return "no space is left" if max(storage.full_until, storage.read_only_until) > world.now else ""


@trainer_carries_out(fx.OpenEpoch)
def _open_epoch(world, process, effect):
    return then(world, process, _WRITE_SECONDS * world.random(), _claim)


def _claim(world, process):
    """Claim the epoch, and load the commit that it begins at."""
    storage = world.storage
    task = process.running_effect.task
    start = process.running_effect.start
    roster = process.running_effect.roster
    # A full disk still takes an empty file.
    if max(storage.stalled_until, storage.read_only_until) > world.now:
        return then(world, process, 1.0, _claim)
    if not storage.claim(start.epoch, roster):
        return finish(world, process, ev.EpochOpened(task, None, storage.epoch))
    if start.memory is not None:
        return then(world, process, _WRITE_SECONDS * world.random(), _load_from_memory)
    _begin_epoch(world, process, process.held if start.copy else None)


def _load_from_memory(world, process):
    """Read each rank's part from the first place that has it sound, beginning with the rank's own host."""
    storage = world.storage
    task = process.running_effect.task
    start = process.running_effect.start
    has_parked = task != process.machine.task  # Its machine will never count what it loads as a copy.
    if start.epoch < storage.epoch or not process.hosts or has_parked:
        return finish(world, process, ev.EpochOpened(task, None, storage.epoch))
    if storage.order is not None and storage.order.after_epoch < start.epoch:
        return _refuse(world, process, "a rollback is pending", has_written=False)
    saved = storage.checkpoint
    if (
        saved is not None
        and saved.index > start.memory.commit_index
        and saved.commit.step > start.memory.step
    ):
        return _refuse(world, process, "a checkpoint is newer", has_written=False)
    parts = []
    remote_ranks = []
    for rank, places in enumerate(start.memory.places):
        reader = process.hosts[rank // world.settings.ranks_per_host]
        for place in sorted(places, key=lambda place: place.store != reader):
            if part := stores.read(world, reader, place):
                parts.append(part)
                remote_ranks += [rank] if place.store != reader else []
                break
        else:
            return _refuse(world, process, f"no place has rank {rank}", has_written=world.random() < 0.7)
    if start.epoch not in world.forks:
        memory_checks.on_restored(world, parts)
    process.keep = start.memory.commit_index
    _begin_epoch(world, process, _put_together(parts), is_from_memory=True, remote_ranks=remote_ranks)


def _put_together(parts):
    """One part with a flip inside its digest makes the whole unsound."""
    return min((part.copy for part in parts), key=lambda copy: copy.is_sound)


def _refuse(world, process, problem, has_written):
    effect = process.running_effect
    world.failed_loads |= {effect.start.memory.commit_index}
    world.emit("restore_failed", {"replica": process.slot, "detail": problem})
    finish(world, process, ev.EpochOpened(effect.task, None, problem=problem, has_written=has_written))


def _begin_epoch(world, process, base, is_from_memory=False, remote_ranks=()):
    """Make `base` the first commit of the epoch. With None, load it from disk."""
    storage = world.storage
    start = process.running_effect.start
    is_new = start.epoch not in world.forks
    parent = base and base.index
    seed = Copy(Commit(commit_index=CommitIndex(0, 0)), SEED_WEIGHTS, SEED_WEIGHTS)
    if is_new:
        checks.on_epoch_claimed(world, base or storage.next_start or seed)
    if base is None:
        if storage.order is not None and storage.order.after_epoch < start.epoch:
            _obey_order(world)
        earlier = [copy for copy in storage.history if copy.index.epoch < start.epoch] or [seed]
        base = earlier[-1]._replace(branch=storage.branch)
    elif is_new and storage.order is None:
        _set_later_ones_aside(storage, base.commit)
    commit = replace(
        base.commit,
        commit_index=CommitIndex(start.epoch, base.index.index),
        id=start.id,
        members=start.members,
        stops=False,
        lighthouse=None,
    )
    process.held = with_digest(base._replace(commit=data_plan.open_epoch(commit, world.rules)))
    checks.on_epoch_opened(world, process.held, parent, is_new)
    if not start.copy:
        rewind(world, process)
        how = {"is_from_memory": is_from_memory, "remote_ranks": remote_ranks}
        world.emit("restored", {"replica": process.slot, "step": commit.step, **how})
    finish(world, process, ev.EpochOpened(process.running_effect.task, process.held.commit))


def _set_later_ones_aside(storage, commit):
    """The roster may not have heard of a checkpoint that is ahead of the copy that it goes on from."""
    epoch = commit.commit_index.epoch
    kept = [copy for copy in storage.history if copy.commit.step <= commit.step and copy.index.epoch <= epoch]
    storage.keep_only_first(len(kept))


def _obey_order(world):
    storage = world.storage
    storage.keep_only_first(storage.history.index(storage.next_start) + 1)
    storage.carried_out = storage.order
    storage.order = None
    storage.branch = storage.branch + 1
    world.full_commits = 0
    world.emit("rolled_back", {"step": storage.carried_out.step})


def roll_back_stopped_run(world):
    """The command claims an epoch itself, although replicas that have lost their controller may live on."""
    world.storage.claim(world.storage.epoch + 1, checks.OPERATOR)
    _obey_order(world)


def _publish(world, process, copy, is_rescue=False):
    """Make this copy the newest checkpoint. Return what prevented that, or an empty string."""
    storage = world.storage
    commit_index = copy.index
    is_already_saved = storage.checkpoint is not None and storage.checkpoint.index >= commit_index
    if is_already_saved and storage.stalled_until <= world.now:
        return ""
    if problem := _try_to_write(world):
        return problem
    if commit_index.epoch < storage.epoch:
        return _SUPERSEDED
    checks.on_published(world, process, copy, is_rescue)
    storage.history += (copy,)
    world.emit("checkpoint", {"replica": process.slot, "step": copy.commit.step, "is_sound": copy.is_sound})
    world.soon(tell, process, ev.Published(commit_index, copy.commit.step), channel=("storage", process.name))
    return ""


def _try_to_write(world):
    problem = find_problem(world)
    if not problem:
        world.cannot_save_since = None
    elif world.cannot_save_since is None:
        world.cannot_save_since = world.now
    return problem


@carries_out(Spill)
def _spill(world, host, spill):
    is_stalled = world.storage.stalled_until > world.now + _STALLED_SAVE_SECONDS
    world.later(
        _STALLED_SAVE_SECONDS if is_stalled else _WRITE_SECONDS * (1 + world.random()), _spilled, host, spill
    )


def _spilled(world, host, spill):
    if host.orders.spill != spill:
        return
    result = _write_parts(world, host, spill)
    if result.problem:
        world.note_mishap()
        world.failed_spills |= {spill.source.commit_index}
    host.spill_result = result
    stores.report(world, host)


def _write_parts(world, host, spill):
    """Add the store's ranks to the draft. The store that completes the draft publishes it."""
    storage = world.storage
    source = spill.source
    if problem := _try_to_write(world):
        return SpillResult(spill.epoch, problem=problem)
    if storage.checkpoint is not None and storage.checkpoint.index >= source.commit_index:
        return SpillResult(spill.epoch, is_published=True)
    if not storage.claim(spill.epoch, host.orders.roster):
        return SpillResult(spill.epoch, problem=_SUPERSEDED)
    parts = [stores.read(world, host.name, places[0]) for places in source.places if places]
    if None in parts:
        return SpillResult(spill.epoch, problem="a part fails its digest check")
    storage.draft |= {(spill.epoch, part.identity.rank) for part in parts}
    if any((spill.epoch, rank) not in storage.draft for rank in range(len(source.places))):
        return SpillResult(spill.epoch)
    copy = with_digest(parts[0].copy)
    checks.on_published(world, None, copy, is_rescue=False)
    storage.history += (copy,)
    return SpillResult(spill.epoch, is_published=True, path=f"step-{source.step}")


def tell(world, process, event):
    world.feed(process, event)


@trainer_carries_out(fx.Snapshot)
def _snapshot(world, process, effect):
    if process.is_writing:
        return
    if process.held.is_intact:
        process.staged = process.held
    else:
        _report_failure(world, process, process.held, "it fails its digest check", is_storage=False)


def _report_failure(world, process, copy, problem, is_storage):
    world.note_mishap()
    unsaved = Unsaved(commit_index=copy.index, step=copy.commit.step, detail=problem, is_storage=is_storage)
    world.soon(tell, process, ev.SaveFailed(unsaved), channel=("storage", process.name))


@carries_out(fx.PublishDecision)
def _publish_or_discard(world, process, effect):
    if effect.is_confirmed and process.staged:
        process.is_writing = True
        world.later(_WRITE_SECONDS, _write, process, process.staged, channel=("storage", process.name))
    process.staged = None


def _write(world, process, copy):
    if world.storage.stalled_until > world.now:
        return world.later(world.storage.stalled_until - world.now, _write, process, copy)
    process.is_writing = False
    if problem := _publish(world, process, copy):
        _report_failure(world, process, copy, problem, is_storage=problem != _SUPERSEDED)


def _set_aside(world, process, copy):
    if problem := find_problem(world):
        return problem
    checks.on_set_aside(world, copy)
    world.storage.aside += (copy,)
    world.emit(
        "checkpoint_set_aside", {"replica": process.slot, "step": copy.commit.step, "is_sound": copy.is_sound}
    )
    return ""


def _save(world, process, task, rescue=None):
    """Write the last checkpoint or a rescue, and return the event that says how it went."""
    if process.held is None or not process.held.is_intact:
        return ev.Saved(task, "it fails its digest check", is_hopeless=True)
    if rescue and rescue.sets_aside:
        problem = _set_aside(world, process, with_digest(process.held))
    else:
        problem = _publish(world, process, with_digest(process.held), is_rescue=rescue is not None)
    if not problem:
        process.cannot_save_since = None
    else:
        world.note_mishap()
        if process.cannot_save_since is None:
            waited = _STALLED_SAVE_SECONDS if world.storage.stalled_until > world.now else 0.0
            process.cannot_save_since = world.now - waited
    return ev.Saved(task, problem, is_hopeless=problem == _SUPERSEDED)


def _save_seconds(world, effect):
    is_stalled = world.storage.stalled_until > world.now + effect.delay_seconds + _STALLED_SAVE_SECONDS
    return effect.delay_seconds + (_STALLED_SAVE_SECONDS if is_stalled else _WRITE_SECONDS)


@trainer_carries_out(fx.SaveLast)
def _save_last(world, process, effect):
    return then(world, process, _save_seconds(world, effect), _saved_last)


@trainer_carries_out(fx.HelpSave)
def _help_save(world, process, effect):
    """The simulated model is too small to be shared out."""


def _saved_last(world, process):
    finish(world, process, _save(world, process, process.running_effect.task))


@carries_out(fx.Rescue)
def _rescue(world, process, effect):
    world.later(_save_seconds(world, effect), _rescued, process, effect, channel=("storage", process.name))


def _rescued(world, process, rescue):
    world.feed(process, _save(world, process, rescue.task, rescue))


@carries_out(fx.Examine)
def _examine(world, process, effect):
    world.later(0.005, _examined, process, effect, channel=("storage", process.name))


def _examined(world, process, effect):
    is_fit = process.held is not None and process.held.is_intact and process.held.index == effect.commit_index
    world.feed(process, ev.Examined(effect.task, process.held.digest if is_fit else ""))
