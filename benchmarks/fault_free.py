"""How soon a job with no fault starts and how fast it trains, in this checkout and in an earlier release's.

The two take turns, so that a change in the machine's speed falls on both.

Targets: the first step comes at most 1 s later than in release 2, and a step takes no longer.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path

from runs import CONFIGS, HERE, Run, parser, print_table

METHODS = {"DiLoCo": [], "exact mode": ["--fault_tolerance.semi_sync_method=none"]}


def measure(checkout: Path, folder: Path, config: Path, flags: list[str]) -> dict[str, float]:
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    # Without the second, the working directory's package would come first.
    with Run(folder, {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}) as run:
        run.train(config, *flags)
        run.finish()
    steps, commits = run.select("step"), run.select("commit", replica=0)
    first, last = commits[len(commits) // 4], commits[-1]
    return {
        "to the first step, s": steps[0]["time"] - run.started_at,
        "a step, ms": 1000 * (last["time"] - first["time"]) / (last["step"] - first["step"]),
    }


def main() -> None:
    arguments = parser(__doc__, "fault_free")
    arguments.add_argument("other", type=Path, help="the other checkout")
    arguments.add_argument("--model", default="debugmodel", help="a file of benchmarks/configs")
    arguments.add_argument("--steps", type=int, default=200)
    arguments.add_argument("--turns", type=int, default=3)
    options, extra = arguments.parse_known_args()
    checkouts = [("Other", options.other.absolute()), ("This", HERE.absolute().parent)]
    config = CONFIGS / f"{options.model}.toml"
    for name, checkout in checkouts:  # This fills the caches of bytecode and kernels.
        measure(checkout, options.out.absolute() / f"warm-{name}", config, ["--training.steps=40", *extra])

    figures: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, (method, flags) in enumerate(METHODS.items()):
        for turn in range(options.turns):
            for name, checkout in reversed(checkouts) if turn % 2 else checkouts:
                folder = options.out.absolute() / f"{number}-{name}-{turn}"
                found = measure(
                    checkout, folder, config, [f"--training.steps={options.steps}", *flags, *extra]
                )
                print(method, name, found, flush=True)
                for what, value in found.items():
                    figures[name][f"{method}: {what}"].append(value)

    def describe(values: list[float]) -> str:
        return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    print_table({name: {row: describe(each) for row, each in rows.items()} for name, rows in figures.items()})


if __name__ == "__main__":
    main()
