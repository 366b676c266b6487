"""The share of DiLoCo's tokens that count, under each outer rule.

    python benchmarks/outer_rules.py --replicas 4 plain,steps=2000 plain,steps=3000 plain default short

If plain training, with the same inner optimizer and a whole schedule of its own, reaches a run's held-out
loss in 90% of the tokens, then 90% count.

Each argument is a run: a name from `RUNS`, then any fields of `Run` to change. The runs of a group and
their replicas train side by side in one process, as the batch dimension of every matrix product, so a
search needs only PyTorch and one GPU. The text is the Python source of the installed packages, as bytes.

Targets, with 11M parameters and 4,000 steps: 92% with four replicas, and 80% with sixteen.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import site
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

VOCABULARY = 256
HELD_OUT_ROWS = 2048
MUON_MOMENTUM = 0.95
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

    def layer_matrices(self, flat: Tensor) -> list[Tensor]:
        """Return a view of (..., layers, inputs, outputs) for each of a layer's four matrices."""
        shapes = [(inputs, outputs) for inputs, outputs, _ in self.matrices()[1:5]]
        end = VOCABULARY * self.dim
        parts = flat[..., end:-end].unflatten(-1, (self.layers, -1)).split([a * b for a, b in shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


MODELS = {
    "tiny": Model(dim=16, hidden=32, layers=1, head_dim=8, batch=16, sequence=16),
    "400k": Model(dim=96, hidden=256, layers=3, head_dim=32, batch=128, sequence=128),
    "1m": Model(dim=128, hidden=384, layers=4, head_dim=32, batch=64, sequence=256),
    "11m": Model(dim=384, hidden=1024, layers=6, head_dim=64, batch=128, sequence=512),
}


@dataclass(frozen=True)
class Run:
    """A run is the user's settings, the rounds and the outer rule. The defaults are the package's."""

    steps: int = 0
    seed: int = 0
    lr: float = 2e-3
    warmup: int = 100
    final_lr: float = 0.1
    """The inner rate falls to this share of `lr` over the second half of the run."""

    muon: int = 0
    """1 trains the layers with Muon."""

    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1

    exact: int = 0
    """1 averages the gradients at every step. With rounds too, that is one replica with the whole batch."""

    sync_steps: int = 20
    growth: int = 40
    """Rounds grow by one step every so many steps, up to `sync_steps`. 0 keeps them fixed."""

    late_steps: int = 0
    """If set, the length of the rounds in the last quarter of the run."""

    delay: float = 0.1
    """The share of a round for which the deltas are in flight."""

    rate: float = 1.0
    """The weight of the average in the outer step, until the gain fades. Momentum supplies the rest."""

    scale: float = 2.0
    """The full gain is this multiple of the square root of the number of replicas."""

    memory: float = 0.25
    """The momentum remembers this share of the steps so far. 0 is plain Nesterov momentum."""

    rise: int = 1000
    """With a `memory`, the gain rises from 1 over this many steps."""

    taper: float = 0.1
    """The gain fades to 1 over this share of the run, at its end."""

    outer_momentum: float = -1.0
    """If not negative, constant Nesterov momentum, which replaces the gain."""

    rescale: float = 0.0
    """1 gives each matrix of the average the mean norm of the replicas' deltas. Less goes part of the way."""

    orthogonal: int = 0
    """1 evens out the average's singular values on its way into the momentum."""

    average_moments: int = 0
    """1 averages the inner optimizer's moments at each commit as well."""

    @property
    def is_plain(self) -> bool:
        return bool(self.exact) and not self.sync_steps

    @property
    def baseline(self) -> tuple[float, ...]:
        """The settings that a plain run must share with this run, to be compared with it."""
        return self.seed, self.lr, self.warmup, self.final_lr, self.muon

    def inner_settings(self, step: int) -> tuple[float, ...]:
        """Return the inner optimizer's row of scalars. A run that has ended has a rate of 0."""
        decay = self.final_lr + (1 - self.final_lr) * 2 * (1 - step / self.steps)
        lr = self.lr * min(step / self.warmup, 1, decay) if step <= self.steps else 0
        biases = 1 - self.beta1**step, 1 - self.beta2**step
        return lr, self.exact, self.beta1, self.beta2, self.weight_decay, *biases

    def round_ends(self) -> list[int]:
        """Return the steps of the commits. Early rounds are cut into short ones, as in the package."""
        ends = []
        for start in range(0, self.steps, self.sync_steps):
            wanted = self.sync_steps
            if self.growth:
                wanted = max(1, (start + self.sync_steps // 2) // self.growth)
            if self.late_steps and start >= 0.75 * self.steps:
                wanted = self.late_steps
            cuts = max(1, round(self.sync_steps / wanted))
            ends += [start + number * self.sync_steps // cuts for number in range(1, cuts + 1)]
        return [*(end for end in ends if end < self.steps), self.steps]

    def outer_settings(self, step: int, length: int, replicas: int) -> tuple[float, float, float]:
        """Return the weight of the average, the momentum's decay and its weight, for one commit."""
        if self.outer_momentum >= 0:
            return self.rate, self.outer_momentum, self.rate * self.outer_momentum
        rise = min(1, step / self.rise if self.memory else length / 20)
        fall = min(1, (1 - step / self.steps) / self.taper) if self.taper else 1
        extra_gain = (self.scale * replicas**0.5 - 1) * rise * fall
        decay = extra_gain / (1 + extra_gain)
        if self.memory:
            decay = max(decay, 1 - length / (self.memory * step))
        return 1 + (self.rate - 1) * fall, decay, extra_gain * (1 - decay)


RUNS = {
    "plain": Run(exact=1, sync_steps=0),
    "default": Run(),
    "short": Run(scale=1.0, memory=0.0, taper=0.25),
    "fixed": Run(growth=0, rate=0.7, outer_momentum=0.9),
    "average": Run(growth=0, outer_momentum=0.0),
}


def parse_run(text: str, common: str, steps: int) -> Run:
    name, *changes = text.split(",")
    if name not in RUNS:
        raise ValueError(f"{text}: start with one of {', '.join(RUNS)}")
    fields = dataclasses.asdict(RUNS[name]) | {"steps": steps}
    for change in filter(None, [*common.split(","), *changes]):
        key, _, value = change.partition("=")
        if key not in fields:
            raise ValueError(f"{text}: {key} is not one of {', '.join(fields)}")
        fields[key] = type(fields[key])(value)
    return Run(**fields)


def read_rows(model: Model, max_files: int | None) -> Tensor:
    """The text in shuffled rows of one sequence and one more byte."""
    paths = sorted(path for root in site.getsitepackages() for path in Path(root).rglob("*.py"))
    if not paths:
        raise SystemExit("This environment has no packages of its own, whose source is the text.")
    if max_files:
        paths = paths[:: max(1, len(paths) // max_files)]
    with ThreadPoolExecutor(8) as pool:
        text = bytearray().join(pool.map(lambda path: path.read_bytes()[:100_000], paths))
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
def clipped(gradients: Tensor, scalars: Tensor) -> Tensor:
    """Clip gradients of (runs, replicas, parameters), which an exact run averages first."""
    gradients = gradients.float()
    gradients = torch.where(scalars[:, 1, None, None] > 0, gradients.mean(1, keepdim=True), gradients)
    return gradients / gradients.square().sum(2, keepdim=True).sqrt().clamp(min=1)


def adamw(weights: Tensor, first: Tensor, second: Tensor, gradients: Tensor, scalars: Tensor) -> None:
    lr, _, beta1, beta2, weight_decay, first_bias, second_bias = scalars[:, :, None, None].unbind(1)
    first.copy_(beta1 * first + (1 - beta1) * gradients)
    second.copy_(beta2 * second + (1 - beta2) * gradients.square())
    update = first / first_bias / ((second / second_bias).sqrt() + 1e-8)
    weights.sub_(lr * (update + weight_decay * weights))


@fused
def adamw_step(weights: Tensor, first: Tensor, second: Tensor, gradients: Tensor, scalars: Tensor) -> None:
    adamw(weights, first, second, clipped(gradients, scalars), scalars)


def muon_step(
    model: Model, weights: Tensor, first: Tensor, second: Tensor, gradients: Tensor, scalars: Tensor
) -> None:
    """Step the layers as TorchTitan's Muon does with `match_rms_adamw`, and the two ends with AdamW."""
    gradients = clipped(gradients, scalars)
    tensors = weights, first, second, gradients
    size = VOCABULARY * model.dim
    for end in slice(size), slice(-size, None):
        adamw(weights[..., end], first[..., end], second[..., end], gradients[..., end], scalars)
    lr, _, _, _, weight_decay, _, _ = scalars[:, :, None, None, None, None].unbind(1)
    for matrices, momentum, _, gradient in zip(*map(model.layer_matrices, tensors), strict=True):
        momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
        update = orthogonalized(gradient.lerp_(momentum, MUON_MOMENTUM))
        matrices.mul_(1 - lr * weight_decay).addcmul_(update, lr, value=-0.2 * max(update.shape[-2:]) ** 0.5)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz iterations."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT).mT
    x = matrices.to(DTYPE).flatten(0, -3)
    x = x / norms(x)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.reshape(matrices.shape)


def norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True).clamp(min=1e-12)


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
    """One run's syncs. Deltas are sent a little before a round's end, except in the last round."""

    def __init__(self, model: Model, run: Run, weights: Tensor, moments: tuple[Tensor, Tensor]) -> None:
        self._model = model
        self._run = run
        self._weights = weights
        self._moments = moments
        self._anchor = weights[0].clone()
        self._momentum = torch.zeros_like(self._anchor)
        self._sent = torch.zeros_like(weights)
        ends = [] if run.is_plain else run.round_ends()
        self._lengths = {end: end - start for start, end in itertools.pairwise([0, *ends])}
        self._sends = {end - int(self._lengths[end] * run.delay) for end in ends[:-1]} | set(ends[-1:])
        self.syncs = len(ends) or run.steps

    def after_step(self, step: int) -> None:
        if step in self._sends:
            torch.sub(self._anchor, self._weights, out=self._sent)
        if step in self._lengths:
            self._commit(step)

    def _commit(self, step: int) -> None:
        run = self._run
        replicas = 1 if run.exact else len(self._sent)
        rate, decay, weight = run.outer_settings(step, self._lengths[step], replicas)
        average = self._sent.mean(0)
        if run.rescale:
            for mean, each in zip(*map(self._model.layer_matrices, (average, self._sent)), strict=True):
                mean *= (norms(each).mean(0) / norms(mean)) ** run.rescale
        self._momentum.mul_(decay).add_(self._flattened(average) if run.orthogonal else average)
        move = average.mul_(rate).add_(self._momentum, alpha=weight)
        self._anchor -= move
        self._weights += self._sent.sub_(move)
        if run.average_moments:
            for moment in self._moments:
                moment.copy_(moment.mean(0))

    def _flattened(self, flat: Tensor) -> Tensor:
        """Return a copy in which each matrix of a layer has the same norm, and equal singular values."""
        flat = flat.clone()
        for matrices in self._model.layer_matrices(flat):
            even = orthogonalized(matrices).float()
            matrices.copy_(even * (norms(matrices) / norms(even)))
        return flat


@dataclass(frozen=True)
class Result:
    held_out: float
    syncs: int
    training: list[float]
    """The mean training loss in each sixth of the run."""


def train(model: Model, rows: Tensor, runs: list[Run], replicas: int) -> list[Result]:
    """Train runs with the same inner optimizer side by side."""
    network = Network(model)
    steps = max(run.steps for run in runs)
    held_out, rows = rows.tensor_split([HELD_OUT_ROWS])
    weights = torch.stack([network.initial_weights(run.seed).expand(replicas, -1) for run in runs])
    first = torch.zeros_like(weights)
    second = torch.zeros_like(weights)
    rounds = [Rounds(model, run, weights[i], (first[i], second[i])) for i, run in enumerate(runs)]
    orders = [torch.randperm(len(rows), generator=torch.Generator().manual_seed(run.seed)) for run in runs]
    order = torch.stack(orders).to(DEVICE)[:, torch.arange(steps * model.batch, device=DEVICE) % len(rows)]
    scalars = [[run.inner_settings(step) for run in runs] for step in range(1, steps + 1)]
    inner_step = functools.partial(muon_step, model) if runs[0].muon else adamw_step
    curve = []
    for step, (picks, row) in enumerate(
        zip(order.split(model.batch, 1), torch.tensor(scalars, device=DEVICE), strict=True), 1
    ):
        losses, gradients = network.losses_and_gradients(weights, rows[picks])
        inner_step(weights, first, second, gradients, row.clone())
        curve.append(losses)
        for each in rounds:
            each.after_step(step)
    batches = (batch.expand(len(runs), -1, -1) for batch in held_out.split(model.batch))
    final = torch.stack([network.losses_and_gradients(weights, batch)[0] for batch in batches]).mean(0)
    curves = torch.stack(curve, 1).cpu()
    return [
        Result(round(loss, 4), each.syncs, [round(float(x.mean()), 3) for x in own[: run.steps].chunk(6)])
        for run, loss, each, own in zip(runs, final.tolist(), rounds, curves, strict=True)
    ]


def tokens_that_count(loss: float, steps: float, plain: dict[int, float]) -> str | None:
    """Return the share of `steps` in which plain training reaches `loss`, given its loss by its steps.

    The plain runs are interpolated log against log. A figure beyond their range is marked with `~`.
    """
    pairs = list(itertools.pairwise(sorted(plain.items())))
    if not pairs or not math.isfinite(loss):
        return None
    (short, high), (long, low) = next((pair for pair in pairs if loss >= pair[1][1]), pairs[-1])
    if high <= low:
        return None
    needed = short * (long / short) ** (math.log(high / loss) / math.log(high / low))
    return f"{'' if low <= loss <= high else '~'}{needed / steps:.0%}"


def groups_of(runs: list[Run], size: int) -> Iterator[list[int]]:
    """Yield the indices of the runs that train side by side."""
    for _, same_optimizer in itertools.groupby(range(len(runs)), lambda index: runs[index].muon):
        indices = list(same_optimizer)
        for at in range(0, len(indices), size):
            yield indices[at : at + size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", help="put plain runs of two or more lengths before the others")
    parser.add_argument("--model", choices=MODELS, default="11m")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--all", default="", help="fields to change in every run, as in lr=5e-3,seed=1")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiply the model's batch by this")
    parser.add_argument("--plain", type=json.loads, default={}, help='earlier plain losses: {"STEPS": LOSS}')
    parser.add_argument("--group", type=int, default=1, help="how many runs train side by side")
    parser.add_argument("--max-files", type=int, help="read only about so many files of text")
    args = parser.parse_args()
    model = MODELS[args.model]
    model = dataclasses.replace(model, batch=model.batch * args.batch_factor)
    if min(args.steps, args.replicas, args.group, args.batch_factor) < 1 or model.batch % args.replicas:
        parser.error(f"the numbers must be positive, and --replicas must divide {model.batch}")
    try:
        runs = [parse_run(text, args.all, args.steps) for text in args.runs]
    except ValueError as error:
        parser.error(str(error))

    began = time.monotonic()
    rows = read_rows(model, args.max_files)
    if len(rows) <= HELD_OUT_ROWS:
        parser.error("there is too little text to hold some out; raise --max-files")
    setting = {"model": args.model, "replicas": args.replicas, "batch": model.batch, "all": args.all}
    print(json.dumps({**setting, "text_bytes": rows.numel(), "seconds": round(time.monotonic() - began)}))
    plain: dict[tuple[float, ...], dict[int, float]] = defaultdict(dict)
    plain[runs[0].baseline] = {int(steps): loss for steps, loss in args.plain.items()}
    for group in groups_of(runs, args.group):
        results = train(model, rows, [runs[index] for index in group], args.replicas)
        for index, result in zip(group, results, strict=True):
            run = runs[index]
            steps = run.steps * args.batch_factor
            if run.is_plain:
                plain[run.baseline][steps] = result.held_out
            count = None if run.is_plain else tokens_that_count(result.held_out, steps, plain[run.baseline])
            line = {"run": args.runs[index], "tokens_that_count": count, **dataclasses.asdict(result)}
            print(json.dumps({**line, "seconds": round(time.monotonic() - began)}), flush=True)


if __name__ == "__main__":
    main()
