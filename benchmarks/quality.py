"""Held-out loss at equal tokens, of DiLoCo's real jobs against plain TorchTitan.

    python benchmarks/quality.py plain:2400:2e-3 default:2400:2e-3 fixed:2400:2e-3 default:1200:2e-3:16

Each argument is SYSTEM:STEPS:RATE[:REPLICAS], and is compared with the `plain` run of the same steps and
rate. All share one global batch. `fixed` has the fixed outer rule in place of the adaptive one.
`alone` is one replica's share of the batch with no peers. `faults` is `default` through ten mixed faults,
and trains on until it has the same tokens, while `faults_by_steps` ends at the same step.
The text is the C and C++ headers that come with torch and the system.

Targets: `default` within 3% at 2,400 steps and 5% at 1,200, and `faults` within 1% of `default`.
"""

import json
import random
import re
import site
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from runs import Run, parser, print_table

DOCUMENT_BYTES = 256
HELD_OUT_ROWS = 3072
FAULT_KINDS = (
    "kill",
    "comm_abort",
    "nan",
    "exception",
    "bit_flip",
    "hang",
    "lighthouse",
    "segfault",
    "slow",
    "oom",
)


class Case(NamedTuple):
    system: str
    steps: int
    rate: float
    replicas: int = 4

    @classmethod
    def parse(cls, text: str) -> "Case":
        system, steps, rate, *replicas = text.split(":")
        if system not in ("plain", "alone", "default", "fixed", "faults", "faults_by_steps"):
            raise ValueError(system)
        return cls(system, int(steps), float(rate), *map(int, replicas))

    @property
    def label(self) -> str:
        count = "" if self.system == "plain" else f", {self.replicas} replicas"
        return f"{self.system}, {self.steps} steps, rate {self.rate:g}{count}"


def write_corpus(path: Path, num_bytes: int) -> int:
    """Short shuffled pieces, so that a batch is as varied whether one loader fills it or several."""
    roots = [*site.getsitepackages(), "/usr/include", "/usr/local/cuda/include"]
    files = sorted(
        {
            file.resolve()
            for root in roots
            for end in ("h", "hpp", "cuh")
            for file in Path(root).rglob(f"*.{end}")
        }
    )
    random.Random(0).shuffle(files)
    pieces: dict[str, None] = {}
    for file in filter(Path.is_file, files):
        text = file.read_text(errors="ignore")[:200_000]
        pieces |= dict.fromkeys(text[at : at + DOCUMENT_BYTES] for at in range(0, len(text), DOCUMENT_BYTES))
        if len(pieces) * DOCUMENT_BYTES > num_bytes:
            break
    shuffled = random.Random(1).sample(list(pieces), len(pieces))
    path.write_text("".join(json.dumps({"text": piece}) + "\n" for piece in shuffled))
    return sum(map(len, shuffled))


def settings(case: Case, batch: int, corpus: Path, seed: int) -> str:
    is_ours = case.system not in ("plain", "alone")
    local_batch = batch if case.system == "plain" else batch // case.replicas
    lines = [
        'base = {module = "quality_recipe", config = "recipe"}',
        f"dataloader.dataset_path = {json.dumps(str(corpus))}",
        f"training = {{steps = {case.steps}, local_batch_size = {local_batch}}}",
        f"optim.optimizer.optimizers.0.lr = {case.rate}",
        f"validator = {{enable = true, steps = {HELD_OUT_ROWS // (batch if is_ours else local_batch)}}}",
        f"debug.seed = {seed}",
        f"monarch.enable = {json.dumps(is_ours)}",
        # Replicas that share a GPU would spend its time in NCCL's waiting kernels.
        f'fault_tolerance.process_group = "gloo"\nfault_tolerance.num_replicas = {case.replicas}',
        'fault_tolerance.semi_sync_method = "diloco"',
    ]
    if case.system == "fixed":
        lines.append("fault_tolerance.outer_lr = 0.7")
    if case.system == "faults":
        lines.append(f"fault_tolerance.max_tokens = {case.steps * batch * DOCUMENT_BYTES}")
    if case.system.startswith("faults"):
        lines.append("chaos.enable = true")
        for number, kind in enumerate(FAULT_KINDS):
            step = (number + 1) * case.steps // (len(FAULT_KINDS) + 2)
            lines.append(
                f'[[chaos.faults]]\nkind = "{kind}"\nreplica = {number % case.replicas}\nstep = {step}'
            )
    return "\n".join(lines) + "\n"


def main() -> None:
    arguments = parser(__doc__, "quality")
    arguments.add_argument("cases", nargs="+", type=Case.parse)
    arguments.add_argument("--batch", type=int, default=96, help="rows of 256 bytes in a global batch")
    arguments.add_argument("--seed", type=int, default=7)
    arguments.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options, extra = arguments.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    corpus = options.out / "corpus.jsonl"
    wanted = max(case.steps for case in options.cases) * options.batch * DOCUMENT_BYTES
    print(f"{wanted / write_corpus(corpus, wanted * 11 // 10):.2f} passes over the text", flush=True)

    shares: dict[Case, float] = {}

    def held_out_loss(case: Case) -> float:
        name = "-".join(map(str, case))
        (config := options.out / f"{name}.toml").write_text(
            settings(case, options.batch, corpus, options.seed)
        )
        with Run(options.out / name, {"OMP_NUM_THREADS": "1"}) as run:
            run.train(config, *extra)
            run.finish()
        logged = re.findall(r"validate step:.*?loss: *([\d.]+)", (run.folder / "output.log").read_text())
        loss = float(logged[-1]) if logged else run.select("validation")[-1]["loss"]
        if commits := run.select("commit"):
            shares[case] = commits[-1]["total_tokens"] / (case.steps * options.batch * DOCUMENT_BYTES)
        print(f"{case.label}: {loss:.4f}", flush=True)
        return loss

    with ThreadPoolExecutor(options.jobs) as pool:
        losses = dict(zip(options.cases, pool.map(held_out_loss, options.cases), strict=True))
    plain = {case: losses.get(Case("plain", case.steps, case.rate)) for case in losses}
    print_table(
        {
            "Held-out loss": {case.label: f"{loss:.4f}" for case, loss in losses.items()},
            "Against plain": {
                case.label: f"{losses[case] / base - 1:+.1%}" for case, base in plain.items() if base
            },
            "Against no faults": {
                case.label: f"{loss / losses[calm] - 1:+.1%}"
                for case, loss in losses.items()
                if case.system.startswith("faults") and (calm := case._replace(system="default")) in losses
            },
            "Tokens committed": {case.label: f"{share:.1%}" for case, share in shares.items()},
        }
    )


if __name__ == "__main__":
    main()
