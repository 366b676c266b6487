"""Held-out loss of DiLoCo's outer rules against plain data parallelism, at equal tokens.

    python benchmarks/outer_rules.py --model 11m --steps 1200 plain default fixed default,sync_steps=5

Each argument is a run: a name from `RUNS`, then any fields of `Run` to change. The runs of a group and
their replicas train side by side in one process, as the batch dimension of every matrix product, so a
search needs only PyTorch and one GPU. The text is the Python source of the installed packages, as bytes.

Targets: four replicas within 5% at 1,200 steps and 3% at 4,000, and sixteen within 8%.
"""

import argparse
import dataclasses
import json
import math
import site
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

VOCABULARY = 256
HELD_OUT_BATCHES = 16
BETA1, BETA2, WEIGHT_DECAY = 0.9, 0.95, 0.1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
fused = torch.compile(dynamic=False, disable=DEVICE == "cpu")


@dataclass(frozen=True)
class Model:
    """A Llama without norm weights, and its global batch."""

    dim: int
    hidden: int
    layers: int
    head_dim: int
    batch: int
    sequence: int

    def matrices(self) -> list[tuple[int, int, float]]:
        """The inputs, outputs and initial deviation of each weight matrix."""
        dim, hidden, unit = self.dim, self.hidden, self.dim**-0.5
        layer = [(dim, 3 * dim, unit), (dim, dim, 0.02), (dim, 2 * hidden, unit), (hidden, dim, 0.02)]
        return [(VOCABULARY, dim, 0.1), *layer * self.layers, (dim, VOCABULARY, 0.02)]


MODELS = {
    "tiny": Model(dim=16, hidden=32, layers=1, head_dim=8, batch=16, sequence=16),
    "1m": Model(dim=128, hidden=384, layers=4, head_dim=32, batch=64, sequence=256),
    "11m": Model(dim=384, hidden=1024, layers=6, head_dim=64, batch=128, sequence=512),
}


@dataclass(frozen=True)
class Run:
    """The user's settings and the outer rule. The rule's gain is its rate / (1 - its momentum)."""

    seed: int = 0
    lr: float = 2e-3
    warmup: int = 100
    final_lr: float = 0.1
    """The inner rate falls to this share of `lr` over the second half of the run."""
    sync_steps: int = 20

    growth: int = 40
    """Rounds grow by one step every so many steps, up to `sync_steps`. 0 keeps them fixed."""
    shortest: int = 1
    """The length of the first rounds."""
    power: float = 0.5
    """The full gain is the number of replicas to this power."""
    measured: int = 0
    """1 counts the replicas as the mean squared norm of their deltas over the average's squared norm."""
    full_length: int = 20
    """Rounds shorter than this get that much less of the gain above 1."""
    ramp: int = 0
    """If set, the gain also rises from 1 over this many steps."""
    taper: float = 0.25
    """The gain falls to 1 over this share of the run, at its end."""
    base: float = 1.0
    direct: float = 0.0
    """The rate carries the gain up to `base + direct / round length`, and momentum carries the rest."""

    outer_lr: float = 0.0
    """If set, a constant rate that replaces the gain's, with `outer_momentum`."""
    outer_momentum: float = 0.0
    exact: float = 0.0
    """For this share of the run, at its start, the replicas average gradients at every step."""
    average_moments: int = 0
    """1 averages AdamW's moments at each commit as well."""

    def inner_lr(self, step: int, steps: int) -> float:
        decay = self.final_lr + (1 - self.final_lr) * 2 * (1 - step / steps)
        return self.lr * min(step / self.warmup, 1, decay)

    def round_length(self, done: int, steps: int) -> int:
        grown = max(self.shortest, done // self.growth) if self.growth else self.sync_steps
        return min(grown, self.sync_steps, steps - done)

    def outer_sgd(self, step: int, steps: int, length: int, replicas: float) -> tuple[float, float]:
        """The rate and the Nesterov momentum for the round of `length` steps that ends at `step`."""
        if self.outer_lr:
            return self.outer_lr, self.outer_momentum
        rise = min(1, length / self.full_length, step / self.ramp if self.ramp else 1)
        fall = min(1, (1 - step / steps) / self.taper) if self.taper else 1
        gain = 1 + (replicas**self.power - 1) * rise * fall
        rate = min(gain, self.base + self.direct / length)
        return rate, 1 - rate / gain


RUNS = {
    "plain": Run(exact=1.0),
    "default": Run(),
    "fixed": Run(growth=0, outer_lr=0.7, outer_momentum=0.9),
    "average": Run(growth=0, outer_lr=1.0),
}


def parse_run(text: str) -> Run:
    name, *changes = text.split(",")
    if name not in RUNS:
        raise ValueError(f"{text}: start with one of {', '.join(RUNS)}")
    fields = dataclasses.asdict(RUNS[name])
    for change in changes:
        key, _, value = change.partition("=")
        if key not in fields:
            raise ValueError(f"{text}: {key} is not one of {', '.join(fields)}")
        fields[key] = type(fields[key])(value)
    return Run(**fields)


def read_rows(model: Model, max_files: int | None) -> Tensor:
    """The text in shuffled rows of one sequence and one more byte."""
    paths = sorted(path for root in site.getsitepackages() for path in Path(root).rglob("*.py"))
    with ThreadPoolExecutor(8) as pool:
        text = bytearray().join(pool.map(lambda path: path.read_bytes()[:100_000], paths[:max_files]))
    width = model.sequence + 1
    rows = torch.frombuffer(text, dtype=torch.uint8).to(DEVICE).unfold(0, width, width)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(DEVICE)]


def normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    halves = x.unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * sin).flatten(-2).to(x.dtype)


@fused
def block(x: Tensor, cos: Tensor, sin: Tensor, qkv: Tensor, out: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`x` is (replicas of all runs, tokens, dim), and each replica has its own matrices."""
    head_dim = 2 * cos.shape[-1]
    q, k, v = (normed(x) @ qkv).view(-1, len(cos), 3, x.shape[-1] // head_dim, head_dim).unbind(2)
    q, k, v = (t.transpose(1, 2) for t in (rotated(q, cos, sin), rotated(k, cos, sin), v))
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape) @ out
    gate, value = (normed(x) @ up).chunk(2, -1)
    return x + (F.silu(gate) * value) @ down


@fused
def cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    logits = (normed(x) @ head).float()
    is_target = targets[..., None] == torch.arange(VOCABULARY, device=x.device)
    return (logits.logsumexp(-1) - (logits * is_target).sum(-1)).mean(1)


@fused
def adamw(weights: Tensor, first: Tensor, second: Tensor, gradients: Tensor, scalars: Tensor) -> None:
    """One clipped step on (runs, replicas, parameters), with a row of `scalars` for each run."""
    lr, exact, first_bias, second_bias = scalars[:, :, None, None].unbind(1)
    gradients = gradients.float()
    gradients = torch.where(exact > 0, gradients.mean(1, keepdim=True), gradients)
    gradients = gradients / gradients.square().sum(2, keepdim=True).sqrt().clamp(min=1)
    first.copy_(BETA1 * first + (1 - BETA1) * gradients)
    second.copy_(BETA2 * second + (1 - BETA2) * gradients.square())
    update = first / first_bias / ((second / second_bias).sqrt() + 1e-8)
    weights.sub_(lr * (update + WEIGHT_DECAY * weights))


class Network:
    """The model's loss, for many sets of weights at once."""

    def __init__(self, model: Model) -> None:
        self._matrices = model.matrices()
        self._sizes = [inputs * outputs for inputs, outputs, _ in self._matrices]
        half = model.head_dim // 2
        angles = torch.arange(model.sequence).view(-1, 1, 1, 1) / 10_000 ** (torch.arange(half) / half)
        self._cos = angles.cos().to(DEVICE)
        self._sin = (angles.sin() * torch.tensor([[-1], [1]])).to(DEVICE)
        self._one_hot = torch.eye(VOCABULARY, dtype=DTYPE, device=DEVICE)

    def initial_weights(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        parts = [torch.randn(a * b, generator=generator) * deviation for a, b, deviation in self._matrices]
        return torch.cat(parts).to(DEVICE)

    def losses_and_gradients(self, weights: Tensor, batches: Tensor) -> tuple[Tensor, Tensor]:
        """Each run's loss, and each replica's gradient on its share of the run's batch."""
        flat = weights.flatten(0, 1).to(DTYPE).detach().requires_grad_()
        parts = zip(flat.split(self._sizes, 1), self._matrices, strict=True)
        embedding, *layers, head = (part.view(-1, a, b) for part, (a, b, _) in parts)
        inputs, targets = (t.reshape(len(flat), -1).int() for t in (batches[..., :-1], batches[..., 1:]))
        x = F.embedding(inputs, self._one_hot) @ embedding
        for at in range(0, len(layers), 4):
            x = block(x, self._cos, self._sin, *layers[at : at + 4])
        losses = cross_entropy(x, head, targets)
        (gradients,) = torch.autograd.grad(losses.sum(), flat)
        return losses.detach().view(len(weights), -1).mean(1), gradients.view(weights.shape)


class Rounds:
    """One run's syncs. Deltas are sent a tenth of a round before its end, except in the last round."""

    def __init__(self, run: Run, steps: int, weights: Tensor, moments: tuple[Tensor, Tensor]) -> None:
        self._run, self._steps, self._weights, self._moments = run, steps, weights, moments
        self.exact_steps = self.syncs = round(run.exact * steps)
        self._anchor = weights[0].clone()
        self._momentum = torch.zeros_like(self._anchor)
        self._sent = torch.zeros_like(weights)
        self._begin_round(self.exact_steps)

    def after_step(self, step: int) -> None:
        if step == self.exact_steps:
            self._anchor.copy_(self._weights[0])
        if step <= self.exact_steps:
            return
        if step == self._send_at:
            torch.sub(self._anchor, self._weights, out=self._sent)
        if step == self._end:
            self._commit()
            self._begin_round(step)

    def _begin_round(self, done: int) -> None:
        self._length = self._run.round_length(done, self._steps)
        self._end = done + self._length
        self._send_at = self._end - (self._length // 10 if self._end < self._steps else 0)

    def _commit(self) -> None:
        average = self._sent.mean(0)
        replicas = float(len(self._sent))
        if self._run.measured:
            replicas = (self._sent.square().sum(1).mean() / average.square().sum()).item()
        rate, momentum = self._run.outer_sgd(self._end, self._steps, self._length, replicas)
        self._momentum.mul_(momentum).add_(average)
        move = average.add_(self._momentum, alpha=momentum).mul_(rate)
        self._anchor -= move
        self._weights += self._sent.sub_(move)
        if self._run.average_moments:
            for moment in self._moments:
                moment.copy_(moment.mean(0))
        self.syncs += 1


@dataclass(frozen=True)
class Result:
    held_out: float
    syncs: int
    training: list[float]
    """The mean training loss in each sixth of the run."""


def train(model: Model, rows: Tensor, runs: list[Run], replicas: int, steps: int) -> list[Result]:
    network = Network(model)
    held_out, rows = rows.tensor_split([HELD_OUT_BATCHES * model.batch])
    weights = torch.stack([network.initial_weights(run.seed).expand(replicas, -1) for run in runs])
    first, second = torch.zeros_like(weights), torch.zeros_like(weights)
    rounds = [Rounds(run, steps, weights[i], (first[i], second[i])) for i, run in enumerate(runs)]
    orders = [torch.randperm(len(rows), generator=torch.Generator().manual_seed(run.seed)) for run in runs]
    order = torch.stack(orders).to(DEVICE)[:, torch.arange(steps * model.batch, device=DEVICE) % len(rows)]
    scalars = [
        [
            (run.inner_lr(step, steps), step <= each.exact_steps, 1 - BETA1**step, 1 - BETA2**step)
            for run, each in zip(runs, rounds, strict=True)
        ]
        for step in range(1, steps + 1)
    ]
    curve = []
    for step, (picks, row) in enumerate(
        zip(order.split(model.batch, 1), torch.tensor(scalars, device=DEVICE), strict=True), 1
    ):
        losses, gradients = network.losses_and_gradients(weights, rows[picks])
        adamw(weights, first, second, gradients, row.clone())
        curve.append(losses)
        for each in rounds:
            each.after_step(step)
    batches = (batch.expand(len(runs), -1, -1) for batch in held_out.split(model.batch))
    final = torch.stack([network.losses_and_gradients(weights, batch)[0] for batch in batches]).mean(0)
    sixths = torch.stack([part.mean(0) for part in torch.stack(curve).chunk(6)], 1)
    return [
        Result(round(loss, 4), each.syncs, [round(mean, 3) for mean in means])
        for loss, each, means in zip(final.tolist(), rounds, sixths.tolist(), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", help="put a plain run before those to be compared with it")
    parser.add_argument("--model", choices=MODELS, default="11m")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--group", type=int, default=2, help="how many runs train side by side")
    parser.add_argument("--max-files", type=int, help="read only so many files of text")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no group after this time")
    args = parser.parse_args()
    model = MODELS[args.model]
    if min(args.steps, args.replicas, args.group) < 1 or model.batch % args.replicas:
        parser.error(f"--steps, --group and --replicas must be positive, and the last divide {model.batch}")
    try:
        runs = [parse_run(text) for text in args.runs]
    except ValueError as error:
        parser.error(str(error))

    began = time.monotonic()
    rows = read_rows(model, args.max_files)
    if len(rows) <= HELD_OUT_BATCHES * model.batch:
        parser.error("there is too little text to hold some out; raise --max-files")
    setting = {"model": args.model, "steps": args.steps, "replicas": args.replicas}
    print(json.dumps({**setting, "text_bytes": rows.numel(), "seconds": round(time.monotonic() - began)}))
    plain: dict[tuple[float, ...], float] = {}
    for at in range(0, len(runs), args.group):
        if time.monotonic() - began > args.seconds:
            raise SystemExit(f"Out of time before {' '.join(args.runs[at:])}")
        group = slice(at, at + args.group)
        results = train(model, rows, runs[group], args.replicas, args.steps)
        for text, run, result in zip(args.runs[group], runs[group], results, strict=True):
            inner = run.seed, run.lr, run.warmup, run.final_lr
            if run.exact == 1:
                plain[inner] = result.held_out
            gap = f"{result.held_out / plain[inner] - 1:+.1%}" if inner in plain else None
            line = {"run": text, **setting, "gap": gap, **dataclasses.asdict(result)}
            print(json.dumps({**line, "seconds": round(time.monotonic() - began)}), flush=True)


if __name__ == "__main__":
    main()
