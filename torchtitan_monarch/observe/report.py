"""The `report` command: a run as one self-contained HTML page."""

import base64
import os
import time
from importlib import resources
from typing import Any

import jinja2

from torchtitan_monarch.errors import EXIT_COMPLETED, ConfigError
from torchtitan_monarch.observe import error_text, plots, wording
from torchtitan_monarch.observe.status import describe_outcome, snapshot
from torchtitan_monarch.observe.summary import RunSummary, summarize

REPORT_FILE = "report.html"
MAX_FAILURES = 200
MAX_INCIDENTS = 20
MAX_CHECKPOINTS = 50
MAX_DETAIL_CHARS = 12_000

# The fields of `TimeSpent` that goodput is a share of: their names, meanings and colours on the page.
_USES = {
    "training": ("Training", "steps that the model kept", plots.COLORS["training"]),
    "sync": ("Sync", "blocked on a quorum, an all-reduce or a slower replica", plots.BLUE),
    "lost": ("Lost work", "steps that were thrown away", plots.RED),
    "recovery": ("Recovery", "from a failure to the slot's next commit", plots.COLORS["promote"]),
    "vacant": ("Vacant", "after a slot was given up", plots.COLORS["given up"]),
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
        gist=error_text.gist,
        outcome=describe_outcome,
        one_line=wording.one_line,
        detail=_detail,
        thousands="{:,}".format,
        when=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds)),
    )
    template = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    figures = {
        "loss": plots.loss_chart(run, baseline),
        "loss_by_tokens": baseline and plots.loss_chart(run, baseline, by_tokens=True),
        "lr": plots.step_chart(run, "lr"),
        "grad_norm": plots.step_chart(run, "grad_norm"),
        "participants": plots.participants_chart(run),
        "timeline": plots.timeline_chart(run),
        "recoveries": plots.recovery_chart(run),
    }
    recoveries = {id(recovery.failure): recovery for recovery in run.recoveries}
    numbered = list(enumerate(run.failures, 1))[-MAX_FAILURES:]
    return environment.from_string(template).render(
        name=run.run_dir.resolve().name,
        run=run,
        now=snapshot(run),
        baseline=baseline and {"name": baseline.run_dir.resolve().name, **snapshot(baseline)},
        charts={
            name: figure and base64.b64encode(plots.to_svg(figure)).decode()
            for name, figure in figures.items()
        },
        max_incidents=MAX_INCIDENTS,
        max_checkpoints=MAX_CHECKPOINTS,
        max_bars=plots.MAX_BARS,
        uses=_uses(run),
        failures=[(number, failure, recoveries.get(id(failure))) for number, failure in reversed(numbered)],
    )


def _uses(run: RunSummary) -> list[dict[str, Any]]:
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
    text = error_text.readable(text)
    if len(text) > MAX_DETAIL_CHARS:
        half = MAX_DETAIL_CHARS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text
