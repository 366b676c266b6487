"""Buckets leave during the backward pass, and a gradient that changes afterwards is noticed."""

import pytest
import torch

from torchtitan_monarch.ft.methods import gradients as buckets
from torchtitan_monarch.ft.replica.collectives import OverlappedReduce
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.rendezvous import open_store
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.inner import InnerState

CPU = torch.device("cpu")


class Step:
    """Four layers, of which the first and last share a weight, on a Gloo group of one."""

    def __init__(self):
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
        self.layers[3].weight = self.layers[0].weight
        parameters = list(self.layers.parameters())
        self.backward = Backward(parameters)
        self.backward.learn()
        self.run()
        self.backward.stop()
        inner = InnerState([torch.optim.AdamW(parameters)], [], CPU)
        self.gradients = buckets.Gradients(parameters, inner, CPU, self.backward.order)
        self.store, self.group = open_store("127.0.0.1"), ReplicaGroup("test", "gloo", 30)
        self.group.connect(f"127.0.0.1:{self.store.port}", 0, 0, 1)
        self.overlap = OverlappedReduce(self.group, self.gradients, 0.5)
        self.backward.watch(self.overlap.on_gradient_complete)

    def run(self):
        self.layers.zero_grad()
        self.layers(torch.ones(2, 8)).square().sum().backward()

    def finish(self):
        self.overlap.send_the_rest()
        self.gradients.take_update()
        return self.overlap.is_sound()


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 64)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made = Step()
    yield made
    made.group.abort()


def test_buckets_leave_while_the_pass_goes_on_and_a_tied_weight_leaves_last(step):
    sent, begin = [], step.group.begin_all_reduce
    step.group.begin_all_reduce = lambda part: sent.append(step.layers[1].weight.grad is None) or begin(part)
    step.run()
    assert sent == [True, False, False] and step.finish()
    while step.overlap.wait_for_next():
        pass
    expected = torch.cat([step.layers[number].weight.grad.flatten() for number in (2, 1, 0)]) / 2
    assert torch.equal(step.overlap.total, expected)


def test_a_gradient_that_changes_after_it_has_left_spoils_the_overlap(step):
    step.run()
    step.layers[2].weight.grad.add_(1e-3)
    assert not step.finish() and step.overlap.was_too_early


def test_an_abort_spoils_it_without_disturbing_the_pass(step):
    step.group.abort()
    step.run()
    assert not step.finish() and not step.overlap.was_too_early
