"""A closed gate changes nothing, and a step that has missed its gate has plain AdamW's bits.

On the CPU the kernels run at once, so they always find the gate closed. tests/hardware has the open gate.
"""

import copy

import pytest
import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.replica.optimizer_gate import OptimizerGate


def test_only_an_allowed_step_counts_and_it_counts_once():
    model = torch.nn.Linear(4, 4)
    plain_model = copy.deepcopy(model)
    optimizer, plain = (torch.optim.AdamW(each.parameters(), fused=True) for each in (model, plain_model))
    assert OptimizerGate.fits([optimizer])
    state = SharedState([model], [optimizer], torch.device("cpu"), FaultToleranceConfig())
    gate = OptimizerGate(state, [optimizer])

    for number, is_allowed in enumerate([True, False, True, False, True]):
        assert gate.is_ready()
        for each in (model, plain_model):
            each.zero_grad()
            each(torch.full((2, 4), float(number))).square().sum().backward()
        if not is_allowed:
            model.weight.grad.fill_(torch.nan)
        with state.inner.framework_step(is_replayed=False):
            assert gate.step(optimizer.step, lambda is_allowed=is_allowed: is_allowed) == is_allowed
        if is_allowed:
            plain.step()
        torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0
        )

    assert state.inner.lr_sum == pytest.approx(3e-3)
    assert not gate.is_ready()  # It has missed three times in a row.


def test_an_optimizer_that_could_act_outside_the_gate_does_not_fit():
    weights = list(torch.nn.Linear(4, 4).parameters())

    class Clamping(torch.optim.AdamW):
        def step(self):
            super().step()

    hooked = torch.optim.AdamW(weights, fused=True)
    hooked.register_step_post_hook(lambda *_: None)
    others = [torch.optim.AdamW(weights), torch.optim.SGD(weights, fused=True), Clamping(weights, fused=True)]
    assert not any(OptimizerGate.fits([each]) for each in (hooked, *others))
