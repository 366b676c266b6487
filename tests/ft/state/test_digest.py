"""The digest sees any change of a bit or of its position, and the GPU kernel computes the same one."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchtitan_monarch.ft.state.digest import DIGEST_VERSION, ROW_BYTES, digest

CPU = torch.device("cpu")
PAGE_BYTES = 4096


def of(*tensors):
    return digest(tensors, CPU)


def sample(kind, dtype):
    """Three rows and a part of one. Outer momentum starts as zeros, and a norm's weights as ones."""
    count = (3 * ROW_BYTES + 5 * PAGE_BYTES) // dtype.itemsize
    values = torch.randn(count, generator=torch.Generator().manual_seed(0))
    return {"normal": values, "zeros": torch.zeros(count), "ones": torch.ones(count)}[kind].to(dtype)


def two_places(rng, count):
    """Often a power of two apart, since that is where the terms of a sum line up."""
    first = rng.randrange(count)
    distance = rng.choice([rng.randrange(1, count), 1 << rng.randrange((count - 1).bit_length())])
    return [first, (first + distance) % count]


@pytest.mark.parametrize("length", [1, 1000, 70_001])
def test_any_flipped_bit_changes_it(length):
    values = torch.randn(length, generator=torch.Generator().manual_seed(0))
    before, raw = of(values), values.view(torch.uint8)
    for byte in {0, raw.numel() // 2, raw.numel() - 1}:
        for bit in range(8):
            raw[byte] ^= 1 << bit
            assert of(values) != before
            raw[byte] ^= 1 << bit
    assert of(values.clone()) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["normal", "zeros", "ones"])
def test_flipped_signs_never_cancel(kind, dtype):
    values, rng = sample(kind, dtype), random.Random(0)
    digests = {(): of(values)}
    for _ in range(300):
        places = two_places(rng, len(values))
        values[places] = -values[places]
        digests[tuple(sorted(places))] = of(values)
        values[places] = -values[places]
    for count in (1 << power for power in range(1, len(values).bit_length())):
        digests[f"the first {count}"] = of(torch.cat([-values[:count], values[count:]]))
    assert len(set(digests.values())) == len(digests)


@pytest.mark.parametrize("size", [4, 8, 64, 1024, PAGE_BYTES, ROW_BYTES])
def test_swapping_two_pieces_changes_it(size):
    raw, rng = sample("normal", torch.float32).view(torch.uint8), random.Random(size)
    before, pieces = of(raw), raw[: len(raw) // size * size].view(-1, size)
    for _ in range(300):
        places = two_places(rng, len(pieces))
        pieces[places] = pieces[places[::-1]]
        assert of(raw) != before, places
        pieces[places] = pieces[places[::-1]]


def test_one_value_among_zeros_gives_another_digest_in_each_place():
    values, digests = torch.zeros(ROW_BYTES // 2), []
    for place in [*range(600), *range(1024, len(values), 256)]:
        values[place] = 1
        digests.append(of(values))
        values[place] = 0
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("size", [8, ROW_BYTES, ROW_BYTES + 8])
def test_the_order_and_the_ends_of_tensors_count(size):
    both = sample("normal", torch.float32).view(torch.uint8)[: 2 * size]
    left, right = both.split(size)
    assert len({of(left, right), of(right, left), of(both), of(left), of()}) == 5


def test_alignment_shape_empty_tensors_and_threads_do_not_count():
    values = torch.randn(5_000_001, generator=torch.Generator().manual_seed(0)).bfloat16().repeat(2)[2:]
    num_threads, digests = torch.get_num_threads(), set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            digests |= {of(values), of(values.clone()), of(torch.empty(0), values.view(2, -1))}
    finally:
        torch.set_num_threads(num_threads)
    assert len(digests) == 1


def test_a_change_of_the_digest_needs_a_new_version():
    """Checkpoints store digests."""
    assert (DIGEST_VERSION, of(torch.arange(50_000), torch.tensor(1.5))) == (2, "a050d6c33c8aaac5")


def test_the_gpu_kernel_matches_the_host_in_tritons_interpreter():
    script = Path(__file__).parents[2] / "support" / "digest_kernel_check.py"
    subprocess.run([sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(
    ("target", "assembly", "wide_load"),
    [(("cuda", 90, 32), "ptx", "ld.global.v2.b64"), (("hip", "gfx942", 64), "amdgcn", "_load_dwordx4")],
)
def test_the_gpu_kernel_compiles_with_wide_loads(target, assembly, wide_load, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from torchtitan_monarch.ft.state.digest_kernel import TABLES_PER_LAUNCH, kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"NUM_TABLES": TABLES_PER_LAUNCH, "ROW_BYTES": ROW_BYTES}
    pointers = {"index_ptr": "*i64", "constants_ptr": "*u64", "hashes_ptr": "*u64"}
    source = triton.compiler.ASTSource(kernel, pointers | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget(*target), options={"num_warps": 1})
    assert wide_load in compiled.asm[assembly]
