"""The XXH3 of each row of many tensors, as one Triton kernel. For NVIDIA and AMD.

XXH3 keeps 8 accumulators of 64 bits. It reads a row in blocks of 16 stripes, each with a word for every
accumulator. A word is mixed with a key for its place in the block, and between blocks all are scrambled.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl

from torchtitan_monarch.ft.state.digest import ROW_BYTES

TABLES_PER_LAUNCH = 256
# The kernel loads this many bytes at a time.
_ALIGNMENT = 16
# A table that the kernel cannot read where it lies is copied in pieces of this size.
_COPY_BYTES = 512 * ROW_BYTES

# The constants that define XXH3: its default secret, and the first value of each accumulator.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_FIRST_VALUES = (
    0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1,
)  # fmt: skip


# Triton reads annotations as its own types, so its functions have none.
@triton.jit
def _low(words):  # type: ignore[no-untyped-def]
    return words.to(tl.uint32).to(tl.uint64)


@triton.jit
def _sum_block(block_ptrs, even_keys, odd_keys):  # type: ignore[no-untyped-def]
    """Return what a block adds to the even and odd accumulators. Each takes its neighbour's words too."""
    even, odd = tl.split(tl.load(block_ptrs))
    keyed_even = even ^ even_keys
    keyed_odd = odd ^ odd_keys
    return (
        tl.sum(_low(keyed_even) * (keyed_even >> 32) + odd, axis=0),
        tl.sum(_low(keyed_odd) * (keyed_odd >> 32) + even, axis=0),
    )


@triton.jit
def _fold_product(left, right):  # type: ignore[no-untyped-def]
    """Return the two halves of the 128-bit product, xored."""
    middle = (left >> 32) * _low(right) + (_low(left) * _low(right) >> 32)
    carry = (_low(left) * (right >> 32) + _low(middle)) >> 32
    return (left * right) ^ ((left >> 32) * (right >> 32) + (middle >> 32) + carry)


# Else a launch at an odd row would compile it again, in the middle of a sync.
@triton.jit(do_not_specialize=["hashes_ptr"])
def kernel(index_ptr, constants_ptr, hashes_ptr, NUM_TABLES: tl.constexpr, ROW_BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program hashes one row. The index holds each table's first row, and then each one's address."""
    row = tl.program_id(0)
    table = tl.sum((tl.load(index_ptr + tl.arange(0, NUM_TABLES)) <= row).to(tl.int32)) - 1
    address = tl.load(index_ptr + NUM_TABLES + table) + (row - tl.load(index_ptr + table)) * ROW_BYTES
    row_ptr = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)

    pairs = tl.arange(0, 4)[:, None] * 2 + tl.arange(0, 2)[None, :]
    places = tl.arange(0, 16)[:, None, None] * 8 + pairs[None, :, :]
    even_keys, odd_keys = tl.split(tl.load(constants_ptr + places))
    even, odd = tl.split(tl.load(constants_ptr + 256 + pairs))
    even_scramble, odd_scramble = tl.split(tl.load(constants_ptr + 264 + pairs))
    for block in tl.range(ROW_BYTES // 1024 - 1, loop_unroll_factor=4):
        even_sum, odd_sum = _sum_block(row_ptr + block * 128 + places, even_keys, odd_keys)
        even += even_sum
        odd += odd_sum
        even = (even ^ (even >> 47) ^ even_scramble) * 0x9E3779B1
        odd = (odd ^ (odd >> 47) ^ odd_scramble) * 0x9E3779B1

    even_keys, odd_keys = tl.split(tl.load(constants_ptr + 128 + places))
    even_sum, odd_sum = _sum_block(row_ptr + (ROW_BYTES // 8 - 128) + places, even_keys, odd_keys)
    even_merge, odd_merge = tl.split(tl.load(constants_ptr + 272 + pairs))
    merged = tl.sum(_fold_product((even + even_sum) ^ even_merge, (odd + odd_sum) ^ odd_merge))
    merged += ROW_BYTES * 0x9E3779B185EBCA87 % 2**64
    merged = (merged ^ (merged >> 37)) * 0x165667919E3779F9
    tl.store(hashes_ptr + row, merged ^ (merged >> 32))


@cache
def _constants(device: torch.device) -> torch.Tensor:
    """Return the kernel's table of constants.

    In words, it has the keys of a block at 0 and of the last block at 128, the accumulators' first values at
    256, and the keys for scrambling at 264 and for merging at 272.
    """
    stripes = [_SECRET[8 * stripe : 8 * stripe + 64] for stripe in range(16)]
    first_values = [value.to_bytes(8, "little") for value in _FIRST_VALUES]
    parts = [*stripes, *stripes[:15], _SECRET[121:185], *first_values, _SECRET[128:], _SECRET[11:75]]
    return torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint64).to(device)


def hash_rows(tables: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return each row's XXH3, on `device`. A table is the bytes of a whole number of rows, on any device."""
    hashes = torch.empty(sum(map(len, tables)) // ROW_BYTES, dtype=torch.uint64, device=device)
    batch: list[torch.Tensor] = []
    done = 0
    for table in tables:
        if table.device.type == device.type and table.data_ptr() % _ALIGNMENT == 0:
            batch.append(table)
            if len(batch) == TABLES_PER_LAUNCH:
                done += _launch(batch, hashes[done:])
                batch = []
            continue
        for piece in table.split(_COPY_BYTES):
            done += _launch([*batch, piece.to(device, non_blocking=True, copy=True)], hashes[done:])
            batch = []
    if batch:
        _launch(batch, hashes[done:])
    return hashes


def _launch(tables: Sequence[torch.Tensor], hashes: torch.Tensor) -> int:
    """Hash into the start of `hashes`, and return the number of rows."""
    *first_rows, num_rows = accumulate((len(table) // ROW_BYTES for table in tables), initial=0)
    unused = [num_rows] * (TABLES_PER_LAUNCH - len(tables))
    index = torch.tensor([*first_rows, *unused, *(table.data_ptr() for table in tables)])
    index = index.to(hashes.device, non_blocking=True)
    kernel[(num_rows,)](index, _constants(hashes.device), hashes, TABLES_PER_LAUNCH, ROW_BYTES, num_warps=1)
    return num_rows
