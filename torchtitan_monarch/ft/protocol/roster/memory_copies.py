"""The roster hears what each host's copy store holds, and knows which of those copies the job may go on from.

A report costs the roster only that store's parts, and a tick goes through the stores only if it has news for
them. The parts are put together into whole copies only when those are needed. The last reports will not do
then, since a store may have overwritten a part, or been lost, since it sent one. So `survey` asks again.
"""

from collections.abc import Collection

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.memory import CopyName, CopyPlace, MemorySource, StoreOrders, StoreReport
from torchtitan_monarch.ft.protocol.messages import Refusal
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.actions import require_new_reports
from torchtitan_monarch.ft.protocol.roster.memory_sources import find_whole_copies
from torchtitan_monarch.ft.protocol.roster.memory_state import WHOLE_EPOCH, KeptHosts, Need, StoreEntry
from torchtitan_monarch.ft.protocol.roster.state import Effects, RosterState
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS

# A store that is well reports, or finds a new roster, within this time.
_REPORT_SECONDS = 5.0
# Under torchrun only a rank can tell a new roster which epoch was claimed last.
_FIRST_RANK_SECONDS = 60.0
# A replica takes a copy of its first commit after a restore, if it can take any.
_FIRST_COPY_SECONDS = 120.0
_MAX_GONE = 1024
_MAX_ANCESTORS = 8


# Taking in facts.


def on_report(s: RosterState, name: str, report: StoreReport, out: Effects) -> RosterState:
    """Take in a store's report, and answer it if the store has yet to obey its orders."""
    memory = s.memory
    last = memory.stores.get(name)
    if last is None and name in memory.gone:
        return s
    if last is not None and _is_stale(report, last.report):
        return s
    if last is None or (report.own, report.for_partner) != (last.report.own, last.report.for_partner):
        s = _note_parts(s, report)

    store = StoreEntry(report, s.now) if last is None else replace(last, report=report, heard_at=s.now)
    store = _with_orders(s, name, store)
    if (report.roster, report.serial) == (s.id, store.orders.serial):
        store = replace(store, unanswered_since=None)
    else:
        out.append(fx.SendStoreOrders(name, store.orders))
    serial = max(s.memory.serial, store.orders.serial)
    return s.with_memory(stores=memory.stores | {name: store}, serial=serial, heard_at=s.now)


def _is_stale(report: StoreReport, last: StoreReport) -> bool:
    obeys_older_orders = report.roster == last.roster and report.serial < last.serial
    return obeys_older_orders or report.sent_at < last.sent_at


def _note_parts(s: RosterState, report: StoreReport) -> RosterState:
    s = s.with_memory(num_changes=s.memory.num_changes + 1)
    newest = max((part.name.commit_index for part in report.own + report.for_partner), default=NO_COMMIT)
    return s.with_memory(newest_part=newest, copied_at=s.now) if newest > s.memory.newest_part else s


def on_store_gone(s: RosterState, name: str) -> RosterState:
    memory = s.memory
    stores = {other: store for other, store in memory.stores.items() if other != name}
    gone = (*memory.gone[-_MAX_GONE:], name)
    return s.with_memory(stores=stores, gone=gone, num_changes=memory.num_changes + 1)


def on_refusal(s: RosterState, refusal: Refusal) -> RosterState:
    """Take a founder's word that it could not open an epoch."""
    start = s.epochs.start
    if start is None or refusal.epoch != start.epoch:
        return s
    if refusal.problem and start.memory is not None:
        unloadable = s.memory.unloadable | {start.memory.commit_index}
        return require_new_reports(s.with_memory(unloadable=unloadable))
    if refusal.claimed_epoch == start.epoch:  # Another roster has used the same number, and came first.
        return _trust_only(s, start.epoch)
    return s


