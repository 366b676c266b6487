"""The roster's pure decisions: hangs, stragglers, restarts, retirements and the chaos plan."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_monarch.chaos.plan import FaultPlan
from torchtitan_monarch.config.schema import ChaosConfig
from torchtitan_monarch.ft.protocol.restart_policy import HostFailures, restart_delay
from torchtitan_monarch.ft.protocol.watchdog import LastPulse, Pulse, StepTimes, find_stall, pulse_seconds

seeded = settings(derandomize=True, max_examples=200, deadline=None)


@seeded
@given(
    st.lists(st.sampled_from(["startup", "wait", "seek", "validate", "save"]), min_size=1), st.floats(0, 1e7)
)
def test_a_replica_that_pulses_is_never_blamed_for_anything_but_compute(activities, seconds):
    signs = [LastPulse(Pulse(activity, 5, seconds), 0.5, 0.5) for activity in activities]
    assert find_stall(signs, 10, 0.5) is None


@seeded
@given(st.integers(1, 10_000), st.none() | st.floats(1, 1000))
def test_pulses_thin_out_in_a_large_job_but_stay_well_inside_the_timeout(num_ranks, timeout):
    assert 0.5 <= pulse_seconds(num_ranks, timeout) <= min(timeout or 20, 8) / 2
    assert min(num_ranks, 800) / pulse_seconds(num_ranks, None) <= 200.001


def test_a_step_that_never_ends_is_a_hang_unless_a_rank_is_compiling():
    stuck, compiling = Pulse("compute", 7, 11.0), Pulse("compute", 7, 0.0, is_compiling=True)
    assert find_stall([LastPulse(stuck, 0, 0)] * 2, 10, 0.5).description == "step 7 has not finished in 10 s"
    assert find_stall([LastPulse(stuck, 0, 0), LastPulse(compiling, 0, 0)], 10, 0.5) is None


@pytest.mark.parametrize(
    ("activity", "limit"), [("compute", 10), ("wait", 10), ("save", 30), ("startup", 120)]
)
def test_the_silent_rank_is_the_culprit(activity, limit):
    stall = find_stall([LastPulse(Pulse("wait"), 0, 0), LastPulse(Pulse(activity), 5, 0)], 10, 0.5)
    assert (stall.kind, stall.rank, stall.limit_seconds) == ("frozen", 1, limit)


@pytest.mark.parametrize("host_silence", [None, 5])
def test_a_rank_is_only_silent_if_its_host_is_not_heard_either(host_silence):
    assert find_stall([LastPulse(Pulse("wait"), 5, host_silence)], 10, 0.5).kind == "silent"


def test_the_timeout_is_learned_from_the_slowest_step_unless_it_is_set():
    learned, fixed = StepTimes(None), StepTimes(7)
    assert learned.timeout_seconds == 300
    for seconds, expected in [(0.1, 20), (45.0, 450), (0.1, 450)]:
        for pace in (learned, fixed):
            pace.observe(0, Pulse(step_seconds=(seconds,)))
        assert (learned.timeout_seconds, fixed.timeout_seconds) == (expected, 7)


def test_only_a_persistent_straggler_is_named_and_only_once():
    pace, named = StepTimes(None), []
    for pulse in range(30):
        for slot, seconds in enumerate([1.0, 9.0 if pulse % 5 else 1.0, 3.0, 1.0, 1.0]):
            pace.observe(slot, Pulse(step_seconds=(seconds,)))
        named += pace.new_stragglers()
    assert named == [2]


def test_restarts_back_off_and_a_slot_that_was_given_up_rests_for_up_to_an_hour():
    delays = [restart_delay(count, max_restarts=4, backoff_seconds=20) for count in range(1, 9)]
    assert delays == [0, 20, 40, 60, 1200, 2400, 3600, 3600]


def test_a_host_is_retired_for_failures_within_an_hour():
    record = HostFailures(3)
    times = [("a", 0), ("a", 3000), ("b", 3001), ("a", 3700), ("a", 3800)]
    assert [record.record_failure(host, now) for host, now in times] == [False] * 4 + [True]
    record.record_failure("b", 3900), record.clear_last_failure("b")
    assert not record.record_failure("b", 3901)


def test_a_retirement_ends_and_each_is_longer_than_the_last():
    record = HostFailures(3)
    assert record.retire("a", 100) == 600
    assert [record.take_rested(now) for now in (699, 700, 701)] == [[], ["a"], []]
    assert [record.retire("a", 1000) for _ in range(7)] == [1200, 2400, 4800, 9600, 19200, 21600, 21600]


@seeded
@given(st.integers())
def test_chaos_is_seeded_and_protects_no_replica(seed):
    config = ChaosConfig(enable=True, interval_seconds=1, kinds=["kill", "nan"], seed=seed, max_faults=200)

    def faults():
        plan = FaultPlan(config, 4)
        for now in range(300):
            plan.tick(now)
        return [plan.armed_for(slot) for slot in range(4)]

    assert faults() == faults()
    assert all(faults()) and sum(map(len, faults())) == 200


@pytest.mark.parametrize("size", [2, 6])
def test_chaos_draws_among_the_slots_of_a_resized_job(size):
    plan = FaultPlan(ChaosConfig(enable=True, interval_seconds=1), 4)
    for now in range(100):
        plan.tick(now, size)
    assert [slot for slot in range(8) if plan.armed_for(slot)] == list(range(size))
