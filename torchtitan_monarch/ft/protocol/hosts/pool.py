"""These rules keep a group of hosts for each replica and standby, and the spare hosts beside them.

Every new host is free at first. A group that lacks hosts takes free hosts once they fill all its vacancies,
and the group that lacks fewest comes first. What the free hosts do not cover is asked of the scheduler, and
then the spares are. So a replica that loses a host takes a spare if there is a spare, and the next host to
come is the new spare.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED
from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts import events as ev
from torchtitan_monarch.ft.protocol.hosts import losses, ranks
from torchtitan_monarch.ft.protocol.hosts.state import BackOff, Effects, HeldHost, HostGroup, HostsState
from torchtitan_monarch.ft.protocol.roster.effects import RecordEvent
from torchtitan_monarch.ft.protocol.roster.membership import SURPLUS
from torchtitan_monarch.store import events

_DRAINED_HOST_SECONDS = 30.0
_RELEASE_SECONDS = 2.0
# Hosts that go together, as a SLURM job's do, are heard of one by one, and should be replaced by one request.
_NOTICE_SECONDS = 2.0
_LOSS_SECONDS = 0.5
_QUEUED_SECONDS = 10.0


class _Gap(NamedTuple):
    """A group lacks this many hosts. Gaps sort in the order in which they are filled."""

    is_put_off: bool
    """The group could not start now if it had the hosts."""

    is_foreseen: bool
    """The group's replica still has all its hosts, but some are drained or have notice."""

    size: int
    group: int


def _find_gaps(s: HostsState) -> list[_Gap]:
    gaps = []
    are_starts_wanted = s.num_to_start > 0
    for group in s.groups_in_use:
        num_going = _count_going(s, group)
        if group.num_vacant:
            is_put_off = s.is_held_back(group) or not are_starts_wanted
            gaps.append(_Gap(is_put_off, False, group.num_vacant + num_going, group.number))
        elif num_going:
            gaps.append(_Gap(not s.roster.is_open, True, num_going, group.number))
    return sorted(gaps)


def _count_going(s: HostsState, group: HostGroup) -> int:
    """Count the hosts that the group will lack when its ranks have ended, unless it has a successor."""
    if group.ranks is None or group.ranks.name in s.roster.going:
        return 0
    hosts = [s.hosts[lease] for lease in group.held]
    notices = [held.noticed_at for held in hosts if held.noticed_at is not None]
    are_notices_in = bool(notices) and s.now - min(notices) >= _NOTICE_SECONDS
    return len([held for held in hosts if held.host in s.drained or (are_notices_in and held.has_notice)])


# The groups.


def fit_to_size(s: HostsState, out: Effects) -> HostsState:
    """Keep a group for each slot and standby, and another for each replica that leaves with all its hosts."""
    in_use = s.groups_in_use
    num_wanted = s.num_groups_needed + len(s.roster.going)
    if len(in_use) > num_wanted:
        for group in _least_useful_first(s, in_use)[: len(in_use) - num_wanted]:
            s = ranks.end(s.with_group(group.number, is_dismissed=True), group.number, SURPLUS, out)
    groups = {number: each for number, each in s.groups.items() if each.ranks or not each.is_dismissed}
    for _ in range(num_wanted - len(in_use)):
        s, number = s.take_number()
        groups[number] = HostGroup(
            number=number, leases=(None,) * s.rules.hosts_per_replica, vacated_at=s.now
        )
    s = replace(s, groups=groups)
    _stop_if_too_few_can_start(s, out)
    return s


def _least_useful_first(s: HostsState, groups: list[HostGroup]) -> list[HostGroup]:
    """Return the groups that hold no slot, beginning with the furthest from being able to train."""

    def progress(group: HostGroup) -> tuple[bool, bool, int]:
        live = group.live_ranks
        return live is not None and live.name in s.roster.built, live is not None, len(group.held)

    idle = [group for group in groups if group.ranks is None or group.ranks.name not in s.roster.with_slot]
    return sorted(idle, key=progress)


def _stop_if_too_few_can_start(s: HostsState, out: Effects) -> None:
    in_use = s.groups_in_use
    spent = [group.back_off for group in in_use if group.back_off.num_failures > s.rules.max_restarts]
    given_up = [back_off for back_off in spent if s.now < back_off.not_before]
    num_usable = len(in_use) - len(given_up)
    if s.roster.is_open and num_usable < s.rules.min_replicas:
        detail = f"{num_usable} replicas can still start, fewer than min_replica_size. Last error: "
        out.append(fx.StopJob(EXIT_FAILED, detail + given_up[-1].last_error))


