"""Measurements that the benchmarks take inside a trainer's process."""

import itertools
import statistics
import time

import torch
import torch.distributed as dist

_NUM_ALL_REDUCES = 3
# An all-reduce of so many takes long enough to be timed once.
_MANY_WEIGHTS = 10**8


def now(device: torch.device) -> float:
    """Return the time at which the device has done the training thread's work."""
    if device.type != "cpu":
        torch.cuda.current_stream().synchronize()
    return time.monotonic()


def all_reduce_seconds(num_weights: int, device: torch.device) -> float:
    """Time an all-reduce of that many float32 gradients among all ranks, with nothing to hide behind."""
    if dist.get_world_size() == 1:
        return 0.0
    gradients = torch.zeros(num_weights, device=device)
    dist.all_reduce(gradients[:1])  # The ranks meet.
    times = [now(device)]
    for _ in range(1 if num_weights > _MANY_WEIGHTS else _NUM_ALL_REDUCES):
        dist.all_reduce(gradients)
        times.append(now(device))
    return statistics.median(after - before for before, after in itertools.pairwise(times))
