"""The `status` command: where a run stands."""

import contextlib
import os
import statistics
import time
from collections import Counter
from dataclasses import asdict
from typing import TypedDict

from torchtitan_monarch import background
from torchtitan_monarch.config.sync_methods import EXACT_MODE, TITLES
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.observe.events import integer, to_json
from torchtitan_monarch.observe.explanations import (
    Explanation,
    advice,
    explain,
    find_trouble,
    findings,
    waiting_for,
)
from torchtitan_monarch.observe.notices import with_detail
from torchtitan_monarch.observe.slots import SlotTracker
from torchtitan_monarch.observe.summary import NO_JOB, RunSummary, summarize
from torchtitan_monarch.observe.wording import count, duration, one_line, percent, speed
from torchtitan_monarch.store.events import EVENTS_FILE, JobStartedEvent, RawEvent

MAX_LISTED = 5
MAX_INCIDENTS = 200
FROZEN_SECONDS = 20.0


class SlotSnapshot(TypedDict):
    """One slot, as `status --json` shows it."""

    replica: int
    state: str
    is_leaving: bool
    hosts: list[str]
    pids: list[int]
    step: int | None
    loss: float | None
    restarts: int
    last_cause: str | None
    log: str | None


class RunSnapshot(TypedDict):
    """The object that `status --json` prints. Users' scripts read these keys."""

    status: str
    detail: str
    trouble: str | None
    findings: list[str]
    waiting_for: str | None
    waiting_seconds: float | None
    advice: str | None
    num_incidents: int
    incidents: list[Explanation]
    sync_method: str | None
    round_steps: int | None
    step: int
    committed_step: int
    checkpoint_step: int | None
    memory_copy_step: int | None
    memory_copy_age_seconds: float | None
    fault_cost: str | None
    total_steps: int | None
    tokens: int | None
    loss: float | None
    lr: float | None
    grad_norm: float | None
    validation_loss: float | None
    tokens_per_second: float | None
    mfu: float | None
    goodput: float | None
    slot_seconds: dict[str, float]
    elapsed_seconds: float
    seconds_left: float | None
    last_event_age_seconds: float
    num_replicas: int
    num_up: int
    num_failures: int
    failures_by_cause: dict[str, int]
    failures_by_host: dict[str, int]
    retired_hosts: list[str]
    drained_hosts: list[str]
    spare_hosts: list[str]
    num_spares_wanted: int
    num_memory_restarts: int
    num_undone_steps: int
    num_recoveries: int
    median_recovery_seconds: float | None
    max_recovery_seconds: float | None
    replicas: list[SlotSnapshot]


def main(run_dir: str | os.PathLike[str], as_json: bool) -> int:
    """Print the run's status. The exit status says only that the run could be read."""
    status = snapshot(summarize(run_dir))
    print(to_json(status, indent=2) if as_json else _as_text(status))
    return EXIT_COMPLETED


def check(run_dir: str | os.PathLike[str], as_json: bool) -> int:
    """Run `status --check`, for cron. It prints nothing and returns 0 unless the run needs a person."""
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


def snapshot(summary: RunSummary) -> RunSnapshot:
    state = summary.state
    recoveries = summary.recovery_seconds
    waiting_seconds = None
    if state.wait and summary.is_alive:
        waiting_seconds = max(time.time() - state.wait.since, 0.0)
    is_dead = summary.status in NO_JOB
    sync_method = _sync_method_of(state.launch)
    memory_copy = state.memory_copy if summary.is_alive else None
    is_in_rounds = sync_method not in (None, EXACT_MODE)
    return {
        "status": summary.status,
        "detail": state.detail,
        "trouble": find_trouble(summary, time.time()),
        "findings": findings(summary),
        "waiting_for": waiting_for(summary),
        "waiting_seconds": waiting_seconds,
        "advice": advice(summary),
        "num_incidents": len(summary.incidents),
        "incidents": [explain(incident, summary) for incident in summary.incidents[-MAX_INCIDENTS:]],
        "sync_method": sync_method,
        "round_steps": integer(state.launch, JobStartedEvent.sync_steps) if is_in_rounds else None,
        "step": state.step,
        "committed_step": state.committed_step,
        "checkpoint_step": state.checkpoint_step,
        "memory_copy_step": memory_copy.step if memory_copy else None,
        "memory_copy_age_seconds": max(time.time() - memory_copy.time, 0.0) if memory_copy else None,
        "fault_cost": (state.fault_cost or None) if summary.is_alive else None,
        "total_steps": state.total_steps,
        "tokens": state.commit.total_tokens if state.commit else None,
        "loss": state.loss.loss if state.loss else None,
        "lr": state.loss.lr if state.loss else None,
        "grad_norm": state.loss.grad_norm if state.loss else None,
        "validation_loss": state.held_out_loss.loss if state.held_out_loss else None,
        "tokens_per_second": state.loss.tokens_per_second if state.loss else None,
        "mfu": state.loss.mfu if state.loss else None,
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
        "spare_hosts": [] if is_dead else list(state.spare_hosts),
        "num_spares_wanted": 0 if is_dead else state.num_spares_wanted,
        "num_memory_restarts": state.num_memory_restarts,
        "num_undone_steps": state.num_undone_steps,
        "num_recoveries": len(recoveries),
        "median_recovery_seconds": statistics.median(recoveries) if recoveries else None,
        "max_recovery_seconds": max(recoveries, default=None),
        "replicas": [
            _snapshot_of_slot(slot, summary)
            for replica, slot in sorted(state.slots.items())
            if replica < state.num_replicas or slot.state != "ended"
        ],
    }


