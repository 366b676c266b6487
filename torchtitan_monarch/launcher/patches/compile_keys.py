"""Has a template work out the keys of the compile caches, which the ranks that it forks then inherit."""

import contextlib


def compute_ahead() -> None:
    """Hash torch's sources and Triton's library. Neither hash asks about a GPU.

    Why: each process does so before it can read a single kernel from a warm cache, and then keeps the hashes.

    Remove when torch and Triton ship their hashes.
    """
    with contextlib.suppress(Exception):  # The names vary by release, and a rank can do this for itself.
        from torch._inductor.codecache import torch_key
        from torch._inductor.runtime.triton_compat import triton_key

        torch_key()
        triton_key()
