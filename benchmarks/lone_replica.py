"""What a checkpoint and a killed rank cost a job of one replica, and how much host memory the job holds.

`exact` and `diloco` are ours, and go on from a memory copy. `plain` is plain TorchTitan, which is restarted
the moment that it exits and goes back to its checkpoint, and `plain_async` writes that in the background.
Each job trains calmly, saves, and is then killed again and again. Every figure comes from the times of its
steps, so all are measured alike. Run nothing else on the host or its GPU meanwhile.

Targets for Llama 3 1B on a GPU: a kill loses 10 s of work at most, and the next step comes within 10 s. A
checkpoint blocks training for 0.5 s at most. `throughput.py exact no_copies` has what the copies cost.
"""

import contextlib
import itertools
import json
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator

import psutil
from runs import CONFIGS, DILOCO_UNDER_WAY, EXACT, Event, Run, long_documents, parser, print_table, spread
from systems import Failure, Ours, Plain, System

_ROUND_STEPS = 20
_CALM_STEPS = range(4, 4 + 3 * _ROUND_STEPS)
_PLAIN_INTERVAL = _CALM_STEPS.stop + 1
# The step that is saved, the delay of DiLoCo's commit, and the steps in which a stall behind that would show.
_STEPS_AT_A_SAVE = 5
# Work that a restart has put off, such as pinning the memory copies, shows in these.
_STEPS_AFTER_A_RESTART = 10
_SETTLING_SECONDS = 3.0
_GB = 1e9

_ONLY_WHEN_ASKED = "--checkpoint.interval=1000000"
_ON_SCHEDULE = f"--checkpoint.interval={_PLAIN_INTERVAL}"
_SYSTEMS: dict[str, tuple[type[System], list[str]]] = {
    "exact": (Ours, [*EXACT, _ONLY_WHEN_ASKED]),
    "diloco": (Ours, [*DILOCO_UNDER_WAY, _ONLY_WHEN_ASKED]),
    "plain": (Plain, [_ON_SCHEDULE]),
    "plain_async": (Plain, [_ON_SCHEDULE, "--checkpoint.async_mode=async"]),
}

Figures = dict[str, float]


def await_step(run: Run, step: int, attempt: int) -> Event:
    return run.wait_for("step", lambda event: event["step"] >= step, attempt=attempt)


def step_times(run: Run, attempt: int) -> dict[int, float]:
    return {event["step"]: event["time"] for event in run.select("step", attempt=attempt)}


# A checkpoint


def await_checkpoint(system: System, number: int) -> tuple[int, float]:
    """Have the job write its checkpoint of that number, from 1. Return its step, and when it was on disk."""
    run = system.run
    if isinstance(system, Ours):
        asked_at = time.time()
        run.spawn([sys.executable, "-m", "torchtitan_monarch", "save", run.folder])
        saved = run.wait_for("checkpoint", lambda event: event["time"] > asked_at)
        return saved["step"], saved["time"]
    step = number * _PLAIN_INTERVAL
    await_step(run, step, 0)
    while not (run.folder / "checkpoint" / f"step-{step}" / ".metadata").exists():
        if system.has_crashed():
            raise RuntimeError(f"The job failed; see {run.folder / 'output.log'}.")
        time.sleep(0.02)
    return step, time.time()


def measure_save(system: System, number: int, period: int) -> Figures:
    """Hold each step against the calm steps that have the same place in a round of `period` steps."""
    run = system.run
    saved_step, saved_at = await_checkpoint(system, number)
    last = run.wait_for(
        "step", lambda event: event["time"] > saved_at and event["step"] >= saved_step + _STEPS_AT_A_SAVE
    )
    times = step_times(run, 0)
    seconds = {step: times[step] - times[before] for before, step in itertools.pairwise(sorted(times))}
    # Most of the few calm rounds may have a memory copy at one place, which would hide a save's own.
    choose = statistics.median if period == 1 else min
    usual = [
        choose([seconds[step] for step in _CALM_STEPS if step % period == place]) for place in range(period)
    ]
    delays = [seconds[step] - usual[step % period] for step in range(saved_step, last["step"] + 1)]
    return {
        "blocked": sum(delays[:_STEPS_AT_A_SAVE]),
        "lost in all steps until it is on disk": sum(delays),
        "the longest delay of a step": max(delays),
        "from its step to the disk": saved_at - times[saved_step],
    }


# A kill


def await_moment(system: System, attempt: int, share: float, span_seconds: float) -> None:
    """Return at that share of the time between two memory copies, or two checkpoints of plain's."""
    run = system.run
    if isinstance(system, Ours):
        since = await_step(run, 0, attempt)["time"] if attempt else time.time()
        time.sleep(max(0.0, since + _SETTLING_SECONDS + share * span_seconds - time.time()))
    else:
        step = max(step_times(run, attempt))
        saved_step = step - step % _PLAIN_INTERVAL
        await_step(run, saved_step + round(share * _PLAIN_INTERVAL), attempt)


