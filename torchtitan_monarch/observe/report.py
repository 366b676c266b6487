"""The `report` command, which writes a run as one self-contained HTML page."""

import base64
import io
import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from typing import Literal

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from torchtitan_monarch.errors import EXIT_COMPLETED, ConfigError
from torchtitan_monarch.observe import wording
from torchtitan_monarch.observe.facts import PHASES, Loss
from torchtitan_monarch.observe.status import describe_outcome, snapshot
from torchtitan_monarch.observe.summary import RunSummary, summarize

REPORT_FILE = "report.html"
MAX_FAILURES = 200
MAX_INCIDENTS = 20
MAX_CHECKPOINTS = 50
MAX_DETAIL_CHARS = 12_000
MAX_POINTS = 1000
MAX_BARS = 60
# Beyond this many shapes, a layer is drawn as an image inside the SVG.
MAX_VECTOR_SHAPES = 1500

BLUE = "#2166ac"
GREY = "#8a8f98"
RED = "#c62828"
INK = "#333a45"
COLORS = {
    "start-up": "#d5d8de",
    "training": "#a9cbe8",
    "detect": "#7b3294",
    "promote": "#e66101",
    "fetch": "#f2c12e",
    "regroup": "#1b9e77",
    "absent": "#e8a9a9",
    "excused": "#c9b3dd",
    "given up": "#4b515c",
}
_LABEL_OF_STATE = {
    "starting": "start-up",
    "restarting": "promote",
    "fetching": "fetch",
    "regrouping": "regroup",
    "given_up": "given up",
}

# The fields of `TimeSpent` that goodput is a share of: their names, meanings and colours on the page.
_USES = {
    "training": ("Training", "steps that the model kept", COLORS["training"]),
    "sync": ("Sync", "blocked on a quorum, an all-reduce or a slower replica", BLUE),
    "lost": ("Lost work", "steps that were thrown away", RED),
    "recovery": ("Recovery", "from a failure to the slot's next commit", COLORS["promote"]),
    "vacant": ("Vacant", "after a slot was given up", COLORS["given up"]),
}


def main(run_dir: str | os.PathLike[str], baseline: str | None) -> int:
    """Write `RUN_DIR/report.html` and print its path."""
    run = summarize(run_dir)
    page = render(run, None if baseline is None else summarize(baseline))
    path = run.run_dir / REPORT_FILE
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path} ({error.strerror}); copy events.jsonl to a folder that you can write."
        ) from error
    print(path)
    return EXIT_COMPLETED


def render(run: RunSummary, baseline: RunSummary | None = None) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        duration=wording.duration,
        percent=wording.percent,
        gist=wording.gist,
        outcome=describe_outcome,
        one_line=wording.one_line,
        detail=_detail,
        thousands="{:,}".format,
        when=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds)),
    )
    template = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    figures = {
        "loss": _loss_chart(run, baseline),
        "loss_by_tokens": baseline and _loss_chart(run, baseline, by_tokens=True),
        "lr": _step_chart(run, "lr"),
        "grad_norm": _step_chart(run, "grad_norm"),
        "speed": _step_chart(run, "tokens_per_second"),
        "participants": _participants_chart(run),
        "timeline": _timeline_chart(run),
        "recoveries": _recovery_chart(run),
    }
    recoveries = {id(recovery.failure): recovery for recovery in run.recoveries}
    numbered = list(enumerate(run.failures, 1))[-MAX_FAILURES:]
    return environment.from_string(template).render(
        name=run.run_dir.resolve().name,
        run=run,
        now=snapshot(run),
        baseline=baseline and {"name": baseline.run_dir.resolve().name, **snapshot(baseline)},
        charts={
            name: figure and base64.b64encode(_to_svg(figure)).decode() for name, figure in figures.items()
        },
        max_incidents=MAX_INCIDENTS,
        max_checkpoints=MAX_CHECKPOINTS,
        max_bars=MAX_BARS,
        uses=_uses(run),
        failures=[(number, failure, recoveries.get(id(failure))) for number, failure in reversed(numbered)],
    )


def _uses(run: RunSummary) -> list[dict[str, object]]:
    spent = run.state.time_spent
    return [
        {
            "name": name,
            "meaning": meaning,
            "color": color,
            "seconds": seconds,
            "share": seconds / spent.after_startup,
        }
        for use, (name, meaning, color) in _USES.items()
        if (seconds := getattr(spent, use)) > 0
    ]


def _detail(text: str) -> str:
    text = wording.readable(text)
    if len(text) > MAX_DETAIL_CHARS:
        half = MAX_DETAIL_CHARS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text