def _sync_method_of(launch: RawEvent) -> str | None:
    """Return the launch's `semi_sync_method`, if its `job_started` has that."""
    settings = launch.get("sync_settings")
    method = settings.get("semi_sync_method") if isinstance(settings, dict) else None
    return method if isinstance(method, str) else None


def _snapshot_of_slot(slot: SlotTracker, summary: RunSummary) -> SlotSnapshot:
    state: str = slot.state
    if slot.given_up:
        state = "given_up"
    elif summary.status in NO_JOB:
        state = "unknown"
    is_surplus = slot.replica >= summary.state.num_replicas
    return {
        "replica": slot.replica,
        "state": state,
        "is_leaving": slot.state != "ended" and (slot.is_draining or is_surplus),
        "hosts": list(slot.hosts),
        "pids": list(slot.pids) if summary.is_alive else [],
        "step": slot.step,
        "loss": slot.loss,
        "restarts": slot.num_restarts,
        "last_cause": slot.last_cause,
        "log": slot.log or None,
    }


def _as_text(status: RunSnapshot) -> str:
    lines = _columns(_overview(status))
    if status["fault_cost"]:
        lines += ["", one_line(status["fault_cost"])]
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
    rows += map(_row_of_slot, status["replicas"])
    return "\n".join([*lines, "", *_columns(rows)])


def _row_of_slot(slot: SlotSnapshot) -> list[str]:
    state = f"{slot['state']}, leaving" if slot["is_leaving"] else slot["state"]
    pid = slot["pids"][0] if slot["pids"] else None
    hosts = ",".join(slot["hosts"]) or None
    cells = [slot["replica"], state, slot["step"], slot["restarts"], slot["last_cause"], pid, hosts]
    return ["-" if cell is None else str(cell) for cell in cells]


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


def _overview(status: RunSnapshot) -> list[list[str]]:
    step = f"{status['step']}" + (f"/{status['total_steps']}" if status["total_steps"] else "")
    if status["checkpoint_step"] is not None:
        step += f", last checkpoint at {status['checkpoint_step']}"
    if status["memory_copy_step"] is not None:
        copy_age = duration(status["memory_copy_age_seconds"] or 0.0)
        step += f", memory copy at {status['memory_copy_step']} ({copy_age} old)"
    if status["seconds_left"] is not None:
        step += f", {duration(status['seconds_left'])} left"
    loss = "-" if status["loss"] is None else f"{status['loss']:.4f}"
    if status["validation_loss"] is not None:
        loss += f", held-out {status['validation_loss']:.4f}"
    age = duration(status["last_event_age_seconds"])
    elapsed = duration(status["elapsed_seconds"])
    rows = [
        ["status", f"{status['status']}, {elapsed} in, last event {age} ago"],
        ["step", step],
        ["loss", loss],
        ["goodput", percent(status["goodput"])],
        ["failures", _list_counts(status["failures_by_cause"]) or "none"],
    ]
    if status["tokens_per_second"] is not None:
        rows.insert(3, ["speed", speed(status["tokens_per_second"], status["mfu"])])
    if method := status["sync_method"]:
        rounds = f", in rounds of {count(status['round_steps'], 'step')}" if status["round_steps"] else ""
        rows.insert(1, ["sync", TITLES.get(method, method) + rounds])
    if status["waiting_for"]:
        since = (
            "" if status["waiting_seconds"] is None else f" ({duration(status['waiting_seconds'])} so far)"
        )
        rows.insert(1, ["waits for", status["waiting_for"] + since])
    if status["num_undone_steps"] or status["num_memory_restarts"]:
        undone = count(status["num_undone_steps"], "step")
        if status["num_memory_restarts"]:
            undone += f"; went on from a memory copy {count(status['num_memory_restarts'], 'time')}"
        rows.append(["undone", undone])
    if status["num_spares_wanted"]:
        ready = f"{len(status['spare_hosts'])} of {status['num_spares_wanted']} ready"
        rows.append(["spares", with_detail(ready, ", ".join(status["spare_hosts"]))])
    if status["drained_hosts"]:
        rows.append(["drained", ", ".join(status["drained_hosts"])])
    if status["failures_by_host"]:
        rows.append(["by host", _list_counts(status["failures_by_host"])])
    if status["num_recoveries"]:
        median = duration(status["median_recovery_seconds"] or 0.0)
        longest = duration(status["max_recovery_seconds"] or 0.0)
        rows.append(
            ["recovery", f"{count(status['num_recoveries'], 'time')}, median {median}, longest {longest}"]
        )
    return rows


def _list_counts(counts: dict[str, int]) -> str:
    listed = [f"{number} {name}" for name, number in Counter(counts).most_common(MAX_LISTED)]
    return ", ".join(listed) + (f" and {len(counts) - MAX_LISTED} more" if len(counts) > MAX_LISTED else "")


def _columns(rows: list[list[str]]) -> list[str]:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
