"""What a replica's check for flipped bits adds to a step on a GPU. See docs/performance.md."""

import time

import torch

from torchtitan_monarch.ft.methods.checksums import BitChecksums

# The weights of Llama 3 1B.
_LAYER = [2048 * 2048] * 2 + [512 * 2048] * 2 + [8192 * 2048] * 3 + [2048] * 2
_SIZES = _LAYER * 16 + [128256 * 2048, 2048]
_PRODUCTS_IN_A_STEP = 130
_NUM_STEPS = 10


def main() -> None:
    device = torch.device("cuda")
    checksums = BitChecksums(device)
    checksums.cover([torch.randn(size, device=device) for size in _SIZES * 3])
    matrix = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)

    def step(is_checked: bool) -> None:
        if is_checked:
            checksums.record(0)
        for _ in range(_PRODUCTS_IN_A_STEP):
            torch.mm(matrix, matrix)
        differences = checksums.begin_comparison(0) if is_checked else None
        torch.cuda.current_stream().synchronize()
        checksums.finish_comparison(differences)

    for is_checked in (False, True, False, True):
        step(is_checked)
        began = time.monotonic()
        for _ in range(_NUM_STEPS):
            step(is_checked)
        milliseconds = 1000 * (time.monotonic() - began) / _NUM_STEPS
        print(f"{'with' if is_checked else 'without'} the checksums: {milliseconds:.0f} ms a step")


if __name__ == "__main__":
    main()