def watch_stores(s: RosterState) -> RosterState:
    """Keep the facts about the stores up to date. This comes first in each tick."""
    if s.epochs.highest_known > s.memory.trust.last_epoch:
        s = _trust_only(s, s.epochs.highest_known)
    memory = s.memory
    if not memory.stores:
        return s
    is_any_store_heard = s.now - memory.heard_at < _REPORT_SECONDS
    if not is_any_store_heard and all(entry.is_unreachable for entry in s.entries.values()):
        s = s.with_memory(deaf_at=s.now)
    if (memory.need or memory.unloadable) and s.epoch and s.seated:
        s = s.with_memory(need=None, unloadable=frozenset(), abandoned=frozenset())
        return s.with_memory(restored_from=memory.kept.hosts, restored_at=s.now)
    if memory.restored_from and (s.now - memory.restored_at > _FIRST_COPY_SECONDS or _has_new_copy(s)):
        return s.with_memory(restored_from=frozenset())
    return s


def _has_new_copy(s: RosterState) -> bool:
    """Say whether a copy of the present epoch is whole on the hosts that stay."""
    if s.memory.newest_part.epoch < s.epoch:
        return False
    going = going_hosts(s)
    staying = [name for name, host in hosts_of_stores(s).items() if host not in going]
    return any(source.commit_index.epoch >= s.epoch for source in whole_copies(s, staying))


# Which copies the job may go on from.


def is_trusted(s: RosterState, name: CopyName) -> bool:
    """Say whether the present history descends from this copy, and its replica was not found corrupt."""
    trust = s.memory.trust
    commit_index = name.commit_index
    if s.dispute is not None and commit_index.epoch <= s.dispute.commit_index.epoch:
        return False
    is_ancestor = commit_index.index <= trust.ancestors.get(commit_index.epoch, -1)
    return is_ancestor and commit_index > trust.outvoted.get(name.slot, NO_COMMIT)


def on_epoch_ordered(s: RosterState, epoch: int, parent: CommitIndex | None) -> RosterState:
    """Void the copies that the new epoch does not descend from. With no `parent` it starts from disk."""
    ancestors = {}
    if parent is not None:
        known = s.memory.trust.ancestors
        earlier = sorted(each for each in known if each < parent.epoch)[-_MAX_ANCESTORS:]
        ancestors = {each: min(known[each], parent.index) for each in earlier}
        ancestors[parent.epoch] = parent.index
    ancestors[epoch] = WHOLE_EPOCH
    s = s.with_trust(last_epoch=epoch, ancestors=ancestors)
    return s.with_memory(spilling=None, need=None) if parent is None else s.with_memory(spilling=None)


def void_all(s: RosterState) -> RosterState:
    """Leave the present history, for a rollback."""
    return s.with_trust(ancestors={}).with_memory(spilling=None, need=None)


def note_outvoted(s: RosterState, slot: int, commit_index: CommitIndex) -> RosterState:
    """Void all that a slot has copied up to the commit at which its digest was not the majority's."""
    outvoted = s.memory.trust.outvoted
    if commit_index <= outvoted.get(slot, NO_COMMIT):
        return s
    return s.with_trust(outvoted=outvoted | {slot: commit_index})


def _trust_only(s: RosterState, epoch: int) -> RosterState:
    """Someone else has claimed this epoch, and the roster cannot know what it was opened from."""
    s = s.with_trust(last_epoch=max(epoch, s.memory.trust.last_epoch), ancestors={epoch: WHOLE_EPOCH})
    return s.with_memory(spilling=None, need=None)


# Finding the newest whole copy.


