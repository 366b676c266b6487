"""Rules 1, 2 and 6 for memory copies. The world judges by what the stores really hold, and not by reports."""

from collections import defaultdict

from simulator.checks import OUTAGE_SLACK_SECONDS, require

from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS

# The roster may pass over a store that was out of its reach this lately.
_IMPAIRED_SECONDS = HOST_SILENCE_SECONDS + 5.0
# A partner's report of a part may be on its way for this long.
_REPORT_SECONDS = 4.0
_TRAINING_SECONDS = HOST_SILENCE_SECONDS - 1.0


# What the stores hold


def _whole_copies(world, parts):
    """Return the commits of the present history that these parts add up to, as copies."""
    groups = defaultdict(dict)
    for part in parts:
        owner = None if world.rules.is_per_step else part.identity.name.slot
        groups[part.index, part.copy.weights, owner][part.identity.rank] = part.copy
    whole = (by_rank[0] for by_rank in groups.values() if len(by_rank) == world.settings.num_ranks)
    return [copy for copy in whole if _is_of_present_history(world, copy)]


def _is_of_present_history(world, copy):
    index = world.newest and world.newest.index
    while index is not None and index.epoch > copy.index.epoch:
        index = world.forks.get(index.epoch)
    is_ancestor = index is not None and index.epoch == copy.index.epoch and index >= copy.index
    return is_ancestor and copy.branch == world.storage.branch


def _dependable_parts(world, without=None):
    """Yield the sound parts that the roster has had every chance to hear of."""
    for host in world.leased.values():
        if host.is_dead or host is without or host.impaired_at > world.now - _IMPAIRED_SECONDS:
            continue
        reported = (part for part in host.for_partner if part.sealed_at < world.now - _REPORT_SECONDS)
        yield from (part for part in (*host.own, *reported) if not part.is_rotten)


def _newest_dependable(world, without=None):
    """Return the newest whole copy that the job has no excuse to pass over, or None."""
    copies = [
        copy for copy in _whole_copies(world, _dependable_parts(world, without)) if _is_fit(world, copy)
    ]
    return max(copies, key=lambda copy: copy.index, default=None)


def _is_fit(world, copy):
    epoch = copy.index.epoch
    if copy.index in world.given_up_copies or any(each >= epoch for each in world.unsound_epochs):
        return False
    # A new roster cannot know what an earlier one has opened an epoch from.
    return all(by == world.host.name for later, by in world.storage.claims if later > epoch)


def _saved_step(world):
    saved = world.storage.checkpoint
    return saved.commit.step if saved else 0


# Going back


def _require_nothing_newer(world, step, how):
    """The job keeps only the state of `step`, so no newer copy may be left that it could have saved."""
    copy = _newest_dependable(world)
    if copy is None or copy.commit.step <= max(step, _saved_step(world)):
        return
    has_spill_failed = any(index >= copy.index for index in world.failed_spills)
    since = world.cannot_save_since
    is_storage_lost = (
        since is not None and world.now - since > world.rules.outage_seconds - OUTAGE_SLACK_SECONDS
    )
    is_allowed = has_spill_failed and (is_storage_lost or copy.index in world.failed_loads)
    require(is_allowed, 2, f"{how}, and the stores have step {copy.commit.step} whole")


def _give_up_copies_after(world, step):
    parts = (part for host in world.leased.values() for part in host.own + host.for_partner)
    world.given_up_copies |= {part.index for part in parts if part.identity.name.step > step}


def on_epoch_ordered(world, start):
    if not world.settings.copies:
        return
    parent = start.memory.commit_index if start.memory else start.copy
    if parent is not None:
        step = world.history[parent].commit.step
        is_carried_on = start.copy is not None and any(
            process.machine and process.machine.has_seat for process in world.processes.values()
        )
        if not is_carried_on:
            _require_nothing_newer(world, step, f"the job goes back to step {step}")
        _give_up_copies_after(world, step)
    else:
        _require_nothing_newer(world, 0, "the job goes back to disk")
        copy = _newest_dependable(world)
        saved = world.storage.checkpoint
        is_as_new = copy is not None and saved is not None and copy.index == saved.index
        is_needless = is_as_new and copy.index not in world.failed_loads and world.storage.order is None
        require(not is_needless, 2, "the job reads a checkpoint that the stores have whole")
        _give_up_copies_after(world, -1)
    if start.memory is not None:
        _check_soundness(world, start.memory.commit_index)


def _check_soundness(world, index):
    """A copy with a flip inside its digest may be restored only if nothing has spoken against it."""
    roster = world.host.machine
    chosen = {
        place.part for source in roster.epochs.sources.values() for own in source.places for place in own
    }
    parts = [part for part in _dependable_parts(world) if part.index == index]
    for part in parts:
        if part.copy.is_sound or part.identity not in chosen:
            continue
        same_rank = [other for other in parts if other.identity.rank == part.identity.rank]
        sound = {other.identity.name.slot for other in same_rank if other.copy.is_sound}
        is_contradicted = len(sound) >= len(world.history[index].commit.members) / 2
        is_outvoted = any(slot == part.identity.name.slot and at >= index for slot, at in world.host.outvoted)
        is_disputed = roster.dispute is not None and roster.dispute.commit_index.epoch >= index.epoch
        require(not (is_contradicted or is_outvoted or is_disputed), 1, "a corrupt memory copy is restored")


