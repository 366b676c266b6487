"""Says why a run is as it is, and what the user should do. `status` and `report` both show this."""

import itertools
import math
import os
import re
import time
from pathlib import Path
from typing import TypedDict

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.observe.events import integer, number, text
from torchtitan_monarch.observe.facts import FailureRecord
from torchtitan_monarch.observe.incidents import Incident
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import RunSummary
from torchtitan_monarch.observe.wording import brief, count, crashed_rank, duration, gist, one_line, raised_at
from torchtitan_monarch.store import events, run_folder

_QUIET_SECONDS = 60.0
_LOG_TAIL_BYTES = 2**16
_NATIVE_ERROR = re.compile(r"^  what\(\): +(.*)", re.MULTILINE)
_NOTHING = "Nothing: the job ended this process on purpose."
_ADVICE = {
    "signal": "Read the end of its log. A SIGKILL that nobody sent is often the host running out of memory.",
    "exception": "Read the traceback in its log. If only this host raises it, check the host.",
    "hang": "Its stacks are in the report. If a step may take this long, raise "
    "fault_tolerance.hang_timeout_seconds.",
    "host_lost": "Check that the host is up and that the controller can reach it.",
    "startup": "Read its log. If it only builds slowly, raise monarch.startup_timeout_seconds.",
    "config": "Correct the setting that the error names.",
    "data": "Mend the line that the error names, and start the job again.",
    "fatal": "Remove the cause that the error names.",
    "no_majority": "Replicas held different weights. Check their hosts for memory errors.",
    "corrupt": "Its weights changed by themselves. Check the host for memory errors.",
    "rejected": "If this repeats on one host, check the host; if on all, lower the learning rate.",
    "collective": "Check the host's GPUs and network card.",
    "unreachable": "Check the network between this host and the others, and fault_tolerance.interface.",
    "donor": "Read the log of the replica that fails every joiner. To replace it, stop the job and resume.",
    "excused": "If this repeats, check whether the host is overloaded, paused or cut off.",
    "storage": "Make the run folder writable, and free space on it.",
    "outage": "Check the controller's host and the network to it.",
    "lighthouse": "If this repeats, check the controller's host.",
    "preempted": "Nothing: the replica was asked to leave.",
    **dict.fromkeys(("restart", "rescue", "replaced"), _NOTHING),
}
# Counted events that mean trouble even when the job goes on.
_TROUBLE: dict[type[events.RunEvent], str] = {
    events.DonorFailingEvent: (
        "A replica was found to fail every joiner {times}; the event donor_failing names it."
    ),
    events.StateCorruptEvent: "A replica's state was found corrupt {times}.",
    events.UpdateRejectedEvent: "A replica's update was left out of a sync {times}.",
    events.BatchShrunkEvent: "The batch shrank {times}, so the model is not a fault-free run's.",
    events.BatchSkippedEvent: "Data that crashed a replica was skipped {times}.",
    events.EventsDroppedEvent: (
        "The record has gaps: events were dropped {times} while it could not be written."
    ),
    events.CheckpointFailedEvent: "Saving a checkpoint failed {times}.",
}


# Each incident


class Explanation(TypedDict):
    """One incident, as `status --json` shows it."""

    time: float
    step: int
    who: str
    hosts: list[str]
    cause: str
    error: str
    raised_at: str | None
    log: str | None
    replicas: list[int]
    num_failures: int
    effects: list[str]
    outcome: str
    seconds: float | None
    advice: str


def explain(incident: Incident, summary: RunSummary) -> Explanation:
    first = incident.first
    ended_at = incident.ended_at
    if ended_at is not None:
        outcome = "recovered"
    elif incident.is_current and summary.is_alive:
        outcome = "ongoing"
    else:
        outcome = "unrecovered"
    return Explanation(
        time=first.time,
        step=first.step,
        who=first.who,
        hosts=list(first.hosts),
        cause=first.cause,
        error=_error_of(first, summary.run_dir),
        raised_at=raised_at(first.detail) or None,
        log=_log_of(first) or None,
        replicas=sorted({failure.replica for failure in incident.failures if failure.replica is not None}),
        num_failures=len(incident.failures),
        effects=list(incident.effects.values()),
        outcome=outcome,
        seconds=None if ended_at is None else ended_at - incident.failures[0].time,
        advice=_advise_on(incident),
    )


