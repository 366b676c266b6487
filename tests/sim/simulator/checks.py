"""The six rules. The world calls an `on_*` function at each moment at which a rule could be broken."""

from collections import Counter
from fractions import Fraction
from itertools import pairwise

from simulator.nodes import SEED_WEIGHTS

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol import sharing, spans
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.spans import Span

RULES = {
    1: "one history",
    2: "the last copy is never destroyed",
    3: "every wait has a bound and a name",
    4: "each sample once",
    5: "progress resumes once faults stop",
    6: "commands mean what they say",
    7: "the job holds the hosts that it needs, and no others",
}

# The roster learns of a loss at the latest when the pulses have stopped for a while.
RACE_PULSES = 8
# The outage timeout is counted from the first sign of trouble, which the world sees a little later.
OUTAGE_SLACK_SECONDS = 15.0
UNNAMED_WAIT_SECONDS = 30.0
OPERATOR = "operator"
"""The name under which a rollback claims an epoch, in a run that has no job."""


class Violation(AssertionError):
    """A run has broken one of the rules."""

    def __init__(self, rule, detail):
        super().__init__(f"rule {rule} ({RULES[rule]}): {detail}")
        self.rule = rule


def require(condition, rule, detail):
    if not condition:
        raise Violation(rule, detail)


# Commits and epochs


def on_reduced(members):
    weights = {member.offered_weights for member in members} - {None}
    require(len(weights) <= 1, 1, "replicas with different digests averaged their updates")


def on_applied(world, process, parent, new, works):
    """Check a commit that a replica has applied. The first replica to apply it adds it to the history."""
    commit = new.commit
    index = new.index
    if not new.is_sound:
        world.unsound_epochs |= {index.epoch}
    require(parent.index.index + 1 == index.index, 1, f"{index} skips its parent")
    if known := world.history.get(index):
        is_same = known.commit.id == commit.id and known.true_weights == new.true_weights
        require(is_same, 1, f"two commits at {index}")
        return
    world.history[index] = new
    world.made_at[index] = world.now
    for work in works:
        is_on_parent = work.parent == parent.true_weights and work.parent_step == parent.commit.step
        require(is_on_parent, 1, f"{index} has work of replica {work.slot} on another parent")
    _check_data_of_commit(world, parent, new, works)
    if world.rules.is_per_step:
        _check_shared_step(world, parent, works)
    require(
        len(commit.members) >= world.rules.min_replicas, 1, "a commit has fewer members than min_replicas"
    )
    if index.epoch < world.storage.epoch and world.storage.claimed_by != OPERATOR:
        # The replica may not have heard yet that it was excused. The run folder keeps it from publishing.
        detail = f"{index} was committed beside epoch {world.storage.epoch}"
        require(_is_written_off(world, process), 1, detail)
        return
    world.newest = new
    if world.host:
        world.host.wait_began_at = world.host.machine.now
    if world.now > world.settings.quiet_at and len(works) == world.size:
        world.full_commits += 1


def _check_data_of_commit(world, parent, new, works):
    """`done` is the world's own record of what the weights have seen. The ledger must agree with it."""
    commit = new.commit
    amount = spans.size(parent.done) + sum(spans.size(work.data) for work in works)
    is_each_once = _are_apart(new.done) and spans.size(new.done) == amount
    require(is_each_once, 4, f"data was trained on twice: {new.done}")
    num_skips = new.num_skipped - parent.num_skipped
    if world.rules.is_per_step:
        num_skips = min(num_skips, 1)
    require(commit.num_skipped == parent.commit.num_skipped + num_skips, 4, "skipped batches were miscounted")
    require(commit.total_tokens + new.num_skipped == amount, 4, "tokens were miscounted")
    everything = spans.joined(sorted(new.done + commit.assignment.undone))
    require(_are_apart(everything), 4, f"data is done or assigned, and assigned again: {commit.assignment}")
    lost = spans.without(_all_data(world), everything)
    require(not lost, 4, f"data is neither done nor to do: {commit.assignment}")