def give_up_partial_groups(s: HostsState, out: Effects) -> HostsState:
    """Ask for a whole group afresh after the outage timeout, since a quota may allow only one request."""
    for group in s.groups_in_use:
        if not group.num_vacant or not group.held or s.now - group.vacated_at < s.rules.outage_seconds:
            continue
        if s.roster.needed_hosts.isdisjoint(s.hosts[lease].host for lease in group.held):
            unmatched = Counter(s.requests.values())
            _match_requests(unmatched, group.num_vacant)
            s = _cancel_requests(s, Counter(s.requests.values()) - unmatched, out)
            for lease in group.held:
                s = losses.take_out(s, lease, "surplus", out)
    return s


# Giving free hosts to the groups.


def fill_vacancies(s: HostsState, out: Effects) -> HostsState:
    """Give free hosts to each group that they make whole. A group that still has ranks reserves them."""
    s = _join_partial_groups(s)
    free = s.free_hosts
    unfinished = {held.request for held in free if held.phase == "starting"}
    ready = [held for held in free if held.phase == "ready" and held.request not in unfinished]
    replaceable = set()
    for gap in _find_gaps(s):
        if gap.is_put_off or gap.size > len(ready):
            continue
        group = s.groups[gap.group]
        chosen = _choose(s, ready, gap.size)
        ready = [held for held in ready if held not in chosen]
        if group.ranks is None:
            s = _place(s, group, chosen, out)
        elif gap.is_foreseen:
            replaceable.add(group.ranks.name)
    return _announce_spares(replace(s, replaceable=frozenset(replaceable)), ready, out)


def _join_partial_groups(s: HostsState) -> HostsState:
    """Free the hosts of a group that is not whole, if they make another whole. Else both might wait for ever.

    A replica that still trains takes such hosts only while every slot has a whole group.
    """
    gaps = _find_gaps(s)
    partial = [s.groups[gap.group] for gap in gaps if s.groups[gap.group].ranks is None]
    partial = [group for group in partial if group.held]
    if not partial:
        return s
    num_free = len(s.free_hosts)
    is_short = len([group for group in s.groups_in_use if not group.num_vacant]) < s.roster.size
    for gap in gaps:
        if gap.is_put_off:
            break
        group = s.groups[gap.group]
        others = [other for other in partial if other is not group]
        offered = [lease for other in reversed(others) for lease in other.held]
        if gap.size <= num_free:
            num_free -= gap.size
            partial = others
        elif gap.size <= num_free + len(offered) and not (gap.is_foreseen and is_short):
            return _free(s, offered, gap.size - num_free, group)
    return s


def _free(s: HostsState, leases: list[str], count: int, taker: HostGroup) -> HostsState:
    """Take some of these hosts out of their groups, and first those that keep their position in `taker`."""
    vacant = {position for position, lease in enumerate(taker.leases) if lease is None}
    for lease in sorted(leases, key=lambda lease: s.hosts[lease].position not in vacant)[:count]:
        group = s.group_of(lease)
        assert group is not None
        s = s.with_vacancy(group, lease)
    return s


def _choose(s: HostsState, ready: list[HeldHost], count: int) -> list[HeldHost]:
    """Prefer hosts that hold needed memory copies, then a request of just that size, and then the oldest."""
    sizes = Counter(held.request for held in ready)
    needed = s.roster.needed_hosts
    best = sorted(ready, key=lambda held: (held.host not in needed, sizes[held.request] != count))[:count]
    return [held for held in ready if held in best]


def _place(s: HostsState, group: HostGroup, chosen: list[HeldHost], out: Effects) -> HostsState:
    """Fill a group's vacancies. A host gets its last position if that is vacant, for its copies' sake."""
    placed: dict[int, HeldHost] = {}
    rest = []
    for held in chosen:
        if held.position is not None and group.leases[held.position] is None and held.position not in placed:
            placed[held.position] = held
        else:
            rest.append(held)
    vacant = [n for n, lease in enumerate(group.leases) if lease is None and n not in placed]
    placed.update(zip(vacant, rest, strict=True))

    leases = list(group.leases)
    for position, held in sorted(placed.items()):
        leases[position] = held.lease
        s = s.with_host(held.lease, position=position)
        former = group.former_hosts.get(position)
        if former is not None and former != held.host:
            was_spare = held.lease in (s.spares or ())
            replaced = events.HostReplacedEvent(host=former, replacement=held.host, was_spare=was_spare)
            out.append(RecordEvent(replaced))
    return s.with_group(group.number, leases=tuple(leases), former_hosts={})


