"""`status --check`: whether a run needs a person, by the same measures as the alerts."""

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.observe.events import number
from torchtitan_monarch.observe.explanations import waiting_for
from torchtitan_monarch.observe.findings import describe_unsaved, findings
from torchtitan_monarch.observe.summary import RunSummary
from torchtitan_monarch.observe.wording import duration


def find_trouble(summary: RunSummary, now: float) -> str | None:
    state, usual = summary.state, AlertsConfig()
    if summary.status in ("failed", "crashed"):
        return findings(summary)[0]
    if state.finished or summary.status == "copied":
        return None
    if state.unsaved is not None:
        return describe_unsaved(state)
    stall_seconds = number(state.launch, "stall_seconds") or usual.stall_seconds
    short_seconds = number(state.launch, "short_seconds") or usual.short_seconds
    why = f"; it waits for {what}" if (what := waiting_for(summary)) else ""
    if state.progressed_at is not None and (quiet := now - state.progressed_at) > stall_seconds:
        return f"The job has recorded no commit for {duration(quiet)}{why}."
    if state.save_overdue_since is not None and now - state.save_overdue_since > stall_seconds:
        return f"The job has saved nothing since step {state.checkpoint_step or 0}, although saves fell due."
    if state.short_since is not None and (short := now - state.short_since) > short_seconds:
        return (
            f"The job has {state.num_up} of its {state.num_replicas} replicas, and has been short for "
            f"{duration(short)}{why}."
        )
    return None
