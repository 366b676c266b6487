"""The hosts' machine by itself, in the corners that a simulated job seldom reaches."""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED
from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts import events as ev
from torchtitan_monarch.ft.protocol.hosts import machine, view
from torchtitan_monarch.ft.protocol.hosts.losses import SLOW_HOST_SECONDS
from torchtitan_monarch.ft.protocol.hosts.state import HostRules, HostsState
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.store.events import to_raw

KILLED = Failure(cause="signal", detail="SIGKILL", rank=1)


class FakeDriver:
    """Has a fixed pool of hosts, which answer each effect at once unless its type is `withheld`."""

    def __init__(self, num_hosts, size=1, **rules):
        self.state = HostsState(rules=HostRules(**rules))
        self.roster = ev.RosterView(size=size)
        self.pool = [f"node{number}" for number in range(num_hosts)]
        self.now = 0.0
        self.silence = {}
        self.retired = set()
        self.withheld = set()
        self.leases = {}
        self.requests = {}
        self.running = {}
        self.effects = []

    def feed(self, event):
        self.state, effects = machine.step(self.state, event, self.now)
        self.effects += effects
        for effect in effects:
            if type(effect) not in self.withheld:
                self._answer(effect)

    def _answer(self, effect):
        match effect:
            case fx.AcquireHosts(request, count):
                self.requests[request] = count
            case fx.CancelRequest(request):
                del self.requests[request]
            case fx.ReleaseHost(lease):
                del self.leases[lease]
                self.feed(ev.HostReleased(lease))
            case fx.RetireHost(host, num_needed):
                is_retired = len(set(self.pool) - self.retired - {host}) >= num_needed
                self.retired |= {host} if is_retired else set()
                self.feed(ev.RetireAnswered(effect, is_retired))
            case fx.ReinstateHost(host):
                self.retired.remove(host)
            case fx.StartAgent(lease):
                self.feed(ev.AgentStarted(lease))
            case fx.ProbeHost(lease):
                self.feed(ev.HostProbed(lease))
            case fx.SpawnRanks(name):
                self.feed(ev.RanksSpawned(name))
            case fx.StartRanks(name):
                self.running[name] = list(self.state.group_running(name).ranks.hosts)
            case fx.KillRanks(_, lease):
                self.feed(ev.RanksKilled(lease))
            case fx.ForgetRanks(name):
                self.running.pop(name, None)

    def tick(self, **roster):
        """The oldest ranks hold the slots, and all that run are built."""
        self.roster = replace(self.roster, **roster)
        slots = list(self.running)[: self.roster.size]
        known = replace(self.roster, with_slot=frozenset(slots), built=frozenset(self.running))
        self.feed(ev.HostsTick(known, {lease: self.silence.get(h, 0.0) for lease, h in self.leases.items()}))

    def settle(self, **roster):
        for _ in range(8):
            self.tick(**roster)
            for request, count in list(self.requests.items()):
                free = [host for host in self.pool if host not in {*self.leases.values(), *self.retired}]
                if len(free) >= count:
                    del self.requests[request]
                    granted = {f"{request}n{index}": host for index, host in enumerate(free[:count])}
                    self.leases |= granted
                    self.feed(ev.HostsAcquired(request, granted))
        return self

    def lease_of(self, host):
        return next(lease for lease, each in self.leases.items() if each == host)

    def lose(self, host):
        self.pool.remove(host)
        self.feed(ev.HostLost(self.lease_of(host), "it is gone"))

    def end(self, failure, *orders):
        """End the oldest ranks, and give the roster's orders about them as it would."""
        name = next(iter(self.running))
        self.feed(roster_fx.Kill(name, failure))
        while name in self.running:
            self.tick()
        for order in orders:
            self.feed(order(name))

    def all(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def events(self, name):
        recorded = [to_raw(effect.event) for effect in self.all(roster_fx.RecordEvent)]
        return [event for event in recorded if event["event"] == name]

    @property
    def placed(self):
        return sorted(self.running.values())


def test_a_silent_host_delays_neither_the_roster_nor_the_request_for_another():
    job = FakeDriver(4, hosts_per_replica=2, num_spare_hosts=1).settle()
    job.silence["node0"] = 16.0
    job.tick()
    assert view.facts_for_roster(job.state).silent_hosts == {"node0"}
    job.withheld = {fx.ReleaseHost}
    job.end(Failure(cause="host_lost", detail="silent"))
    assert job.settle().placed == [["node2", "node1"]]
    assert [kill.lease for kill in job.all(fx.KillRanks)] == [job.lease_of("node1")]
    assert job.events("spare_hosts")[-1]["hosts"] == ["node3"]


def test_idle_hosts_that_are_all_silent_are_kept_until_the_outage_timeout():
    job = FakeDriver(2, size=0, min_replicas=0, num_spare_hosts=2).settle()
    job.silence = {"node0": 100.0, "node1": 100.0}
    assert not job.settle().events("host_lost")
    del job.silence["node1"]
    job.tick()
    assert [event["host"] for event in job.events("host_lost")] == ["node0"]


def test_two_half_replicas_make_a_whole_one_and_keep_their_positions():
    job = FakeDriver(4, size=2, hosts_per_replica=2).settle()
    job.lose("node1")
    job.lose("node2")
    assert job.settle().placed == [["node0", "node3"]]
    job.pool += ["node4", "node5"]
    assert job.settle().placed == [["node0", "node3"], ["node4", "node5"]]


def test_a_half_replica_asks_for_a_whole_group_after_the_outage_timeout_unless_its_copy_is_needed():
    job = FakeDriver(2, hosts_per_replica=2).settle()
    job.lose("node0")
    job.settle()
    job.now = 1000.0
    job.settle(needed_hosts=frozenset({"node1"}))
    assert list(job.requests.values()) == [1] and list(job.leases.values()) == ["node1"]
    job.settle(needed_hosts=frozenset())
    assert list(job.requests.values()) == [2] and not job.leases


def test_a_drain_takes_the_host_of_half_a_standby():
    job = FakeDriver(4, hosts_per_replica=2, num_standbys=1).settle()
    job.lose("node3")
    (name,) = job.settle().running
    job.feed(roster_fx.BarHost("node0"))
    job.settle()
    assert view.facts_for_roster(job.state).replaceable == {name}
    job.end(Failure(cause="preempted", detail="it has left"))
    assert job.settle().placed == [["node2", "node1"]]


def test_hosts_with_notice_are_asked_for_as_one_request_while_their_replica_trains():
    job = FakeDriver(2, hosts_per_replica=2).settle()
    for job.now, host in [(100.0, "node0"), (101.0, "node1")]:
        job.feed(ev.NoticeGiven(job.lease_of(host)))
        assert not job.settle().requests
    job.now = 102.0
    assert list(job.settle().requests.values()) == [2]
    job.pool += ["node2", "node3"]
    assert job.settle().placed == [["node0", "node1"]] and len(job.leases) == 4
    job.end(Failure(cause="preempted", detail="it has left"))
    assert job.settle().placed == [["node2", "node3"]] and len(job.all(fx.AcquireHosts)) == 2


def test_hosts_that_are_lost_in_quick_succession_are_asked_for_as_one_request():
    job = FakeDriver(3, hosts_per_replica=3).settle()
    for job.now, host in [(100.0, "node0"), (100.1, "node1"), (100.2, "node2")]:
        assert not job.settle().requests
        job.lose(host)
    assert list(job.settle().requests.values()) == [3]


def test_a_spare_queues_beside_a_request_for_one_host_and_its_failures_are_its_own():
    job = FakeDriver(0, num_spare_hosts=1, max_restarts=1).settle()
    (first,) = job.requests
    for job.now in (11.0, 12.0, 100.0):
        (spare,) = job.settle().requests.keys() - {first}
        del job.requests[spare]
        job.feed(ev.AcquireFailed(spare, "the quota allows one job"))
    job.pool.append("node0")
    assert job.settle().placed == [["node0"]] and not job.all(fx.StopJob)


def test_no_spare_splits_a_request_for_several_hosts():
    job = FakeDriver(1, hosts_per_replica=2, num_spare_hosts=1).settle()
    job.now = 100.0
    assert list(job.settle().requests.values()) == [2] and not job.leases


def test_only_the_failed_rank_s_host_is_retired_and_it_stays_while_its_copy_is_needed():
    job = FakeDriver(3, hosts_per_replica=2, max_host_failures=2).settle(needed_hosts=frozenset({"node1"}))
    for orders in [[roster_fx.BlameHost], [roster_fx.ClearHostFailure], [roster_fx.BlameHost]]:
        job.end(KILLED, *orders)
        assert job.settle().placed == [["node0", "node1"]]
    job.end(KILLED, roster_fx.BlameHost)
    job.now = 1.0
    assert job.settle().placed == [["node0", "node2"]] and "node1" in job.leases.values()
    assert view.facts_for_roster(job.state).leaving_hosts == {"node1"}
    assert "node1" not in job.settle(needed_hosts=frozenset()).leases.values()

    job.now = 600.0
    job.lose("node2")
    job.now = 601.0
    assert job.settle().placed == [["node0", "node1"]] and job.events("host_reinstated")
    assert job.all(fx.ProbeHost).count(fx.ProbeHost(job.lease_of("node1"))) == 1


def test_ranks_are_spawned_during_the_probe_and_start_only_if_it_passes():
    job = FakeDriver(2, startup_seconds=10).settle()
    job.withheld = {fx.ProbeHost}
    job.end(replace(KILLED, rank=0))
    job.settle()
    job.now = 100.0
    assert not job.settle().running and len(job.all(fx.SpawnRanks)) == 2
    job.feed(ev.HostProbed(job.lease_of("node0"), "a GPU is gone"))
    assert job.settle().placed == [["node1"]]
    assert [effect.failure.cause for effect in job.all(fx.ForgetRanks)] == ["signal", "surplus"]

    job.end(replace(KILLED, rank=0))
    job.settle().feed(ev.HostProbed(job.lease_of("node1"), "a GPU is gone"))
    assert job.settle().placed == [["node1"]] and "no other" in job.events("warning")[0]["detail"]


def test_a_death_that_follows_a_peer_s_exception_is_the_cause():
    job = FakeDriver(1, procs_per_host=2).settle()
    (name,) = job.running
    job.feed(roster_fx.Kill(name, Failure(cause="exception", detail="connection reset", rank=0)))
    assert not job.settle().all(fx.KillRanks)
    job.feed(ev.RankExited(name, KILLED))
    assert job.settle().all(fx.ForgetRanks) == [fx.ForgetRanks(name, KILLED)]


def test_a_slow_host_with_no_other_rests_until_a_slot_would_be_empty():
    job = FakeDriver(2, num_standbys=1).settle()
    job.end(Failure(cause="preempted", detail="it has left"), lambda name: roster_fx.ReleaseHosts(name, True))
    job.now = SLOW_HOST_SECONDS - 1
    assert job.settle().placed == [["node1"]] and len(job.leases) == 2
    job.lose("node1")
    assert job.settle().placed == [["node0"]]


def test_requests_that_keep_failing_back_off_and_then_fail_the_job():
    job = FakeDriver(0, max_restarts=2)
    for job.now in (0.0, 0.0, 0.5, 1.0):
        for request in list(job.settle().requests):
            del job.requests[request]
            job.feed(ev.AcquireFailed(request, "no quota"))
    job.tick()
    (stop,) = job.all(fx.StopJob)
    assert (
        len(job.all(fx.AcquireHosts)) == 3 and stop.exit_status == EXIT_FAILED and "no quota" in stop.detail
    )


def test_a_hopeless_request_ends_the_job_only_if_a_replica_waits_for_it():
    job = FakeDriver(1, num_spare_hosts=1).settle()
    job.feed(ev.AcquireFailed(job.requests.popitem()[0], "no such partition", is_hopeless=True))
    assert not job.all(fx.StopJob) and "a spare host" in job.events("warning")[0]["detail"]
    job.lose("node0")
    job.feed(ev.AcquireFailed(job.settle().requests.popitem()[0], "no such partition", is_hopeless=True))
    assert job.all(fx.StopJob) == [fx.StopJob(EXIT_BAD_INPUT, "no such partition")]


def test_a_scale_down_cancels_the_queued_request_and_keeps_the_spare():
    job = FakeDriver(3, hosts_per_replica=2, num_spare_hosts=1).settle()
    assert list(job.settle(size=2).requests.values()) == [1]
    assert list(job.settle(size=3).requests.values()) == [1, 2]
    assert not job.settle(size=1).requests and not job.all(fx.ReleaseHost)


def test_ranks_that_are_never_built_are_ended_with_their_stacks():
    job = FakeDriver(1, startup_seconds=10).settle()
    job.now = 11.0
    job.feed(ev.HostsTick(ev.RosterView(size=1)))
    assert job.all(fx.KillRanks)[0].dumps_stacks and job.all(fx.NoteDeath)[0].failure.cause == "startup"
