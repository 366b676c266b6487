"""The sums of the words of many tensors, as one Triton kernel. For NVIDIA and AMD."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

# One program sums this many words.
PIECE_WORDS = 1 << 17
_BLOCK_WORDS = 1 << 12


# Triton reads annotations as its own types, so its functions have none.
@triton.jit
def kernel(pieces_ptr, sums_ptr, BLOCK_WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A piece is an address, a number of words, and the place of the sum that they add to."""
    piece_ptr = pieces_ptr + 3 * tl.program_id(0)
    words_ptr = tl.load(piece_ptr).to(tl.pointer_type(tl.int32))
    count = tl.load(piece_ptr + 1).to(tl.int32)
    sums = tl.zeros((BLOCK_WORDS,), tl.int32)
    for start in range(0, count, BLOCK_WORDS):
        places = start + tl.arange(0, BLOCK_WORDS)
        sums += tl.load(words_ptr + places, mask=places < count, other=0)
    tl.atomic_add(sums_ptr + tl.load(piece_ptr + 2), tl.sum(sums))


def pieces_of(words: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return the kernel's table for these flat tensors of int32, which the caller must keep alive."""
    pieces = [
        (flat.data_ptr() + 4 * start, min(PIECE_WORDS, len(flat) - start), place)
        for place, flat in enumerate(words)
        for start in range(0, len(flat), PIECE_WORDS)
    ]
    return torch.tensor(pieces, dtype=torch.int64).to(device, non_blocking=True)


def add_up(pieces: torch.Tensor, num_tensors: int) -> torch.Tensor:
    """Return each tensor's sum, modulo 2**32. The order of the additions does not matter to it."""
    sums = torch.zeros(num_tensors, dtype=torch.int32, device=pieces.device)
    kernel[(len(pieces),)](pieces, sums, _BLOCK_WORDS, num_warps=8)
    return sums
