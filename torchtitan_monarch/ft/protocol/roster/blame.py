"""After a failure: was it the host, the batch, the code or nobody, and when is the slot filled again."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.restart_policy import restart_delay
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.state import (
    JobResult,
    Out,
    ReplicaEntry,
    RosterState,
    change_slot,
    identity,
    stop,
)
from torchtitan_monarch.ft.protocol.spans import Spans, overlap
from torchtitan_monarch.store import events

_BLAMELESS = ("preempted", "restart", "rescue", "outage", "replaced", "refused", "storage")
_HOST_CAUSES = ("signal", "hang", "exception", "startup", "collective", "unreachable")
_STORAGE_RETRY_SECONDS = 5.0
_MAX_REMEMBERED_ERRORS = 16
_SEVERAL_SLOTS = -2


def on_gone(s: RosterState, name: str, failure: Failure, out: Out) -> RosterState:
    entry = s.entries[name]
    s = replace(s, entries={key: other for key, other in s.entries.items() if key != name})
    if s.ending is not None or failure.cause == "refused" or (s.stop and failure.cause == "rescue"):
        return s
    if not entry.is_failure_announced:
        announce_failure(entry, failure, out)

    if failure.cause in ("fatal", "data"):
        return stop(s, JobResult(EXIT_FAILED, failure.detail), out)
    if failure.cause == "config" and not s.seated:
        return stop(s, JobResult(EXIT_BAD_INPUT, failure.detail), out)
    if failure.cause == "storage" and entry.member is not None:
        return change_slot(s, entry.member.slot, not_before=s.now + _STORAGE_RETRY_SECONDS)
    if entry.is_struck or failure.cause in _BLAMELESS:
        return s

    if overlap(failure.data, s.skips) and failure.cause == "config":  # It cannot be skipped.
        return stop(s, JobResult(EXIT_FAILED, failure.detail), out)

    is_shared, origin = False, _slot_with_same_crash(s, failure)
    if failure.cause in ("exception", "config") or failure.data:
        s, is_shared = _note_error(s, entry, origin, failure, out)
    if entry.member is None:
        if failure.cause in _HOST_CAUSES and not is_shared:
            out.append(fx.BlameHost(name))
        return s
    number = entry.member.slot
    may_skip = _num_skips(s) < s.rules.max_skipped
    if origin is not None and (may_skip or (s.seated and not is_shared)):
        out.append(fx.ClearHostFailure(name))
        return _blame_batch(s, number, origin, failure, may_skip, out)
    if failure.cause == "exception" and entry.status is not None and not _has_live_state(s):
        s = _blame_code(s, failure, out)
    elif failure.cause in _HOST_CAUSES and not is_shared:
        out.append(fx.BlameHost(name))
    return _spend_restart(s, number, failure, out)


def announce_failure(entry: ReplicaEntry, failure: Failure, out: Out) -> None:
    event: events.StandbyFailedEvent | events.ReplicaFailedEvent
    if entry.member is None:
        event = events.StandbyFailedEvent(name=entry.name, cause=failure.cause, detail=failure.detail)
    else:
        event = events.ReplicaFailedEvent(**identity(entry), cause=failure.cause, detail=failure.detail)
    shard = failure.data[0].shard if failure.data else None
    out.append(
        fx.RecordEvent(replace(event, **entry.location, step=failure.step, batch=failure.batch, shard=shard))
    )


def skips_for(s: RosterState, entry: ReplicaEntry) -> Spans:
    return s.skips


def suspects(s: RosterState) -> Callable[[ReplicaEntry], Spans]:
    """A crash that is yet to be judged puts nobody else at risk, and an earlier one not the last copy."""
    unjudged = tuple(span for other in s.entries.values() if other.failure for span in other.failure.data)
    earlier = {n: slot.failure.data for n, slot in enumerate(s.slots) if slot.failure}
    if not earlier or len(s.seated) != 1:
        return lambda entry: unjudged
    return lambda entry: (
        unjudged + tuple(span for n in earlier if n != _slot_of(entry) for span in earlier[n])
    )


def _slot_of(entry: ReplicaEntry) -> int:
    return entry.member.slot if entry.member else -1


def _has_live_state(s: RosterState) -> bool:
    return any(entry.failure is None for entry in s.seated)


def _slot_with_same_crash(s: RosterState, failure: Failure) -> int | None:
    """Data changes hands after a crash, so the second one may be in any slot."""
    for number, slot in enumerate(s.slots):
        first = slot.failure
        if first and overlap(first.data, failure.data) and _kind_of(first) == _kind_of(failure):
            return number
    return None


def _kind_of(failure: Failure) -> str:
    """Numbers in a message, such as a rank or an address, differ between two instances of one error."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", failure.headline)


