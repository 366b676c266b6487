"""When a job says what a fault would cost, from what its hosts report."""

import pytest
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import CommitIndex, Member
from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy, StoreReport
from torchtitan_monarch.ft.protocol.messages import Status
from torchtitan_monarch.ft.protocol.roster import memory_copies, partners
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry, new_roster
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.roster.safeguards import SafeguardMonitor
from torchtitan_monarch.store import events


class Cluster:
    """Replica `n` is on the host `hn`, and checkpoints are on."""

    def __init__(self, size, *, has_idle_hosts=False, **rules):
        rules = Rules(
            job="j",
            num_replicas=size,
            min_replicas=1,
            total_steps=999,
            schedule=Schedule(1, 1, 0),
            save_steps=50,
            **rules,
        )
        self.state = memory_copies.on_epoch_ordered(new_roster(rules, "r").with_epochs(current=1), 1, None)
        self.events = []
        self._monitor = SafeguardMonitor("cluster", self.events.append, has_idle_hosts=has_idle_hosts)
        for slot in range(size):
            self.seat(slot)

    def seat(self, slot):
        member = Member(slot, 0)
        status = Status(member=member, has_seat=True, commit_index=CommitIndex(1, 1))
        entry = ReplicaEntry(
            name=f"r{slot}", location={"hosts": [f"h{slot}"]}, arrived_at=0.0, member=member, status=status
        )
        self.state = replace(self.state, entries=self.state.entries | {entry.name: entry})

    def lose(self, slot):
        self.state = memory_copies.on_store_gone(self.state.without_entry(f"r{slot}"), f"h{slot}")

    def report(self, host, **fields):
        report = StoreReport(host, host, **{"part_bytes": 10, "room_bytes": 20, **fields})
        self.state = memory_copies.on_report(self.state, host, report, [])
        return self

    def said_within(self, seconds, schema=events.FaultCostEvent):
        self.events.clear()
        for _ in range(2 * seconds + 1):
            self.state = partners.choose_partners(self.state)
            self._monitor.watch(self.state)
            self.state = replace(self.state, clock=Clock(seconds=self.state.now + 0.5))
        return [event for event in self.events if isinstance(event, schema)]

    def fallbacks_within(self, seconds):
        return [(said.killed_rank, said.lost_host) for said in self.said_within(seconds)]


def test_it_waits_for_the_hosts_word_and_speaks_again_when_memory_proves_too_little():
    job = Cluster(1)
    assert not job.said_within(5)
    assert job.report("h0").fallbacks_within(0) == [("memory", "checkpoint")]
    assert not job.said_within(600)
    (said,) = job.report("h0", shortage="too little").said_within(10)
    assert said.killed_rank == "checkpoint" and "the memory for its copies" in said.detail


@pytest.mark.parametrize(("is_on", "seconds"), [(False, 0), (True, 11)])
def test_a_job_with_no_copy_store_promises_no_copy(is_on, seconds):
    assert Cluster(1, takes_memory_copies=is_on).fallbacks_within(seconds) == [("checkpoint", "checkpoint")]


def test_a_spare_counts_only_once_it_is_a_partner():
    job = Cluster(1, has_idle_hosts=True).report("h0")
    assert job.fallbacks_within(11) == [("memory", "checkpoint")]
    assert job.report("spare", part_bytes=0).fallbacks_within(10) == [("memory", "memory")]


def test_a_replica_that_comes_back_changes_nothing_and_a_smaller_size_does():
    job = Cluster(2).report("h0").report("h1")
    assert job.fallbacks_within(0) == [("replica", "replica")]
    job.lose(1)
    assert not job.said_within(120)
    job.seat(1)
    assert not job.report("h2").said_within(600)

    job.lose(1)
    job.state = replace(job.state, rules=replace(job.state.rules, num_replicas=1))
    assert job.fallbacks_within(10) == [("memory", "memory")]


def test_only_whole_copies_get_an_event_and_those_only_now_and_then():
    job = Cluster(1)
    recorded = []
    for step in range(1, 25):
        name = CopyName(CommitIndex(1, step), step, 0)
        parts = [RankCopy(name, rank, 2, "digest", "shared") for rank in range(1 if step < 3 else 2)]
        recorded += job.report("h0", own=tuple(parts)).said_within(0, events.MemoryCopyEvent)
    assert [event.step for event in recorded] == [3, 13, 23]
