"""The speed of a job in exact mode while one replica is away, against its speed with all of them.

The others share the absent replica's rows, so the global batch stays the same. The replicas run on the CPU,
each on a core of its own, so that the absent one's core helps nobody. It is stopped and resumed in turns.

Target: 78% with one of 8 replicas away, at 8 rows each. The busiest survivor then has 10 rows.
"""

import contextlib
import os
import signal
import time

import psutil
from runs import CONFIGS, EXACT, ON_CPU, Run, long_documents, parser, print_table, spread
from systems import Ours

_SETTLING_STEPS = 3


def give_each_a_core(run: Run, num_replicas: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    for replica in range(num_replicas):
        process = psutil.Process(run.wait_for("replica_started", replica=replica)["pids"][0])
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [cores[replica % len(cores)]])


def step_seconds(run: Run, num_workers: int, num_steps: int) -> float:
    """Wait until the job has that many replicas at work, and return the mean time of its next steps."""
    since = time.time()
    changed = run.wait_for(
        "commit",
        lambda event: event["time"] > since and sum(map(bool, event["participant_steps"])) == num_workers,
        replica=0,
    )
    first = run.wait_for("commit", replica=0, step=changed["step"] + _SETTLING_STEPS)
    last = run.wait_for("commit", replica=0, step=first["step"] + num_steps)
    return (last["time"] - first["time"]) / num_steps


def main() -> None:
    arguments = parser(__doc__, "absence")
    arguments.add_argument("--replicas", type=int, default=8)
    arguments.add_argument("--rows", type=int, default=8, help="of 128 tokens, for each replica")
    arguments.add_argument("--turns", type=int, default=5)
    arguments.add_argument("--steps", type=int, default=20, help="timed in a turn")
    options, extra = arguments.parse_known_args()
    size = options.replicas
    flags = [*EXACT, long_documents(options.out), "--training.steps=1000000"]
    flags += [f"--training.local_batch_size={options.rows}", *extra]

    whole = []
    short = []
    with Run(options.out / "job", ON_CPU) as run:
        job = Ours(run, CONFIGS / "small.toml", size, flags)
        job.start()
        run.wait_for("commit", lambda event: len(event["participants"]) == size, replica=0)
        give_each_a_core(run, size)
        for _ in range(options.turns):
            whole.append(step_seconds(run, size, options.steps))
            job.send(size - 1, signal.SIGSTOP)
            short.append(step_seconds(run, size - 1, options.steps))
            job.send(size - 1, signal.SIGCONT)
            print(f"A step takes {whole[-1]:.3f} s, and {short[-1]:.3f} s with one away", flush=True)

    def describe(steps: list[float]) -> dict[str, str]:
        ratios = (usual / seconds for usual, seconds in zip(whole, steps, strict=True))
        return {
            "A step": spread((1000 * seconds for seconds in steps), ".0f", "ms"),
            "Of the full speed, turn by turn": spread(ratios, ".1%"),
        }

    print_table({f"All {size} replicas": describe(whole), "One away": describe(short)})


if __name__ == "__main__":
    main()
