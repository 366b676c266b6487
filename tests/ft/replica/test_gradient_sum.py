"""Gradients are summed in place over real Gloo groups, and a gradient that changes too late is noticed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from torchtitan_monarch.ft.methods import gradients as buckets
from torchtitan_monarch.ft.patches import watched_gradients
from torchtitan_monarch.ft.patches.private_names import version_of
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Workers
from torchtitan_monarch.ft.replica import gradient_sum
from torchtitan_monarch.ft.replica.collectives import describe_failure
from torchtitan_monarch.ft.replica.gradient_sum import GradientSum
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.rendezvous import open_store
from torchtitan_monarch.ft.replica.workers_group import WorkersGroup
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.threads import AbandonedError

CPU = torch.device("cpu")


def nothing():
    pass


class Model(torch.nn.Module):
    """It has large and small weights, a tied one, and one whose gradient is a view of an activation's."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        self.layers[3].weight = self.layers[0].weight
        self.offset = torch.nn.Parameter(torch.zeros(64))
        with torch.no_grad():
            for number, weight in enumerate(self.parameters()):
                weight.copy_(torch.arange(weight.numel()).add(number).sin().view_as(weight))

    def forward(self, inputs):
        return self.layers[2:](self.layers[:2](inputs) + self.offset.view(8, 8)).square().sum()


class Replica:
    def __init__(self, number, dtype=torch.float32):
        self.model = Model().to(dtype)
        self.inputs = torch.arange(64).mul(number + 1).cos().view(8, 8).to(dtype)
        self.weights = list(self.model.parameters())
        self.backward = Backward(self.weights)
        self.backward.learn()
        self.run()
        self.backward.stop()
        self.own = [weight.grad.clone() for weight in self.weights]
        inner = InnerState([torch.optim.AdamW(self.weights)], [], CPU)
        self.buckets = buckets.Gradients(self.weights, inner, CPU, self.backward.order).buckets
        self.group = ReplicaGroup("test", "gloo", 60)

    def run(self):
        self.model.zero_grad()
        self.model(self.inputs).backward()

    def begin(self, scale=1.0, is_static=False):
        self.rider = torch.zeros(2)
        self.sum = GradientSum(
            self.group, self.buckets, None, scale=scale, is_static=is_static, riders=[self.rider]
        )
        self.backward.watch(self.sum.on_gradient_complete)

    def was_too_early(self):
        return self.sum.was_too_early(self.backward.completed_again())

    def finish(self):
        self.sum.send(self.buckets)
        self.sum.finish(nothing, nothing)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = open_store("127.0.0.1")
    yield f"127.0.0.1:{store.port}"


@pytest.fixture
def connected(monkeypatch, store):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 64)
    monkeypatch.setattr(gradient_sum, "LARGE_ELEMENTS", 64)
    made = []

    def connect(size, dtype=torch.float32):
        made.extend(Replica(number, dtype) for number in range(size))
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(lambda number: made[number].group.connect(store, 0, number, size), range(size)))
        return made

    yield connect
    for replica in made:
        replica.group.abort()


def test_buckets_leave_during_the_pass_and_the_sum_is_made_in_place(connected):
    replicas = connected(2)
    first = replicas[0]
    sent = []
    begin = first.group.begin_all_reduce

    def record(tensor):
        sent.append((tensor.data_ptr(), first.model.layers[1].weight.grad is None))
        return begin(tensor)

    first.group.begin_all_reduce = record
    for replica, scale in zip(replicas, (0.25, 0.75), strict=True):
        replica.begin(scale)
        replica.run()
        assert not replica.was_too_early()
        replica.rider += 3
        replica.sum.send(replica.buckets)
    for replica in replicas:
        replica.finish()

    assert first.rider.tolist() == [6, 6]
    assert sent[0][1] and not sent[-1][1]
    assert first.model.layers[2].weight.grad.data_ptr() in dict(sent)
    for number, weight in enumerate(first.weights):
        assert torch.equal(weight.grad, 0.25 * first.own[number] + 0.75 * replicas[1].own[number])
        assert torch.equal(weight.grad, replicas[1].weights[number].grad)


def test_16_bit_gradients_of_three_replicas_are_rounded_once(connected):
    replicas = connected(3, torch.bfloat16)
    for replica in replicas:
        replica.begin()
        replica.run()
        replica.sum.send(replica.buckets)
    replicas[0].finish()
    for number, weight in enumerate(replicas[0].weights):
        assert torch.equal(weight.grad, sum(each.own[number].double() for each in replicas).bfloat16())


