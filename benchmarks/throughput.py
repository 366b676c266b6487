"""Tokens per second with no faults, of ours against plain TorchTitan.

Both jobs stay loaded and train in turns, so that a change in the machine's speed falls on both.
`one` is a replica of DiLoCo against one process. `exact` is two replicas with a sync at every step,
against two processes of replicated data parallelism.

Targets: 99% of plain for `one`, and 95% for `exact`.
"""

import json
import math
import os
import statistics
import time
from pathlib import Path

from runs import CONFIGS, HERE, TRAIN, Run, parser, print_table

from torchtitan_monarch import config_registry, rocm
from torchtitan_monarch.ft.replica.rendezvous import open_store

_PATIENCE_SECONDS = 600.0


class Contender:
    def __init__(self, run: Run, num_processes: int, flags: list[object]) -> None:
        self.run, self.num_processes = run, num_processes
        self.flags = [*flags, "--dump_folder", run.folder, "--turn_folder", run.folder]
        self.reports: list[dict[str, float]] = []

    def start_ours(self, config: Path, *flags: object) -> None:
        self.run.spawn(
            [*TRAIN, config, "--fault_tolerance.num_replicas", self.num_processes, *flags, *self.flags]
        )

    def start_plain(self, config: Path) -> None:
        self._store = open_store("127.0.0.1")
        degree = ["--parallelism.data_parallel_replicate_degree", self.num_processes]
        num_gpus = max(1, rocm.count_devices())
        for rank in range(self.num_processes):
            self.run.spawn(
                [*TRAIN, config, "--monarch.no-enable", *degree, *self.flags],
                RANK=str(rank),
                LOCAL_RANK=str(rank % num_gpus),
                WORLD_SIZE=str(self.num_processes),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(self._store.port),
                TORCHELASTIC_USE_AGENT_STORE="True",
                GLOO_SOCKET_IFNAME="lo",
                NCCL_SOCKET_IFNAME="=lo",
                # As for our replicas: NCCL refuses two ranks on one GPU of one host.
                **({"NCCL_HOSTID": f"plain{rank}"} if num_gpus < self.num_processes else {}),
            )

    def take_turn(self, turn: int) -> dict[str, float]:
        """Turn 0 is the first steps, which compile. Returns the slowest process's report."""
        (self.run.folder / f"turn-{turn}").touch()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(done := list(self.run.folder.glob(f"done-{turn}-*"))) < self.num_processes:
            if time.monotonic() > deadline or any(each.poll() is not None for each in self.run.processes):
                raise RuntimeError(f"Turn {turn} did not end; see {self.run.folder / 'output.log'}.")
            time.sleep(0.01)
        return max((json.loads(path.read_text()) for path in done), key=lambda report: report["seconds"])


def spread(values: list[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    arguments = parser(__doc__, "throughput")
    arguments.add_argument("case", choices=["one", "exact"])
    arguments.add_argument("--model", default="llama3_1b_fast", help="a file of benchmarks/configs")
    arguments.add_argument("--turns", type=int, default=6)
    arguments.add_argument("--steps", type=int, default=20, help="timed in a turn; for `one`, a whole round")
    options, extra = arguments.parse_known_args()
    config, size = CONFIGS / f"{options.model}.toml", 1 if options.case == "one" else 2
    training = config_registry.load(str(config), extra).training
    tokens = options.steps * size * training.local_batch_size * training.seq_len
    flags = ["--base.module=throughput_recipe", "--base.config=recipe", "--turn_steps", options.steps, *extra]
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.absolute()), os.environ.get("PYTHONPATH")]))}
    folder = options.out.absolute() / options.case

    with Run(folder / "plain", path) as plain_run, Run(folder / "ours", path) as our_run:
        plain, ours = Contender(plain_run, size, flags), Contender(our_run, size, flags)
        plain.start_plain(config)
        method = "diloco" if options.case == "one" else "none"
        ours.start_ours(config, f"--fault_tolerance.semi_sync_method={method}")
        plain.take_turn(0)
        ours.take_turn(0)
        for turn in range(1, options.turns + 1):
            for contender in (plain, ours) if turn % 2 else (ours, plain):
                contender.reports.append(contender.take_turn(turn))
            print(f"Turn {turn}: {plain.reports[-1]['seconds']:.3f} s, {ours.reports[-1]['seconds']:.3f} s")

    def describe(contender: Contender) -> dict[str, str]:
        rates = [tokens / report["seconds"] for report in contender.reports]
        num_gpus = min(size, max(1, rocm.count_devices()))
        mfu = statistics.mean(rates) / num_gpus * contender.reports[0]["mfu_per_token_per_second"]
        pairs = zip(plain.reports, contender.reports, strict=True)
        blocked = [event["blocked_seconds"] * 1000 for event in contender.run.select("commit")[size:]]
        return {
            "Tokens per second": spread(rates, ",.0f"),
            "MFU": "" if math.isnan(mfu) else f"{mfu:.1%}",
            "Of plain, turn by turn": spread([a["seconds"] / b["seconds"] for a, b in pairs], ".2%"),
            "Blocked by a sync": f"{statistics.median(blocked):.1f} ms" if blocked else "",
        }

    print_table({"Plain TorchTitan": describe(plain), "Ours": describe(ours)})


if __name__ == "__main__":
    main()
