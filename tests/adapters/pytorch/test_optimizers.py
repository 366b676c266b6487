"""A script's optimizers and schedulers can be put at any step."""

import copy
import random

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from torchtitan_monarch.adapters.pytorch.optimizers import SeekableSchedule, create_state
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state.inner import InnerState

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 7, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 90)], [10]
    ),
    "chain": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_is_put_at_any_step_whether_or_not_the_script_steps_it(make):
    plain, ours = (optim.AdamW([nn.Parameter(torch.ones(1))]) for _ in range(2))
    plain_scheduler, scheduler, expected = make(plain), make(ours), []
    for _ in range(100):
        expected.append((plain.param_groups[0]["lr"], plain.param_groups[0]["betas"]))
        plain.step(), plain_scheduler.step()
    rates, draws = SeekableSchedule([ours], [scheduler]), random.Random(0)
    for step in [0, 1, 2, 2, 70, *draws.choices(range(100), k=60)]:
        rates.move_to(step)
        assert (ours.param_groups[0]["lr"], ours.param_groups[0]["betas"]) == expected[step]
        if draws.random() < 0.5:
            ours.step(), scheduler.step()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        *((kind, {}) for kind in (optim.AdamW, optim.SGD, optim.RMSprop, optim.Adafactor, optim.Adagrad)),
        *((kind, {}) for kind in (optim.Adamax, optim.Adadelta, optim.RAdam, optim.Muon)),
    ],
)
def test_an_optimizer_whose_state_was_made_early_steps_as_a_new_one(kind, arguments):
    models = [plain := nn.Linear(3, 3, bias=False), copy.deepcopy(plain)]
    optimizers = [kind(model.parameters(), **arguments) for model in models]
    create_state(optimizers[1])
    InnerState(optimizers[1:], [], torch.device("cpu")).clear()
    for model, optimizer in list(zip(models, optimizers, strict=True)) * 3:
        model(torch.eye(3)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    assert torch.equal(models[0].weight, models[1].weight)


@pytest.mark.parametrize("kind", [optim.NAdam, optim.ASGD, optim.Rprop, optim.LBFGS, optim.SparseAdam])
def test_an_optimizer_that_zeros_would_not_renew_is_refused(kind):
    with pytest.raises(ConfigError, match=f"This {kind.__name__} cannot be healed"):
        create_state(kind(nn.Linear(3, 3).parameters()))
