"""The `status` command: where a run stands."""

import contextlib
import os
import statistics
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

from torchtitan_monarch import background
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.observe.check import find_trouble
from torchtitan_monarch.observe.events import EVENTS_FILE, to_json
from torchtitan_monarch.observe.explanations import Explanation, advice, explain, waiting_for
from torchtitan_monarch.observe.findings import findings
from torchtitan_monarch.observe.summary import NO_JOB, RunSummary, summarize
from torchtitan_monarch.observe.wording import count, duration, one_line, percent

MAX_LISTED = 5
MAX_INCIDENTS = 200
FROZEN_SECONDS = 20.0


def main(run_dir: str | os.PathLike[str], as_json: bool) -> int:
    """Print the run's status. The exit status says only that the run could be read."""
    status = snapshot(summarize(run_dir))
    print(to_json(status, indent=2) if as_json else _as_text(status))
    return EXIT_COMPLETED


def check(run_dir: str | os.PathLike[str], as_json: bool) -> int:
    """For cron: silent and 0 unless the run needs a person."""
    # Cron would pile up checks that hang, and report none of them.
    probe = background.start("probe", lambda: _read_the_end(os.path.join(run_dir, EVENTS_FILE)))
    probe.join(FROZEN_SECONDS)
    if probe.is_alive():
        print(f"{run_dir}: Its storage has not answered for {FROZEN_SECONDS:g} s.")
        return EXIT_FAILED
    status = snapshot(summarize(run_dir))
    if as_json:
        print(to_json(status, indent=2))
    elif status["trouble"]:
        print(f"{run_dir}: {status['trouble']}")
    return EXIT_FAILED if status["trouble"] else EXIT_COMPLETED