def _num_skips(s: RosterState) -> int:
    """Over the whole run, with those that no commit has counted yet."""
    return max(s.num_skips, s.newest.num_skipped)


def _note_error(
    s: RosterState, entry: ReplicaEntry, origin: int | None, failure: Failure, out: Out
) -> tuple[RosterState, bool]:
    """Also says whether another slot has raised the same error, on other data, within the last round."""
    line, slot = _kind_of(failure), _slot_of(entry) if origin is None else origin
    other_slot, step = s.last_errors.get(line, (slot, -1))
    if line in s.last_errors and not s.was_ever_ready:
        s = stop(s, JobResult(EXIT_FAILED, f"No replica can start: {failure.headline}"), out)
    is_shared = other_slot != slot and s.furthest_step <= step + s.rules.schedule.round_steps
    remembered = list(s.last_errors.items())[-_MAX_REMEMBERED_ERRORS:]
    errors = dict(remembered) | {line: (_SEVERAL_SLOTS if is_shared else slot, s.furthest_step)}
    return replace(s, last_errors=errors), is_shared


def _blame_code(s: RosterState, failure: Failure, out: Out) -> RosterState:
    """The error has taken the last replica too. The job gets one retry from the state that was saved."""
    last = s.shared_failure
    if last is None or last[0] < s.furthest_step:
        return replace(s, shared_failure=(s.furthest_step, s.epoch))
    if last[1] == s.epoch:
        return s
    detail = f"Every replica fails with the same error, also after a restart from disk:\n{failure.detail}"
    return stop(s, JobResult(EXIT_FAILED, detail), out)


def _blame_batch(
    s: RosterState, number: int, origin: int, failure: Failure, may_skip: bool, out: Out
) -> RosterState:
    first = s.slots[origin].failure
    assert first is not None
    data = overlap(failure.data, first.data)
    shard, batch, _ = data[0]
    detail = f"The data at {batch} in shard {shard} has crashed a replica twice: {failure.headline}"
    out.append(fx.RecordEvent(events.BadBatchEvent(replica=number, shard=shard, batch=batch, detail=detail)))
    if not may_skip:
        budget = s.rules.max_skipped
        fix = f"Mend the data, or raise fault_tolerance.max_skipped_batches above {budget} to skip it."
        return stop(s, JobResult(EXIT_FAILED, f"{detail}\n{fix}"), out)
    s = change_slot(change_slot(s, origin, failure=None), number, failure=None, failures_in_a_row=1)
    return replace(s, skips=s.skips + data, num_skips=_num_skips(s) + 1, shared_failure=None)


def _spend_restart(s: RosterState, number: int, failure: Failure, out: Out) -> RosterState:
    rules, slot = s.rules, s.slots[number]
    count = slot.failures_in_a_row + 1
    # A slot that fails whatever its data fails at the first batch of each attempt, which is the same one.
    keeps_first = count > 1 and slot.failure is not None and bool(slot.failure.data)
    first = slot.failure if keeps_first else failure
    s = change_slot(s, number, failures_in_a_row=count, step_to_pass=s.furthest_step, failure=first)
    if not rules.can_restart or s.stop is not None:
        return s
    delay = restart_delay(count, rules.max_restarts, rules.backoff_seconds)
    s = change_slot(s, number, not_before=s.now + delay)
    if count <= rules.max_restarts:
        return s
    detail = (
        f"it failed {count} times with no progress (monarch.max_restarts); the next try is in {delay:.0f} s"
    )
    out.append(fx.RecordEvent(events.ReplicaGivenUpEvent(replica=number, detail=detail)))
    if (usable := rules.num_replicas - s.num_given_up) >= rules.min_replicas:
        return s
    detail = f"{usable} replicas can still start, fewer than min_replica_size. Last error: {failure.headline}"
    return stop(s, JobResult(EXIT_FAILED, detail), out)
