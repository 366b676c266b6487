"""The wall time to one held-out loss, at several rates of faults, for each way to survive them.

`plain` is replicated data parallelism, which any death restarts from its last checkpoint. `stock` and
`stock_diloco` are TorchTitan's TorchFT trainer, with a sync at every step and in rounds. The rest are ours.
All have the same model, text, global batch and schedule, and a CPU core for each replica. The same replicas
are killed at the same times. The clock starts at the first step.

The loss to reach is the one that `plain` has after `--steps` when nothing fails. The learning rate is
constant until then, and decays over as many steps again. A job ends once it has reached the loss.
"""

import functools
import itertools
import os
import queue
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from runs import (
    CONFIGS,
    DILOCO,
    EXACT,
    METHODS,
    ON_CPU,
    Run,
    parser,
    print_table,
    side_by_side,
    source_documents,
    spread,
    write_documents,
)
from systems import Ours, Plain, Stock, System

_SYSTEMS: dict[str, tuple[type[System], list[str]]] = {
    "plain": (Plain, []),
    "stock": (Stock, EXACT),
    "stock_diloco": (Stock, DILOCO),
    **{name: (Ours, flags) for name, flags in METHODS.items()},
}
_SEQ_LEN = 128
_ROWS = 6
_HELD_OUT_BATCHES = 12
_VALIDATION_STEPS = 20
_CHECKPOINT_STEPS = 20


class Case(NamedTuple):
    system: str
    interval: float
    """The seconds between kills, or 0 for none."""


class Outcome(NamedTuple):
    losses: dict[int, float]
    """The held-out loss, by step."""

    seconds: dict[int, float]
    """When the job first got to each step."""

    kills: list[float]
    all_reduce_seconds: list[float]

    def step_at(self, target: float) -> float | None:
        """Return the step at which the held-out loss first fell that far, between two validations."""
        for (before, high), (step, low) in itertools.pairwise(sorted(self.losses.items())):
            if low <= target:
                return before + (step - before) * (high - target) / (high - low)
        return None

    def seconds_at(self, step: float) -> float:
        return min(seconds for reached, seconds in self.seconds.items() if reached >= step)


def kills(interval: float, num_replicas: int, seed: int) -> Iterator[tuple[float, int]]:
    """Yield the time and the victim of each kill. One falls in the middle of each interval."""
    draw = random.Random(seed)
    for number in itertools.count():
        seconds = (number + 0.5) * interval if interval else float("inf")
        yield seconds, draw.randrange(num_replicas)


def losses_of(run: Run) -> dict[int, float]:
    """Return the first held-out loss that was reported for each step."""
    return {event["step"]: float(event["loss"]) for event in reversed(run.select("validation"))}


def train(system: System, schedule: Iterator[tuple[float, int]], is_over: Callable[[Run], bool]) -> Outcome:
    """Run a job through its kills."""
    run = system.run
    system.start()
    began = run.wait_for("step")["time"]
    struck = []
    due, victim = next(schedule)
    while True:
        has_ended = all(process.poll() is not None for process in run.processes)
        run.poll()
        if is_over(run):
            break
        if has_ended or system.has_crashed():
            raise RuntimeError(f"The job has failed; see {run.folder / 'output.log'}.")
        if time.time() >= began + due:
            struck.append(system.kill(victim).time - began)
            due, victim = next(schedule)
        time.sleep(0.2)

    seconds: dict[int, float] = {}
    # Every stock replica scores all the held-out text, which the other systems share out. That is not timed.
    whole_scores = [event["seconds"] for event in run.select("validated_all")]
    surplus = statistics.median(whole_scores or [0.0]) * (1 - 1 / system.num_replicas)
    for event in run.select("step"):
        num_validations = (event["step"] - 1) // _VALIDATION_STEPS
        seconds.setdefault(event["step"], event["time"] - began - num_validations * surplus)
    return Outcome(losses_of(run), seconds, struck, [event["seconds"] for event in run.select("all_reduce")])


def describe_time(outcome: Outcome, target: float) -> str:
    step = outcome.step_at(target)
    if step is None:
        last = max(outcome.seconds)
        return f"{min(outcome.losses.values()):.3f} after {outcome.seconds[last]:.0f} s, at step {last}"
    seconds = outcome.seconds_at(step)
    return f"{seconds:.1f} s, {step:.0f} steps, {sum(kill < seconds for kill in outcome.kills)} kills"


def describe_steps(outcome: Outcome) -> dict[str, str]:
    """Time the steps from one validation to the next, with their share of the syncs, saves and validation."""
    times = [outcome.seconds_at(step) for step in sorted(outcome.losses)[1:]]
    steps = [(after - before) / _VALIDATION_STEPS for before, after in itertools.pairwise(times)]
    return {
        "A step, with no faults": spread((1000 * seconds for seconds in steps), ".1f", "ms"),
        "A bare all-reduce": spread((1000 * seconds for seconds in outcome.all_reduce_seconds), ".1f", "ms"),
    }


