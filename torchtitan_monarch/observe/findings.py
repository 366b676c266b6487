"""What an operator should read first about a run. `status` and `report` both open with it."""

import math

from torchtitan_monarch.observe.error_text import brief
from torchtitan_monarch.observe.events import text
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import RunSummary
from torchtitan_monarch.observe.wording import count, one_line

# Counted events that mean trouble even when the job goes on.
_TROUBLE = {
    "job_restarted": "The job went back to a checkpoint or an older copy {times}.",
    "donor_failing": "A replica was found to fail every joiner {times}; the event donor_failing names it.",
    "state_corrupt": "A replica's state was found corrupt {times}.",
    "update_rejected": "A replica's update was left out of a sync {times}.",
    "batch_skipped": "Data that crashed a replica was skipped {times}.",
    "events_dropped": "The record has gaps: events were dropped {times} while it could not be written.",
    "checkpoint_failed": "Saving a checkpoint failed {times}.",
}


def describe_unsaved(state: JobState) -> str:
    failure = state.unsaved or {}
    last = "" if state.checkpoint_step is None else f" (the last checkpoint is step {state.checkpoint_step})"
    return one_line(
        f"The job could not save step {text(failure, 'step')}{last}: {brief(text(failure, 'detail'))}"
    )


def findings(summary: RunSummary) -> list[str]:
    """One sentence for each thing that needs a look, the gravest first."""
    state, found = summary.state, []
    if summary.status == "crashed":
        saved = (
            "" if state.checkpoint_step is None else f" Its last checkpoint is step {state.checkpoint_step}."
        )
        found.append(f"The job's process is gone and recorded no end.{saved}")
    elif summary.status == "copied":
        found.append("This folder is a copy of a run, made while its job was live. No job runs in it.")
    elif summary.status == "silent":
        found.append("The job has gone quiet and recorded no end. Check whether it still runs.")
    elif summary.status in ("failed", "waiting"):
        verb = "failed" if summary.status == "failed" else "is waiting"
        detail = brief(state.detail) or "no reason was recorded"
        found.append(f"The job is {detail}" if detail.startswith("waiting ") else f"The job {verb}: {detail}")
    if state.unsaved is not None:
        found.append(describe_unsaved(state))
    if state.loss and not math.isfinite(state.loss.loss):
        found.append(f"The loss is {state.loss.loss} at step {state.loss.step}.")
    if state.num_forks:
        found.append(f"Replicas disagreed on the committed state {count(state.num_forks, 'time')}.")
    if given_up := [str(slot.replica) for slot in state.slots.values() if slot.given_up]:
        found.append(f"The job gave up on replica{'s' * (len(given_up) > 1)} {', '.join(given_up)}.")
    for host in sorted(state.retired_hosts):
        found.append(f"Host {host} was retired after {count(state.failures_by_host[host], 'failure')}.")
    for name, sentence in _TROUBLE.items():
        if state.counts[name]:
            found.append(sentence.format(times=count(state.counts[name], "time")))
    return [one_line(sentence) for sentence in found]