# The charts. They hold no text from logs, and their size is bounded for any run.


def _loss_chart(run: RunSummary, baseline: RunSummary | None, *, by_tokens: bool = False) -> Figure | None:
    figure, axes = _chart(3.0, "committed tokens" if by_tokens else "step", "loss")
    for summary, label, color in ((baseline, "baseline", GREY), (run, "this run", BLUE)):
        if summary is None:
            continue
        x, y = _points(summary, summary.losses, by_tokens)
        if by_tokens and not len(x):
            return None
        if len(x) > MAX_POINTS:
            x, y, low, high = _binned(x, y)
            axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0, rasterized=True)
        if len(x):
            axes.plot(x, y, color=color, linewidth=1.3, marker="." if len(x) < 20 else "", label=label)
        x, y = _points(summary, summary.held_out_losses, by_tokens)
        if len(x):
            x, y, _, _ = _binned(x, y, 40)
            axes.plot(
                x, y, "o", color=color, markerfacecolor="white", markersize=5, label=f"{label}, held-out"
            )
    if not axes.lines:
        return None
    axes.margins(x=0.015, y=0.1)
    if by_tokens:
        axes.xaxis.set_major_formatter(EngFormatter())
    else:
        _step_axis(axes)
        saved = {each.step for each in run.checkpoints if each.step and each.what in ("saved", "rescued")}
        _flag_steps(axes, saved, 0.975, "v", COLORS["regroup"], "checkpoint")
        _flag_steps(axes, {failure.step for failure in run.failures}, 0.025, "|", RED, "failure")
    _legend(figure)
    return figure


def _flag_steps(axes: Axes, steps: set[int], height: float, marker: str, color: str, label: str) -> None:
    """Draw a marker at each step. `height` is a share of the axes' height."""
    if steps:
        axes.plot(
            sorted(steps),
            [height] * len(steps),
            marker,
            color=color,
            transform=axes.get_xaxis_transform(),
            rasterized=len(steps) > MAX_VECTOR_SHAPES,
            label=label,
        )


def _step_chart(run: RunSummary, series: Literal["lr", "grad_norm", "tokens_per_second"]) -> Figure | None:
    points = np.array([(loss.step, getattr(loss, series)) for loss in run.losses], dtype=float).reshape(-1, 2)
    x, y = points[np.isfinite(points[:, 1])].T
    if not len(x):
        return None
    figure, axes = _chart(1.9, "step", "")
    x, mean, _, greatest = _binned(x, y)
    if series == "tokens_per_second":
        y = mean
        axes.yaxis.set_major_formatter(EngFormatter())
    else:  # A spike is what a reader looks for.
        y = greatest
    axes.plot(x, y, color=BLUE, linewidth=1.3, marker="." if len(x) < 20 else "")
    axes.margins(x=0.015, y=0.1)
    if series == "grad_norm" and y.max() > 100 * y.min() > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    _step_axis(axes)
    return figure


def _participants_chart(run: RunSummary) -> Figure | None:
    if not run.commits:
        return None
    figure, axes = _chart(1.9, "", "replicas")
    x = _time_axis(axes, run, [commit.time for commit in run.commits])
    # Each bin shows its smallest commit, so that no dip is averaged away.
    x, _, y, _ = _binned(x, np.array(run.participants, dtype=float))
    axes.step(x, y, where="post", color=BLUE, linewidth=1.2, marker="." if len(x) <= 100 else "")
    sizes = np.array([commit.num_replicas for commit in run.commits])
    changes = np.flatnonzero(np.diff(sizes)) + 1
    if len(changes):
        corners = [0, *changes, len(sizes) - 1]
        times = _time_axis(axes, run, [run.commits[index].time for index in corners])
        handles = axes.step(times, sizes[corners], ":", where="post", color="black", label="size asked for")
        _legend(figure, list(handles))
    axes.set_ylim(0, max(sizes.max(), y.max(), 1) * 1.1)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 8, 10]))
    return figure


