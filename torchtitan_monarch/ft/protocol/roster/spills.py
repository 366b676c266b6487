"""When only the stores hold the newest state, these rules have them write it to disk before it can be lost.

That is a spill. It is to a memory copy what a rescue is to a replica's tensors. The job waits for a spill
before it ends, goes back or starts from disk. Any other spill is a precaution, and gives way to a new epoch.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.memory import CopyPlace, MemorySource, Spill, SpillResult
from torchtitan_monarch.ft.protocol.messages import Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import memory_copies
from torchtitan_monarch.ft.protocol.roster.failures import SAVE_SECONDS
from torchtitan_monarch.ft.protocol.roster.memory_state import Spilling
from torchtitan_monarch.ft.protocol.roster.state import Effects, RosterState
from torchtitan_monarch.store import events

_UNRECOVERED_SECONDS = 60.0
_RETRY_SECONDS = 10.0


def secure_last_copy(s: RosterState, out: Effects) -> tuple[RosterState, bool]:
    """Spill the newest whole memory copy if that is called for. Say whether the job must wait for that."""
    usable = memory_copies.usable_copies(s)
    source = usable[0] if usable else None
    s = memory_copies.note_need(s, source)
    if source is None or s.memory.need is None:
        return s, False

    necessity = _find_necessity(s, source)
    reason = necessity or _find_precaution(s, s.memory.need.since)
    if not reason and s.memory.spilling is None:
        return s, False
    spilling = s.memory.spilling
    if spilling is None or _needs_new_try(s, spilling, source):
        s = _order_spill(s, source, reason, out)
        return s, bool(necessity)

    is_overdue = _is_overdue(s, spilling)
    is_unloadable = source.commit_index in s.memory.unloadable
    if is_unloadable and (is_overdue or (spilling.retry_at is not None and len(usable) > 1)):
        return s.with_memory(abandoned=s.memory.abandoned | {source.commit_index}), True
    return s, bool(necessity) and not is_overdue


def _find_necessity(s: RosterState, source: MemorySource) -> str:
    """Return why the job cannot go on from this copy, or an empty string."""
    if s.rollback is not None and s.rollback.is_saving:
        return "the job is to be rolled back"
    if s.stop is not None:
        return "the job is stopping"
    return "no replica could load it" if source.commit_index in s.memory.unloadable else ""


def _find_precaution(s: RosterState, needed_since: float) -> str:
    if not s.observed.noticed_hosts.isdisjoint(s.memory.kept.hosts):
        return "a host that holds it is being taken back"
    if s.now - needed_since > _UNRECOVERED_SECONDS:
        return f"no replica has gone on from it in {_UNRECOVERED_SECONDS:g} s"
    return ""


def _is_overdue(s: RosterState, spilling: Spilling) -> bool:
    """A spill is waited for as long as a rescue, but not again after a replica has tried for that long."""
    if s.now - spilling.began_at > s.rules.outage_seconds + SAVE_SECONDS:
        return True
    unsaved = s.saves.unsaved
    has_replica_tried = unsaved is not None and unsaved.is_storage and unsaved.step >= s.newest.step
    has_stood_still = s.now - s.progress.committed_at > s.rules.outage_seconds
    return spilling.retry_at is not None and has_replica_tried and has_stood_still


def _needs_new_try(s: RosterState, spilling: Spilling, source: MemorySource) -> bool:
    """A try that has lost a writer, or has found a part corrupt, is followed by another at once."""
    if spilling.source.commit_index != source.commit_index:
        return True
    if spilling.retry_at is not None and s.now >= spilling.retry_at:
        return True
    if spilling.source == source:
        return False
    writers = (place for spill in spilling.orders.values() for own in spill.source.places for place in own)
    return any(place not in source.places[place.part.rank] for place in writers)


def _order_spill(s: RosterState, source: MemorySource, reason: str, out: Effects) -> RosterState:
    last = s.memory.spilling
    if last is not None and last.source.commit_index != source.commit_index:
        last = None
    if last is None:
        why = f", because {reason}" if reason else ""
        detail = f"The hosts write their memory copy of step {source.step} to disk{why}."
        out.append(fx.RecordEvent(events.NoteEvent(detail=detail)))

    epoch = max(s.epoch, s.epochs.highest_known) + 1
    places_by_store: dict[str, list[tuple[CopyPlace, ...]]] = {}
    for rank, place in enumerate(_choose_writers(s, source)):
        if place.store not in places_by_store:
            places_by_store[place.store] = [()] * len(source.places)
        places_by_store[place.store][rank] = (place,)
    spilling = Spilling(
        source=source,
        epoch=epoch,
        orders={
            store: Spill(epoch, source._replace(places=tuple(places)))
            for store, places in places_by_store.items()
        },
        began_at=last.began_at if last else s.now,
        has_failed=last is not None and last.has_failed,
    )
    return s.with_epochs(highest_known=epoch).with_trust(last_epoch=epoch).with_memory(spilling=spilling)


def _choose_writers(s: RosterState, source: MemorySource) -> list[CopyPlace]:
    """Choose a place for each rank: of one replica if possible, and on a host that has no notice."""

    def preference(place: CopyPlace) -> tuple[int, bool]:
        return place.part.name.slot, s.memory.stores[place.store].report.host in s.observed.noticed_hosts

    return [min(places, key=preference) for places in source.places]


def on_result(s: RosterState, result: SpillResult, out: Effects) -> RosterState:
    """Take a store's word on a spill. Each of its reports repeats that."""
    spilling = s.memory.spilling
    if spilling is None or result.epoch != spilling.epoch:
        return s
    source = spilling.source
    if result.is_published:
        if result.path:
            saved = events.CheckpointEvent(step=source.step, path=result.path, is_rescue=True, is_spill=True)
            out.append(fx.RecordEvent(saved))
        return _note_on_disk(s, source).with_memory(spilling=None, need=None)
    if not result.problem or spilling.retry_at is not None:
        return s
    if not spilling.has_failed:
        failed = events.CheckpointFailedEvent(step=source.step, detail=result.problem)
        out.append(fx.RecordEvent(failed))
    return s.with_memory(spilling=replace(spilling, has_failed=True, retry_at=s.now + _RETRY_SECONDS))


def _note_on_disk(s: RosterState, source: MemorySource) -> RosterState:
    s = s.with_saves(saved=max(source.commit_index, s.saves.saved), saved_step=source.step)
    if s.saves.unsaved is not None and s.saves.unsaved.commit_index <= s.saves.saved:
        s = s.with_saves(unsaved=None)
    if source.commit_index <= s.newest.commit_index:
        return s
    # The replica died before it had reported this commit.
    newest = Status(commit_index=source.commit_index, step=source.step, num_skipped=s.newest.num_skipped)
    return s.with_progress(newest=newest, furthest_step=max(source.step, s.progress.furthest_step))