def test_gloo_never_has_the_memory_of_static_gradients(connected):
    first, second = connected(2)
    for replica in (first, second):
        replica.begin(is_static=True)
        replica.run()
        replica.sum.send(replica.buckets)
    second.finish()
    assert all(torch.equal(weight.grad, own) for weight, own in zip(first.weights, first.own, strict=True))


@pytest.mark.parametrize("change", ["in place", "replaced", "data in place", "data replaced", "another pass"])
def test_a_gradient_that_changes_after_it_has_left_is_noticed(connected, change):
    [replica] = connected(1)
    replica.begin()
    replica.run()
    weight = replica.model.layers[2].weight
    if change == "in place":
        weight.grad.add_(1e-3)
    elif change == "replaced":
        weight.grad = weight.grad + 1e-3
    elif change == "data in place":
        weight.grad.data.add_(1e-3)
    elif change == "data replaced":
        weight.grad.data = weight.grad + 1e-3
    else:
        weight.sum().backward()
    assert replica.was_too_early()
    assert {type(each.grad) for each in replica.weights} == {torch.Tensor}


@pytest.mark.parametrize(
    ("use", "is_change"),
    [
        (lambda gradient: gradient.to_local().mul_(2), True),
        (lambda gradient: gradient.data.mul_(2), True),
        (lambda gradient: gradient.mul_(2), True),
        (lambda gradient: gradient * 2, False),
    ],
)
def test_a_change_of_a_sharded_gradient_is_counted(monkeypatch, use, is_change):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        gradient = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        before = version_of(gradient)
        watched_gradients.watch(gradient)
        use(gradient)
        watched_gradients.unwatch(gradient)
        assert (version_of(gradient) != before) == is_change and type(gradient) is DTensor
        assert gradient.to_local().tolist() == [2 if is_change else 1] * 4
    finally:
        dist.destroy_process_group()


def test_gradients_that_share_their_memory_are_each_summed_once(connected):
    replicas = connected(2)
    for replica in replicas:
        replica.weights = [torch.zeros(64, requires_grad=True) for _ in range(2)]
        first, second = replica.weights
        ((first.view(8, 8) + second.view(8, 8)) * replica.inputs).sum().backward()
        assert first.grad.data_ptr() == second.grad.data_ptr()
        replica.buckets = [[first], [second]]
        replica.sum = GradientSum(replica.group, replica.buckets, None, scale=0.5, is_static=False)
        replica.sum.send(replica.buckets)
    replicas[0].finish()
    for weight in replicas[0].weights:
        assert torch.equal(weight.grad, sum(0.5 * each.inputs for each in replicas).view(-1))


def test_a_lost_peer_is_told_of_in_plain_words(connected):
    replica, peer = connected(2)
    peer.group.abort()
    with pytest.raises(RuntimeError) as raised:
        replica.group.all_reduce(torch.zeros(1))
    assert describe_failure(raised.value) == ("another replica has closed its connection", False)
    assert describe_failure(RuntimeError("[/src/gloo/x.cc:12] bad size\nframes")) == ("bad size", True)


def test_the_warm_up_notices_a_change_that_torch_does_not_count():
    model = Model()
    backward = Backward(model.parameters())
    backward.learn()
    model(torch.ones(8, 8)).backward()
    model.layers[2].weight.grad.data.clamp_(-0.1, 0.1)
    backward.stop()
    assert not backward.are_gradients_final and Replica(0).backward.are_gradients_final


def test_an_abort_does_not_disturb_the_pass_and_fails_the_sum(connected):
    [replica] = connected(1)
    replica.begin()
    replica.group.abort()
    replica.run()
    with pytest.raises(RuntimeError, match="was aborted"):
        replica.finish()


def test_a_wait_for_a_peer_that_never_comes_can_be_given_up(connected):
    replica, _ = connected(2)
    replica.begin()
    replica.run()

    def give_up():
        raise AbandonedError("it was cancelled")

    with pytest.raises(AbandonedError):
        replica.sum.finish(give_up, nothing)


def test_workers_exchange_messages_of_any_size_and_refuse_a_wrong_signature(store):
    workers = Workers((Member(0, 0), Member(3, 1)), "test", store)
    sent = [(b"", b"a"), (b"b" * 5000, b"c"), (b"d", b"e" * 300)]

    def take_part(place):
        group = WorkersGroup(workers, workers.members[place], "secret", 60)
        group.connect(0)
        received = [tuple(group.exchange("kind", each[place], nothing)) for each in sent]
        with pytest.raises(AbandonedError, match=f"replica {workers.slots[1 - place]} is in another sync"):
            group.exchange("kind", b"", nothing, about=f"step {place}")
        return received, group

    with ThreadPoolExecutor(2) as pool:
        assert [received for received, _ in pool.map(take_part, (0, 1))] == [sent, sent]