def measure_kill(system: System, failure: Failure, step_seconds: float) -> Figures:
    run = system.run
    successor = failure.attempt + 1
    first = await_step(run, 0, successor)
    times = step_times(run, failure.attempt)
    # The first lost step counts as a usual one, because a blocking save before it is no work.
    is_a_step_lost = first["step"] in times
    lost_since = times[first["step"]] - step_seconds if is_a_step_lost else max(times.values())
    figures = {
        "Work lost to a kill": failure.time - lost_since,
        "From the kill to the next step": first["time"] - failure.time,
    }
    if isinstance(system, Ours):
        restored = run.wait_for("restored", attempt=successor)
        if not restored.get("is_from_memory"):
            print(f"Attempt {successor} did not go on from memory: {restored}", flush=True)
        marks = {
            "detect": run.wait_for("replica_failed", attempt=failure.attempt),
            "exit, probe and fork": run.wait_for("replica_started", attempt=successor),
            "build and warm up": run.wait_for("replica_ready", attempt=successor),
            "restore": restored,
            "the step": first,
        }
        since = failure.time
        for stage, event in marks.items():
            figures[f"  {stage}"] = event["time"] - since
            since = event["time"]
    later = await_step(run, first["step"] + _STEPS_AFTER_A_RESTART, successor)
    usual_seconds = _STEPS_AFTER_A_RESTART * step_seconds
    figures[f"Lost in the next {_STEPS_AFTER_A_RESTART} steps"] = (
        later["time"] - first["time"] - usual_seconds
    )
    return figures


# Host memory


@contextlib.contextmanager
def watching_memory() -> Iterator[Figures]:
    """Yield the peaks of the host's use beyond its use now. Reading a process's own maps would slow it."""
    before = psutil.virtual_memory()
    peaks = {"Host memory, at most": 0.0, "  shared, as memory copies are": 0.0}
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.1):
            now = psutil.virtual_memory()
            uses = (before.available - now.available, now.shared - before.shared)
            for row, use in zip(peaks, uses, strict=True):
                peaks[row] = max(peaks[row], use)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        has_ended.set()


def report(name: str, what: str, figures: Figures) -> Figures:
    print(
        name, what, json.dumps({row.strip(): round(value, 3) for row, value in figures.items()}), flush=True
    )
    return figures


def measure(name: str, system: System, num_saves: int, num_kills: int, span_seconds: float) -> dict[str, str]:
    run = system.run
    rows = {}
    with watching_memory() as peaks:
        system.start()
        await_step(run, _CALM_STEPS.stop, 0)
        times = step_times(run, 0)
        step_seconds = statistics.median(times[step] - times[step - 1] for step in _CALM_STEPS)
        rows["A usual step"] = f"{step_seconds:.3f} s"
        period = _ROUND_STEPS if name == "diloco" else 1
        for number in range(1, num_saves + 1):
            figures = report(name, f"checkpoint {number}", measure_save(system, number, period))
            rows |= {f"Checkpoint {number}: {row}": f"{value:.2f} s" for row, value in figures.items()}
        kills = []
        for attempt in range(num_kills):
            await_moment(system, attempt, (attempt + 0.5) / num_kills, span_seconds)
            figures = measure_kill(system, system.kill(0), step_seconds)
            kills.append(report(name, f"kill {attempt + 1}", figures))
    if kills:
        rows |= {row: spread((figures[row] for figures in kills), ".2f", "s") for row in kills[0]}
    return rows | {row: f"{peak / _GB:.1f} GB" for row, peak in peaks.items()}


def main() -> None:
    arguments = parser(__doc__, "lone_replica")
    arguments.add_argument("systems", nargs="+", choices=_SYSTEMS)
    arguments.add_argument("--model", default="llama3_1b_fast", help="a file of benchmarks/configs")
    arguments.add_argument("--saves", type=int, default=2)
    arguments.add_argument("--kills", type=int, default=5)
    arguments.add_argument(
        "--span", type=float, default=10.0, help="seconds that our kills are spread over: a copy's interval"
    )
    options, extra = arguments.parse_known_args()
    if options.kills and not options.saves and any(name.startswith("plain") for name in options.systems):
        arguments.error("plain TorchTitan needs a checkpoint to go back to; give --saves 1 or more")
    flags = [long_documents(options.out), "--metrics.log_freq=1", "--checkpoint.enable", *extra]
    config = CONFIGS / f"{options.model}.toml"

    columns = {}
    for name in options.systems:
        system_class, own_flags = _SYSTEMS[name]
        try:
            with Run(options.out / name) as run:
                system = system_class(run, config, 1, [*own_flags, *flags])
                columns[name] = measure(name, system, options.saves, options.kills, options.span)
        finally:
            shutil.rmtree(options.out / name / "checkpoint", ignore_errors=True)
    print_table(columns)


if __name__ == "__main__":
    main()
