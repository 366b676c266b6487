"""Why a run is as it is: the cause of each incident, what the job waits for, and what the user should do."""

import itertools
import os
import re
import time
from pathlib import Path
from typing import TypedDict

from torchtitan_monarch.observe.error_text import crashed_rank, gist, raised_at
from torchtitan_monarch.observe.facts import FailureRecord
from torchtitan_monarch.observe.incidents import Incident
from torchtitan_monarch.observe.summary import RunSummary
from torchtitan_monarch.observe.wording import duration, one_line
from torchtitan_monarch.store import run_folder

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
    first, ended_at = incident.first, incident.ended_at
    is_live = incident.is_current and summary.is_alive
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
        outcome="recovered" if ended_at is not None else "ongoing" if is_live else "unrecovered",
        seconds=None if ended_at is None else ended_at - incident.failures[0].time,
        advice=_advise_on(incident),
    )


def _log_of(failure: FailureRecord) -> str:
    """The event names rank 0's log. Those of the other ranks are beside it."""
    if (rank := crashed_rank(failure.detail)) and failure.log and ".rank-" not in failure.log:
        return f"{failure.log.removesuffix('.log')}.rank-{rank}.log"
    return failure.log


def _error_of(failure: FailureRecord, run_dir: Path) -> str:
    """A C++ exception that aborts a process is named only in its log, which a copy of the record may lack."""
    error = gist(failure.detail)
    if (
        failure.cause != "signal"
        or "Abort" not in error
        or not (path := run_dir / _log_of(failure)).is_file()
    ):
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
    if "batch_skipped" in incident.effects:
        return "Look at the data that was skipped; the model has not trained on it."
    if "bad_batch" in incident.effects:
        return "Mend that batch's data, or raise fault_tolerance.max_skipped_batches to skip it."
    if first.cause == "exception" and ("out of memory" in error or "memoryerror" in error):
        return "Lower training.local_batch_size, shard the model further, or checkpoint more activations."
    if first.cause == "exception" and incident.is_shared:
        return "This error was raised on several hosts, so mend the recipe or its data, not the hosts."
    if first.cause == "signal" and "fatal python error" in error:
        return "Native code crashed; read the end of its log. If only this host crashes, check the host."
    return _ADVICE.get(first.cause, "Read its log.")


def waiting_for(summary: RunSummary) -> str | None:
    """What keeps a live job from its next commit, beyond the steps themselves."""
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
    """What the user should do now. None if the job needs nothing."""
    state, status = summary.state, summary.status
    saved = state.checkpoint_step
    resume = "Run the same command to " + ("start again." if saved is None else f"resume from step {saved}.")
    unended = [i for i in summary.incidents if i.is_current and i.ended_at is None]
    if status == "failed" and run_folder.HOW_TO_GO_ON in state.detail:
        return "Start the job again with this folder as its dump_folder."
    if status == "failed":
        mend = _advise_on(unended[-1]) if unended else ""
        return f"{'Remove the cause.' if not mend or mend.startswith('Nothing') else mend} {resume}"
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
    if needy := [i for i in unended if status == "waiting" or "replica_given_up" in i.effects]:
        return _advise_on(needy[-1])
    return "Restore what it waits for; it then goes on by itself." if status == "waiting" else None


def _unusual_silence(summary: RunSummary) -> float | None:
    gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(summary.commits[-10:])]
    seconds = time.time() - summary.state.time
    is_unusual = summary.status == "running" and gaps and seconds > max(_QUIET_SECONDS, 3 * max(gaps))
    return seconds if is_unusual else None