def _log_of(failure: FailureRecord) -> str:
    """The event names rank 0's log. Return the log of the rank that crashed, which lies beside that."""
    if (rank := crashed_rank(failure.detail)) and failure.log and ".rank-" not in failure.log:
        return f"{failure.log.removesuffix('.log')}.rank-{rank}.log"
    return failure.log


def _error_of(failure: FailureRecord, run_dir: Path) -> str:
    """A C++ exception that aborts a process is named only in its log, which a copy of the record may lack."""
    error = gist(failure.detail)
    path = run_dir / _log_of(failure)
    is_abort = failure.cause == "signal" and "Abort" in error
    if not is_abort or not path.is_file():
        return error
    try:
        with path.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            thrown = _NATIVE_ERROR.findall(log.read().decode(errors="replace"))
    except OSError:
        return error
    return f"{error}: {one_line(thrown[-1], 300)}" if thrown else error


def _advise_on(incident: Incident) -> str:
    first = incident.first
    error = gist(first.detail).lower()
    if incident.is_injected:
        return "Nothing: [chaos] injected this fault."
    if incident.lost_hosts:
        hosts = " and ".join(sorted(incident.lost_hosts))
        return f"Find out why the job lost {hosts}: a crash, a cut link or the scheduler."
    if incident.has_effect(events.BatchSkippedEvent):
        return "Look at the data that was skipped; the model has not trained on it."
    if incident.has_effect(events.BadBatchEvent):
        return "Mend that batch's data, or raise fault_tolerance.max_skipped_batches to skip it."
    if first.cause == "exception" and ("out of memory" in error or "memoryerror" in error):
        return "Lower training.local_batch_size, shard the model further, or checkpoint more activations."
    if first.cause == "exception" and incident.is_shared:
        return "This error was raised on several hosts, so mend the recipe or its data, not the hosts."
    if first.cause == "signal" and "fatal python error" in error:
        return "Native code crashed; read the end of its log. If only this host crashes, check the host."
    return _ADVICE.get(first.cause, "Read its log.")


# The run as a whole


def _describe_unsaved(state: JobState) -> str:
    failure = state.unsaved or {}
    step = integer(failure, events.CheckpointFailedEvent.step)
    detail = brief(text(failure, events.CheckpointFailedEvent.detail))
    last = "" if state.checkpoint_step is None else f" (the last checkpoint is step {state.checkpoint_step})"
    return one_line(f"The job could not save step {'' if step is None else step}{last}: {detail}")


def findings(summary: RunSummary) -> list[str]:
    """Return one sentence for each thing that needs a look, the gravest first."""
    state = summary.state
    found = []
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
        found.append(_describe_unsaved(state))
    if state.loss and not math.isfinite(state.loss.loss):
        found.append(f"The loss is {state.loss.loss} at step {state.loss.step}.")
    if state.shrunk is not None and not state.finished:
        percent = integer(state.shrunk, events.BatchShrunkEvent.percent)
        step = integer(state.shrunk, events.BatchShrunkEvent.step)
        found.append(
            f"The batch has been {percent}% of its size since step {step}, while replicas are away or slow."
        )
    if state.num_forks:
        found.append(f"Replicas disagreed on the committed state {count(state.num_forks, 'time')}.")
    if given_up := [str(slot.replica) for slot in state.slots.values() if slot.given_up]:
        noun = "replicas" if len(given_up) > 1 else "replica"
        found.append(f"The job gave up on {noun} {', '.join(given_up)}.")
    for host in sorted(state.retired_hosts):
        found.append(f"Host {host} was retired after {count(state.failures_by_host[host], 'failure')}.")
    # Going on from a memory copy costs a few steps, and is as routine as a heal.
    if times := state.num_other_restarts:
        found.append(f"The job went back to a checkpoint or an older copy {count(times, 'time')}.")
    for schema, sentence in _TROUBLE.items():
        if times := state.counts[events.name_of(schema)]:
            found.append(sentence.format(times=count(times, "time")))
    return [one_line(sentence) for sentence in found]


