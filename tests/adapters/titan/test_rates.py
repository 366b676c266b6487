"""A job that its data bounds reads TorchTitan's schedule between two steps, after it has lost work."""

from types import SimpleNamespace

import pytest
import torch

from torchtitan_monarch.adapters.titan.adapter import TitanAdapter
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config_registry import load

PEAK, WARMUP_STEPS, STEPS = 0.5, 14, 40


@pytest.mark.main
def test_the_rate_never_passes_its_peak():
    config = load("quickstart", [f"--lr_scheduler.warmup_steps={WARMUP_STEPS}"])
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=PEAK)
    schedule = config.optim.lr_scheduler if is_0_4() else config.lr_scheduler
    adapter = TitanAdapter.__new__(TitanAdapter)
    schedulers = schedule.build(optimizers=[optimizer], training_steps=STEPS)
    adapter._engine = SimpleNamespace(optim=SimpleNamespace(lr_schedulers=schedulers))

    def rate_at(step):
        adapter.set_rate(step)
        return optimizer.param_groups[0]["lr"]

    rates = [rate_at(tenths / 10) for tenths in range(10 * STEPS)]
    assert max(rates) == rate_at(WARMUP_STEPS - 0.1) == PEAK
    assert rate_at(2.5) == pytest.approx(PEAK * 3.5 / WARMUP_STEPS)
