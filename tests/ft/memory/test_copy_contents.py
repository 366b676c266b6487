"""A copy's digests are those of the live state, and miss no bit. Its pacer keeps to its share of the time."""

import itertools
import mmap

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.memory import layout
from torchtitan_monarch.ft.memory.buffers import CopyBuffer
from torchtitan_monarch.ft.memory.contents import AddressBook, CopyPlan, list_tensors
from torchtitan_monarch.ft.memory.copying import NOT_FINITE, DeviceRoute, copy_on_host
from torchtitan_monarch.ft.memory.pacing import CopyPacer
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state import digest, tensors

CPU = torch.device("cpu")


class Copied:
    def __init__(self, method):
        self.model = torch.nn.Sequential(torch.nn.Linear(301, 257), torch.nn.BatchNorm1d(257))
        self.model.mask = torch.nn.Parameter(torch.full((3,), -torch.inf), requires_grad=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.model(torch.randn(4, 301)).square().sum().backward()
        self.optimizer.step()
        self.state = SharedState(
            [self.model], [self.optimizer], CPU, FaultToleranceConfig(semi_sync_method=method)
        )
        self.live = list_tensors(self.state)
        self.plan = CopyPlan.of(self.state, self.live)
        self.buffer = CopyBuffer(memoryview(mmap.mmap(-1, self.plan.layout.num_bytes)))

    def copy(self):
        return copy_on_host(self.live.flats, self.plan, self.buffer)


@pytest.fixture(params=["none", "diloco"])
def copied(request):
    return Copied(request.param)


def test_the_digests_are_the_parts_own_and_a_store_finds_a_flip_in_any_tensor(copied):
    assert layout.ROW_BYTES == digest.ROW_BYTES
    result = copied.copy()
    assert not result.problem
    assert {part.name: part.digest() for part in copied.state.parts}.items() <= result.digests.items()
    assert copied.buffer.digests(copied.plan.layout, CPU) == result.digests

    description = layout.CopyDescription(
        layout=copied.plan.layout, digests=result.digests, shared=(), record="", lr=0.1, spill_plan=b""
    ).encode()
    memory, expected = copied.buffer.memory, layout.part_digest(description)
    assert layout.verify(memory, description, expected)
    assert not layout.verify(memory, description.replace(b"record", b"recorc"), expected)
    for offset, num_bytes, _ in copied.plan.layout.extents:
        for place in (offset, offset + num_bytes - 1):
            memory[place] ^= 1
            assert not layout.verify(memory, description, expected)
            memory[place] ^= 1


def test_a_copy_has_every_weight_and_moment_and_the_pieces_of_a_route_cover_it(copied):
    route = DeviceRoute(copied.live.flats, copied.plan, copied.buffer)
    for piece in (*route.host_moments, *route.host_anchors):
        piece.home.copy_(copied.live.flats[piece.tensor][piece.elements or slice(None)])

    book = AddressBook([flat.data_ptr() for flat in copied.live.flats], copied.plan.layout)
    moments = [moment for state in copied.optimizer.state.values() for moment in state.values()]
    for live in (*copied.model.state_dict().values(), *moments, copied.model[0].weight.detach()[7:9]):
        found = copied.buffer.bytes[book.offset_of(live) :][: live.nbytes]
        assert torch.equal(found.view(live.dtype), live.view(-1))
    assert book.find(torch.zeros(3)) is None


def test_a_tensor_that_waits_for_a_collective_is_not_unwrapped():
    assert isinstance(tensors.local(AsyncCollectiveTensor(torch.zeros(3))), AsyncCollectiveTensor)


def test_only_values_that_are_not_finite_spoil_a_copy(copied):
    moment = copied.optimizer.state[copied.model[0].weight]["exp_avg_sq"]
    moment.fill_(3e38)
    assert not copied.copy().problem
    moment[200, 5] = torch.nan
    assert copied.copy().problem == NOT_FINITE


@pytest.mark.parametrize(("cost", "longest_gap"), [(0.002, 0.7), (0.06, 8.3), (0.5, 50.3)])
def test_copies_take_a_hundredth_of_the_time_at_most_and_a_slow_first_one_delays_none(cost, longest_gap):
    pacer = CopyPacer(max_steps=None)
    times = []
    for step in range(10_000):
        if pacer.is_due(step, now=0.2 * step):
            pacer.note_copy(step, now=0.2 * step)
            pacer.note_cost(cost if times else 3.0)
            times.append(0.2 * step)
    gaps = [later - sooner for sooner, later in itertools.pairwise(times)]
    assert times[0] == 0 and gaps[0] < 4.3
    assert all(100 * cost <= gap <= longest_gap for gap in gaps[1:])
    pacer.reset()
    assert pacer.is_due(0, now=times[-1])


@pytest.mark.parametrize(("cost", "is_due"), [(0.04, True), (0.06, False)])
def test_a_commit_is_copied_early_if_the_next_would_be_late_and_the_share_allows(cost, is_due):
    pacer = CopyPacer(max_steps=None)
    pacer.note_copy(20, now=0.0)
    for _ in range(2):
        pacer.note_cost(cost)
    assert pacer.is_due(40, now=5.0) == is_due