def _read_the_end(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        file.read()


def snapshot(summary: RunSummary) -> dict[str, Any]:
    """The object that `status --json` prints."""
    state, recoveries = summary.state, summary.recovery_seconds
    is_dead = summary.status in NO_JOB
    return {
        "status": summary.status,
        "detail": state.detail,
        "trouble": find_trouble(summary, time.time()),
        "findings": findings(summary),
        "waiting_for": waiting_for(summary),
        "waiting_seconds": max(time.time() - state.wait.since, 0.0)
        if state.wait and summary.is_alive
        else None,
        "advice": advice(summary),
        "num_incidents": len(summary.incidents),
        "incidents": [explain(incident, summary) for incident in summary.incidents[-MAX_INCIDENTS:]],
        "step": state.step,
        "committed_step": state.committed_step,
        "checkpoint_step": state.checkpoint_step,
        "total_steps": state.total_steps,
        "tokens": state.commit and state.commit.total_tokens,
        "loss": state.loss and state.loss.loss,
        "lr": state.loss and state.loss.lr,
        "grad_norm": state.loss and state.loss.grad_norm,
        "validation_loss": state.held_out_loss and state.held_out_loss.loss,
        "goodput": summary.goodput,
        "slot_seconds": asdict(state.time_spent),
        "elapsed_seconds": state.time - (state.started_at or state.time),
        "seconds_left": None if is_dead else state.seconds_left,
        "last_event_age_seconds": max(time.time() - state.time, 0.0),
        "num_replicas": state.num_replicas,
        "num_up": 0 if is_dead else state.num_up,
        "num_failures": len(summary.failures),
        "failures_by_cause": dict(state.failures_by_cause.most_common()),
        "failures_by_host": dict(state.failures_by_host.most_common()),
        "retired_hosts": sorted(state.retired_hosts),
        "drained_hosts": sorted(state.drained_hosts),
        "num_recoveries": len(recoveries),
        "median_recovery_seconds": statistics.median(recoveries) if recoveries else None,
        "max_recovery_seconds": max(recoveries, default=None),
        "replicas": [
            {
                "replica": replica,
                "state": "given_up" if slot.given_up else "unknown" if is_dead else slot.state,
                "is_leaving": slot.state != "ended" and (slot.is_draining or replica >= state.num_replicas),
                "hosts": list(slot.hosts),
                "pids": list(slot.pids) if summary.is_alive else [],
                "step": slot.step,
                "loss": slot.loss,
                "restarts": slot.num_restarts,
                "last_cause": slot.last_cause,
                "log": slot.log or None,
            }
            for replica, slot in sorted(state.slots.items())
            if replica < state.num_replicas or slot.state != "ended"
        ],
    }


def _as_text(status: dict[str, Any]) -> str:
    lines = _columns(_overview(status))
    if status["findings"]:
        lines += ["", *(f"! {finding}" for finding in status["findings"])]
    if status["advice"]:
        lines += ["", f"What to do: {status['advice']}"]
    if incidents := status["incidents"][-MAX_LISTED:]:
        is_all = len(incidents) == status["num_incidents"]
        lines += [
            "",
            "Incidents:" if is_all else f"The last {MAX_LISTED} of {status['num_incidents']:,} incidents:",
        ]
        lines += [line for incident in incidents for line in _describe(incident, status["advice"] or "")]
    rows = [["replica", "state", "step", "restarts", "last cause", "pid", "hosts"]]
    for slot in status["replicas"]:
        cells = [slot[key] for key in ("replica", "state", "step", "restarts", "last_cause")]
        cells.append(next(iter(slot["pids"]), None))
        cells[1] += ", leaving" if slot["is_leaving"] else ""
        rows.append(
            ["-" if cell is None else str(cell) for cell in (*cells, ",".join(slot["hosts"]) or None)]
        )
    return "\n".join([*lines, "", *_columns(rows)])


def _describe(incident: Explanation, job_advice: str) -> list[str]:
    where = f" on {', '.join(incident['hosts'])}" if incident["hosts"] else ""
    when = time.strftime("%b %d %H:%M:%S", time.localtime(incident["time"]))
    head = f"{when}, step {incident['step']}: {incident['who']}{where} ({incident['cause']})"
    details = [
        incident["error"],
        incident["raised_at"] and f"raised at {incident['raised_at']}",
        *incident["effects"],
        describe_outcome(incident) + (f"; see {incident['log']}" if incident["log"] else ""),
        "" if incident["advice"] in job_advice else incident["advice"],
    ]
    return [f"  {one_line(head)}", *(f"    {one_line(line)}" for line in details if line)]


def describe_outcome(incident: Explanation) -> str:
    outcome = incident["outcome"]
    if incident["seconds"] is not None:
        outcome += f" after {duration(incident['seconds'])}"
    if incident["num_failures"] == 1:
        return outcome
    return f"{incident['num_failures']} failures of {count(len(incident['replicas']), 'replica')}, {outcome}"


def _overview(status: dict[str, Any]) -> list[list[str]]:
    step = f"{status['step']}" + (f"/{status['total_steps']}" if status["total_steps"] else "")
    if status["checkpoint_step"] is not None:
        step += f", last checkpoint at {status['checkpoint_step']}"
    if status["seconds_left"] is not None:
        step += f", {duration(status['seconds_left'])} left"
    loss = "-" if status["loss"] is None else f"{status['loss']:.4f}"
    if status["validation_loss"] is not None:
        loss += f", held-out {status['validation_loss']:.4f}"
    age, elapsed = duration(status["last_event_age_seconds"]), duration(status["elapsed_seconds"])
    rows = [
        ["status", f"{status['status']}, {elapsed} in, last event {age} ago"],
        ["step", step],
        ["loss", loss],
        ["goodput", percent(status["goodput"])],
        ["failures", _tally(status["failures_by_cause"]) or "none"],
    ]
    if status["waiting_for"]:
        since = (
            "" if status["waiting_seconds"] is None else f" ({duration(status['waiting_seconds'])} so far)"
        )
        rows.insert(1, ["waits for", status["waiting_for"] + since])
    if status["drained_hosts"]:
        rows.append(["drained", ", ".join(status["drained_hosts"])])
    if status["failures_by_host"]:
        rows.append(["by host", _tally(status["failures_by_host"])])
    if status["num_recoveries"]:
        median, longest = (
            duration(status["median_recovery_seconds"]),
            duration(status["max_recovery_seconds"]),
        )
        rows.append(
            ["recovery", f"{count(status['num_recoveries'], 'time')}, median {median}, longest {longest}"]
        )
    return rows


def _tally(counts: dict[str, int]) -> str:
    listed = [f"{number} {name}" for name, number in Counter(counts).most_common(MAX_LISTED)]
    return ", ".join(listed) + (f" and {len(counts) - MAX_LISTED} more" if len(counts) > MAX_LISTED else "")


def _columns(rows: list[list[str]]) -> list[str]:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
