"""Samples what a job holds, and fails if that grows: memory, descriptors, processes and memory copies."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from torchtitan_monarch.launcher.controller import spawners

MAX_MEMORY_GROWTH = 1.05
MAX_NEW_DESCRIPTORS = 4
BUFFERS_PER_RANK = 4  # Two on its own host, and two on a partner.
WORKER = "torchtitan_monarch.launcher.host"


class Sample(NamedTuple):
    memory: int
    descriptors: int
    """These two are the controller's."""

    spawner_memory: int
    worker_descriptors: int
    """These two are the largest's. An old one that never ended would show in the count of processes."""

    processes: int
    memfds: int
    """The distinct ones that any process has open or mapped."""

    spawners: int

    def __str__(self):
        return (
            f"controller {self.memory >> 20} MiB and {self.descriptors} fds, "
            f"spawner {self.spawner_memory >> 20} MiB, host {self.worker_descriptors} fds, "
            f"{self.processes} processes, {self.memfds} memfds"
        )


def take_sample(job):
    controller, processes = psutil.Process(job.process.pid), job.processes()
    spawner_memory, worker_descriptors, memfds, num_spawners = 0, 0, set(), 0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            command = process.cmdline()
            if spawners.MODULE in command:
                num_spawners += 1
                spawner_memory = max(spawner_memory, process.memory_info().rss)
            elif WORKER in command:
                worker_descriptors = max(worker_descriptors, process.num_fds())
            memfds |= _memfds_of(process.pid)
    memory, descriptors = controller.memory_info().rss, controller.num_fds()
    return Sample(
        memory, descriptors, spawner_memory, worker_descriptors, len(processes), len(memfds), num_spawners
    )


def _memfds_of(pid):
    """Their inodes."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in maps if "/memfd:" in line}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith("/memfd:"):
                found.add(path.stat().st_ino)
    return found


def _upper_quartile(samples):
    """A sample can fall in the middle of a restart, when the job has less of everything."""
    return Sample(*(sorted(column)[3 * len(column) // 4] for column in zip(*samples, strict=True)))


def _longer_side_of_first_turnover(samples):
    """Once the first spawner is full, the job has a second, and each host a few connections more.

    That happens once, since the Lighthouse keeps the first spawner alive, and later ones replace each other.
    """
    turnover = next((number for number, sample in enumerate(samples) if sample.spawners > 1), 0)
    return max(samples[:turnover], samples[turnover:], key=len)


def check(samples, num_ranks):
    samples = _longer_side_of_first_turnover(samples)
    fifth = max(1, len(samples) // 5)  # The first fifth warms up.
    early, late = _upper_quartile(samples[fifth : 2 * fifth] or samples), _upper_quartile(samples[-fifth:])
    print(f"early: {early}\nlate:  {late}")
    assert late.descriptors <= early.descriptors + MAX_NEW_DESCRIPTORS, "the controller leaks descriptors"
    assert late.worker_descriptors <= early.worker_descriptors + MAX_NEW_DESCRIPTORS, (
        "a host leaks descriptors"
    )
    assert late.processes <= early.processes + 1, "processes leak"
    assert 0 < late.memfds <= BUFFERS_PER_RANK * num_ranks, "memory copies leak, or none is taken"
    spawner_growth = max(0, late.spawner_memory - early.spawner_memory)
    assert late.memory + spawner_growth <= early.memory * MAX_MEMORY_GROWTH, "the controller's memory grew"
