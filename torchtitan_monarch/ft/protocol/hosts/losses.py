"""These rules take a host out of use, and later take a retired or slow host back.

A host that is taken out leaves its group at once, so that another can have its position. Its lease goes on
for as long as the roster needs its memory copies: `pool.release_hosts` ends it.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts import ranks
from torchtitan_monarch.ft.protocol.hosts.state import (
    Effects,
    GroupRanks,
    HeldHost,
    HostsState,
    LeavingReason,
)
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster.effects import RecordEvent
from torchtitan_monarch.ft.protocol.roster.membership import SURPLUS
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.store import events

SLOW_HOST_SECONDS = 1800.0

_RECENT_SECONDS = 4.0
_TAKEN_BACK = Failure(cause="preempted", detail="the scheduler is taking its hosts back")


def take_out(
    s: HostsState, lease: str, reason: LeavingReason, out: Effects, failure: Failure = SURPLUS
) -> HostsState:
    """Use a host no more. Ranks that are still there end with `failure`."""
    group = s.group_of(lease)
    if group is not None:
        s = ranks.end(s.with_vacancy(group, lease), group.number, failure, out)
    return s.with_host(lease, leaving=reason)


# Hosts that are gone, or going.


def write_off(s: HostsState, lease: str, reason: LeavingReason, why: str, out: Effects) -> HostsState:
    """Give up a host that is `lost` or `silent`."""
    held = s.hosts[lease]
    if held.leaving not in ("lost", "silent"):
        out.append(RecordEvent(events.HostLostEvent(host=held.host, detail=why)))
    s = ranks.on_host_gone(s, lease, why, out)
    return s if held.leaving == "lost" else take_out(s, lease, reason, out)


def on_unanswered(s: HostsState, lease: str, out: Effects) -> HostsState:
    if lease not in s.hosts:
        return s
    return write_off(s, lease, "silent", f"{s.hosts[lease].host} does not answer", out)


def on_kill(s: HostsState, name: str, failure: Failure, out: Effects) -> HostsState:
    """End a replica, as the roster has ordered. If the cause is a silent host, find out which."""
    group = s.group_running(name)
    if group is None or group.live_ranks is None:
        return s
    if failure.cause != "host_lost":
        return ranks.end(s, group.number, failure, out)
    silence = {lease: s.silence.get(lease, 0.0) for lease in group.held}
    # Hosts that fell silent together were last heard within a pulse or two of each other.
    longest = max(silence.values())
    limit = min(longest, max(longest - _RECENT_SECONDS / 2, _RECENT_SECONDS))
    for lease, seconds in silence.items():
        if seconds >= limit:
            s = write_off(s, lease, "silent", f"{s.hosts[lease].host} does not answer: {failure.detail}", out)
    return s


def watch_hosts(s: HostsState, out: Effects) -> HostsState:
    """Take out the hosts that are silent, drained or about to be taken back, once no replica needs them."""
    patience = HOST_SILENCE_SECONDS
    if all(seconds >= _RECENT_SECONDS for seconds in s.silence.values()):
        patience = max(patience, s.rules.outage_seconds)  # The controller's own link may be at fault.
    for held in s.hosts.values():
        silence = s.silence.get(held.lease, 0.0)
        if held.leaving is None and (silence > patience or held.has_notice or held.host in s.drained):
            s = _watch_host(s, held, silence if silence > patience else None, out)
    return s


def _watch_host(s: HostsState, held: HeldHost, silence: float | None, out: Effects) -> HostsState:
    group = s.group_of(held.lease)
    running = group.ranks if group and group.ranks and group.ranks.phase == "running" else None
    name = running.name if running else ""
    if silence is not None and running is None:  # The roster judges the hosts of ranks that it knows.
        return write_off(s, held.lease, "silent", f"{held.host} has been silent for {silence:.0f} s", out)
    # A replica that trains has had the notice too, and leaves after its next commit.
    if held.has_notice and not (name in s.roster.with_slot and name in s.roster.built):
        return take_out(s, held.lease, "preempted", out, _TAKEN_BACK if running else SURPLUS)
    if held.host in s.drained and name not in s.roster.with_slot:
        return take_out(s, held.lease, "drained", out)
    return s


def bar(s: HostsState, host: str, out: Effects) -> HostsState:
    """Keep a host that an operator has drained out of the job for good."""
    out.append(fx.RetireHost(host, 0))
    slow_until = {each: until for each, until in s.slow_until.items() if each != host}
    return replace(s, drained=s.drained | {host}, slow_until=slow_until)


def on_replica_drained(s: HostsState, name: str, is_slow: bool, out: Effects) -> HostsState:
    """Give up all the hosts of a replica that has left. Slow hosts stay out of the job for a while."""
    ended = _find_ended(s, name)
    for lease in ended.leases if ended else ():
        if lease not in s.hosts or s.hosts[lease].leaving is not None:
            continue
        if is_slow:
            out.append(_retire(s, s.hosts[lease].host, lease, is_slow=True))
        else:
            s = take_out(s, lease, "drained", out)
    return s


# Hosts that are unsound or slow.


def blame(s: HostsState, name: str, out: Effects) -> HostsState:
    """Count a replica's failure against its hosts, and retire a host that fails too often."""
    limit = s.rules.max_host_failures
    for lease, host in _hosts_at_fault(s, name):
        record = s.record_of(host).after_failure(s.now)
        if len(record.failures) >= limit:
            out.append(_retire(s, host, lease, f"{limit} failures within an hour"))
            record = record._replace(failures=())
        s = s.with_record(host, record)
    return s


