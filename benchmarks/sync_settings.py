"""Held-out loss of streaming and compression against plain DiLoCo, over several seeds, on the CPU."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from runs import CONFIGS, DILOCO_UNDER_WAY, ON_CPU, Run, parser, print_table

SETTINGS = {  # Fragments, delay in steps, and the deltas' type.
    "plain DiLoCo": (1, 0, "float32"),
    "int8": (1, 0, "int8"),
    "bfloat16, delay 2": (1, 2, "bfloat16"),
    "bfloat16, delay 5": (1, 5, "bfloat16"),
    "bfloat16, 4 fragments, delay 1": (4, 1, "bfloat16"),
}
# With the quickstart's own model and rate, rounding alone moves the loss by more than these settings do.
CALM = [
    "--base.flavor=tiny",
    *DILOCO_UNDER_WAY,
    "--training.seq_len=8",
    "--training.local_batch_size=64",
    "--optimizer.param_groups.0.optimizer_kwargs.lr=1e-3",
]


def main() -> None:
    arguments = parser(__doc__, "sync_settings")
    arguments.add_argument("--steps", type=int, default=1000)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--jobs", type=int, default=1, help="runs at a time; each takes two cores")
    options, extra = arguments.parse_known_args()

    def held_out_loss(name: str, seed: int) -> float:
        keys = ("num_fragments", "sync_delay_steps", "delta_dtype")
        flags = [f"--fault_tolerance.{key}={value}" for key, value in zip(keys, SETTINGS[name], strict=True)]
        flags += [f"--debug.seed={seed}", f"--training.steps={options.steps}", "--validator.enable"]
        flags += [f"--validator.freq={options.steps}", "--validator.steps=32"]
        with Run(options.out / "-".join(map(str, (*SETTINGS[name], seed))), ON_CPU) as run:
            run.train(CONFIGS / "small.toml", *CALM, *flags, *extra)
            run.finish()
        return run.select("validation", step=options.steps)[0]["loss"]

    with ThreadPoolExecutor(options.jobs) as pool:
        futures = {
            name: [pool.submit(held_out_loss, name, s) for s in range(options.seeds)] for name in SETTINGS
        }
    losses = {name: [future.result() for future in seeds] for name, seeds in futures.items()}
    changes = {
        name: [loss / plain - 1 for loss, plain in zip(values, losses["plain DiLoCo"], strict=True)]
        for name, values in losses.items()
    }
    print_table(
        {
            "Held-out loss": {name: f"{statistics.mean(values):.4f}" for name, values in losses.items()},
            "Against plain": {name: f"{statistics.mean(values):+.2%}" for name, values in changes.items()},
            "By seed": {name: ", ".join(f"{v:+.2%}" for v in values) for name, values in changes.items()},
        }
    )


if __name__ == "__main__":
    main()