def _announce_spares(s: HostsState, ready: list[HeldHost], out: Effects) -> HostsState:
    """A spare that a group has reserved is a spare until the group takes it."""
    num_wanted = s.rules.num_spare_hosts
    if not num_wanted:
        return s
    still_free = [held for held in s.free_hosts if held in ready or held.lease in (s.spares or ())]
    spares = still_free[:num_wanted]
    leases = tuple(held.lease for held in spares)
    if leases != s.spares:
        hosts = [held.host for held in spares]
        out.append(RecordEvent(events.SpareHostsEvent(hosts=hosts, num_wanted=num_wanted)))
    return replace(s, spares=leases)


# Giving hosts back.


def release_hosts(s: HostsState, out: Effects) -> HostsState:
    """Release the hosts that are leaving and the free hosts that are too many, unless a copy is needed."""
    needed = s.roster.needed_hosts
    free = s.free_hosts
    num_wanted = sum(gap.size for gap in _find_gaps(s)) + s.rules.num_spare_hosts
    # The newest go first, and before them those that have had ranks, so that a spare stays a partner.
    unneeded = [held for held in reversed(free) if held.host not in needed]
    unneeded.sort(key=lambda held: held.position is None)
    for held in unneeded[: max(0, len(free) - num_wanted)]:
        s = s.with_host(held.lease, leaving="surplus")

    num_to_request = num_wanted - len(free) - sum(s.requests.values()) - _count_awaited_releases(s)
    for held in s.hosts.values():
        may_go = held.leaving is not None and held.phase != "killing" and held.host not in needed
        if may_go or held.leaving == "lost":
            # The release of a silent host takes long, so no request waits for it.
            is_awaited = num_to_request > 0 and held.leaving != "silent"
            s = _release(s, held, out, is_awaited=is_awaited)
            if is_awaited:
                num_to_request -= 1
    return s


def _release(s: HostsState, held: HeldHost, out: Effects, *, is_awaited: bool) -> HostsState:
    out.append(fx.ReleaseHost(held.lease, is_surplus=not is_awaited))
    if held.leaving == "drained":
        out.append(RecordEvent(events.HostReleasedEvent(host=held.host)))
    hosts = {lease: each for lease, each in s.hosts.items() if lease != held.lease}
    releasing = s.releasing | {held.lease: s.now + _RELEASE_SECONDS} if is_awaited else s.releasing
    return replace(s, hosts=hosts, releasing=releasing)


def _count_awaited_releases(s: HostsState) -> int:
    return len([until for until in s.releasing.values() if until > s.now])


# Asking for hosts.


def request_hosts(s: HostsState, out: Effects) -> HostsState:
    """Ask for what each group lacks, as one request, and then for each spare. Cancel any other request.

    A request is granted whole or not at all. So a request for more than any group lacks is cancelled too:
    the scheduler may have enough hosts for a group, and too few for that request.
    """
    num_free = len(s.free_hosts)
    unmatched = Counter(s.requests.values())
    may_ask_ahead = s.roster.is_open and s.now >= s.spare_back_off.not_before
    must_spares_wait = False
    sizes = []
    for gap in _find_gaps(s):
        num_lacking = max(0, gap.size - num_free)
        num_free = max(0, num_free - gap.size)
        num_unasked = _match_requests(unmatched, num_lacking)
        if num_lacking and not gap.is_put_off:
            group = s.groups[gap.group]
            must_spares_wait |= not _may_queue_beside(s, group, num_lacking)
            may_lose_more = bool(group.num_vacant and group.held) and s.now - group.vacated_at < _LOSS_SECONDS
            if num_unasked and not may_lose_more and (may_ask_ahead or not gap.is_foreseen):
                sizes.append(num_unasked)

    num_spares_lacking = max(0, s.rules.num_spare_hosts - num_free)
    num_spares_asked = min(unmatched[1], num_spares_lacking)
    unmatched[1] -= num_spares_asked
    if may_ask_ahead and not must_spares_wait:
        sizes += [1] * (num_spares_lacking - num_spares_asked)
    return _open_requests(_cancel_requests(s, unmatched, out), sizes, out)


def _may_queue_beside(s: HostsState, group: HostGroup, num_lacking: int) -> bool:
    """Say whether spares may join the queue while this group waits there.

    A replica on one host has no partner until its spare comes, so that should not take a second wait.
    Whichever host comes first goes to the group. But that host would split a request for several.
    """
    return num_lacking == 1 and s.now - group.vacated_at > _QUEUED_SECONDS