def clear_last_failure(s: HostsState, name: str) -> HostsState:
    """Take back the last failure that was counted against a replica's hosts, since the data was at fault."""
    for _, host in _hosts_at_fault(s, name):
        record = s.record_of(host)
        s = s.with_record(host, record._replace(failures=record.failures[:-1]))
    return s


def _hosts_at_fault(s: HostsState, name: str) -> list[tuple[str, str]]:
    """Return the lease and the name of the failed rank's host or, if no rank is known, of every host."""
    ended = _find_ended(s, name)
    if ended is None or ended.failure is None:
        return []
    hosts = list(zip(ended.leases, ended.hosts, strict=True))
    rank = ended.failure.rank
    return hosts if rank is None else [hosts[rank // s.rules.procs_per_host]]


def _find_ended(s: HostsState, name: str) -> GroupRanks | None:
    ended = (group.last_ranks for group in s.groups.values())
    return next((each for each in ended if each is not None and each.name == name), None)


def on_probed(s: HostsState, lease: str, fault: str | None, out: Effects) -> HostsState:
    held = s.hosts.get(lease)
    if held is None or held.phase != "probing":
        return s
    if fault is not None and held.leaving is None:
        out.append(_retire(s, held.host, lease, fault))
    return s.with_host(lease, phase="ready")


def _retire(s: HostsState, host: str, lease: str, why: str = "", *, is_slow: bool = False) -> fx.RetireHost:
    """The job would rather do without its spare hosts than use a bad host."""
    return fx.RetireHost(host, s.num_groups_needed * s.rules.hosts_per_replica, lease, why, is_slow)


def on_retire_answered(s: HostsState, order: fx.RetireHost, is_retired: bool, out: Effects) -> HostsState:
    """With no other host, an unsound host is used all the same, and a slow host is kept idle."""
    host = order.host
    if host in s.drained:
        return s
    if not is_retired:
        group = s.group_of(order.lease)
        if not order.is_slow:
            detail = f"{host} is unsound ({order.why}), but there is no other to use."
            out.append(RecordEvent(events.WarningEvent(detail=detail)))
        elif group is not None:
            s = s.with_group(group.number, rests_until=s.now + SLOW_HOST_SECONDS)
        return s
    if order.is_slow:
        s = replace(s, slow_until=s.slow_until | {host: s.now + SLOW_HOST_SECONDS})
    else:
        record = s.record_of(host)
        seconds = record.next_retirement_seconds
        out.append(RecordEvent(events.HostRetiredEvent(host=host, detail=order.why, seconds=seconds)))
        s = s.with_record(host, record.after_retirement(s.now))
    if order.lease not in s.hosts or s.hosts[order.lease].leaving is not None:
        return s
    return take_out(s, order.lease, "slow" if order.is_slow else "retired", out)


def take_hosts_back(s: HostsState, out: Effects) -> HostsState:
    """Let the job have a host again after its time, and a slow host at once if a slot would be empty."""
    usable = [group for group in s.groups_in_use if not group.num_vacant and group.rests_until <= s.now]
    is_short = len(usable) < s.roster.size
    if is_short:
        for group in s.groups.values():
            if group.rests_until > s.now:
                s = s.with_group(group.number, rests_until=0.0)
    rested = [host for host, until in s.slow_until.items() if is_short or until < s.now]
    if rested:
        out += [fx.ReinstateHost(host) for host in rested]
        s = replace(s, slow_until={host: until for host, until in s.slow_until.items() if host not in rested})

    for host, record in s.records.items():
        if record.retired_until is not None and record.retired_until <= s.now:
            s = s.with_record(host, record._replace(retired_until=None))
            if host not in s.drained:
                out += [fx.ReinstateHost(host), RecordEvent(events.HostReinstatedEvent(host=host))]
    return s
