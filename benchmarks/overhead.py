"""How soon a job with no fault starts, how long a sync blocks it, and how long its steps take.

With `--beside CHECKOUT`, the package of another checkout runs the same jobs. The two take turns, so that a
change in the machine's speed falls on both.

Target: a change makes none of the three slower.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path

from runs import CONFIGS, DILOCO_UNDER_WAY, EXACT, HERE, Run, parser, print_table, spread

METHODS = {
    # With no delay, nothing hides any part of a sync.
    "DiLoCo": [*DILOCO_UNDER_WAY, "--fault_tolerance.sync_steps=2", "--fault_tolerance.sync_delay_steps=0"],
    "Exact mode": EXACT,
}


def measure(checkout: Path, folder: Path, config: Path, flags: list[str]) -> dict[str, float]:
    path = os.pathsep.join(filter(None, [str(checkout), str(HERE.absolute()), os.environ.get("PYTHONPATH")]))
    # Without PYTHONSAFEPATH, the package in the working directory would come first.
    with Run(folder, {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}) as run:
        run.train(config, *flags)
        run.finish()
    commits = run.select("commit", replica=0)
    settled = commits[len(commits) // 4 :]
    # The replica that comes last to a sync waits only for the sync itself.
    blocked_seconds = [
        min(event["blocked_seconds"] for event in run.select("commit", step=commit["step"]))
        for commit in settled
    ]
    step_seconds = (settled[-1]["time"] - settled[0]["time"]) / (settled[-1]["step"] - settled[0]["step"])
    return {
        "from the command to the first step, s": run.select("step")[0]["time"] - run.started_at,
        "blocked by a sync, ms": 1000 * statistics.median(blocked_seconds),
        "a step with its share of the syncs, ms": 1000 * step_seconds,
    }


def main() -> None:
    arguments = parser(__doc__, "overhead")
    arguments.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another checkout to measure")
    arguments.add_argument("--model", default="debugmodel", help="a file of benchmarks/configs")
    arguments.add_argument("--steps", type=int, default=60)
    arguments.add_argument("--turns", type=int, default=5)
    options, extra = arguments.parse_known_args()
    checkouts = [("This", HERE.absolute().parent)]
    if options.beside:
        checkouts.append(("Beside", options.beside.absolute()))
    config = CONFIGS / f"{options.model}.toml"
    out = options.out
    for name, checkout in checkouts:  # This fills the caches of bytecode and kernels.
        measure(checkout, out / f"warm-{name}", config, ["--training.steps=8", *METHODS["DiLoCo"], *extra])

    figures: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, (method, method_flags) in enumerate(METHODS.items()):
        flags = [f"--training.steps={options.steps}", *method_flags, *extra]
        for turn in range(options.turns):
            checkouts.reverse()
            for name, checkout in checkouts:
                found = measure(checkout, out / f"{number}-{name}-{turn}", config, flags)
                print(method, name, found, flush=True)
                for what, value in found.items():
                    figures[name][f"{method}: {what}"].append(value)

    print_table(
        {name: {row: spread(each, ".1f") for row, each in rows.items()} for name, rows in figures.items()}
    )


if __name__ == "__main__":
    main()
