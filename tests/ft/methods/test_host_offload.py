"""Host offload keeps a fragment in the host's memory, and has one span at a time on the device."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchtitan_monarch.ft.methods import fragment
from torchtitan_monarch.ft.methods.diloco import MOMENTUM, outer_step
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS

CPU = torch.device("cpu")


class Offloaded(fragment.Fragment):
    """Each move between host and device is a copy, as with a GPU, and the device's copies are counted."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._on_host = True
        self.copies = []
        self.most_copies = 0

    def _on_device(self, tensor):
        copy = tensor.clone()
        self.copies.append(StorageWeakRef(copy.untyped_storage()))
        self.most_copies = max(self.most_copies, sum(not each.expired() for each in self.copies))
        return copy

    def _at_home(self, tensor):
        return tensor.clone()


def after_two_syncs(kind, delta_dtype):
    weights = torch.linspace(-1, 1, 2000)
    slices = fragment.slices_of({"w": weights})
    part = kind("all", slices, CPU, merge=outer_step, outer_state_names=[MOMENTUM], delta_dtype=delta_dtype)
    for _ in range(2):
        weights.mul_(0.9)
        part.take_update()
        average = part.reduce(MemberShare(0.5, 2, lambda tensor: tensor.mul_(2)), has_update=True)
        average.apply(FIXED_DEFAULTS, keep_progress=True)
    return part, weights


@pytest.mark.parametrize("delta_dtype", ["float32", "bfloat16", "int8"])
def test_offload_gives_the_same_bits_with_one_span_on_the_device(monkeypatch, delta_dtype):
    monkeypatch.setattr(fragment, "SPAN_ELEMENTS", 512)
    resident, expected = after_two_syncs(fragment.Fragment, delta_dtype)
    offloaded, weights = after_two_syncs(Offloaded, delta_dtype)
    assert torch.equal(weights, expected) and offloaded.digest() == resident.digest()
    assert offloaded.most_copies == 4  # The anchor, the momentum, the average, and the delta that was sent.