def _timeline_chart(run: RunSummary) -> Figure | None:
    if not run.spans:
        return None
    num_slots = max(run.state.slots) + 1
    figure, axes = _chart(min(1.2 + 0.22 * num_slots, 10), "", "replica")
    stretches = defaultdict(list)
    for span in run.spans:
        stretches[_LABEL_OF_STATE.get(span.state, span.state)].append((span.replica, span.start, span.end))
    for recovery in run.recoveries:
        if recovery.injected_at is not None and recovery.failure.replica is not None:
            stretches["detect"].append(
                (recovery.failure.replica, recovery.injected_at, recovery.failure.time)
            )
    has_many_shapes = len(run.spans) > MAX_VECTOR_SHAPES
    handles: list[Patch | Line2D] = []
    for label, color in COLORS.items():
        by_slot = defaultdict(list)
        for replica, start, end in stretches[label]:
            by_slot[replica].append((start, end))
        for replica, times in by_slot.items():
            start, end = _time_axis(axes, run, times).T
            bars = list(zip(start, end - start, strict=True))
            axes.broken_barh(
                bars, (replica - 0.38, 0.76), facecolor=color, linewidth=0, rasterized=has_many_shapes
            )
        if by_slot:
            handles.append(Patch(color=color, label=label))
    if failures := [failure for failure in run.failures if failure.replica is not None]:
        x = _time_axis(axes, run, [failure.time for failure in failures])
        y = np.array([failure.replica for failure in failures])
        size = 2 if has_many_shapes else 5
        handles += axes.plot(
            x, y, "x", color="black", markersize=size, rasterized=has_many_shapes, label="failure"
        )
    axes.set_ylim(num_slots - 0.5, -0.5)
    axes.set_yticks(range(0, num_slots, math.ceil(num_slots / 40)))
    axes.grid(False)
    _legend(figure, handles)
    return figure


def _recovery_chart(run: RunSummary) -> Figure | None:
    """Draw a bar for each of the latest recoveries, at its failure's number in the report."""
    numbers = {id(failure): number for number, failure in enumerate(run.failures, 1)}
    recoveries = [recovery for recovery in run.recoveries if recovery.seconds is not None][-MAX_BARS:]
    if not recoveries:
        return None
    figure, axes = _chart(2.4, "failure number", "seconds")
    x = np.arange(len(recoveries))
    bottom = np.zeros(len(recoveries))
    for phase in PHASES:
        seconds = np.array([recovery.phases.get(phase, 0.0) for recovery in recoveries])
        axes.bar(x, seconds, bottom=bottom, color=COLORS[phase], label=phase)
        bottom += seconds
    every = math.ceil(len(x) / 20)
    axes.set_xticks(x[::every], [str(numbers[id(recovery.failure)]) for recovery in recoveries[::every]])
    axes.set_xlim(-0.7, max(len(x), 12) - 0.3)
    axes.set_ylim(0, max(bottom.max() * 1.05, 0.01))
    _legend(figure)
    return figure


def _to_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _chart(height_inches: float, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(11, height_inches))
    # Fixed margins keep the time axes of two charts in line.
    figure.subplots_adjust(0.06, 0.5 / height_inches, 0.985, 1 - 0.33 / height_inches)
    axes = figure.subplots()
    axes.set_xlabel(x_label, color=INK)
    axes.set_ylabel(y_label, color=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=INK, labelsize=9)
    axes.grid(axis="y", color="#e8eaee")
    axes.set_axisbelow(True)
    return figure, axes


def _legend(figure: Figure, handles: Sequence[Patch | Line2D] | None = None) -> None:
    figure.legend(handles=handles, loc="upper right", ncols=9, frameon=False, fontsize=9, borderaxespad=0)


def _step_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _time_axis(
    axes: Axes, run: RunSummary, times: Sequence[float] | Sequence[tuple[float, float]]
) -> np.ndarray:
    """Make the x axis span the run, and return Unix times in its unit."""
    start = run.state.started_at or 0.0
    length = max(run.state.time - start, 0.001)
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, unit = next(((name, unit) for name, unit in units if length >= 4 * unit), ("seconds", 1))
    axes.set_xlim(0, length / unit)
    axes.set_xlabel(f"{name} since the start")
    return (np.array(times, dtype=float) - start) / unit


def _points(run: RunSummary, losses: list[Loss], by_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
    x = np.array([run.tokens_at(loss.step) if by_tokens else loss.step for loss in losses], dtype=float)
    y = np.array([loss.loss for loss in losses], dtype=float)
    keep = np.isfinite(x) & np.isfinite(y)
    return x[keep], y[keep]


def _binned(x: np.ndarray, y: np.ndarray, num_bins: int = MAX_POINTS) -> tuple[np.ndarray, ...]:
    """Return the mean x, and the mean, least and greatest y, of equal runs of points."""
    edges = np.linspace(0, len(x), min(num_bins, len(x)) + 1).round().astype(int)
    starts = edges[:-1]
    sizes = np.diff(edges)
    means = (np.add.reduceat(values, starts) / sizes for values in (x, y))
    return *means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