def report(outcomes: dict[Case, Outcome], target: float) -> None:
    times: dict[str, dict[str, str]] = {}
    for case, outcome in outcomes.items():
        column = f"A kill every {case.interval:g} s" if case.interval else "No faults"
        times.setdefault(column, {})[case.system] = describe_time(outcome, target)
    print(f"\nTo a held-out loss of {target:.4f}:\n")
    print_table(times)
    calm = {case.system: describe_steps(each) for case, each in outcomes.items() if not case.interval}
    if calm:
        print_table(calm)


def common_flags(folder: Path, num_replicas: int, total_steps: int) -> list[str]:
    # A document fills one row, so the rows are the same however a system shares them out.
    num_held_out = _HELD_OUT_BATCHES * _ROWS
    documents = source_documents(num_held_out + total_steps * num_replicas * _ROWS, _SEQ_LEN - 1)
    held_out = write_documents(folder / "held_out.jsonl", documents[:num_held_out])
    text = write_documents(folder / "text.jsonl", documents[num_held_out:])
    return [
        f"--dataloader.dataset_path={text}",
        f"--training.steps={total_steps}",
        "--validator.enable",
        f"--validator.dataloader.dataset_path={held_out}",
        f"--validator.freq={_VALIDATION_STEPS}",
        "--checkpoint.enable",
        f"--checkpoint.interval={_CHECKPOINT_STEPS}",
        "--metrics.log_freq=1",
    ]


def main() -> None:
    arguments = parser(__doc__, "time_to_loss")
    arguments.add_argument("--systems", nargs="+", choices=_SYSTEMS, default=list(_SYSTEMS))
    arguments.add_argument("--intervals", type=float, nargs="+", default=[0, 60, 30], help="0 is no kills")
    arguments.add_argument("--replicas", type=int, choices=[2, 3, 4, 6, 12], default=4)
    arguments.add_argument("--steps", type=int, default=480, help="in which plain reaches the loss")
    arguments.add_argument("--loss", type=float, help="another loss to reach, such as an earlier run's")
    arguments.add_argument("--limit", type=float, default=300.0, help="seconds for which a job may train")
    arguments.add_argument("--seed", type=int, default=0, help="chooses the victims")
    options, extra = arguments.parse_known_args()
    if options.steps < 1 or options.steps % _VALIDATION_STEPS:
        arguments.error(f"--steps is {options.steps}; give a multiple of {_VALIDATION_STEPS}")
    flags = [*common_flags(options.out, options.replicas, 2 * options.steps), *extra]
    cases = [Case(system, interval) for interval in options.intervals for system in options.systems]
    target: Future[float] = Future()
    reference = None
    if options.loss is None:
        reference = Case("plain", 0)
        cases = [reference, *(case for case in cases if case != reference)]
    else:
        target.set_result(options.loss)

    def is_over(case: Case, run: Run) -> bool:
        validations = losses_of(run)
        if case == reference:
            return options.steps in validations
        has_reached = target.done() and any(loss <= target.result() for loss in validations.values())
        is_late = time.time() > run.select("step")[0]["time"] + options.limit
        return has_reached or is_late or 2 * options.steps in validations

    # As many jobs run at a time as the cores allow. Each has its own, which its controller shares.
    cores = sorted(os.sched_getaffinity(0))
    num_jobs = max(1, len(cores) // options.replicas)
    free_cores: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for number in range(num_jobs):
        free_cores.put(cores[number * options.replicas : (number + 1) * options.replicas])

    def measure(case: Case) -> Outcome:
        own_cores = free_cores.get()
        os.sched_setaffinity(0, own_cores)  # This binds the calling thread, and what that thread starts.
        system_class, own_flags = _SYSTEMS[case.system]
        num_shards = 1 if system_class is Stock else options.replicas
        own_flags = [*own_flags, f"--validator.steps={_HELD_OUT_BATCHES // num_shards}", *flags]
        try:
            with Run(options.out / f"{case.system}-{case.interval:g}", ON_CPU) as run:
                system = system_class(run, CONFIGS / "small.toml", options.replicas, own_flags)
                schedule = kills(case.interval, options.replicas, options.seed)
                outcome = train(system, schedule, functools.partial(is_over, case))
            if case == reference:
                target.set_result(outcome.losses[options.steps])
        finally:
            free_cores.put(own_cores)
            if case == reference:
                target.cancel()  # If the reference has failed, nobody must wait for its loss.
        result = describe_time(outcome, target.result())
        steps = "" if case.interval else f"; {describe_steps(outcome)}"
        print(f"{run.folder.name}, to {target.result():.4f}: {result}{steps}", flush=True)
        return outcome

    futures = side_by_side(measure, cases, num_jobs)
    outcomes = {case: future.result() for case, future in futures.items() if future.exception() is None}
    if outcomes:
        report(outcomes, target.result())
    for future in futures.values():
        future.result()  # A job that has failed is reported after the others' figures.


if __name__ == "__main__":
    main()
