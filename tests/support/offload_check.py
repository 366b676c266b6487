"""An offloaded fragment against a resident one, through seeded syncs of every kind, on any device."""

import random

import torch

from torchtitan_monarch.ft.methods import fragment, offload
from torchtitan_monarch.ft.methods.diloco import MOMENTUM, outer_step
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, FIXED_DEFAULTS
from torchtitan_monarch.ft.state.digest import ROW_BYTES

ROW_ELEMENTS = ROW_BYTES // 4
KINDS = ("usual", "alone", "retried", "other_rule", "last", "joiner", "healed", "loaded")


def use_small_spans(monkeypatch):
    """The weights then fill four spans, whose chunks cut slices and end within a digest's row."""
    monkeypatch.setattr(fragment, "SPAN_ELEMENTS", 3 * ROW_ELEMENTS)
    monkeypatch.setattr(offload, "CHUNK_ELEMENTS", ROW_ELEMENTS)


def new_part(kind, device, dtype=torch.float32, **settings):
    generator = torch.Generator().manual_seed(0)
    sizes = {"a": 4 * ROW_ELEMENTS + 1000, "b": 7, "c": 2 * ROW_ELEMENTS + 300, "d": ROW_ELEMENTS}
    weights = {name: torch.randn(size, generator=generator).to(device, dtype) for name, size in sizes.items()}
    slices = fragment.slices_of(weights)
    part = kind("all", slices, device, merge=outer_step, outer_state_names=[MOMENTUM], **settings)
    return part, list(weights.values())


def share_among(num_members, factor=1.5, **settings):
    """The all-reduce is a fake, which makes up the others' deltas from this one."""

    def all_reduce(tensor):
        if tensor.dtype != torch.int8:
            tensor.mul_(factor).add_(0.001)

    return MemberShare(1 / num_members, num_members, all_reduce, **{"sgd": FIXED_DEFAULTS, **settings})


def train(weights, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        weight.add_(torch.randn(len(weight), generator=generator).to(weight), alpha=0.05)


def sync(part, weights, kind, seed):
    """Return the update's squared norm."""
    if kind == "loaded":
        train(weights, seed + 2)
        part.reset_anchors()
    if kind == "healed":
        for (buffer,) in part.block().groups:
            buffer.mul_(0.5)
        part.restore_committed_weights()
    train(weights, seed)
    squared_norm = None if kind == "joiner" else part.take_update().item()
    if kind == "retried":
        part.reduce(share_among(3, factor=4), has_update=True)
    average = part.reduce(share_among(1 if kind == "alone" else 2), has_update=kind != "joiner")
    train(weights, seed + 1)
    average.apply(AVERAGE if kind == "other_rule" else FIXED_DEFAULTS, keep_progress=kind != "last")
    return squared_norm


def check(device, dtype, delta_dtype, num_spilled_spans):
    resident, expected = new_part(fragment.Fragment, device, dtype, delta_dtype=delta_dtype)
    offloaded, found = new_part(
        offload.OffloadedFragment, device, dtype, delta_dtype=delta_dtype, num_spilled_spans=num_spilled_spans
    )
    for seed, kind in enumerate(random.Random(0).sample(KINDS * 2, 2 * len(KINDS))):
        assert sync(offloaded, found, kind, seed) == sync(resident, expected, kind, seed), kind
        assert all(map(torch.equal, found, expected)), kind
        assert offloaded.merged_digest == offloaded.digest() == resident.digest(), kind
