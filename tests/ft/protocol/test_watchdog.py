"""The watchdog's judgement of hangs, silences and stragglers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
