"""The world calls these at each moment at which one of the six rules could be broken."""

from simulator import data
from simulator.nodes import SEED_WEIGHTS
from simulator.rules import require

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.roster import membership

# The roster learns of a loss at the latest when the pulses have stopped for a while.
RACE_PULSES = 8
# The outage timeout is counted from the first sign of trouble, which the world sees a little later.
OUTAGE_SLACK_SECONDS = 15.0
UNNAMED_WAIT_SECONDS = 30.0
OPERATOR = "operator"
"""Claims an epoch for a rollback of a run that has no job."""


def on_reduced(members):
    weights = {member.offered_weights for member in members} - {None}
    require(len(weights) <= 1, 1, "replicas with different digests averaged their updates")


def on_applied(w, process, parent, new, works):
    commit = new.commit
    if not new.is_sound:
        w.unsound_epochs |= {commit.commit_index.epoch}
    require(
        parent.commit.commit_index.index + 1 == commit.commit_index.index,
        1,
        f"{commit.commit_index} skips its parent",
    )
    if known := w.history.get(commit.commit_index):
        is_same = (known.commit.id, known.true_weights) == (commit.id, new.true_weights)
        require(is_same, 1, f"two commits at {commit.commit_index}")
        return
    w.history[commit.commit_index], w.made_at[commit.commit_index] = new, w.now
    for work in works:
        is_on_parent = (work.parent, work.parent_step) == (parent.true_weights, parent.commit.step)
        require(is_on_parent, 1, f"{commit.commit_index} has work of replica {work.slot} on another parent")
    data.on_committed(w, parent, new, works)
    require(len(commit.members) >= w.rules.min_replicas, 1, "a commit has fewer members than min_replicas")
    if commit.commit_index.epoch < w.storage.epoch and w.storage.claimed_by != OPERATOR:
        # Allowed: one that has yet to hear that it was excused. The run folder keeps it from publishing.
        require(
            _is_written_off(w, process),
            1,
            f"{commit.commit_index} was committed beside epoch {w.storage.epoch}",
        )
        return
    w.newest = new
    if w.host:
        w.host.wait_began_at = w.host.machine.now
    if w.now > w.settings.quiet_at and len(works) == w.size:
        w.full_commits += 1


def _is_written_off(w, process):
    """By a roster's word, or because no roster could reach it for the outage timeout."""
    member = process.machine.member
    return member <= w.written_off.get(member.slot, (-1,)) or _has_outlasted_the_timeout(w, process)


def on_restart_declared(w):
    """From disk."""
    for process in _holders(w):
        require(_may_lose(w, process), 2, f"the job goes back, and {process.name} still has newer work")


def on_epoch_ordered(w, epoch):
    for process in w.processes.values():
        if _has_outlasted_the_timeout(w, process):
            process.given_up_for = epoch


def on_epoch_claimed(w, base):
    """A new epoch is the only way back, and may not leave a live copy of newer work behind."""
    newest, host = w.newest, w.host
    if newest and base.true_weights != newest.true_weights and host and host.name == w.storage.claimed_by:
        if host.newest_at_start == newest.commit.id:
            require(host.has_declared_loss, 1, f"the job went back to step {base.commit.step} in silence")
        for process in _holders(w):
            require(_may_lose(w, process), 2, f"a new epoch left behind {process.name}, which has newer work")
    if host:
        host.has_declared_loss = False


def on_started(w, first, is_first_founder):
    require(first.branch == w.storage.branch, 6, "an epoch goes on from a branch that was rolled back")
    if not first.is_sound:
        w.unsound_epochs |= {first.commit.commit_index.epoch}
    if is_first_founder or first.branch != w.newest.branch:
        w.history[first.commit.commit_index] = w.newest = first
        w.made_at[first.commit.commit_index] = w.now


def on_published(w, process, copy, is_rescue):
    known = w.history.get(copy.commit.commit_index)
    require(known and known.true_weights == copy.true_weights, 1, "a checkpoint is of no commit")
    require(copy.branch == w.storage.branch, 6, "a checkpoint of a branch that was rolled back is published")
    require(copy.is_intact, 1, "a checkpoint has a bit that flipped after its commit")
    if is_rescue and not copy.is_sound and not _was_impaired(w, process):
        witnesses = [other.name for other in w.processes.values() if _could_contradict(w, other, copy)]
        require(not witnesses, 1, f"a corrupt copy was published, and {witnesses} had a sound one")


def _could_contradict(w, process, copy):
    held = process.held
    if held is None or process.is_doomed or _was_impaired(w, process):
        return False
    return (
        held.is_sound and held.commit.commit_index == copy.commit.commit_index == process.machine.copy.index
    )


def _was_impaired(w, process):
    return w.host is None or process.impaired_at > w.now - w.rules.outage_seconds


def on_set_aside(w, copy):
    epoch = copy.commit.commit_index.epoch
    is_unfit = epoch < w.storage.epoch or epoch in w.unsound_epochs
    require(is_unfit, 2, f"{copy.commit.commit_index} was set aside, and the job could have gone on from it")


def on_copy_lost(w, process):
    """By a fault. The roster may be counting on that replica for a few more pulses."""
    w.note_mishap()
    if w.host and process.machine and (process.machine.has_seat or process.held):
        w.lost_copy_at = (w.host.name, w.host.machine.now)


def on_destroyed(w, process, how):
    """By the protocol's own decision."""
    if _holders(w) == [process] and not any(_will_adopt(w, other) for other in w.processes.values()):
        require(
            _may_lose(w, process),
            2,
            f"{process.name} had the only copy of {w.newest.commit.commit_index} {how}",
        )
        w.note_mishap()


