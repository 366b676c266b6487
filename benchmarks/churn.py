"""Eight small replicas of DiLoCo on the CPU, with a kill, a hang or a slowdown every 15 s, and with none.

Target: a goodput of 90%.
"""

from collections import Counter
from pathlib import Path

from runs import CONFIGS, DILOCO_UNDER_WAY, ON_CPU, Run, parser, print_table

from torchtitan_monarch.observe.summary import summarize

INTERVAL_SECONDS = 15


def measure(
    folder: Path, calm_seconds: float, seconds: float, flags: list[object]
) -> tuple[float, dict[str, str]]:
    """The rate of committed tokens in a window that opens `calm_seconds` after the first commit."""
    with Run(folder, ON_CPU) as run:
        run.train(CONFIGS / "small.toml", "--training.steps", 10**6, *flags)
        opens_at = run.wait_for("commit")["time"] + calm_seconds
        run.wait_for("commit", lambda event: event["time"] > opens_at + seconds)
        commits = run.select("commit")
    first = max((event for event in commits if event["time"] <= opens_at), key=lambda event: event["time"])
    rate = (commits[-1]["total_tokens"] - first["total_tokens"]) / (commits[-1]["time"] - first["time"])
    kinds = Counter(e["kind"] for e in run.select("fault_injected") if e["time"] < opens_at + seconds)
    return rate, {
        "Faults": ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())),
        "Goodput, as the run reports it": f"{summarize(folder).goodput:.1%}",
        "Committed tokens per second": f"{rate:.0f}",
    }


def main() -> None:
    arguments = parser(__doc__, "churn")
    arguments.add_argument("--replicas", type=int, default=8)
    arguments.add_argument("--kinds", default="kill,hang,slow")
    arguments.add_argument("--standbys", type=int, nargs="+", default=[0, 1], help="a run for each")
    arguments.add_argument("--seconds", type=float, default=85.0)
    options, extra = arguments.parse_known_args()
    flags: list[object] = ["--fault_tolerance.num_replicas", options.replicas, *DILOCO_UNDER_WAY, *extra]
    chaos = ["--chaos.enable", "--chaos.kinds", options.kinds, "--chaos.interval_seconds", INTERVAL_SECONDS]
    chaos += ["--chaos.seed", 1]  # Of the first six faults that it draws, two are of each kind.

    results = {"no faults": measure(options.out / "calm", 0, options.seconds / 3, flags)}
    for standbys in options.standbys:
        churned = [*flags, *chaos, "--monarch.num_standbys", standbys]
        # The window opens as the first fault is due, so it has no calm start.
        results[f"{standbys} standbys"] = measure(
            options.out / f"{standbys}", INTERVAL_SECONDS, options.seconds, churned
        )
    calm_rate = results["no faults"][0]
    print_table(
        {
            name: {**rows, "Of the run with no faults": f"{rate / calm_rate:.1%}"}
            for name, (rate, rows) in results.items()
        }
    )


if __name__ == "__main__":
    main()
