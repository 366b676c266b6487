"""Two orders of events around an excusal that seeded runs reach only once in thousands."""

import pytest
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Addresses, Orders, Status, View
from torchtitan_monarch.ft.protocol.replica import machine as replica
from torchtitan_monarch.ft.protocol.replica.events import OrdersReceived
from torchtitan_monarch.ft.protocol.replica.state import ReplicaState
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import machine as roster
from torchtitan_monarch.ft.protocol.roster.actions import suspend
from torchtitan_monarch.ft.protocol.roster.state import (
    LighthouseAddress,
    ReplicaEntry,
    RosterState,
    SlotState,
)
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.watchdog import Stall

RULES = Rules(job="j", num_replicas=2, min_replicas=1, total_steps=99, schedule=Schedule(4, 1, 0))


def status(slot, serial, has_seat):
    fields = {"phase": "voting", "roster": "r", "commit_index": CommitIndex(1, 3), "step": 12}
    return Status(member=Member(slot, 0), serial=serial, has_seat=has_seat, **fields)


@pytest.mark.parametrize(("was_seated_when_it_heard", "epoch"), [(True, 2), (False, 1)])
def test_no_epoch_opens_while_a_silent_replica_may_have_been_left_the_history(
    was_seated_when_it_heard, epoch
):
    entries = {
        name: ReplicaEntry(
            name=name, location={}, arrived_at=0, member=Member(n, 0), status=status(n, 0, True)
        )
        for n, name in enumerate(["heard", "silent"])
    }
    s = RosterState(rules=RULES, id="r", slots=(SlotState(),) * 2, entries=entries)
    s = replace(s.with_epochs(current=1), lighthouse=LighthouseAddress("url", 0.0))
    s = suspend(s, "silent", "it is in the way", [])
    tick = ev.RosterTick({"silent": Stall("silent", 0, 5.0, 2.0, 15.0)})
    for has_seat in (was_seated_when_it_heard, False, False):  # It reports again once it has lost its seat.
        s, _ = roster.step(s, ev.StatusReceived("heard", status(0, s.outbox.settled_serial, has_seat)), 0.0)
        s, _ = roster.step(s, tick, 0.0)
    assert s.epoch == epoch


def test_a_roster_with_no_epoch_excuses_a_replica_through_a_later_attempt_at_its_slot():
    s = ReplicaState(rules=RULES, addresses=Addresses(), member=Member(0, 2))
    view = View(excused={0: Member(0, 4), 1: Member(1, 0)})
    s, _ = replica.step(s, OrdersReceived(Orders(roster="new", serial=1, view=view)), 0.0)
    assert not s.is_admitted and not s.is_excused(Member(1, 0))
