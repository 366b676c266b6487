"""What a kill or a hang costs a job of two replicas, several times over.

`exact` and `diloco` are ours, and `standby` is DiLoCo with a standby. `stock` is DiLoCo in TorchTitan's
TorchFT trainer, and `restart` is plain TorchTitan, which goes back to its last checkpoint. A hang is a
stopped process. The replicas take turns to fail, at evenly spaced moments of a step or a round.

Targets on a GPU: in exact mode a small survivor loses a step and 0.5 s to a kill, and a step and 3 s to a
hang. With DiLoCo and no standby, a killed replica of Llama 3 1B commits again within 8 s.
"""

import json
import shutil
import signal
import time
from collections import defaultdict

import lost_time
from lost_time import Recovery
from runs import CONFIGS, DILOCO_UNDER_WAY, EXACT, Event, Run, long_documents, parser, print_table, spread
from systems import Failure, Ours, Plain, Stock, System

_ROUND_STEPS = 20
_CHECKPOINT_STEPS = 40
_CALM_STEPS = 6
_SYSTEMS: dict[str, tuple[type[System], list[str]]] = {
    "exact": (Ours, EXACT),
    "diloco": (Ours, DILOCO_UNDER_WAY),
    "standby": (Ours, [*DILOCO_UNDER_WAY, "--monarch.num_standbys=1"]),
    "stock": (Stock, DILOCO_UNDER_WAY),
    "restart": (Plain, ["--checkpoint.enable", f"--checkpoint.interval={_CHECKPOINT_STEPS}"]),
}

Figures = dict[str, float]


def await_whole_commit(run: Run, since: float, replica: int = 0) -> Event:
    def is_whole(commit: Event) -> bool:
        return commit["time"] > since and len(commit["participants"]) == 2

    return run.wait_for("commit", is_whole, replica=replica)


def await_step(run: Run, step: int, replica: int, since: float) -> Event:
    return run.wait_for(
        "step", lambda event: event["step"] >= step and event["time"] > since, replica=replica
    )


def await_moment(name: str, run: Run, victim: int, share: float, since: float) -> None:
    """Return at that share of a step, or of a round, once the job has been whole since `since`."""
    if name == "standby":
        failed_at = max((event["time"] for event in run.select("replica_failed")), default=0.0)
        since = max(since, run.wait_for("standby_ready", lambda event: event["time"] > failed_at)["time"])
    commit = await_whole_commit(run, since, 1 - victim)
    if name != "exact":
        await_step(run, commit["step"] + max(1, int(share * _ROUND_STEPS)), victim, since)
        return
    settled = await_step(run, commit["step"] + lost_time.SETTLING_STEPS, victim, since)
    calm = await_step(run, settled["step"] + _CALM_STEPS, victim, since)
    time.sleep(share * (calm["time"] - settled["time"]) / _CALM_STEPS)


def strike(system: System, fault: str, victim: int, *, ends_hangs: bool) -> Failure:
    if fault == "kill":
        return system.kill(victim)
    assert isinstance(system, Ours)
    failure = system.send(victim, signal.SIGSTOP)
    if ends_hangs:
        system.run.wait_for(
            "commit", lambda commit: commit["time"] > failure.time and victim not in commit["participants"]
        )
        system.kill(victim)
    return failure


def await_recovery(run: Run, failure: Failure) -> Recovery:
    successor: Event = {"replica": failure.replica, "attempt": failure.attempt + 1}
    fetched = run.wait_for("replica_rejoined", **successor)
    # The stock trainer fetches inside a sync, and ours may follow several commits while it fetches.
    committed = run.wait_for("commit", lambda event: event["time"] > fetched["time"], **successor)
    detected = run.wait_for("replica_failed", replica=failure.replica, attempt=failure.attempt)
    ready = run.wait_for("replica_ready", **successor)
    return Recovery(
        failure, detected["time"], ready["time"], fetched["seconds"], fetched["time"], committed["time"]
    )


