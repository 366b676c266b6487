"""Which faults the [chaos] table arms, and for whom."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_monarch.chaos.plan import FaultPlan
from torchtitan_monarch.config.schema import ChaosConfig, MonarchConfig
from torchtitan_monarch.errors import ConfigError

seeded = settings(derandomize=True, max_examples=200, deadline=None)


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


def test_a_job_that_has_restarted_trains_for_a_whole_interval():
    plan = FaultPlan(ChaosConfig(enable=True, interval_seconds=3), 1)
    plan.tick(0)
    plan.pause()
    assert [now for now in range(10, 17) if plan.tick(now)] == [13, 16]


def test_the_loss_of_a_spare_is_refused_in_a_job_with_none():
    config = ChaosConfig(enable=True, kinds=["spare_loss"])
    config.check_targets(1, MonarchConfig(num_spare_hosts=1))
    with pytest.raises(ConfigError, match="num_spare_hosts"):
        config.check_targets(1, MonarchConfig())
