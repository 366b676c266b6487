"""Mixed faults on real jobs, one after another, and then an audit of everything that each committed."""

import argparse
import shutil
import signal
import sys
import time
import typing
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import exact_promises
import leaks
import lone_promises
from audit import audit
from jobs import SHORT_LOCAL_SGD_ROUNDS, SHORT_ROUNDS, Job

from torchtitan_monarch.config.schema import FaultKind

STALL_SECONDS = 180
SAVE_STEPS = 40
RANK_TOKENS = 4 * 32
# Short rounds put a few commits between two faults.
METHODS = {"none": {}, "diloco": SHORT_ROUNDS, "local_sgd": SHORT_LOCAL_SGD_ROUNDS}

ALL_KINDS = typing.get_args(FaultKind)
HARMLESS = (
    "comm_abort",
    "lighthouse",
    "slow",
    "pause",
    "partition",
    "storage_stall",
    "full_disk",
    "controller_loss",
    "spare_loss",
)
"""They cost no replica its state, so they explain no restart."""

# A lone replica has no peer to outvote a flipped weight, and is waited for, for minutes, if it hangs.
# Those that a memory copy is for come more often.
LONE_KINDS = (*HARMLESS, "exception", "oom", *("kill", "segfault", "host_loss", "corrupt_copy") * 3)


class Scenario(typing.NamedTuple):
    """One job of the soak."""

    weight: int
    """Its share of the faults. A lone replica starts again after most of its faults, so each takes longer."""

    interval_seconds: float
    kinds: tuple[str, ...]
    phases: tuple[str, ...]
    fault_tolerance: dict
    monarch: dict

    @property
    def num_replicas(self):
        return self.fault_tolerance["num_replicas"]

    @property
    def num_ranks(self):
        return self.monarch.get("hosts_per_replica", 1)

    @property
    def is_exact(self):
        return "sync_steps" not in self.fault_tolerance


def scenarios(method):
    lone_phases = ("compute", "compute", "quorum", "reduce", "commit", "save", "copy")
    return {
        "four": Scenario(
            weight=6,
            interval_seconds=2.5,
            kinds=ALL_KINDS,
            phases=("compute", "compute", "quorum", "configure", "reduce", "confirm", "commit"),
            fault_tolerance={"num_replicas": 4, **METHODS[method]},
            monarch={"num_spare_hosts": 1},
        ),
        "sharded": Scenario(
            weight=1,
            interval_seconds=4.0,
            kinds=(*LONE_KINDS, "nan"),
            phases=lone_phases,
            fault_tolerance={"num_replicas": 1},
            monarch={"hosts_per_replica": 2, "num_spare_hosts": 1},
        ),
        "diloco": Scenario(
            weight=1,
            interval_seconds=4.0,
            kinds=LONE_KINDS,
            phases=lone_phases,
            # A round that a late commit has lengthened would give other weights than a calm run's.
            fault_tolerance={"num_replicas": 1, **SHORT_ROUNDS, "enable_uneven_rounds": False},
            monarch={"num_spare_hosts": 1},
        ),
    }


def follow(job, count):
    """Sample the job while it trains, until the last fault has struck."""
    samples, num_reported, last_commit = [], 0, time.time()
    while True:
        time.sleep(2)
        assert job.process.poll() is None, f"the job ended:\n{job.output[-3000:]}"
        events = job.events()
        last_commit = max([last_commit, *(e["time"] for e in events[-500:] if e["event"] == "commit")])
        assert time.time() - last_commit < STALL_SECONDS, f"nothing was committed for {STALL_SECONDS} s"
        struck = [event["time"] for event in events if event["event"] == "fault_injected"]
        if not struck:
            continue
        assert time.time() - struck[-1] < 2 * STALL_SECONDS, f"only {len(struck)} faults have met their phase"
        if time.time() - last_commit < 1:
            samples.append(leaks.take_sample(job))
        if samples and len(struck) >= num_reported + 10:
            num_reported = len(struck)
            print(f"{num_reported} faults: {samples[-1]}", flush=True)
        if len(struck) >= count:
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