def _match_requests(unmatched: Counter[int], num_lacking: int) -> int:
    """Take the open requests that fit a gap out of `unmatched`, and return the hosts that they leave."""
    for size in sorted(unmatched, reverse=True):
        count = min(unmatched[size], num_lacking // size)
        unmatched[size] -= count
        num_lacking -= count * size
    return num_lacking


def _cancel_requests(s: HostsState, unmatched: Counter[int], out: Effects) -> HostsState:
    """The oldest requests stay, since they are furthest on in the scheduler's queue."""
    for request, size in reversed(s.requests.items()):
        if unmatched[size] > 0:
            unmatched[size] -= 1
            out.append(fx.CancelRequest(request))
            s = _without_request(s, request)
    return s


def _open_requests(s: HostsState, sizes: list[int], out: Effects) -> HostsState:
    """A request waits a moment for a release, so that the scheduler can use that pod or share again."""
    num_releasing = _count_awaited_releases(s)
    for size in sizes:
        if num_releasing > 0:
            num_releasing -= size
            continue
        s, number = s.take_number()
        request = f"hosts{number}"
        out.append(fx.AcquireHosts(request, size))
        s = replace(s, requests=s.requests | {request: size})
    return s


def _without_request(s: HostsState, request: str) -> HostsState:
    return replace(s, requests={name: size for name, size in s.requests.items() if name != request})


def on_acquired(s: HostsState, request: str, hosts: dict[str, str], out: Effects) -> HostsState:
    s = _without_request(s, request)
    for lease, host in hosts.items():
        s = replace(s, hosts=s.hosts | {lease: HeldHost(lease=lease, host=host, request=request)})
        if host in s.drained:  # Kubernetes may have had no other.
            s = s.with_host(lease, leaving="surplus")
        else:
            out.append(fx.StartAgent(lease))
    if s.drained.isdisjoint(hosts.values()):
        return s
    group = _find_asker(s)
    not_before = s.now + _DRAINED_HOST_SECONDS
    if group is None:
        return replace(s, spare_back_off=s.spare_back_off._replace(not_before=not_before))
    return s.with_group(group.number, back_off=group.back_off._replace(not_before=not_before))


def on_agent_started(s: HostsState, lease: str, error: str | None, out: Effects) -> HostsState:
    """A host that was once retired is probed before it gets ranks."""
    held = s.hosts.get(lease)
    if held is None or held.leaving is not None:
        return s
    if error is not None:
        return _back_off(s.with_host(lease, leaving="failed"), f"{held.host}: {error}", out)
    s = replace(s, spare_back_off=BackOff())
    return s.with_host(lease, phase="unchecked" if s.record_of(held.host).num_retirements else "ready")


def on_lost(s: HostsState, lease: str, why: str, out: Effects) -> HostsState:
    """A host that is lost before its agent has started counts as a request that has failed."""
    held = s.hosts.get(lease)
    if held is None:
        return s
    s = losses.write_off(s, lease, "lost", why, out)
    return _back_off(s, why, out) if held.phase == "starting" and held.leaving is None else s


def on_acquire_failed(s: HostsState, event: ev.AcquireFailed, out: Effects) -> HostsState:
    if event.request not in s.requests:
        return s
    s = _without_request(s, event.request)
    if event.is_hopeless and not s.roster.has_seats and _find_asker(s) is not None:
        out.append(fx.StopJob(EXIT_BAD_INPUT, event.error))
        return s
    return _back_off(s, event.error, out)


def _back_off(s: HostsState, error: str, out: Effects) -> HostsState:
    """Count a failed request against a group that is waiting for hosts, or else against the spares."""
    group = _find_asker(s)
    what = "a spare host" if group is None else "hosts for a replica"
    out.append(RecordEvent(events.WarningEvent(detail=f"Could not get {what}: {error}")))
    error = f"could not get hosts: {error}"
    if group is None:
        return replace(s, spare_back_off=s.spare_back_off.after_failure(error, s.rules, s.now))
    return s.with_group(group.number, back_off=group.back_off.after_failure(error, s.rules, s.now))


def _find_asker(s: HostsState) -> HostGroup | None:
    """Return the last in line of the groups that are waiting, unless enough hosts are free or coming."""
    gaps = [gap for gap in _find_gaps(s) if not gap.is_put_off and not gap.is_foreseen]
    num_expected = len(s.free_hosts) + sum(s.requests.values())
    return s.groups[gaps[-1].group] if sum(gap.size for gap in gaps) > num_expected else None