def survey(s: RosterState) -> RosterState:
    """Have the stores report again, and find the whole copies. `memory.survey` says how far that has come."""
    memory = s.memory
    last = memory.survey
    if last.asked_for != s.outbox.settled_serial:
        last = replace(last, asked_for=s.outbox.settled_serial, asked_at=s.now, serial=memory.serial + 1)
    unheard = [name for name, store in memory.stores.items() if not _is_heard(s, store, last.serial)]
    if _may_have_missed_stores(s) or any(
        _is_awaited(s, memory.stores[name], last.asked_at) for name in unheard
    ):
        return s.with_memory(survey=replace(last, is_complete=False))

    based_on = (memory.num_changes, unheard, memory.trust, s.dispute)
    if based_on != last.based_on:
        last = replace(last, whole=whole_copies(s, memory.stores.keys() - unheard), based_on=based_on)
    # The news of a death may be the first sign that a cut link is back. With nothing else, wait for more.
    is_early = bool(unheard) and not last.whole and s.now - last.asked_at < _REPORT_SECONDS
    return s.with_memory(survey=replace(last, is_complete=not is_early))


def _is_heard(s: RosterState, store: StoreEntry, serial: int) -> bool:
    report = store.report
    return report.roster == s.id and report.serial >= serial and not _is_silent(s, store)


def _is_silent(s: RosterState, store: StoreEntry) -> bool:
    """A host is also silent if only its agent has died. Its store then goes on reporting."""
    return store.report.host in s.observed.silent_hosts and s.now - store.heard_at > _REPORT_SECONDS


def _is_awaited(s: RosterState, store: StoreEntry, asked_at: float) -> bool:
    """A store that does not answer is taken for lost as a host is: after a silence while others are heard."""
    unanswered_seconds = 0.0 if store.unanswered_since is None else s.now - store.unanswered_since
    is_silent = _is_silent(s, store)
    if not is_silent and s.now - asked_at < _REPORT_SECONDS:
        return True
    if unanswered_seconds > s.rules.outage_seconds:
        return False
    hearing_seconds = s.now - s.memory.deaf_at
    if is_silent:
        return hearing_seconds < _REPORT_SECONDS
    patience = HOST_SILENCE_SECONDS if store.has_parts else _REPORT_SECONDS
    return min(unanswered_seconds, hearing_seconds) < patience


def _may_have_missed_stores(s: RosterState) -> bool:
    """Under torchrun a roster may have started in mid-job, and the stores have outlived the last one."""
    if s.epoch or s.rules.can_restart:
        return False
    if s.memory.newest_part.epoch > s.memory.trust.last_epoch:
        return s.now < _FIRST_RANK_SECONDS
    return s.epochs.highest_known > 0 and s.now < _REPORT_SECONDS


def whole_copies(s: RosterState, stores: Collection[str]) -> tuple[MemorySource, ...]:
    """Return the trusted copies that are whole in these stores by their last reports, newest first."""
    return find_whole_copies(_places(s, stores), may_combine=s.rules.is_per_step)


def _places(s: RosterState, stores: Collection[str]) -> list[CopyPlace]:
    """List the originals first. A partner that drops a corrupt part may be sent the same part again."""
    reports = {name: s.memory.stores[name].report for name in sorted(stores)}
    own = [CopyPlace(part, name, each.address) for name, each in reports.items() for part in each.own]
    sent = [
        CopyPlace(part, name, each.address) for name, each in reports.items() for part in each.for_partner
    ]
    return [place for place in own + sent if is_trusted(s, place.part.name)]


def usable_copies(s: RosterState) -> list[MemorySource]:
    """Return what the last survey has found that is no older than the checkpoint, newest first.

    A copy that has failed to load is among them only while it is worth writing to disk.
    """
    memory = s.memory
    usable = []
    for source in memory.survey.whole:
        if source.commit_index in memory.unloadable:
            is_usable = is_unsaved(s, source) and source.commit_index not in memory.abandoned
        else:
            # A new epoch sets aside the checkpoints of later epochs than its parent's, even of the same step.
            is_of_earlier_epoch = source.commit_index.epoch < s.saves.saved.epoch
            is_usable = source.step >= (s.saves.saved_step or 0) and not is_of_earlier_epoch
        if is_usable:
            usable.append(source)
    return usable


def is_unsaved(s: RosterState, source: MemorySource) -> bool:
    return source.step > (s.saves.saved_step or 0)


# Keeping the hosts that have the last copy.


