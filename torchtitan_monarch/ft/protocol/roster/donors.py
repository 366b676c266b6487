"""Finds a donor that trains on but fails every joiner, so that the joiners' hosts are not blamed for it."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import DonorTry, FetchReport
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.state import (
    DonorRecord,
    Out,
    ReplicaEntry,
    RosterState,
    change,
    identity,
)
from torchtitan_monarch.store import events

_MIN_FAILURES = 3
# A donor that dies fails all its joiners at once, a moment before the roster hears of its death.
_MIN_SECONDS = 2.5


def on_fetch(s: RosterState, joiner: ReplicaEntry, report: FetchReport, out: Out) -> RosterState:
    """Enter each of a joiner's tries in the record of its donor."""
    for attempt in report.tries:
        donor = _seated(s, attempt.donor)
        if donor is None or not donor.is_well:
            continue
        record = _after_failure(s, donor, joiner, attempt, out) if attempt.problem else None
        s = change(s, donor.name, donor_record=record)
    return s


def are_to_blame(s: RosterState, report: FetchReport | None) -> bool:
    """Say whether every donor of a failed fetch is known to fail every joiner."""
    if report is None or not report.tries:
        return False
    donors = [_seated(s, attempt.donor) for attempt in report.tries]
    return all(donor and donor.donor_record and donor.donor_record.is_named for donor in donors)


def _seated(s: RosterState, member: Member) -> ReplicaEntry | None:
    return next((entry for entry in s.seated if entry.member == member), None)


def _after_failure(
    s: RosterState, donor: ReplicaEntry, joiner: ReplicaEntry, attempt: DonorTry, out: Out
) -> DonorRecord:
    record = donor.donor_record or DonorRecord(since=s.now)
    if attempt.is_reached:
        record = replace(record, num_failures=record.num_failures + 1)
    else:
        record = replace(record, cut_off=record.cut_off | {" ".join(joiner.hosts)})
    # Replicas that sync with each other can be reached, so a cut link counts only against a lone donor.
    is_out_of_reach = len(record.cut_off) > 1 and len(s.seated) == 1
    is_failing = record.num_failures >= _MIN_FAILURES or is_out_of_reach
    if record.is_named or not is_failing or s.now - record.since < _MIN_SECONDS:
        return record
    out.append(
        fx.RecordEvent(events.DonorFailingEvent(**identity(donor), detail=attempt.problem, hosts=donor.hosts))
    )
    return replace(record, is_named=True)