def measure_healing(
    name: str, system: System, faults: list[str], times: int, *, ends_hangs: bool
) -> dict[str, list[Figures]]:
    """Return the figures of each failure, by its kind."""
    run = system.run
    since = 0.0
    for _ in range(2):  # The first sync connects the replicas, and the second is a usual one.
        since = await_whole_commit(run, since)["time"]
    results = defaultdict(list)
    for number, fault in enumerate(faults * times):
        turn = number // len(faults)
        victim = turn % 2
        await_moment(name, run, victim, (turn + 0.5) / times, since - 0.1)
        recovery = await_recovery(run, strike(system, fault, victim, ends_hangs=ends_hangs))
        rejoined = await_whole_commit(run, recovery.fetched, recovery.survivor)
        since = rejoined["time"]
        if name == "exact":
            await_step(run, rejoined["step"] + lost_time.SETTLING_STEPS + 1, recovery.survivor, since)
            figures = lost_time.in_exact_mode(run, recovery)
        else:
            figures = lost_time.in_rounds(run, recovery)
        if fault == "kill" or not ends_hangs:
            figures |= recovery.stages()
        results[fault].append(figures)
        print(name, fault, json.dumps({row: round(value, 3) for row, value in figures.items()}), flush=True)
    return results


def measure_restarts(system: System, times: int) -> list[Figures]:
    """A restart costs the whole job the time until it is back at the step that it had reached."""
    run = system.run
    results = []
    since = 0.0
    for turn in range(times):
        saved = run.wait_for("checkpoint", lambda event: event["time"] > since)  # noqa: B023
        step = max(event["step"] for event in run.select("step") if event["time"] < saved["time"])
        step += int((turn + 0.5) / times * _CHECKPOINT_STEPS)
        await_step(run, step, 0, since)
        failure = system.kill(0)
        since = await_step(run, step, 0, failure.time)["time"]
        results.append({"The survivor's lost time": since - failure.time})
    return results


def describe(run: Run, results: list[Figures]) -> dict[str, str]:
    rows = {row: spread((figures[row] for figures in results), ".2f", "s") for row in results[0]}
    fetches = [event for event in run.select("replica_rejoined") if event["attempt"]]
    rates = (event["bytes"] / event["seconds"] / 1e9 for event in fetches)
    return {"Failures": str(len(results)), **rows, "State transfer": spread(rates, ".2f", "GB/s")}


def main() -> None:
    arguments = parser(__doc__, "recovery")
    arguments.add_argument("systems", nargs="+", choices=_SYSTEMS)
    arguments.add_argument("--model", default="debugmodel", help="a file of benchmarks/configs")
    arguments.add_argument("--faults", nargs="+", choices=["kill", "hang"], default=["kill"])
    arguments.add_argument("--times", type=int, default=5, help="failures of each kind")
    arguments.add_argument(
        "--end-hangs", action="store_true", help="once the survivor goes on, do not wait for the watchdog"
    )
    options, extra = arguments.parse_known_args()
    if "hang" in options.faults and {"stock", "restart"} & set(options.systems):
        arguments.error("nothing would end a hung replica of stock or restart; give those only kills")
    flags = [long_documents(options.out), "--metrics.log_freq=1", *extra]

    columns: dict[str, dict[str, str]] = {}
    for name in options.systems:
        system_class, own_flags = _SYSTEMS[name]
        with Run(options.out / name) as run:
            system = system_class(run, CONFIGS / f"{options.model}.toml", 2, [*own_flags, *flags])
            system.start()
            if name == "restart":
                results = {"kill": measure_restarts(system, options.times)}
            else:
                results = measure_healing(
                    name, system, options.faults, options.times, ends_hangs=options.end_hangs
                )
        shutil.rmtree(run.folder / "checkpoint", ignore_errors=True)
        columns |= {f"{name}, {fault}": describe(run, figures) for fault, figures in results.items()}
    print_table(columns)


if __name__ == "__main__":
    main()