def going_hosts(s: RosterState) -> frozenset[str]:
    """Return the hosts that the job still has, and is about to give up or to lose."""
    return s.observed.leaving_hosts | s.observed.noticed_hosts | s.drained_hosts


def note_need(s: RosterState, source: MemorySource | None) -> RosterState:
    """Record which hosts hold the only state that is newer than the disk's, now that no replica does."""
    settled_serial = s.outbox.settled_serial
    if source is None or not is_unsaved(s, source):
        return s.with_memory(need=None, kept=KeptHosts(settled_serial), spilling=None)

    going = going_hosts(s)
    based_on = (settled_serial, source, going)
    if s.memory.need is not None and based_on == s.memory.kept.based_on:
        return s
    host_of = hosts_of_stores(s)
    staying = [place for places in source.places for place in places if host_of[place.store] not in going]
    hosts = {host_of[place.store] for place in staying}
    if not find_whole_copies(staying, may_combine=s.rules.is_per_step):
        hosts = {host_of[place.store] for places in source.places for place in places}
    since = s.now if s.memory.need is None else s.memory.need.since
    return s.with_memory(
        need=Need(source.commit_index, since), kept=KeptHosts(settled_serial, frozenset(hosts), based_on)
    )


def needed_hosts(s: RosterState) -> frozenset[str]:
    """Return the hosts that must not be given up, because the job may have to go on from their memory.

    While no replica is known to hold the state and the stores' reports are out, that is all that could.
    After a restore, the hosts that were read are kept until there is a newer copy.
    """
    memory = s.memory
    if s.ending is not None or not memory.stores:
        return frozenset()
    if s.seated_and_well:
        return memory.kept.hosts if memory.need else memory.restored_from
    if memory.kept.settled_serial == s.outbox.settled_serial:
        return memory.kept.hosts
    has_trained = s.newest.commit_index != NO_COMMIT
    return frozenset(store.report.host for store in memory.stores.values() if has_trained or store.has_parts)


def hosts_of_stores(s: RosterState) -> dict[str, str]:
    return {name: store.report.host for name, store in s.memory.stores.items()}


# Telling the stores.


def send_store_orders(s: RosterState, out: Effects) -> RosterState:
    """Send the orders that have changed. A store that misses them shows that in its next report."""
    memory = s.memory
    ordered_for = (
        memory.survey.serial,
        memory.trust,
        s.dispute,
        memory.partners.by_sender,
        memory.need,
        memory.spilling,
    )
    if ordered_for == memory.ordered_for:
        return s
    stores = {}
    for name, last in memory.stores.items():
        store = _with_orders(s, name, last)
        if store is not last:
            out.append(fx.SendStoreOrders(name, store.orders))
        stores[name] = store
    return s.with_memory(stores=stores, serial=memory.serial + 1, ordered_for=ordered_for)


def _with_orders(s: RosterState, name: str, store: StoreEntry) -> StoreEntry:
    """Return the entry with the orders that the store should have. New ones take the next serial."""
    memory = s.memory
    partner = memory.stores.get(memory.partners.by_sender.get(name, ""))
    held = {part.name for part in store.report.own + store.report.for_partner}
    judged = (each for each in held if each.commit_index.epoch <= memory.trust.last_epoch)
    orders = StoreOrders(
        roster=s.id,
        serial=store.orders.serial,
        partner=partner.report.address if partner else None,
        void=tuple(sorted(each for each in judged if not is_trusted(s, each))),
        epoch=memory.trust.last_epoch,
        needed=memory.need.commit_index if memory.need else NO_COMMIT,
        spill=memory.spilling.orders.get(name) if memory.spilling else None,
    )
    if orders == store.orders and orders.serial >= memory.survey.serial:
        return store
    unanswered_since = s.now if store.unanswered_since is None else store.unanswered_since
    return replace(store, orders=orders._replace(serial=memory.serial + 1), unanswered_since=unanswered_since)
