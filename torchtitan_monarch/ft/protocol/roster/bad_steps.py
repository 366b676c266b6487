"""When a shared step fails on one replica, the others compute the same rows. That tells whose fault it was.

If they commit the step, the replica was at fault. If the same rows fail in the same way on a second replica,
the data is, and these rules skip it or stop the job before it can reach a third. They cannot wait until the
processes are gone, as `failures.assign_blame` does, since a failed replica is kept until the next commit.

A failure is a crash, or gradients that are not finite or far larger than usual.
"""

import itertools
import re
from typing import NamedTuple

from torchtitan_monarch.errors import EXIT_FAILED
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import failures
from torchtitan_monarch.ft.protocol.roster.actions import stop_job
from torchtitan_monarch.ft.protocol.roster.state import Effects, JobResult, RosterState
from torchtitan_monarch.ft.protocol.spans import Spans, overlap
from torchtitan_monarch.store import events

_BAD_GRADIENTS = "gradients that are not finite or far larger than usual"
# After such an error, as from a token beyond the vocabulary, the process lives and its tensors are lost.
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|AcceleratorError|device-side assert")


class _Sighting(NamedTuple):
    slot: int
    failure: Failure
    is_repeated: bool = False


def judge_data(s: RosterState, out: Effects) -> RosterState:
    """Skip the rows that have failed twice, or stop the job if no skip is left."""
    if not s.rules.is_per_step or s.stop is not None:
        return s
    for entry in s.entries.values():
        if entry.failure is not None and entry.failure.cause == "data" and s.seated:
            # The loader has named a line that it cannot read, which needs no second opinion.
            s = failures.announce_crashes(s, out)
            return stop_job(s, JobResult(EXIT_FAILED, entry.failure.detail), out)
    may_skip = failures.may_skip(s)
    if not may_skip and not s.seated:
        return s  # An error that has taken every replica may be the code's, and gets a retry from disk.
    sightings = _find_sightings(s)
    for first, second in itertools.combinations(sightings, 2):
        data = overlap(first.failure.data, second.failure.data)
        if data and first.slot != second.slot and failures.are_alike(first.failure, second.failure):
            return _blame_data(s, (first, second), data, out)
    # With no second opinion and no skip, a replica's own count of rejections ends it.
    repeated = [sighting for sighting in sightings if sighting.is_repeated]
    if repeated and may_skip:
        return _blame_data(s, (repeated[0],), repeated[0].failure.data, out)
    return s


def find_deadly_step(s: RosterState) -> int | None:
    """Return a step that is yet to be committed, and has taken a replica's copy of the model with it."""
    if not s.rules.is_per_step:
        return None
    for _, failure, _ in _find_sightings(s):
        if failure.cause == "signal" or _DEVICE_ERROR.search(failure.detail):
            return failure.step
    return None


def _find_sightings(s: RosterState) -> list[_Sighting]:
    """List the failures in steps that are not committed, on data that has not been judged."""
    found = [_Sighting(number, slot.failure) for number, slot in enumerate(s.slots) if slot.failure]
    for entry in s.entries.values():
        if entry.member is None or entry.health.has_injected_fault:
            continue
        slot = entry.member.slot
        crash = entry.crash or entry.failure
        if crash is not None and crash.cause in ("signal", "exception"):
            found.append(_Sighting(slot, crash))
        rejection = entry.status.rejection if entry.status else None
        if rejection is not None:
            failure = Failure(
                cause="rejected", detail=_BAD_GRADIENTS, step=rejection.step, data=rejection.data
            )
            found.append(_Sighting(slot, failure, rejection.is_repeated))

    def is_open(failure: Failure) -> bool:
        is_ahead = failure.step is not None and failure.step > s.newest.step
        return is_ahead and bool(failure.data) and not overlap(failure.data, s.errors.bad_data)

    return [sighting for sighting in found if is_open(sighting.failure)]


def _blame_data(s: RosterState, sightings: tuple[_Sighting, ...], data: Spans, out: Effects) -> RosterState:
    slot, failure, _ = sightings[-1]
    if failure.cause != "rejected":
        for sighting in sightings:
            s = s.with_slot(sighting.slot, failure=None)
        s = failures.announce_crashes(s, out)
        return failures.blame_data(s, slot, data, failure, out)

    shard, batch, _ = data[0]
    detail = f"The data at {batch} in shard {shard} has twice given {_BAD_GRADIENTS}."
    out.append(fx.RecordEvent(events.BadBatchEvent(replica=slot, shard=shard, batch=batch, detail=detail)))
    if failures.may_skip(s):
        return failures.skip_data(s, data)
    fix = (
        "Look at the data and the learning rate, or raise fault_tolerance.max_skipped_batches above "
        f"{s.rules.max_skipped} to skip that data."
    )
    return stop_job(s, JobResult(EXIT_FAILED, f"{detail}\n{fix}"), out)
