"""The outlier guard passes healthy runs of any shape, and holds back blow-ups."""

from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_monarch.ft.protocol import outliers
from torchtitan_monarch.ft.protocol.messages import Update

seeded = settings(derandomize=True, max_examples=100, deadline=None)
FACTOR = 10


def sync(reference_norms, norms, lr_sum):
    """Return which updates are left out, and the reference norms afterwards."""
    usual = outliers.scaled(reference_norms[0], lr_sum) if reference_norms else 0.0
    updates = [Update(tokens=(1,), norms=(norm,), lr_sums=(lr_sum,), usual_norms=(usual,)) for norm in norms]
    flags = outliers.find_outliers(updates, FACTOR)
    accepted = [update for update, flag in zip(updates, flags, strict=True) if not flag]
    return flags, outliers.next_reference_norms(
        reference_norms, [0], accepted
    ) if accepted else reference_norms


def healthy_run(random, warmup_steps, first_steps, round_steps, max_replicas):
    """A fragment's first sync may come early. An update grows with the sum of its rates, or its root."""
    reference_norms, step, power = {}, 0, random.uniform(0.5, 1)
    for steps in [first_steps, *[round_steps] * 20]:
        lr_sum = sum(min(1, (step + n + 1) / warmup_steps) for n in range(steps))
        norms = [lr_sum**power * random.uniform(0.5, 2) for _ in range(random.randint(1, max_replicas))]
        flags, reference_norms = sync(reference_norms, norms, lr_sum)
        assert not any(flags)
        step += steps
    return reference_norms, norms, lr_sum


shapes = st.tuples(st.integers(1, 5000), st.integers(1, 5), st.integers(1, 200), st.sampled_from([1, 2, 8]))


@seeded
@given(st.randoms(use_true_random=True), shapes)
def test_long_warm_ups_one_replica_and_changes_of_members_pass(random, shape):
    reference_norms, _, _ = healthy_run(random, *shape)
    assert reference_norms[0].norm > 0


@seeded
@given(st.randoms(use_true_random=True), shapes, st.sampled_from([1e4, 1e12, float("inf"), float("nan")]))
def test_a_blow_up_that_all_share_is_held_back(random, shape, growth):
    reference_norms, norms, lr_sum = healthy_run(random, *shape)
    flags, after = sync(reference_norms, [norm * growth for norm in norms], lr_sum)
    assert all(flags) and after == reference_norms


@seeded
@given(st.floats(0.01, 100), st.floats(0.01, 100))
def test_the_death_of_its_peer_makes_no_sound_update_an_outlier(norm, peer_norm):
    _, reference_norms = sync({}, [1.0], 1.0)
    assert sync(reference_norms, [norm], 1.0)[0][0] <= sync(reference_norms, [norm, peer_norm], 1.0)[0][0]


def test_one_large_update_is_left_out_but_a_spike_that_all_share_is_not():
    _, reference_norms = sync({}, [1.0], 1.0)
    assert sync(reference_norms, [11.0, 1.0], 1.0)[0] == [True, False]
    assert sync(reference_norms, [1.0, 0.01], 1.0)[0] == [False, False]
    assert sync(reference_norms, [50.0, 40.0], 1.0)[0] == [False, False]
