"""Committed tokens per second of eight small replicas on the CPU, with a kill every 15 s and with none."""

from pathlib import Path

from runs import CONFIGS, ON_CPU, Run, parser, print_table

INTERVAL_SECONDS = 15


def measure(folder: Path, seconds: float, flags: list[object]) -> tuple[float, int]:
    """The rate, and the kills. The window opens as the first kill is due, so it has no calm start."""
    with Run(folder, ON_CPU) as run:
        run.train(CONFIGS / "small.toml", "--training.steps", 10**6, *flags)
        opens_at = run.wait_for("commit")["time"] + INTERVAL_SECONDS
        run.wait_for("commit", lambda event: event["time"] > opens_at + seconds)
        commits = run.select("commit")
    first = max((event for event in commits if event["time"] < opens_at), key=lambda event: event["time"])
    rate = (commits[-1]["total_tokens"] - first["total_tokens"]) / (commits[-1]["time"] - first["time"])
    return rate, sum(event["time"] < opens_at + seconds for event in run.select("fault_injected"))


def main() -> None:
    arguments = parser(__doc__, "churn")
    arguments.add_argument("--replicas", type=int, default=8)
    arguments.add_argument("--standbys", type=int, nargs="+", default=[0, 1], help="a run for each")
    arguments.add_argument("--seconds", type=float, default=60.0)
    options, extra = arguments.parse_known_args()
    flags: list[object] = ["--fault_tolerance.num_replicas", options.replicas, *extra]
    chaos = ["--chaos.enable", "--chaos.kinds", "kill", "--chaos.interval_seconds", INTERVAL_SECONDS]

    results = {"no faults": measure(options.out / "calm", options.seconds, flags)}
    for standbys in options.standbys:
        churned = [*flags, *chaos, "--monarch.num_standbys", standbys]
        results[f"{standbys} standbys"] = measure(options.out / f"{standbys}", options.seconds, churned)
    print_table(
        {
            name: {
                "Kills": str(kills),
                "Committed tokens per second": f"{rate:.0f}",
                "Of the fault-free run": f"{rate / results['no faults'][0]:.1%}",
            }
            for name, (rate, kills) in results.items()
        }
    )


if __name__ == "__main__":
    main()
