"""Mixed faults on a real job, one after another, and then an audit of everything that it committed."""

import argparse
import contextlib
import shutil
import signal
import statistics
import sys
import time
import typing
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import exact_promises
from audit import audit
from jobs import SHORT_LOCAL_SGD_ROUNDS, SHORT_ROUNDS, Job

from torchtitan_monarch.config.schema import FaultKind
from torchtitan_monarch.launcher.controller import spawners

STALL_SECONDS = 180
MAX_MEMORY_GROWTH = 1.05
MAX_NEW_DESCRIPTORS = 4
HARMLESS = (
    "comm_abort",
    "lighthouse",
    "slow",
    "pause",
    "partition",
    "storage_stall",
    "full_disk",
    "controller_loss",
)
"""They cost no replica its state, so they explain no restart."""


def spawner_memory(controller):
    """Of the largest. An old one that never ended would show in the count of processes."""
    sizes = [0]
    for child in controller.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if spawners.MODULE in child.cmdline():
                sizes.append(child.memory_info().rss)
    return max(sizes)


def follow(job, count):
    """Sample the controller after each fault, until the last one is over."""
    controller, samples, last_commit = psutil.Process(job.process.pid), [], time.time()
    while len(samples) < count:
        time.sleep(2)
        assert job.process.poll() is None, f"the job ended:\n{job.output[-3000:]}"
        events = job.events()
        last_commit = max([last_commit, *(e["time"] for e in events[-500:] if e["event"] == "commit")])
        assert time.time() - last_commit < STALL_SECONDS, f"nothing was committed for {STALL_SECONDS} s"
        while len(samples) < sum(event["event"] == "fault_injected" for event in events):
            memory, descriptors = controller.memory_info().rss, controller.num_fds()
            samples.append((memory, descriptors, len(job.processes()), spawner_memory(controller)))
            if len(samples) % 10 == 0:
                memory, descriptors, processes, _ = samples[-1]
                print(f"{len(samples)} faults: {memory >> 20} MiB, {descriptors} fds, {processes} processes")
    return samples


def unexplained_restarts(job, num_replicas):
    """A full restart is in order only if injected faults took every replica out, or left no majority."""
    out, has_flip, unexplained = set(), False, []
    splits = [event["time"] for event in job.events("replica_failed", cause="no_majority")]
    for event in job.events():
        if event["event"] == "fault_injected" and event["kind"] not in HARMLESS:
            out.add(event["replica"])
            has_flip |= event["kind"] == "bit_flip"
        elif event["event"] in ("replica_rejoined", "restored"):
            out.discard(event["replica"])
        elif event["event"] == "job_restarted":
            is_split = any(abs(time - event["time"]) < 5 for time in splits)
            if not (len(out) == num_replicas or (is_split and has_flip)):
                unexplained.append(event)
            out, has_flip = set(range(num_replicas)), False
    return unexplained


# Short rounds put a few commits between two faults.
METHODS = {"none": {}, "diloco": SHORT_ROUNDS, "local_sgd": SHORT_LOCAL_SGD_ROUNDS}
SAVE_STEPS = 40
REPLICA_TOKENS = 4 * 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--interval", type=float, default=2.5, help="seconds between faults")
    parser.add_argument("--method", choices=METHODS, default="none")
    options = parser.parse_args()
    folder, num_replicas = Path(f"outputs/soak-{options.seed}").absolute(), 4
    shutil.rmtree(folder, ignore_errors=True)
    common = {
        "is_paced": False,
        "training": {"steps": 10**6},
        "checkpoint": {"enable": True, "interval": SAVE_STEPS, "keep_latest_k": 0},
    }
    job = Job(
        folder,
        **common,
        step_seconds=0.2,  # Leaves the cores to the replicas that are starting.
        fault_tolerance={
            "num_replicas": num_replicas,
            **METHODS[options.method],
            "hang_timeout_seconds": 8,
            "outage_timeout_seconds": 30,  # A last replica that hangs for good is waited for this long.
        },
        chaos={
            "enable": True,
            "seed": options.seed,
            "max_faults": options.count,
            "interval_seconds": options.interval,
            "kinds": list(typing.get_args(FaultKind)),
            "phases": ["compute", "compute", "quorum", "configure", "reduce", "confirm", "commit"],
            "slow_seconds": 2,
            "outage_seconds": 3,
        },
    ).start()
    try:
        samples = follow(job, options.count)
        struck_at = job.events("fault_injected")[-1]["time"]
        job.wait_for(
            "commit", lambda e: e["time"] > struck_at + 15 and len(e["participants"]) == num_replicas
        )
        job.process.send_signal(signal.SIGTERM)
        job.finish(75)
    finally:
        job.close()

    commits = audit(job)
    print(dict(Counter(event["kind"] for event in job.events("fault_injected"))))
    print(dict(Counter(event["cause"] for event in job.events("replica_failed"))))
    print(f"{len(commits)} commits audited, {len(job.events('job_restarted'))} full restarts")
    assert not unexplained_restarts(job, num_replicas)
    assert not job.events("replica_given_up")
    if options.method == "none":
        num_whole = exact_promises.check_batches(job, commits, num_replicas * REPLICA_TOKENS)
        print(f"{num_whole} steps had the whole batch, and {len(job.events('batch_shrunk'))} times it shrank")

        def new_calm_job(name):
            return Job(folder / name, **common, fault_tolerance={"num_replicas": num_replicas})

        for first, drift in exact_promises.check_weights(job, new_calm_job, SAVE_STEPS).items():
            print(f"steps {first} to {first + SAVE_STEPS} differ from a fault-free run's by {drift:.1e}")

    # The first fifth warms up. Medians, because a sample can fall in the middle of a restart.
    fifth = max(1, len(samples) // 5)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth] or samples, samples[-fifth:])
    )
    print(f"controller: {early[0] / 2**20:.0f} to {late[0] / 2**20:.0f} MiB, {early[1]} to {late[1]} fds")
    print(f"its largest spawner: {early[3] / 2**20:.0f} to {late[3] / 2**20:.0f} MiB")
    print(f"processes: {early[2]} to {late[2]}")
    assert late[1] <= early[1] + MAX_NEW_DESCRIPTORS, "the controller leaks file descriptors"
    assert late[2] <= early[2] + 1, "processes leak"
    print("Every commit, restart, process and file descriptor is in order.")
    spawner_growth = max(0, late[3] - early[3])
    assert late[0] + spawner_growth <= early[0] * MAX_MEMORY_GROWTH, "the controller's memory grew"
    print("The soak passed.")


if __name__ == "__main__":
    main()
