"""What the roster tells the copy stores: who their partners are, and which copies are void."""

import pytest

from torchtitan_monarch.ft.protocol.ledger import CommitIndex, Member
from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy, StoreOrders, StoreReport
from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import machine, memory_copies
from torchtitan_monarch.ft.protocol.roster.state import new_roster
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule

RULES = Rules(job="job", num_replicas=1, min_replicas=1, total_steps=100, schedule=Schedule(1, 1, 0))
COPY = CopyName(CommitIndex(1, 5), 5, 0)


class LoneReplica:
    """This is a roster with one seated replica, whose stores each hold one rank's part of `COPY`."""

    def __init__(self, num_hosts, num_spares=0, num_racks=1, rooms=None):
        self.state = new_roster(RULES, "roster")
        self.now = 0.0
        self.hosts = [f"host{number}" for number in range(num_hosts)]
        self.orders = {}
        self.reports = {}
        for number, host in enumerate(self.hosts + [f"spare{number}" for number in range(num_spares)]):
            own = (RankCopy(COPY, number, num_hosts, "digest"),) if number < num_hosts else ()
            room = (rooms or {}).get(host, 2)
            self.reports[host] = StoreReport(host, host, f"rack{number % num_racks}", own, (), room, len(own))
        self.feed(ev.LighthouseMoved("url"))
        self.feed(ev.Arrived("ranks", {"hosts": self.hosts}))
        self.tell_status()
        self.feed(ev.RosterTick())
        self.tell_status(commit_index=COPY.commit_index, step=5, has_seat=True, phase="training")
        self.hear_stores()
        self.feed(ev.RosterTick())

    def feed(self, event):
        self.now += 0.0001
        self.state, effects = machine.step(self.state, event, self.now)
        sent = [effect for effect in effects if isinstance(effect, fx.SendStoreOrders)]
        self.orders |= {effect.name: effect.orders for effect in sent}
        return sent

    def tell_status(self, **fields):
        serial = self.state.outbox.serial
        status = Status(member=Member(0, 0), roster="roster", serial=serial, sent_at=self.now, **fields)
        self.feed(ev.StatusReceived("ranks", status))

    def hear_stores(self):
        sent = []
        for host, report in self.reports.items():
            orders = self.orders.get(host, StoreOrders())
            report = report._replace(roster=orders.roster, serial=orders.serial, sent_at=self.now)
            sent += self.feed(ev.StoreReported(host, report))
        return sent

    @property
    def partners(self):
        return {host: orders.partner for host, orders in self.orders.items() if orders.partner}


@pytest.mark.parametrize("num_racks", [1, 2, 3])
@pytest.mark.parametrize("num_hosts", [2, 3, 4, 7, 12])
def test_each_host_has_another_as_its_partner_and_no_two_share_one(num_hosts, num_racks):
    job = LoneReplica(num_hosts, num_racks=num_racks)
    assert sorted(job.partners) == sorted(job.partners.values()) == sorted(job.hosts)
    assert all(host != partner for host, partner in job.partners.items())
    if num_hosts == 12 and num_racks > 1:
        assert all(job.reports[host].rack != job.reports[other].rack for host, other in job.partners.items())


def test_a_spare_is_a_partner_only_if_the_replica_has_no_host_with_room():
    assert LoneReplica(2, 1).partners == {"host0": "host1", "host1": "host0"}
    assert LoneReplica(2, 1, rooms={"host1": 1}).partners == {"host0": "spare0", "host1": "host0"}
    assert LoneReplica(1, 1, rooms={"spare0": 0}).partners == {}


def test_only_the_pair_with_a_leaving_host_changes_and_not_before_there_is_another():
    job = LoneReplica(4)
    before = job.partners
    tick = ev.RosterTick(leaving_hosts=frozenset({"host0"}))
    job.feed(tick)
    assert job.partners == before
    job.feed(ev.StoreReported("new", StoreReport("new", "new", room_bytes=2)))
    job.feed(tick)
    assert job.partners == {host: "new" if other == "host0" else other for host, other in before.items()}


def test_a_late_report_does_not_bring_a_lost_host_back():
    job = LoneReplica(2)
    job.feed(ev.StoreGone("host0"))
    job.hear_stores()
    assert list(job.state.memory.stores) == ["host1"]


def test_the_copies_of_an_outvoted_replica_are_void():
    job = LoneReplica(2)
    assert not any(orders.void for orders in job.orders.values())
    job.tell_status(outvoted=CommitIndex(1, 9))
    job.feed(ev.RosterTick())
    assert [orders.void for orders in job.orders.values()] == [(COPY,), (COPY,)]


def test_every_host_is_needed_from_a_death_until_the_stores_have_reported_again():
    job = LoneReplica(2, 1)
    assert not memory_copies.needed_hosts(job.state)
    job.feed(ev.Gone("ranks", Failure(cause="signal", detail="it was killed")))
    for _ in range(2):
        assert memory_copies.needed_hosts(job.state) == {"host0", "host1", "spare0"}
        job.feed(ev.RosterTick())
    job.hear_stores()
    job.feed(ev.RosterTick())
    assert memory_copies.needed_hosts(job.state) == {"host0", "host1"}


@pytest.mark.parametrize("silent_hosts", [frozenset(), frozenset({"host0"})])
def test_a_store_that_was_cut_off_until_the_death_gets_a_moment_to_report(silent_hosts):
    job = LoneReplica(1, 1)
    cut_off = job.reports.pop("host0")

    def wait(seconds):
        for _ in range(seconds):
            job.now += 1
            job.hear_stores()
            job.feed(ev.RosterTick(silent_hosts=silent_hosts))

    wait(20)
    job.feed(ev.Gone("ranks", Failure(cause="signal", detail="it was killed")))
    wait(3)
    assert job.state.ending is None
    job.reports["host0"] = cut_off
    job.hear_stores()
    job.feed(ev.RosterTick())
    assert job.state.epochs.announced_copy == COPY.commit_index


def test_a_healthy_job_of_a_thousand_hosts_sends_its_stores_nothing():
    job = LoneReplica(1000, num_racks=25)
    assert len(set(job.partners.values())) == 1000
    assert not job.hear_stores()
    job.now += 3
    stores = job.state.memory.stores
    assert not job.feed(ev.RosterTick()) and job.state.memory.stores is stores
