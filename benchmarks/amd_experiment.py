"""AMD's experiment on one host's cores: DiLoCo under communicator aborts, under kills, and with no faults.

A random replica is struck at a random step of each round of 20.

Targets: no full restart; with aborts, all but one replica in 95% of commits, and a loss within 1%.
"""

import itertools
import random
from pathlib import Path

from matplotlib.figure import Figure
from runs import (
    CONFIGS,
    DILOCO_UNDER_WAY,
    ISOLATED_FAILURES,
    ON_CPU,
    Run,
    parser,
    print_table,
    side_by_side,
    source_documents,
    with_faults,
    write_documents,
)

from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.observe.summary import RunSummary, summarize

_ROUND_STEPS = 20
_ROWS = 4
_SEQ_LEN = 128
_DOCUMENT_CHARACTERS = 512
_KINDS = {"no faults": None, "aborts": "comm_abort", "kills": "kill"}


def train(folder: Path, num_replicas: int, num_steps: int, kind: str | None, flags: list[str]) -> RunSummary:
    draw = random.Random(0)
    faults = [
        (kind, draw.randrange(num_replicas), start + draw.randrange(1, _ROUND_STEPS))
        for start in range(0, num_steps, _ROUND_STEPS)
        if kind is not None
    ]
    with Run(folder, ON_CPU) as run:
        config = with_faults(CONFIGS / "small.toml", folder, faults)
        run.train(config, f"--fault_tolerance.num_replicas={num_replicas}", *flags)
        run.favour_controller(num_replicas)
        run.finish()
    return summarize(folder)


def describe(run: RunSummary, calm: RunSummary) -> dict[str, str]:
    counts = run.state.counts
    sizes = run.participants
    num_replicas = max(calm.participants)
    last = run.held_out_losses[-1]
    calm_last = calm.held_out_losses[-1]
    tokens = run.tokens_at(last.step) or 0.0
    return {
        "Faults": str(counts["fault_injected"]),
        "Full restarts": str(counts["job_restarted"]),
        "Replicas restarted": str(len(run.failures)),
        "Commits missing one replica at most": f"{sum(n >= num_replicas - 1 for n in sizes)} of {len(sizes)}",
        "Replicas in a commit": f"{min(sizes)} to {max(sizes)}",
        "Tokens": f"{tokens / 1e6:.2f} million ({tokens / (calm.tokens_at(calm_last.step) or 1):.0%})",
        "Held-out loss": f"{last.loss:.4f} ({last.loss / calm_last.loss - 1:+.2%})",
    }


def draw(runs: dict[int, dict[str, RunSummary]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    columns = figure.subplots(2, len(runs), sharex="col", height_ratios=[5, 2], squeeze=False).T
    for (losses, members), (num_replicas, by_kind) in zip(columns, runs.items(), strict=True):
        for (label, run), style in zip(by_kind.items(), ("-", "--", ":"), strict=True):
            losses.plot([each.step for each in run.losses], [each.loss for each in run.losses], style)
            steps = [commit.step for commit in run.commits]
            members.step(steps, run.participants, style, where="pre", label=label)
        losses.set(title=f"{num_replicas} replicas", ylabel="Training loss")
        losses.legend(list(by_kind), frameon=False)
        events = read_events(by_kind["kills"].run_dir)
        struck = [event["step"] for event in events if event["event"] == "fault_injected"]
        members.plot(struck, [num_replicas / 8] * len(struck), "|", color="C3")
        members.set(xlabel="Step, with a mark at each kill", ylabel="Replicas", ylim=(0, num_replicas * 1.15))
        members.set_yticks([0, num_replicas // 2, num_replicas])
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__, "amd_experiment")
    arguments.add_argument("--replicas", type=int, nargs="+", default=[16, 32])
    arguments.add_argument("--steps", type=int, default=400)
    arguments.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options, extra = arguments.parse_known_args()
    num_characters = 1.2 * options.steps * max(options.replicas) * _ROWS * _SEQ_LEN  # None is read twice.
    documents = source_documents(int(num_characters / _DOCUMENT_CHARACTERS), _DOCUMENT_CHARACTERS)
    flags = [f"--dataloader.dataset_path={write_documents(options.out / 'text.jsonl', documents)}"]
    flags += [*DILOCO_UNDER_WAY, *ISOLATED_FAILURES, f"--training.steps={options.steps}"]
    flags += [f"--training.local_batch_size={_ROWS}", "--validator.enable", "--validator.steps=-1"]
    flags += [f"--validator.freq={options.steps}", *extra]

    def measure(case: tuple[int, str]) -> RunSummary:
        size, label = case
        folder = options.out / f"{size}-{label.replace(' ', '-')}"
        run = train(folder, size, options.steps, _KINDS[label], flags)
        print(f"{size} replicas, {label}: held-out loss {run.held_out_losses[-1].loss:.4f}", flush=True)
        return run

    futures = side_by_side(measure, itertools.product(options.replicas, _KINDS), options.jobs)
    runs = {size: {label: futures[size, label].result() for label in _KINDS} for size in options.replicas}
    for size, by_kind in runs.items():
        calm = by_kind["no faults"]
        print_table({f"{size} replicas, {label}": describe(run, calm) for label, run in by_kind.items()})
    draw(runs, options.out / "amd_experiment.png")
    print(f"The plot is {options.out / 'amd_experiment.png'}.")


if __name__ == "__main__":
    main()
