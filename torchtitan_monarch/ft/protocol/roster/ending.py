"""How a job ends."""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster.state import JobResult, Out, RosterState, dismiss, stop

WIND_DOWN_SECONDS = 20.0
_SIGNALS_TO_END = 3


def on_stop_asked(s: RosterState, result: JobResult, out: Out) -> RosterState:
    """The first request stops at the next sync. A signal after it saves now, and the third signal ends."""
    is_signal = result.exit_status == EXIT_STOPPED
    s = replace(s, num_signals=s.num_signals + is_signal)
    if s.stop is None:
        return stop(s, result, out)
    if not is_signal:
        return s
    if s.num_signals < _SIGNALS_TO_END:
        return replace(s, is_urgent=True)
    s = end_with_what_is_saved(s, "was stopped at once by a third signal")
    return replace(s, result=s.ending)


def watch(s: RosterState, out: Out) -> RosterState:
    if s.ending is not None:
        is_closing = any(e.has_seat and e.status and not e.status.ending for e in s.entries.values())
        is_over = not is_closing or s.now - s.ending_at > WIND_DOWN_SECONDS
        return replace(s, result=s.ending) if is_over else s
    for entry in s.entries.values():
        status = entry.status
        if status is None or entry.failure is not None or entry.is_dying:
            continue
        has_closed = (
            status.ending is not None
            and NO_COMMIT < status.commit_index == status.saved >= s.newest.commit_index
        )
        if has_closed and status.commit_index.epoch >= s.epoch:
            if status.ending == "completed":
                return finish(s, JobResult(EXIT_COMPLETED))
            if s.stop is not None or (status.ends_job and not s.rules.can_restart):
                return finish(s, s.stop or JobResult(EXIT_STOPPED))
        # Ending one that has nothing to save would only make its scheduler start another.
        is_idle = status.phase == "standby" and status.commit_index == NO_COMMIT and not s.seated
        if status.ending is not None:
            failure = Failure(cause="preempted", detail=f"it saved and left at step {status.step}")
            s = dismiss(s, entry.name, failure)
        elif s.is_urgent and status.phase != "saving" and not is_idle:
            failure = Failure(cause="rescue", detail="a second signal asked for the last commit to be saved")
            s = dismiss(s, entry.name, failure)
    return s


def finish(s: RosterState, result: JobResult) -> RosterState:
    return replace(s, ending=result, ending_at=s.now)


def end_with_what_is_saved(s: RosterState, how: str) -> RosterState:
    assert s.stop is not None
    if s.newest.step <= (s.saved_step or 0):
        return finish(s, s.stop)
    loss = f"The job {how}; the work after step {s.saved_step or 0} is not saved."
    if s.stop.exit_status == EXIT_STOPPED:
        return finish(s, JobResult(EXIT_FAILED, loss))
    return finish(s, JobResult(s.stop.exit_status, f"{s.stop.detail}\n{loss}"))