def find_trouble(summary: RunSummary, now: float) -> str | None:
    """Return why a run needs a person, for `status --check`. The measures are those of the alerts."""
    state = summary.state
    defaults = AlertsConfig()
    if summary.status in ("failed", "crashed"):
        return findings(summary)[0]
    if state.finished or summary.status == "copied":
        return None
    if state.unsaved is not None:
        return _describe_unsaved(state)
    stall_seconds = number(state.launch, events.JobStartedEvent.stall_seconds) or defaults.stall_seconds
    short_seconds = number(state.launch, events.JobStartedEvent.short_seconds) or defaults.short_seconds
    awaited = waiting_for(summary)
    why = f"; it waits for {awaited}" if awaited else ""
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


def waiting_for(summary: RunSummary) -> str | None:
    """Return what keeps a live job from its next commit, beyond the steps themselves."""
    state = summary.state
    if not summary.is_alive:
        return None
    if state.wait is not None:
        return one_line(state.wait.detail).removeprefix("waiting for ") or "something that it did not name"
    if state.status == "stopping":
        return "the last commit to be saved"
    if state.status == "starting":
        return f"hosts: {one_line(state.queued)}" if state.queued else "replicas to start"
    if not state.num_up:
        return "a replica to come back"
    return None


def advice(summary: RunSummary) -> str | None:
    """Return what the user should do now, or None if the job needs nothing."""
    state = summary.state
    status = summary.status
    saved = state.checkpoint_step
    resume = "Run the same command to " + ("start again." if saved is None else f"resume from step {saved}.")
    unended = [each for each in summary.incidents if each.is_current and each.ended_at is None]
    # No field of `job_finished` says that the run folder was lost, so the words of its detail must.
    if status == "failed" and run_folder.HOW_TO_GO_ON in state.detail:
        return "Start the job again with this folder as its dump_folder."
    if status == "failed":
        fix = _advise_on(unended[-1]) if unended else ""
        if not fix or fix.startswith("Nothing"):
            fix = "Remove the cause."
        return f"{fix} {resume}"
    if status == "stopped":
        return resume
    if status == "copied":
        return "To go on from its last checkpoint as a run of its own, give this folder as dump_folder."
    if status == "crashed":
        return f"Find what ended the controller, such as a time limit or a lack of memory. {resume}"
    if status == "silent":
        return f"Check that the job runs and can write its folder. If it is gone: {resume}"
    if not summary.is_alive:
        return None
    if state.unsaved is not None:
        return "Remove the cause, and run `torchtitan-monarch save`. The replica's log has the traceback."
    if (seconds := _unusual_silence(summary)) is not None:
        return (
            f"No event has been written for {duration(seconds)}. Check that the run folder can be written "
            "and that the controller is not paused; training may well be going on."
        )
    for incident in reversed(unended):
        if status == "waiting" or incident.has_effect(events.ReplicaGivenUpEvent):
            return _advise_on(incident)
    return "Restore what it waits for; it then goes on by itself." if status == "waiting" else None


def _unusual_silence(summary: RunSummary) -> float | None:
    """Return the seconds since the last event, if they are far more than the time between commits."""
    gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(summary.commits[-10:])]
    seconds = time.time() - summary.state.time
    is_unusual = summary.status == "running" and gaps and seconds > max(_QUIET_SECONDS, 3 * max(gaps))
    return seconds if is_unusual else None
