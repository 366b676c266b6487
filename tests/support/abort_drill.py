"""One of two replicas: reduce together, then rank 1 hangs, and rank 0 aborts and regroups alone.

Usage: abort_drill.py RANK. It imports, and then waits for the store's address on standard input.
"""

import os
import sys
import threading

from torchtitan_monarch import rocm


def main(rank: int) -> None:
    count = rocm.count_devices()
    backend = rocm.prepare_worker([rank] if count > 1 else [0], "auto", None if count > 1 else f"drill{rank}")
    import torch

    from torchtitan_monarch.ft.replica.group import ReplicaGroup

    store = input()
    device = torch.device("cuda" if backend == "nccl" else "cpu")
    group = ReplicaGroup("both", backend, timeout_seconds=20)
    group.connect(store, 0, rank, 2)
    values = torch.full((1 << 20,), rank + 1.0, device=device)
    group.all_reduce(values)
    print(f"sum {values.mean().item():g}", flush=True)
    if rank == 1:
        sys.stdin.read()
        return
    threading.Timer(0.5, group.abort).start()
    try:
        group.all_reduce(values)
    except RuntimeError:
        # This returns only if the abort really ended the collective's kernel.
        torch.get_device_module(device).synchronize()
        print("aborted", flush=True)
    group = ReplicaGroup("alone", backend, timeout_seconds=20)
    group.connect(store, 0, 0, 1)
    values = torch.full((8,), 5.0, device=device)
    group.all_reduce(values)
    print(f"regrouped {values.mean().item():g}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
