"""`loop.Run` in this process: its data, and the loops that it refuses."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from torchtitan_monarch import loop
from torchtitan_monarch.adapters.pytorch import checks
from torchtitan_monarch.adapters.pytorch.buffers import ModelBuffers
from torchtitan_monarch.adapters.pytorch.data import NumberLoader, SampleNumbers
from torchtitan_monarch.errors import ConfigError

SAMPLES = torch.arange(10.0)[:, None]


def new_run(loader=None, **arguments):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters())
    loader = DataLoader(SAMPLES, 4) if loader is None else loader
    return model, optimizer, loop.Run(model, optimizer, loader, **arguments)


def read(loader, **arguments):
    model, _, run = new_run(loader, **arguments)
    batches = []
    for batch in run:
        run.backward(model(batch).mean())
        batches.append(batch.flatten().int().tolist())
    return batches


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(num_workers):
    batches = read(DataLoader(SAMPLES, 4, shuffle=True, num_workers=num_workers), epochs=3)
    assert list(map(len, batches)) == [4] * 7 + [2]
    samples = [sample for batch in batches for sample in batch]
    epochs = {tuple(samples[start : start + 10]) for start in (0, 10, 20)}
    assert len(epochs) == 3 and all(sorted(epoch) == list(range(10)) for epoch in epochs)


def test_drop_last_leaves_out_what_the_loader_would():
    assert read(DataLoader(SAMPLES, 4, drop_last=True), epochs=2) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2


def test_a_step_has_the_mean_gradient_of_its_rows_although_its_last_batch_is_short():
    model, _, run = new_run(epochs=1, accumulation_steps=3)
    gradients = [model.weight.grad.item() for batch in run if run.backward(model(batch).mean())]
    assert gradients == [pytest.approx(4.5)]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_loop_that_clears_its_gradients_with_each_batch_loses_none(set_to_none):
    model, optimizer, run = new_run(epochs=1, accumulation_steps=3)
    for batch in run:
        optimizer.zero_grad(set_to_none)
        if run.backward(model(batch).mean()):
            gradient = model.weight.grad.item()
    assert gradient == pytest.approx(4.5)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        (None, {}, "one of steps= and epochs="),
        (None, {"steps": 1e3}, "set it to an integer"),
        (None, {"epochs": float("nan")}, "a number above 0"),
        (None, {"steps": 1, "scheduler": object()}, "not a torch LRScheduler"),
        (SAMPLES, {"steps": 1}, "wrap it in a torch DataLoader"),
        (DataLoader(Stream(), 2), {"steps": 1}, "IterableDataset"),
        (DataLoader(SAMPLES, batch_sampler=[[0]]), {"steps": 1}, "no batch_size"),
        (DataLoader(SAMPLES, 11, drop_last=True), {"steps": 1}, "not one batch"),
        (DataLoader(SAMPLES, sampler=WeightedRandomSampler([1] * 10, 10)), {"steps": 1}, "in its own way"),
    ],
)
def test_bad_arguments_are_refused(loader, arguments, message):
    with pytest.raises(ConfigError, match=message):
        new_run(loader, **arguments)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run, loss, optimizer: loss.backward(), "without calling run.backward"),
        (lambda run, loss, optimizer: (run.backward(loss), run.backward(loss)), "one loss for each batch"),
        (lambda run, loss, optimizer: (run.backward(loss), optimizer.step()), "not complete"),
        (lambda run, loss, optimizer: iter(run), "give it epochs="),
    ],
)
def test_a_loop_that_would_train_wrongly_is_refused(body, message):
    model, optimizer, run = new_run(steps=2, accumulation_steps=2)
    with pytest.raises(ConfigError, match=message):
        for batch in run:
            body(run, model(batch).mean(), optimizer)


def test_state_that_a_heal_would_miss_is_refused():
    model = nn.BatchNorm1d(1)
    with pytest.raises(ConfigError, match="weights that the model does not"):
        checks.check_weights(model, [optim.SGD(nn.Linear(1, 1).parameters())])
    with pytest.raises(ConfigError, match="nothing averages the gradient"):
        checks.check_parallelism(model, num_ranks=2)
    with pytest.raises(ConfigError, match="replaces its buffer running_mean"), ModelBuffers(model).kept():
        model.running_mean = model.running_mean + 1
    lr_scheduler.StepLR(optimizer := optim.SGD(model.parameters()), 1)
    with pytest.raises(ConfigError, match="pass it as scheduler="):
        loop.Run(model, optimizer, DataLoader(SAMPLES), steps=1)


def test_a_resume_refuses_other_data():
    saved = NumberLoader(SampleNumbers(per_epoch=10, per_pass=2)).state_dict()
    NumberLoader(SampleNumbers(per_epoch=10, per_pass=4)).load_state_dict(saved)
    with pytest.raises(ConfigError, match="samples was 10, and is now 12"):
        NumberLoader(SampleNumbers(per_epoch=12, per_pass=2)).load_state_dict(saved)
