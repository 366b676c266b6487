"""A replica finds a flipped bit of its own, and does not take its recipe's edits for one."""

import pytest
import torch

from torchtitan_monarch.ft.methods.checksums import BitChecksums


def sealed(*flats):
    seal = BitChecksums(torch.device("cpu"))
    seal.cover(flats)
    seal.put(1)
    return seal


def holds(seal, step=1):
    return seal.is_unbroken(seal.look(step))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_bit_of_a_tensor_is_covered(dtype):
    other, flat = torch.linspace(-1, 1, 8), torch.linspace(-3, 2, 6).to(dtype)
    seal, raw = sealed(other, flat), flat.view(torch.uint8)
    for bit in range(8 * len(raw)):
        raw[bit // 8] ^= 1 << bit % 8
        assert not holds(seal) and not holds(seal)
        raw[bit // 8] ^= 1 << bit % 8
        assert holds(seal)


def test_a_tensor_that_the_recipe_edits_is_left_to_the_digests():
    edited, other = torch.linspace(-1, 1, 64), torch.linspace(-1, 1, 64)
    seal = sealed(edited, other)
    edited.clamp_(max=0.7)
    assert holds(seal)
    seal.put(2)
    edited.view(torch.int32)[5] += 1
    assert holds(seal, 2)
    other.view(torch.int32)[5] ^= 4
    assert not holds(seal, 2)


def test_counters_scalars_and_other_steps_are_not_judged():
    counts, scale, flat = (
        torch.zeros(4, dtype=torch.int32),
        torch.ones(1),
        torch.ones(7, dtype=torch.bfloat16)[1:],
    )
    seal = sealed(counts, scale, flat)
    counts[0] += 1
    assert holds(seal)
    scale *= 2
    assert holds(seal)
    flat[2] = 2
    assert holds(seal, step=2) and not holds(seal)