def _check_shared_step(world, parent, works):
    """The gradients must add up to those of the whole step, as one replica would have computed them."""
    senders = tuple(work.slot for work in works)
    for work in works:
        detail = f"replica {work.slot} shared the step among {work.workers}, and the sum is of {senders}"
        require(work.workers == senders, 4, detail)
        require(work.norm == 1, 1, f"the bad gradients of replica {work.slot} were applied")
    if world.rules.data_spec.shares_steps:
        _check_constant_batch(world, parent, works)


def _check_constant_batch(world, parent, works):
    """A step holds each row once of the batches that a single replica would have been dealt."""
    data_spec = world.rules.data_spec
    assignment = parent.commit.assignment
    [planned] = sharing.deal(assignment, [0], parent.commit.step, data_spec).by_slot.values()
    existing = spans.joined(sorted(spans.overlap(planned.spans, _all_data(world))))
    held = spans.joined(sorted(span for work in works for span in work.data))
    require(held == existing, 4, f"step {parent.commit.step + 1} holds {held}, and should hold {existing}")

    rows = Counter()
    for piece in (piece for work in works for piece in work.pieces):
        for batch in range(piece.span.start, piece.span.end):
            rows[piece.span.shard, batch] += Fraction(piece.end_part - piece.first_part, piece.num_parts)
    is_each_whole = set(rows.values()) <= {1} and len(rows) == spans.size(planned.spans)
    require(is_each_whole, 4, f"rows are left out or computed twice: {rows}")

    # These two hold the plan itself to account.
    is_in_order = all(span.start == 0 for span in spans.joined(sorted(parent.done + held)))
    require(is_in_order, 4, f"step {parent.commit.step + 1} has passed data over: {held}")
    wanted = assignment.pacing.shrunk_passes or data_spec.global_passes
    require(spans.size(held) == wanted or world.settings.batches, 4, f"{held} is not {wanted} batches")


def _all_data(world):
    return tuple(
        Span(shard, 0, world.settings.end_of(shard)) for shard in range(world.rules.data_spec.num_shards)
    )


def _are_apart(ordered):
    return all(a.shard != b.shard or a.end <= b.start for a, b in pairwise(ordered))


def _is_written_off(world, process):
    """Return whether a roster has excused the replica, or none could reach it for the outage timeout."""
    member = process.machine.member
    return member <= world.written_off.get(member.slot, (-1,)) or _has_outlasted_the_timeout(world, process)


def on_restart_declared(world):
    """The roster has said that the job starts again from disk."""
    for process in _holders(world):
        require(_may_lose(world, process), 2, f"the job goes back, and {process.name} still has newer work")


def on_epoch_ordered(world, epoch):
    for process in world.processes.values():
        if _has_outlasted_the_timeout(world, process):
            process.given_up_for = epoch


def on_epoch_claimed(world, base):
    """A new epoch is the only way back, and may not leave a live copy of newer work behind."""
    newest = world.newest
    host = world.host
    goes_back = newest is not None and base.true_weights != newest.true_weights
    if goes_back and host and host.name == world.storage.claimed_by:
        if host.newest_at_start == newest.commit.id:
            require(host.has_declared_loss, 1, f"the job went back to step {base.commit.step} in silence")
        for process in _holders(world):
            require(
                _may_lose(world, process), 2, f"a new epoch left behind {process.name}, which has newer work"
            )
    if host:
        host.has_declared_loss = False


def on_epoch_opened(world, first, parent, is_first_founder):
    """A member has loaded `first`, the first commit of an epoch. With no `parent` it came from disk."""
    world.forks.setdefault(first.index.epoch, parent)
    require(first.branch == world.storage.branch, 6, "an epoch goes on from a branch that was rolled back")
    if not first.is_sound:
        world.unsound_epochs |= {first.index.epoch}
    if is_first_founder or first.branch != world.newest.branch:
        world.history[first.index] = world.newest = first
        world.made_at[first.index] = world.now


# Checkpoints and the last copy


