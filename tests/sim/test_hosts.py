"""The hosts' machine in simulated jobs, and that the simulator catches code that misuses hosts."""

import pytest
from msgspec.structs import replace
from simulator import runs
from simulator.checks import Violation
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.hosts import losses, pool, view

LONE = "replicas=1 copies=True hosts_per_replica=2 spares=1 sync_steps=1 save_steps=0 quiet_at=40"
LOST_HOST = f"{LONE}\nlose_host at=10 slot=0 number=1"
RETIRED_HOST = "replicas=1 copies=True sync_steps=1 save_steps=0 max_host_failures=1\ncrash at=10"
TWO_HALVES = """
replicas=2 copies=True hosts_per_replica=2 sync_steps=1 save_steps=0 quiet_at=60
withhold_hosts at=5
lose_host at=10 slot=0 number=1
lose_host at=10 slot=1 number=2
"""


def restarts(job):
    return [event.get("is_from_memory", False) for event in job.events("job_restarted")]


@pytest.mark.parametrize(("fault", "seconds"), [("lose_host", 5), ("power_cut", 25)])
def test_a_lone_replica_keeps_its_other_host_and_takes_the_spare(play, fault, seconds):
    job = play(LONE, f"{fault} at=10 slot=0 number=1", "withhold_hosts at=5")
    [spare] = next(filter(None, job.values("spare_hosts", "hosts")))
    (lost, kept), after = job.values("replica_started", "hosts")
    assert after == [spare, kept] and job.events("host_replaced", host=lost, was_spare=True)
    assert restarts(job) == [True] and job.commits_between(11, 10 + seconds)


def test_a_drain_of_a_lone_replica_s_host_needs_one_other_and_loses_no_step(play):
    job = play(LONE, "pool=3", "drain_host at=10 slot=0 number=2", "drain at=20 slot=0")
    assert job.values("answer", "exit_status") == [0, 1]
    (kept, drained), after = job.values("replica_started", "hosts")
    assert after[0] == kept and job.values("host_released", "host") == [drained]
    steps = job.values("commit", "step")
    assert steps == sorted(set(steps)) and job.saved is None and not job.events("replica_failed")


def test_a_retired_host_is_kept_until_its_copy_is_safe_elsewhere(play):
    job = play(RETIRED_HOST, "crash at=11 phase=training")
    assert len(job.events("host_retired")) == 2 and restarts(job) == [True, True]


def test_two_half_replicas_go_on_as_one_while_there_are_no_hosts(play):
    job = play(TWO_HALVES)
    assert restarts(job) == [True] and job.commits_between(15, 20)


def test_a_store_that_reports_counts_although_its_host_s_agent_is_silent(play, monkeypatch):
    facts = view.facts_for_roster

    def with_dead_agents(s):
        return replace(facts(s), silent_hosts=frozenset(held.host for held in s.hosts.values()))

    monkeypatch.setattr(view, "facts_for_roster", with_dead_agents)
    job = play(LONE, "crash at=25")
    assert restarts(job) == [True] and job.values("replica_failed", "cause") == ["signal"]


def never_join_halves(monkeypatch):
    monkeypatch.setattr(pool, "_join_partial_groups", lambda s: s)


def never_release(monkeypatch):
    monkeypatch.setattr(pool, "release_hosts", lambda s, out: s)


def release_what_is_needed(monkeypatch):
    view_of_roster = view.view_of_roster
    monkeypatch.setattr(
        view, "view_of_roster", lambda s: replace(view_of_roster(s), needed_hosts=frozenset())
    )


def use_a_host_twice(monkeypatch):
    monkeypatch.setattr(pool, "_choose", lambda s, ready, count: list(s.hosts.values())[:count])
    monkeypatch.setattr(pool, "release_hosts", lambda s, out: s)


def put_new_hosts_last(monkeypatch):
    place = pool._place

    def place_in_order(s, group, chosen, out):
        return place(s, replace(group, leases=(*group.held, *[None] * group.num_vacant)), chosen, out)

    monkeypatch.setattr(pool, "_place", place_in_order)


def give_up_the_whole_group(monkeypatch):
    take_out = losses.take_out

    def take_all_out(s, lease, reason, out):
        for other in set(s.group_of(lease).held) - {lease}:
            s = take_out(s, other, "surplus", out)
        return take_out(s, lease, reason, out)

    monkeypatch.setattr(losses, "take_out", take_all_out)


@pytest.mark.parametrize(
    ("sabotage", "scenario", "says"),
    [
        (never_join_halves, TWO_HALVES, "a slot is empty"),
        (never_release, RETIRED_HOST, "is not given back"),
        (release_what_is_needed, RETIRED_HOST, "given back with the only copy"),
        (use_a_host_twice, f"{LONE} spares=0\nscale at=10 number=2", "still has"),
        (put_new_hosts_last, LOST_HOST, "has changed its place"),
        (give_up_the_whole_group, LOST_HOST, "is sound, and is given up"),
    ],
)
def test_the_checks_catch_a_misuse_of_hosts(monkeypatch, sabotage, scenario, says):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=says):
        runs.run(Scenario.parse(scenario))
