import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.diloco import DiLoCo, fixed_rule_of
from torchtitan_monarch.ft.protocol.outer_rule import adaptive, with_short_memory
from torchtitan_monarch.ft.protocol.schedule import Schedule, balance

seeded = settings(derandomize=True, max_examples=300, deadline=None)


@seeded
@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 4), st.integers(0, 3), st.integers(1, 200))
def test_each_fragment_syncs_once_a_round_and_all_at_the_end(fragments, interval, delay, spare, end):
    round_steps = fragments * interval + spare
    schedule, committed, last_sync = Schedule(round_steps, fragments, min(delay, interval - 1)), 0, {}
    while not (sync := schedule.next_sync(committed, end)).is_last:
        assert committed < sync.start <= sync.step < end
        (fragment,) = sync.fragments
        assert sync.step - last_sync.get(fragment, sync.step - round_steps) == round_steps
        committed = last_sync[fragment] = sync.step
    assert (sync.start, sync.step, sync.fragments) == (end, end, tuple(range(fragments)))
    assert end - committed <= -(-round_steps // fragments)


def test_the_default_delay_is_a_tenth_of_the_steps_between_syncs():
    def delay(**settings):
        return DiLoCo.schedule(FaultToleranceConfig(**settings)).delay_steps

    assert [delay(), delay(sync_steps=9), delay(sync_steps=100, num_fragments=2)] == [2, 0, 5]
    assert delay(sync_delay_steps=7) == 7


@seeded
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=50), st.integers(1, 8))
def test_fragments_hold_everything_once_and_differ_by_one_item_at_most(sizes, count):
    fragments = balance(sizes, count)
    assert sorted(index for fragment in fragments for index in fragment) == list(range(len(sizes)))
    totals = [sum(sizes[index] for index in fragment) for fragment in fragments]
    assert len(totals) == count and max(totals) - min(totals) <= max(sizes)


@seeded
@given(st.integers(1, 120), st.integers(1, 4), st.integers(1, 3000))
def test_growing_rounds_keep_every_multiple_and_end_at_full_length(round_steps, fragments, end):
    fragments = min(fragments, round_steps)
    schedule, commits = Schedule(round_steps, fragments, round_steps // fragments // 10), [0]
    while not (sync := schedule.next_sync(commits[-1], end, grows=True)).is_last:
        assert commits[-1] < sync.start <= sync.step < end
        if commits[-1] >= schedule.grown_at:
            assert sync == schedule.next_sync(commits[-1], end)
        else:
            assert len(sync.fragments) == fragments
            assert sync.round_steps == sync.step - commits[-1] <= 2 + (sync.step + round_steps) / 20
        commits.append(sync.step)
    assert set(range(0, end, round_steps)) <= set(commits)


def test_the_adaptive_rules_gain_follows_the_replicas_and_not_the_round():
    for round_steps in (1, 20, 100):
        gains = [adaptive(count, round_steps, 2000, 4000).gain for count in (1, 4, 16, 1000)]
        assert gains == pytest.approx([2, 4, 8, 8])
    gains = [adaptive(16, 20, step, 4000).gain for step in (500, 1000, 3600, 3800, 4000)]
    assert gains == pytest.approx([4.5, 8, 8, 4.5, 1])


def test_the_adaptive_rules_memory_grows_and_its_lookahead_is_at_most_nesterovs():
    momenta = [adaptive(4, 20, step, 10**6).momentum for step in (1000, 4000, 500_000)]
    assert [20 / (1 - momentum) for momentum in momenta] == pytest.approx([250, 1000, 2000])
    for count, round_steps, step in itertools.product((1, 4, 1000), (1, 20, 500), (1, 20, 500, 999, 1000)):
        sgd = adaptive(count, round_steps, step, 1000)
        assert 0 <= sgd.lookahead <= sgd.momentum + 1e-12 < 1


def test_a_stored_runs_short_memory_gives_one_replica_plain_training_and_fades_at_the_end():
    assert with_short_memory(1, 20, 0.5).gain == with_short_memory(16, 20, 1.0).gain == 1
    assert [with_short_memory(count, 20, 0.5).momentum for count in (4, 16, 1000)] == [0.5, 0.75, 0.85]
    gains = [with_short_memory(4, round_steps, 0.5).gain for round_steps in (5, 20, 100)]
    assert gains[0] < gains[1] == gains[2]


@pytest.mark.parametrize("key", [{"outer_lr": 0.7}, {"outer_momentum": 0.9}, {"outer_nesterov": True}])
def test_any_outer_key_keeps_the_meaning_of_release_1(key):
    settings = FaultToleranceConfig(**key)
    assert settings.sets_outer_key and fixed_rule_of(settings) == (0.7, 0.9, True, None)
