import time

from torchtitan_monarch.chaos.faults import FaultInjector
from torchtitan_monarch.config.schema import ChaosConfig


def test_steps_take_four_times_as_long_also_after_steps_that_were_not_timed(tmp_path, monkeypatch):
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    injector = FaultInjector(ChaosConfig(slow_seconds=10_000), tmp_path)
    injector.inject("slow")
    for last_step_seconds in (1.0, 1.0, 1.0, 4.0, 4.0, 5.0):
        injector.slow_down(last_step_seconds)
    assert sleeps == [3.0] * 5 + [6.0]
