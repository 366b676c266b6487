"""The survivors' rate beside a replica at a quarter of its speed, against theirs before it slowed.

Small replicas of DiLoCo on the CPU, with rounds of full length. Each needs a core of its own.

Target: 95%.
"""

from runs import CONFIGS, DILOCO_UNDER_WAY, ON_CPU, Event, Run, parser, print_table, with_faults


def rate(commits: list[Event], start: float, end: float) -> float:
    """Tokens per second, over the rounds that end between the two times."""
    before = [commit for commit in commits if commit["time"] <= start][-1]
    within = [commit for commit in commits if start < commit["time"] <= end]
    return sum(commit["tokens"] for commit in within) / (within[-1]["time"] - before["time"])


def longest_block(commits: list[Event], start: float, end: float) -> float:
    return max(commit["blocked_seconds"] for commit in commits if start < commit["time"] <= end)


def main() -> None:
    arguments = parser(__doc__, "straggler")
    arguments.add_argument("--replicas", type=int, default=4)
    arguments.add_argument("--step", type=int, default=121, help="at which replica 0 slows")
    arguments.add_argument("--seconds", type=float, default=30.0, help="for which it is slow")
    options, extra = arguments.parse_known_args()
    with Run(options.out, ON_CPU) as run:
        config = with_faults(CONFIGS / "small.toml", run.folder, [("slow", 0, options.step)])
        flags = ["--fault_tolerance.num_replicas", options.replicas, "--chaos.slow_seconds", 10**6]
        run.train(config, "--training.steps", 10**6, *DILOCO_UNDER_WAY, *flags, *extra)
        # A survivor may commit the last calm round a moment after the fault has struck.
        slowed_at = run.wait_for("commit", lambda event: event["step"] >= options.step - 1, replica=1)["time"]
        end = run.wait_for("commit", lambda event: event["time"] > slowed_at + options.seconds, replica=1)[
            "time"
        ]

    commits = run.select("commit", replica=1)
    windows = {
        "Before": (commits[0]["time"], slowed_at),
        "Beside it": (slowed_at, end),
    }
    rates = {name: rate(commits, *window) for name, window in windows.items()}
    print_table(
        {
            name: {
                "A survivor's tokens per second": f"{value:.0f}",
                "Longest block by a sync": f"{longest_block(commits, *windows[name]) * 1000:.0f} ms",
                "Of before": f"{value / rates['Before']:.1%}",
            }
            for name, value in rates.items()
        }
    )


if __name__ == "__main__":
    main()
