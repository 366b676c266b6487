"""Tokens per second and device memory with no faults, of our methods against plain TorchTitan.

All jobs stay loaded and train in turns, so that a change in the machine's speed falls on each alike. With
one replica the baseline is one process. With more it is replicated data parallelism. `no_copies` is exact
mode without memory copies. One is due as a turn begins, so make a turn a whole number of their intervals.

Targets with one replica: exact mode has 99% of plain's speed, and DiLoCo 98% with 4 more bytes a parameter.
Memory copies leave 99% of the speed. With two replicas, exact mode has 98% of plain's speed and 2% more
memory.
"""

import contextlib
import json
import statistics
import time
from pathlib import Path

from runs import CONFIGS, EXACT, METHODS, TRAIN, Run, long_documents, parser, print_table, spread
from systems import RankGroup

from torchtitan_monarch import rocm

_PATIENCE_SECONDS = 600.0
_GIB = 2**30
_OURS = {**METHODS, "no_copies": [*EXACT, "--fault_tolerance.no-enable_memory_copies"]}

Report = dict[str, float]
"""What `throughput_recipe.py` has measured in one turn."""


class Contender:
    """A job that trains only when it is given a turn."""

    def __init__(self, run: Run, num_processes: int) -> None:
        self.run = run
        self.num_processes = num_processes
        self.reports: list[Report] = []

    def start(self, name: str, config: Path, flags: list[str]) -> None:
        size = self.num_processes
        command = [*TRAIN, config, "--dump_folder", self.run.folder, "--turn_folder", self.run.folder]
        if name != "plain":
            self.run.spawn([*command, f"--fault_tolerance.num_replicas={size}", *_OURS[name], *flags])
            return
        own_flags = ["--monarch.no-enable", f"--parallelism.data_parallel_replicate_degree={size}"]
        self._ranks = RankGroup(self.run, [*command, *own_flags, "--times_all_reduce", *flags], size)

    def take_turn(self, turn: int) -> None:
        """Keep the highest of the processes' figures. Turn 0 compiles, and is not kept."""
        (self.run.folder / f"turn-{turn}").touch()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(done := list(self.run.folder.glob(f"done-{turn}-*"))) < self.num_processes:
            if time.monotonic() > deadline or any(each.poll() is not None for each in self.run.processes):
                raise RuntimeError(f"Turn {turn} did not end; see {self.run.folder / 'output.log'}.")
            time.sleep(0.01)
        if turn:
            reports = [json.loads(path.read_text()) for path in done]
            self.reports.append({key: max(report[key] for report in reports) for key in reports[0]})
            print(f"Turn {turn} of {self.run.folder.name}: {self.reports[-1]['seconds']:.3f} s", flush=True)

    def column(self, key: str) -> list[float]:
        return [report[key] for report in self.reports if key in report]


def relative_speed(contender: Contender, baseline: Contender) -> str:
    pairs = zip(baseline.column("seconds"), contender.column("seconds"), strict=True)
    return spread((theirs / ours for theirs, ours in pairs), ".1%")


def describe_speed(contender: Contender, plain: Contender, num_steps: int) -> dict[str, str]:
    steps = [seconds / num_steps for seconds in contender.column("seconds")]
    tokens = contender.num_processes * contender.reports[0]["tokens_per_step"]
    rows = {
        "A step": spread((1000 * step for step in steps), ".1f", "ms"),
        "Tokens per second": spread((tokens / step for step in steps), ",.0f"),
    }
    if factors := contender.column("mfu_per_token_per_second"):
        num_gpus = min(contender.num_processes, rocm.count_devices())
        rows["MFU"] = f"{tokens / statistics.median(steps) / num_gpus * factors[0]:.1%}"
    if contender is not plain:
        rows["Of plain's speed, turn by turn"] = relative_speed(contender, plain)
    elif plain.num_processes > 1:
        reduces = plain.column("all_reduce_seconds")
        rows["A bare all-reduce"] = spread((1000 * seconds for seconds in reduces), ".1f", "ms")
        rows["  of a step"] = f"{statistics.median(reduces) / statistics.median(steps):.1%}"
    return rows


def describe_memory(contender: Contender, plain: Contender) -> dict[str, str]:
    rows = {}
    for kind in ("allocated", "reserved"):
        if not contender.column(f"{kind}_bytes"):
            continue
        peak = max(contender.column(f"{kind}_bytes"))
        plain_peak = max(plain.column(f"{kind}_bytes"))
        rows[f"Peak memory, {kind}"] = f"{peak / _GIB:.2f} GiB"
        rows[f"  {kind} beyond plain's"] = ""
        if contender is not plain:
            per_weight = (peak - plain_peak) / plain.reports[0]["num_weights"]
            extra = f"{peak / plain_peak - 1:+.1%}, {per_weight:+.2f} bytes a parameter"
            rows[f"  {kind} beyond plain's"] = extra
    return rows


def main() -> None:
    arguments = parser(__doc__, "throughput")
    arguments.add_argument("methods", nargs="+", choices=_OURS)
    arguments.add_argument("--replicas", type=int, default=1)
    arguments.add_argument("--model", default="llama3_1b_fast", help="a file of benchmarks/configs")
    arguments.add_argument("--turns", type=int, default=5)
    arguments.add_argument("--steps", type=int, default=20, help="timed in a turn; give whole rounds")
    arguments.add_argument(
        "--first-steps", type=int, default=25, help="untimed: they compile, and pin memory"
    )
    arguments.add_argument("--apart", action="store_true", help="one job after another, if they do not fit")
    options, extra = arguments.parse_known_args()
    flags = ["--base.module=throughput_recipe", "--base.config=recipe", f"--turn_steps={options.steps}"]
    flags += [f"--first_turn_steps={options.first_steps}", long_documents(options.out), *extra]

    with contextlib.ExitStack() as stack:
        contenders = {
            name: Contender(stack.enter_context(Run(options.out / name)), options.replicas)
            for name in ("plain", *options.methods)
        }
        everyone = list(contenders.values())
        for group in [[each] for each in everyone] if options.apart else [everyone]:
            for contender in group:
                contender.start(contender.run.folder.name, CONFIGS / f"{options.model}.toml", flags)
            for turn in range(options.turns + 1):
                for contender in reversed(group) if turn % 2 else group:
                    contender.take_turn(turn)
            for contender in group:
                contender.run.end()

    plain = contenders["plain"]
    columns = {
        name: describe_speed(contender, plain, options.steps) | describe_memory(contender, plain)
        for name, contender in contenders.items()
    }
    if "exact" in contenders and "no_copies" in contenders:
        columns["exact"]["Of the speed without copies"] = relative_speed(
            contenders["exact"], contenders["no_copies"]
        )
    print_table(columns)


if __name__ == "__main__":
    main()