def new_job(folder, scenario, **tables):
    return Job(
        folder,
        is_paced=False,
        training={"steps": 10**6},
        checkpoint={"enable": True, "interval": SAVE_STEPS, "keep_latest_k": 0},
        monarch=scenario.monarch,
        fault_tolerance=scenario.fault_tolerance | tables.pop("fault_tolerance", {}),
        **tables,
    )


def strike(folder, scenario, seed, count):
    """Run the job through its faults, and stop it. Returns the job and its samples."""
    job = new_job(
        folder,
        scenario,
        step_seconds=0.2,  # Leaves the cores to the replicas that are starting.
        fault_tolerance={
            "hang_timeout_seconds": 8,
            "outage_timeout_seconds": 30,  # A last replica that hangs for good is waited for this long.
        },
        chaos={
            "enable": True,
            "seed": seed,
            "max_faults": count,
            "interval_seconds": scenario.interval_seconds,
            "kinds": list(scenario.kinds),
            "phases": list(scenario.phases),
            "slow_seconds": 2,
            "outage_seconds": 3,
        },
    ).start()
    try:
        samples = follow(job, count)
        calm_at = job.events("fault_injected")[-1]["time"] + 15
        job.wait_for(
            "commit", lambda e: e["time"] > calm_at and len(e["participants"]) == scenario.num_replicas
        )
        job.process.send_signal(signal.SIGTERM)
        job.finish(75)
    finally:
        job.close()
    return job, samples


def check_promises(job, scenario):
    commits = audit(job, dp_degree=scenario.num_ranks)
    print(dict(Counter(event["kind"] for event in job.events("fault_injected"))))
    print(dict(Counter(event["cause"] for event in job.events("replica_failed"))))
    print(f"{len(commits)} commits audited, {len(job.events('job_restarted'))} full restarts")
    assert not unexplained_restarts(job, scenario.num_replicas)
    assert not job.events("replica_given_up")
    if scenario.is_exact:
        batch_tokens = scenario.num_replicas * scenario.num_ranks * RANK_TOKENS
        num_whole = exact_promises.check_batches(job, commits, batch_tokens)
        print(f"{num_whole} steps had the whole batch, and {len(job.events('batch_shrunk'))} times it shrank")

    def new_calm_job(name):
        return new_job(job.folder / name, scenario)

    if scenario.num_replicas == 1:
        restarts = lone_promises.check_restarts(job, is_spare_partner=scenario.num_ranks == 1)
        losses = [restart.left - restart.step for restart in restarts if restart.is_from_memory]
        print(
            f"{len(losses)} of {len(restarts)} restarts were from memory, losing {max(losses)} steps at most"
        )
        # In rounds, a rescue has an inner optimizer that has moved on from its commit.
        rescues = [
            restart.step for restart in restarts if restart.is_from_rescue and not restart.is_from_memory
        ]
        first, last, num_faults = lone_promises.check_bits(
            job, new_calm_job, SAVE_STEPS, [] if scenario.is_exact else rescues
        )
        print(f"steps {first} to {last} had {num_faults} faults, and gave a fault-free run's bits")
    elif scenario.is_exact:
        for first, drift in exact_promises.check_weights(job, new_calm_job, SAVE_STEPS).items():
            print(f"steps {first} to {first + SAVE_STEPS} differ from a fault-free run's by {drift:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=400, help="faults, over all the jobs")
    parser.add_argument("--job", choices=scenarios("none"), help="run only this job")
    parser.add_argument("--method", choices=METHODS, default="none", help="of the job with four replicas")
    options = parser.parse_args()
    chosen = {name: each for name, each in scenarios(options.method).items() if options.job in (None, name)}
    total_weight = sum(scenario.weight for scenario in chosen.values())
    for name, scenario in chosen.items():
        folder = Path(f"outputs/soak-{options.seed}", name).absolute()
        shutil.rmtree(folder, ignore_errors=True)
        count = max(1, options.count * scenario.weight // total_weight)
        print(f"== {name}: {count} faults, in {folder}", flush=True)
        job, samples = strike(folder, scenario, options.seed, count)
        check_promises(job, scenario)
        leaks.check(samples, scenario.num_replicas * scenario.num_ranks)
    print("The soak passed.")


if __name__ == "__main__":
    main()
