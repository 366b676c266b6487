"""Our outer step against TorchFT's DiLoCo, the GPU kernel against the reference, and compression."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torchft
from torchft.local_sgd import DiLoCo

from torchtitan_monarch.config.schema import MAX_INT8_REPLICAS
from torchtitan_monarch.ft import lighthouse
from torchtitan_monarch.ft.methods.diloco import MOMENTUM, outer_step
from torchtitan_monarch.ft.methods.fragment import Fragment, average_floats, average_int8, slices_of
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, FIXED_DEFAULTS
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.rendezvous import open_store

CPU = torch.device("cpu")
SYNC_STEPS, ROUNDS = 3, 4


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_replicas(count, run):
    """Each replica is a thread, and gets its number and its share of a real Gloo group."""
    store = open_store("127.0.0.1")

    def join(rank):
        group = ReplicaGroup("test", "gloo", 60)
        group.connect(f"127.0.0.1:{store.port}", 0, rank, count)
        return run(rank, MemberShare(1 / count, count, group.all_reduce))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(join, range(count)))


def new_model():
    model = torch.nn.Sequential(torch.nn.Linear(8, 40), torch.nn.Tanh(), torch.nn.Linear(40, 3))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(rank, model, optimizer, after_step=lambda step: None):
    generator = torch.Generator().manual_seed(1 + rank)
    for step in range(1, SYNC_STEPS * ROUNDS + 1):
        optimizer.zero_grad()
        inputs = torch.randn(16, 8, generator=generator)
        (model(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()
        after_step(step)
    return model.state_dict()


def test_it_matches_torchfts_diloco():
    def ours(rank, share):
        model, optimizer = new_model()
        fragment = Fragment(
            "all",
            slices_of(dict(model.named_parameters())),
            CPU,
            merge=outer_step,
            outer_state_names=[MOMENTUM],
        )

        def sync(step):
            if step % SYNC_STEPS == 0:
                fragment.take_update()
                fragment.reduce(share, has_update=True).apply(FIXED_DEFAULTS, keep_progress=False)

        return train(rank, model, optimizer, sync)

    server = lighthouse.Lighthouse("127.0.0.1")
    both_exist = threading.Barrier(2)

    def theirs(rank, _):
        model, optimizer = new_model()
        store = open_store("127.0.0.1")
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(), None, None, min_replica_size=2, use_async_quorum=False,
            rank=0, world_size=1, store_addr="127.0.0.1", store_port=store.port, lighthouse_addr=server.url,
            replica_id=str(rank), hostname="127.0.0.1", init_sync=False, timeout=timedelta(seconds=60),
            checkpoint_transport=NoHealing(),
        )  # fmt: skip
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        both_exist.wait()
        with DiLoCo(manager, [model], optimizer, outer, sync_every=SYNC_STEPS, pin_memory=False):
            weights = train(rank, model, optimizer)
        assert manager.current_step() == ROUNDS
        both_exist.wait()
        manager.shutdown(wait=False)
        return weights

    try:
        expected = on_replicas(2, theirs)
    finally:
        server.close()
    found = on_replicas(2, ours)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


class NoHealing(torchft.checkpointing.CheckpointTransport):
    """TorchFT's default would open a port on every interface."""

    def metadata(self):
        return ""

    def send_checkpoint(self, *args, **kwargs):
        raise AssertionError("nobody should need to heal")

    recv_checkpoint = send_checkpoint


@pytest.mark.parametrize("delta_dtype", ["bfloat16", "int8"])
def test_rounding_errors_are_fed_back_and_anchors_stay_equal(delta_dtype):
    count = 3
    # Within one scale block, most of these are far below what 8 bits can carry.
    moves = torch.randn(count, 1000, generator=torch.Generator().manual_seed(0)) ** 5

    def run(rank, share):
        weights = torch.zeros(1000)
        fragment = Fragment("all", slices_of({"w": weights}), CPU, merge=outer_step, delta_dtype=delta_dtype)
        for _ in range(50):
            weights += moves[rank]
            fragment.take_update()
            fragment.reduce(share, has_update=True).apply(AVERAGE, keep_progress=True)
        return fragment.digest(), next(fragment.views())[1] / 50

    digests, averages = zip(*on_replicas(count, run), strict=True)
    assert len(set(digests)) == 1
    one_level = moves.abs().amax(dim=1).mean() / 125
    torch.testing.assert_close(averages[0], moves.mean(dim=0), rtol=0.02, atol=one_level / 10)


def test_the_gpu_kernel_matches_the_reference_in_tritons_interpreter():
    import outer_kernel_check

    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, outer_kernel_check.__file__], env=environment, check=True)


@pytest.mark.parametrize("count", [16, 32, 300, 1000])
@pytest.mark.parametrize("average", [average_floats, average_int8])
def test_the_average_stays_accurate_in_a_ring_of_any_size(average, count):
    if average is average_int8 and count <= MAX_INT8_REPLICAS:
        count += MAX_INT8_REPLICAS
    generator = torch.Generator().manual_seed(count)
    common = torch.randn(512, generator=generator)
    deltas = (common + torch.randn(count, 512, generator=generator)).bfloat16()
    ring = []

    def add_to_the_running_sum(part):
        ring.append(part.add_(ring[-1]) if ring else part)

    *_, (result, _) = (
        average(delta, MemberShare(1 / count, count, add_to_the_running_sum)) for delta in deltas
    )
    exact = deltas.double().mean(0)
    assert (result - exact).norm() < 0.005 * exact.norm()