def on_published(world, process, copy, is_rescue):
    known = world.history.get(copy.index)
    require(known and known.true_weights == copy.true_weights, 1, "a checkpoint is of no commit")
    require(
        copy.branch == world.storage.branch, 6, "a checkpoint of a branch that was rolled back is published"
    )
    require(copy.is_intact, 1, "a checkpoint has a bit that flipped after its commit")
    if is_rescue and not copy.is_sound and not _was_impaired(world, process):
        witnesses = [
            other.name for other in world.processes.values() if _could_contradict(world, other, copy)
        ]
        require(not witnesses, 1, f"a corrupt copy was published, and {witnesses} had a sound one")


def _could_contradict(world, process, copy):
    held = process.held
    if held is None or process.is_doomed or _was_impaired(world, process):
        return False
    return held.is_sound and held.index == copy.index == process.machine.copy.index


def _was_impaired(world, process):
    return world.host is None or process.impaired_at > world.now - world.rules.outage_seconds


def on_set_aside(world, copy):
    epoch = copy.index.epoch
    is_unfit = epoch < world.storage.epoch or epoch in world.unsound_epochs
    require(is_unfit, 2, f"{copy.index} was set aside, and the job could have gone on from it")


def on_copy_lost(world, process):
    """A fault has taken a copy. The roster may be counting on that replica for a few more pulses."""
    world.note_mishap()
    if world.host and process.machine and (process.machine.has_seat or process.held):
        world.lost_copy_at = (world.host.name, world.host.machine.now)


def on_host_lost(world, host):
    if world.host:
        world.lost_hosts += ((host, world.host.name, world.host.machine.now),)


def on_destroyed(world, process, how, can_replace=None):
    """The protocol itself has decided to end or overwrite this replica's copy.

    `can_replace` says whether a memory copy may take its place.
    """
    is_only_holder = _holders(world) == [process]
    if is_only_holder and can_replace is not None and can_replace(world, process):
        return world.note_mishap()
    if is_only_holder and not any(_will_adopt(world, other) for other in world.processes.values()):
        detail = f"{process.name} had the only copy of {world.newest.index} {how}"
        require(_may_lose(world, process), 2, detail)
        world.note_mishap()


def _holders(world):
    """Return the live processes with a sound copy of the newest commit, unless that is on disk."""
    if world.newest is None or world.newest.true_weights == SEED_WEIGHTS:
        return []
    if any(copy.true_weights == world.newest.true_weights for copy in world.storage.history):
        return []
    if any(copy.weights == world.newest.true_weights for copy in world.storage.aside):
        return []
    live = (process for process in world.processes.values() if process.held and not process.is_doomed)
    return [process for process in live if process.held.weights == world.newest.true_weights]


def _will_adopt(world, process):
    machine = process.machine
    if machine is None or process.is_doomed or not machine.has_seat or machine.prepared is None:
        return False
    return machine.prepared.id == world.newest.commit.id


def _may_lose(world, process):
    """These are two of the exemptions from rule 2. docs/simulator.md gives their reasons."""
    if _has_outlasted_the_timeout(world, process):
        return True
    return _must_go(world, process) and _is_loss_unknown(world)


def _has_outlasted_the_timeout(world, process):
    """Return whether the replica has been out of reach, or unable to save, for the outage timeout."""
    if process.held and process.held.index.epoch < process.given_up_for:
        return True  # It had been when the roster decided on a new epoch, and has come back since.
    times = [since for since in (process.out_of_reach_since, process.cannot_save_since) if since is not None]
    return any(world.now - since > world.rules.outage_seconds - OUTAGE_SLACK_SECONDS for since in times)


def _must_go(world, process):
    """Return whether the replica cannot be asked to save, has failed to save, or leaves by plan."""
    is_impaired = process.impaired_at > world.now - 2 * world.rules.pulse_seconds
    if is_impaired or process.cannot_save_since is not None:
        return True
    entry = world.host and world.host.machine.entries.get(process.name)
    if entry and membership.is_going(world.host.machine, entry):
        return True
    failure = process.machine.shutdown.failure
    return failure is not None and failure.cause == "preempted"