def on_restored(world, parts):
    """A founder has read these parts, one for each rank."""
    copy = parts[0].copy
    require(len({part.index for part in parts}) == 1, 1, "a restore mixed two commits")
    is_one_replica = len({part.identity.name.slot for part in parts}) == 1
    require(world.rules.is_per_step or is_one_replica, 1, "a restore mixed two replicas' own work")
    is_branch_kept = _is_of_present_history(world, copy)
    require(is_branch_kept, 6, f"the memory copy of {copy.index} is restored, from a branch that was left")


def on_rolled_back(world):
    _require_nothing_newer(world, 0, "the job is rolled back")
    _give_up_copies_after(world, -1)


def on_job_ended(world, num_signals):
    if num_signals < 3:
        _require_nothing_newer(world, 0, "the job has ended")


# Giving memory up


def on_voided(world, parts):
    """A job that is training on must keep the copies of its own epoch."""
    roster = world.host.machine
    epoch = roster.epoch
    if not roster.seated or epoch != world.storage.epoch or world.unsound_epochs:
        return
    require(all(part.index.epoch != epoch for part in parts), 2, "a copy of the present epoch is void")


def on_host_released(world, host):
    if not (host.own or host.for_partner):
        return
    before = _newest_dependable(world)
    if before is None or before.commit.step <= _saved_step(world):
        return
    if world.host.machine.seated_and_well:
        return  # If that replica has just died, the roster cannot know it yet.
    after = _newest_dependable(world, without=host)
    live = [process.held for process in world.processes.values() if process.held and not process.is_doomed]
    left = [copy.commit.step for copy in (after, *live) if copy]
    # The roster may count on a part that has rotted, or that it has heard of and the world does not rely on.
    others = (
        part for each in _lately_alive(world) if each is not host for part in each.own + each.for_partner
    )
    left += [copy.commit.step for copy in _whole_copies(world, others)]
    is_kept = max(left, default=0) >= before.commit.step or before.index in world.failed_spills
    require(is_kept, 2, f"{host.name} was given back with the only copy of {before.index}")


def _lately_alive(world):
    """Return the hosts that are alive, and those whose loss the roster may not know of yet."""
    roster = world.host
    longest_ago = roster.machine.now - _IMPAIRED_SECONDS
    lost = [host for host, name, at in world.lost_hosts if name == roster.name and at > longest_ago]
    return [host for host in world.leased.values() if not host.is_dead] + lost


# Ending the last replica


def can_replace(world, process):
    """Return whether a memory copy may take the place of the only replica that holds the newest commit."""
    if not world.settings.copies or world.host is None:
        return False
    return _is_handed_over(world, process) or _is_written_off(world, process)


def _is_handed_over(world, process):
    """The replica leaves by plan or notice, and hosts that stay have its commit."""
    if not process.machine.copy.commit.stops:
        return False
    observed = world.host.machine.observed
    going = observed.noticed_hosts | observed.leaving_hosts
    if going.isdisjoint(process.hosts) and world.host.machine.drained_hosts.isdisjoint(process.hosts):
        going |= set(process.hosts)
    parts = (
        part
        for host in _lately_alive(world)
        if host.name not in going
        for part in host.own + host.for_partner
    )
    return any(copy.index == world.newest.index for copy in _whole_copies(world, parts))


def _is_written_off(world, process):
    """This is the exemption from rule 2 for a silent host. docs/simulator.md gives its reason."""
    heard = [world.leased[name].heard_at for name in process.hosts if name in world.leased]
    silence = world.now - min(heard, default=world.now)
    if silence < HOST_SILENCE_SECONDS - world.rules.pulse_seconds:
        return False
    others = [host for host in _lately_alive(world) if host.heard_at > world.now - HOST_SILENCE_SECONDS - 1]
    parts = [part for host in others for part in host.own + host.for_partner]
    steps = [copy.commit.step for copy in _whole_copies(world, parts)]
    if not steps:
        return False
    # Such a part shows the roster that the replica has been training since it fell silent.
    reports = [store.report for store in world.host.machine.memory.stores.values()]
    reported = (part.name.commit_index for report in reports for part in report.own + report.for_partner)
    is_training_on = any(world.made_at[index] > world.now - _TRAINING_SECONDS for index in reported)
    lost_seconds = (world.host.machine.newest.step - max(steps)) * world.settings.step_seconds
    if is_training_on or lost_seconds > silence + 2 * world.rules.pulse_seconds:
        return False
    process.given_up_for = world.storage.epoch + 1
    return True
