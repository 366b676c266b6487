"""The last replica is ended with no checkpoint only where its memory copy can take its place.

That is so if it leaves by plan or notice, and other hosts have its last commit. It is also so if one of its
hosts has fallen silent, and little would be lost by going on without it.
"""

from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.roster import memory_copies, partners
from torchtitan_monarch.ft.protocol.roster.actions import kill
from torchtitan_monarch.ft.protocol.roster.state import Effects, ReplicaEntry, RosterState
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS

# If the copy has not arrived by then, the replica writes a checkpoint. A notice must leave time for that.
_PLANNED_SECONDS = 60.0
_NOTICED_SECONDS = 10.0


def take_hand_over(s: RosterState, out: Effects) -> RosterState:
    """Answer a last replica that offers to leave its commit in memory: end it, or have it save."""
    for entry in s.entries.values():
        status = entry.status
        if status is None or not status.offers_hand_over or entry.must_save or not entry.has_seat:
            continue
        avoided = partners.hosts_to_avoid(s, entry)
        is_job_going_on = s.stop is None and s.knows_the_seats
        if is_job_going_on and _is_whole_outside(s, status, avoided):
            detail = f"it left at step {status.step}, which other hosts hold in memory"
            s = kill(s, entry.name, Failure(cause="preempted", detail=detail), out)
        elif not is_job_going_on or not _may_become_whole(s, entry, status, avoided):
            s = s.with_entry(entry.name, must_save=True)
    return s


def _is_whole_outside(s: RosterState, status: Status, avoided: frozenset[str]) -> bool:
    if s.memory.newest_part < status.commit_index:
        return False
    staying = [name for name, store in s.memory.stores.items() if store.report.host not in avoided]
    return any(each.commit_index == status.commit_index for each in memory_copies.whole_copies(s, staying))


def _may_become_whole(s: RosterState, entry: ReplicaEntry, status: Status, avoided: frozenset[str]) -> bool:
    """Say whether it is early, and each of the replica's hosts stays or has a partner that does."""
    is_planned = entry.is_leaving and s.observed.noticed_hosts.isdisjoint(entry.hosts)
    if status.waited_seconds > (_PLANNED_SECONDS if is_planned else _NOTICED_SECONDS):
        return False
    host_of = memory_copies.hosts_of_stores(s)
    safe = {host for host in host_of.values() if host not in avoided}
    pairs = s.memory.partners.by_sender.items()
    backed = {host_of.get(sender) for sender, partner in pairs if host_of.get(partner) in safe}
    return bool(entry.hosts) and all(host in safe or host in backed for host in entry.hosts)


def write_off_silent_replica(s: RosterState, out: Effects) -> RosterState:
    """End a lone replica that has a silent host, if a recent memory copy is whole on the hosts that answer.

    The replica may be training on behind a cut link. So the silence must have lasted, with no newer commit
    or copy to show for it, for at least as long as the work that the memory copy lacks.
    """
    silent_hosts = s.observed.silent_hosts
    if not silent_hosts or not s.memory.stores or not s.epoch:
        return s
    seated = s.seated
    if len(seated) > 1 or any(entry.is_well for entry in seated):
        return s
    for entry in seated or s.entries.values():
        if entry.stall is None or not entry.is_unreachable or entry.member is None or entry.is_dying:
            continue
        if silent_hosts.isdisjoint(entry.hosts):
            continue
        s = memory_copies.survey(s)
        usable = memory_copies.usable_copies(s)
        if not s.memory.survey.is_complete or not usable:
            return s
        lost_seconds = (s.newest.step - usable[0].step) * s.observed.step_seconds
        quiet_seconds = min(entry.stall.seconds, s.now - max(s.memory.copied_at, s.progress.committed_at))
        if quiet_seconds > max(HOST_SILENCE_SECONDS, lost_seconds):
            failure = Failure(cause="host_lost", detail=entry.stall.description, rank=entry.stall.rank)
            return kill(s, entry.name, failure, out)
    return s
