"""These rules keep ranks running on each group that has all its hosts.

The cycle is: spawn, start, and after a failure kill, probe the GPUs, and spawn again. The probes and the next
spawn run side by side, and the new ranks start when both are done. The roster gives out the slots, so a
standby may take the slot meanwhile, and the new ranks are then the standby.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts.state import BackOff, Effects, GroupRanks, HostGroup, HostsState
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster.membership import SURPLUS

# A killed rank's peers can raise before its agent reports, so an exception waits this long for that report.
_CAUSE_SECONDS = 0.5


# Starting.


def probe_hosts(s: HostsState, out: Effects) -> HostsState:
    for held in s.hosts.values():
        if held.phase == "unchecked" and held.leaving is None:
            out.append(fx.ProbeHost(held.lease))
            s = s.with_host(held.lease, phase="probing")
    return s


def spawn_and_start(s: HostsState, out: Effects) -> HostsState:
    """Spawn ranks where they are wanted, and start those whose hosts have all passed their probes."""
    num_to_start = s.num_to_start
    for group in s.groups_in_use:
        ranks = group.live_ranks
        if group.ranks is None and num_to_start > 0 and _may_spawn(s, group):
            s = _spawn(s, group, out)
            num_to_start -= 1
        elif ranks and ranks.phase == "spawned" and all(s.hosts[n].phase == "ready" for n in ranks.leases):
            out.append(fx.StartRanks(ranks.name))
            s = s.with_group(group.number, ranks=replace(ranks, phase="running", began_at=s.now))
    return s


def _may_spawn(s: HostsState, group: HostGroup) -> bool:
    if group.num_vacant or s.is_held_back(group):
        return False
    return all(s.hosts[lease].phase != "killing" for lease in group.held)


def _spawn(s: HostsState, group: HostGroup, out: Effects) -> HostsState:
    s, number = s.take_number()
    leases = tuple(group.held)
    hosts = tuple(s.hosts[lease].host for lease in leases)
    ranks = GroupRanks(name=f"worker{number}", leases=leases, hosts=hosts, began_at=s.now)
    out.append(fx.SpawnRanks(ranks.name, leases))
    return s.with_group(group.number, ranks=ranks)


def on_spawned(s: HostsState, name: str, failure: Failure | None, out: Effects) -> HostsState:
    group = s.group_running(name)
    if group is None or group.live_ranks is None:
        return s
    if failure is not None:
        return end(s, group.number, failure, out)
    return s.with_group(group.number, ranks=replace(group.live_ranks, phase="spawned"))


def watch_startups(s: HostsState, out: Effects) -> HostsState:
    """End ranks that are not built in time. A wait for the hosts' probes does not count."""
    seconds = s.rules.startup_seconds
    for group in s.groups.values():
        ranks = group.live_ranks
        if ranks is None or ranks.phase == "spawned":
            continue
        if ranks.name in s.roster.built:
            if group.back_off.num_failures:
                s = s.with_group(group.number, back_off=BackOff())
        elif s.now - ranks.began_at > seconds:
            detail = f"not ready after {seconds:g} s (monarch.startup_timeout_seconds)"
            s = end(s, group.number, Failure(cause="startup", detail=detail), out)
    return s


# Ending.


def end(s: HostsState, number: int, failure: Failure, out: Effects) -> HostsState:
    """End a group's ranks, if it has any. The roster hears of the death now, and of its cause at the exit."""
    ranks = s.groups[number].live_ranks
    if ranks is None:
        return s
    out.append(fx.NoteDeath(ranks.name, failure))
    if ranks.phase != "running":  # They hold no GPU, and end as they are forgotten.
        return s.with_group(number, ranks=replace(ranks, failure=failure))
    for lease in ranks.leases:
        s = s.with_host(lease, phase="killing")
    has_peers = len(ranks.leases) * s.rules.procs_per_host > 1
    kill_at = s.now + _CAUSE_SECONDS if failure.cause == "exception" and has_peers else s.now
    return s.with_group(number, ranks=replace(ranks, failure=failure, kill_at=kill_at))


def on_rank_exited(s: HostsState, name: str, failure: Failure, out: Effects) -> HostsState:
    group = s.group_running(name)
    if group is None or group.ranks is None:
        return s
    ranks = group.ranks
    if ranks.failure is not None and ranks.failure.cause == "exception" and ranks.kill_at is not None:
        return s.with_group(group.number, ranks=replace(ranks, failure=failure, kill_at=s.now))
    return end(s, group.number, failure, out)


def on_host_gone(s: HostsState, lease: str, why: str, out: Effects) -> HostsState:
    """End the ranks that are on a host which no longer answers. Nothing waits for that host any more."""
    for group in s.groups.values():
        ranks = group.ranks
        if ranks is None or lease not in ranks.leases:
            continue
        if ranks.failure is None:
            s = end(s, group.number, Failure(cause="host_lost", detail=why), out)
        elif ranks.failure.cause not in ("host_lost", "preempted", "surplus"):
            failure = replace(ranks.failure, cause="host_lost", detail=f"{why}\n{ranks.failure.detail}")
            kill_at = None if ranks.kill_at is None else s.now
            s = s.with_group(group.number, ranks=replace(ranks, failure=failure, kill_at=kill_at))
    return s.with_host(lease, phase="unchecked")


def kill_and_forget(s: HostsState, out: Effects) -> HostsState:
    """Order the kills that are due, and tell the roster of each replica whose hosts have all answered.

    After the loss of a host the cause is certain, so the roster hears at once.
    """
    for group in s.groups.values():
        ranks = group.ranks
        if ranks is None or ranks.failure is None or (ranks.kill_at is not None and s.now < ranks.kill_at):
            continue
        failure = ranks.failure
        killing = [lease for lease in ranks.leases if lease in s.hosts and s.hosts[lease].phase == "killing"]
        if ranks.kill_at is not None:
            out += [fx.KillRanks(ranks.name, each, failure.cause in ("hang", "startup")) for each in killing]
            s = s.with_group(group.number, ranks=replace(ranks, kill_at=None))
        if not killing or failure.cause == "host_lost":
            s = _forget(s, group, ranks, failure, out)
    return s


def _forget(s: HostsState, group: HostGroup, ranks: GroupRanks, failure: Failure, out: Effects) -> HostsState:
    out.append(fx.ForgetRanks(ranks.name, failure))
    back_off = group.back_off
    # The roster counts the failures of a replica that had a slot.
    has_started = ranks.name in s.roster.with_slot or ranks.name in s.roster.built
    if not has_started and failure != SURPLUS:
        back_off = back_off.after_failure(failure.headline, s.rules, s.now)
    return s.with_group(group.number, ranks=None, last_ranks=ranks, back_off=back_off)
