"""A job says what a fault would cost it, and which memory copy it would go on from."""

import math
from collections import defaultdict

from torchtitan_monarch.ft.protocol.memory import StoreReport
from torchtitan_monarch.ft.protocol.roster import memory_copies
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry, RosterState
from torchtitan_monarch.observe.fault_cost import CopyState, Launcher, PartnerState, Safeguards, fault_cost
from torchtitan_monarch.store import events

COPY_EVENT_SECONDS = 5.0
_REVIEW_SECONDS = 0.25

# How long the facts must hold before the job states them, by whether it has spoken before and by whether
# they look final. They do not while it waits for a replica, a spare host or a copy store.
_HOLD_SECONDS = {(False, True): 0.0, (False, False): 10.0, (True, True): 5.0, (True, False): 300.0}


class SafeguardMonitor:
    """The monitor records `fault_cost` at the start and after a lasting change, and some `memory_copy`s.

    It goes by what the hosts report, and not by what the settings promise. Only the event loop's thread
    calls it.
    """

    def __init__(self, launcher: Launcher, emit: events.EventSink, *, has_idle_hosts: bool = False) -> None:
        """With `has_idle_hosts`, the settings ask for a spare host or a standby."""
        self._launcher = launcher
        self._emit = emit
        self._has_idle_hosts = has_idle_hosts
        self._reviewed_at = -math.inf

        self._said: events.FaultCostEvent | None = None
        self._unsaid: events.FaultCostEvent | None = None
        self._unsaid_since = 0.0

        self._copy_epoch = 0
        self._copy_step: int | None = None
        self._copy_recorded_at = 0.0

    def watch(self, s: RosterState) -> None:
        """Call this after every tick of the roster."""
        if self._said is not None and s.now - self._reviewed_at < _REVIEW_SECONDS:
            return
        self._reviewed_at = s.now
        replicas = [entry for entry in s.seated if entry.member and entry.member.slot < s.size]
        if not replicas or s.stop is not None:
            self._unsaid = None
            return
        self._watch_cost(s, replicas)
        self._watch_copies(s)

    def _watch_cost(self, s: RosterState, replicas: list[ReplicaEntry]) -> None:
        safeguards = Safeguards(
            num_replicas=len(replicas),
            are_replicas_apart=not set.intersection(*(set(entry.hosts) for entry in replicas)),
            copies=_find_copies(s, replicas),
            partner=self._find_partner(s, replicas[0]) if len(replicas) == 1 else "no_host",
            save_steps=s.rules.save_steps,
            launcher=self._launcher,
        )
        statement = fault_cost(safeguards)
        if statement != self._unsaid:
            self._unsaid = statement
            self._unsaid_since = s.now
        is_final = len(replicas) == len(s.seated) == s.size and not _may_improve(safeguards)
        hold_seconds = _HOLD_SECONDS[self._said is not None, is_final]
        if statement != self._said and s.now - self._unsaid_since >= hold_seconds:
            self._said = statement
            self._emit(statement)

    def _find_partner(self, s: RosterState, replica: ReplicaEntry) -> PartnerState:
        host_of = memory_copies.hosts_of_stores(s)
        pairs = s.memory.partners.by_sender.items()
        backed = {host_of.get(sender) for sender, partner in pairs if partner in host_of}
        if backed.issuperset(replica.hosts):
            return "found"
        if len({*host_of.values(), *replica.hosts}) > 1:
            return "no_room"
        return "awaited" if self._has_idle_hosts else "no_host"

    def _watch_copies(self, s: RosterState) -> None:
        is_first = self._copy_epoch != s.epoch
        if not is_first and s.now - self._copy_recorded_at < COPY_EVENT_SECONDS:
            return
        if s.memory.newest_part.epoch != s.epoch:
            return
        whole = memory_copies.whole_copies(s, s.memory.stores)
        if (
            whole
            and whole[0].commit_index.epoch == s.epoch
            and (is_first or whole[0].step != self._copy_step)
        ):
            self._copy_epoch = s.epoch
            self._copy_step = whole[0].step
            self._copy_recorded_at = s.now
            self._emit(events.MemoryCopyEvent(step=whole[0].step))


def _find_copies(s: RosterState, replicas: list[ReplicaEntry]) -> CopyState:
    """One replica's copies are enough for all to go on from."""
    if not s.rules.takes_memory_copies:
        return "off"
    reports: defaultdict[str, list[StoreReport]] = defaultdict(list)
    for store in s.memory.stores.values():
        reports[store.report.host].append(store.report)

    def is_ready(host: str) -> bool:
        return any(report.part_bytes and not report.shortage for report in reports[host])

    def is_short(host: str) -> bool:
        return any(report.shortage for report in reports[host])

    if any(all(map(is_ready, entry.hosts)) for entry in replicas):
        return "taken"
    return "no_room" if all(any(map(is_short, entry.hosts)) for entry in replicas) else "unable"


def _may_improve(job: Safeguards) -> bool:
    """A store that has yet to report, or to be given a partner, looks like one that never will."""
    needs_partner = job.copies == "taken" and job.launcher != "local"
    return job.copies == "unable" or (needs_partner and job.partner in ("awaited", "no_room"))