def _is_loss_unknown(world):
    """The roster counts on another copy, and nothing can have told it yet that this is dead or corrupt."""
    copies = [process.held for process in world.processes.values() if process.held]
    if any(copy.is_intact and not copy.is_sound for copy in copies):
        return True
    if world.host is None or world.lost_copy_at is None:
        return False
    roster, lost_at = world.lost_copy_at
    is_recent = world.host.machine.now - lost_at < RACE_PULSES * world.rules.pulse_seconds
    return is_recent and roster == world.host.name


# The end of a job, commands and waits


def on_job_ended(world, result, num_signals):
    if result.exit_status == EXIT_COMPLETED:
        _check_completion(world)
    elif result.exit_status == EXIT_STOPPED:
        require(world.is_stop_asked, 5, f"the job stopped, and nobody had asked it to: {result.detail}")
        _check_step_of_stop(world)
    else:
        # A fault may come to light only after the quiet has begun, and under a later roster.
        require(
            world.job_began_at < world.settings.quiet_at, 5, f"the job ended with no fault: {result.detail}"
        )
    holders = _holders(world)
    if holders:
        world.note_mishap()
    if holders and num_signals < 3:
        is_allowed = all(_may_lose(world, process) for process in holders)
        require(is_allowed, 2, f"the job ended with {world.newest.index} unsaved: {result.detail}")


def _check_completion(world):
    saved = world.storage.checkpoint
    is_saved = saved is not None and saved.commit.step == world.newest.commit.step
    require(is_saved, 2, "the job completed without its last checkpoint")
    if world.settings.tokens and saved.commit.total_tokens >= world.settings.tokens:
        return
    left = spans.without(_all_data(world), saved.done)
    require(saved.commit.step == world.settings.steps or not left, 4, f"the job completed with {left} to do")


def _check_step_of_stop(world):
    """The job gives the step that a resume takes, but for a rollback that is still to come."""
    roster = world.host.machine
    folder = world.storage
    has_forgotten = roster.rollback is not None and roster.newest.commit_index == NO_COMMIT
    if folder.checkpoint and folder.checkpoint.index > roster.newest.commit_index and not has_forgotten:
        return  # A replica that was cut off has saved more than the roster knows of.
    is_accepted = folder.order and roster.rollback and roster.rollback.request.id == folder.order.id
    is_still_to_come = folder.order and not is_accepted
    allowed = [folder.next_start, folder.checkpoint] if is_still_to_come else [folder.next_start]
    steps = [copy.commit.step if copy else 0 for copy in allowed]
    told = roster.newest.step or roster.saves.saved_step or 0
    require(told in steps, 6, f"the job says that it stopped at step {told}, and resumes from {steps[0]}")


def on_save_answered(world, step, after):
    """The roster has said that this step is saved."""
    require(step > after.step, 6, f"a save after step {after.step} was answered with step {step}")
    stored = [copy.commit for copy in world.storage.history + world.storage.aside]
    is_stored = any(
        each.step == step or (each.step > step and each.commit_index > after.commit_index) for each in stored
    )
    require(is_stored, 6, f"a save was answered as done, and step {step} is not on disk")


def on_save_dropped(world, after):
    """The roster had accepted a save, and no checkpoint has come of it."""
    weights = world.history[after.commit_index].true_weights
    stored = world.storage.history + world.storage.aside
    if weights == SEED_WEIGHTS or any(copy.true_weights == weights for copy in stored):
        return
    waited = world.now - world.made_at[after.commit_index]
    has_stood_still = waited > world.rules.outage_seconds - OUTAGE_SLACK_SECONDS
    epoch = after.commit_index.epoch
    has_mishap = world.mishap_epoch >= epoch or epoch in world.unsound_epochs
    require(has_mishap or has_stood_still, 6, "an accepted save was dropped")


def on_roster_tick(world, host):
    roster = host.machine
    if roster.progress.waiting or not roster.progress.was_ever_ready:
        host.wait_began_at = roster.now
    waited = roster.now - host.wait_began_at
    require(waited < UNNAMED_WAIT_SECONDS, 3, "nothing was committed, nobody excused, and no wait named")
