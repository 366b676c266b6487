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
    seal = BitChecksums(device)
    seal.cover([torch.randn(size, device=device) for size in _SIZES * 3])
    matrix = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)

    def step(is_sealed: bool) -> None:
        if is_sealed:
            seal.put(0)
        for _ in range(_PRODUCTS_IN_A_STEP):
            torch.mm(matrix, matrix)
        differences = seal.look(0) if is_sealed else None
        torch.cuda.current_stream().synchronize()
        seal.is_unbroken(differences)

    for is_sealed in (False, True, False, True):
        step(is_sealed)
        began = time.monotonic()
        for _ in range(_NUM_STEPS):
            step(is_sealed)
        milliseconds = 1000 * (time.monotonic() - began) / _NUM_STEPS
        print(f"{'with' if is_sealed else 'without'} the seal: {milliseconds:.0f} ms a step")


if __name__ == "__main__":
    main()