def _holders(w):
    """Of the newest commit, unless it is on disk."""
    if w.newest is None or w.newest.true_weights == SEED_WEIGHTS:
        return []
    if any(copy.true_weights == w.newest.true_weights for copy in w.storage.history):
        return []
    if any(copy.weights == w.newest.true_weights for copy in w.storage.aside):
        return []
    live = (process for process in w.processes.values() if process.held and not process.is_doomed)
    return [process for process in live if process.held.weights == w.newest.true_weights]


def _will_adopt(w, process):
    machine = process.machine
    if machine is None or process.is_doomed or not machine.has_seat or machine.prepared is None:
        return False
    return machine.prepared.id == w.newest.commit.id


def _may_lose(w, process):
    """The two exemptions from rule 2. docs/simulator.md gives their reasons."""
    return _has_outlasted_the_timeout(w, process) or (_must_go(w, process) and _is_loss_unknown(w))


def _has_outlasted_the_timeout(w, process):
    """It has been out of reach, or unable to save, for the outage timeout."""
    if process.held and process.held.commit.commit_index.epoch < process.given_up_for:
        return True  # It had been when the roster decided on a new epoch, and has come back since.
    times = [since for since in (process.out_of_reach_since, process.cannot_save_since) if since is not None]
    return any(w.now - since > w.rules.outage_seconds - OUTAGE_SLACK_SECONDS for since in times)


def _must_go(w, process):
    """It cannot be asked to save, its save has failed, or it leaves by plan."""
    if process.cannot_save_since is not None or process.impaired_at > w.now - 2 * w.rules.pulse_seconds:
        return True
    entry = w.host and w.host.machine.entries.get(process.name)
    if entry and membership.is_going(w.host.machine, entry):
        return True
    return (
        process.machine.shutdown.failure is not None and process.machine.shutdown.failure.cause == "preempted"
    )


def _is_loss_unknown(w):
    """The roster counts on another copy, and nothing can have told it yet that this is dead or corrupt."""
    if any(p.held and p.held.is_intact and not p.held.is_sound for p in w.processes.values()):
        return True
    if w.host is None or w.lost_copy_at is None or w.lost_copy_at[0] != w.host.name:
        return False
    return w.host.machine.now - w.lost_copy_at[1] < RACE_PULSES * w.rules.pulse_seconds


def on_job_ended(w, result, num_signals):
    if result.exit_status == EXIT_COMPLETED:
        saved = w.storage.checkpoint
        require(
            saved and saved.commit.step == w.newest.commit.step,
            2,
            "the job completed without its last checkpoint",
        )
        data.on_completed(w, saved)
    elif result.exit_status == EXIT_STOPPED:
        require(w.is_stop_asked, 5, f"the job stopped, and nobody had asked it to: {result.detail}")
        _check_step_of_stop(w)
    else:
        # A fault may come to light only after the quiet has begun, and under a later roster.
        require(w.job_began_at < w.settings.quiet_at, 5, f"the job ended with no fault: {result.detail}")
    holders = _holders(w)
    if holders:
        w.note_mishap()
    if holders and num_signals < 3:
        is_allowed = all(_may_lose(w, process) for process in holders)
        require(is_allowed, 2, f"the job ended with {w.newest.commit.commit_index} unsaved: {result.detail}")


def _check_step_of_stop(w):
    """The job gives the step that a resume takes, but for a rollback that is still to come."""
    roster, folder = w.host.machine, w.storage
    has_forgotten = roster.rollback is not None and roster.newest.commit_index == NO_COMMIT
    if (
        folder.checkpoint
        and folder.checkpoint.commit.commit_index > roster.newest.commit_index
        and not has_forgotten
    ):
        return  # A replica that was cut off has saved more than the roster knows of.
    is_still_to_come = folder.order and not (
        roster.rollback and roster.rollback.request.id == folder.order.id
    )
    allowed = [folder.next_start, folder.checkpoint] if is_still_to_come else [folder.next_start]
    steps = [copy.commit.step if copy else 0 for copy in allowed]
    told = roster.newest.step or roster.saves.saved_step or 0
    require(told in steps, 6, f"the job says that it stopped at step {told}, and resumes from {steps[0]}")


def on_save_answered(w, step, after):
    """The roster has said that this step is saved."""
    require(step > after.step, 6, f"a save after step {after.step} was answered with step {step}")
    stored = [copy.commit for copy in w.storage.history + w.storage.aside]
    is_stored = any(
        each.step == step or (each.step > step and each.commit_index > after.commit_index) for each in stored
    )
    require(is_stored, 6, f"a save was answered as done, and step {step} is not on disk")


def on_save_dropped(w, after):
    """The roster had accepted it, and no checkpoint has come of it."""
    state = w.history[after.commit_index].true_weights
    if state == SEED_WEIGHTS or any(
        copy.true_weights == state for copy in w.storage.history + w.storage.aside
    ):
        return
    has_stood_still = w.now - w.made_at[after.commit_index] > w.rules.outage_seconds - OUTAGE_SLACK_SECONDS
    has_mishap = w.mishap_epoch >= after.commit_index.epoch or after.commit_index.epoch in w.unsound_epochs
    require(has_mishap or has_stood_still, 6, "an accepted save was dropped")


def on_roster_tick(w, host):
    roster = host.machine
    if roster.progress.waiting or not roster.progress.was_ever_ready:
        host.wait_began_at = roster.now
    waited = roster.now - host.wait_began_at
    require(waited < UNNAMED_WAIT_SECONDS, 3, "nothing was committed, nobody excused, and no wait named")
