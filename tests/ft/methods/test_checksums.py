"""A replica finds a flipped bit of its own, and does not take its recipe's edits for one."""

import pytest
import torch

from torchtitan_monarch.ft.methods.checksums import BitChecksums


def recorded(*flats):
    checksums = BitChecksums(torch.device("cpu"))
    checksums.cover(flats)
    checksums.record(1)
    return checksums


def holds(checksums, step=1):
    return checksums.finish_comparison(checksums.begin_comparison(step))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_bit_of_a_tensor_is_covered(dtype):
    other, flat = torch.linspace(-1, 1, 8), torch.linspace(-3, 2, 6).to(dtype)
    checksums, raw = recorded(other, flat), flat.view(torch.uint8)
    for bit in range(8 * len(raw)):
        raw[bit // 8] ^= 1 << bit % 8
        assert not holds(checksums) and not holds(checksums)
        raw[bit // 8] ^= 1 << bit % 8
        assert holds(checksums)


def test_a_tensor_that_the_recipe_edits_is_left_to_the_digests():
    edited, other = torch.linspace(-1, 1, 64), torch.linspace(-1, 1, 64)
    checksums = recorded(edited, other)
    edited.clamp_(max=0.7)
    assert holds(checksums)
    checksums.record(2)
    edited.view(torch.int32)[5] += 1
    assert holds(checksums, 2)
    other.view(torch.int32)[5] ^= 4
    assert not holds(checksums, 2)


def test_counters_scalars_and_other_steps_are_not_judged():
    counts, scale, flat = (
        torch.zeros(4, dtype=torch.int32),
        torch.ones(1),
        torch.ones(7, dtype=torch.bfloat16)[1:],
    )
    checksums = recorded(counts, scale, flat)
    counts[0] += 1
    assert holds(checksums)
    scale *= 2
    assert holds(checksums)
    flat[2] = 2
    assert holds(checksums, step=2) and not holds(checksums)
