"""A person is told when the job fails, stalls, is short of replicas or cannot save, and when that is over."""

import time

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.roster.state import RosterState
from torchtitan_monarch.observe.alerts import Notifier, is_save_overdue
from torchtitan_monarch.observe.wording import brief, duration
from torchtitan_monarch.store import events


class AlertMonitor:
    """The monitor sends each kind of alert once, and `recovered` when the trouble is over.

    It reads the roster's state and not the run folder, so it works while the storage is down. Only the event
    loop's thread calls it, and the notifier delivers in the background.
    """

    def __init__(
        self, config: AlertsConfig, notifier: Notifier, run_dir: str, emit: events.EventSink
    ) -> None:
        self._config = config
        self._notifier = notifier
        self._run_dir = run_dir
        self._emit = emit
        self._raised: set[str] = set()

        self._newest = NO_COMMIT
        self._step = 0
        self._saved_step = 0
        self._committed_at = 0.0
        self._full_size_at = 0.0
        self._saves_kept_up_at = 0.0

    def watch(self, s: RosterState) -> None:
        """Raise or clear each alert. Call this after every tick of the roster."""
        if not self._notifier.has_targets:
            return
        self._report_problems()
        self._step = s.newest.step or s.saves.saved_step or 0
        self._watch_saves(s)
        if s.ending is None:
            self._watch_commits(s)
            self._watch_size(s)
        elif s.ending.result.exit_status not in (EXIT_COMPLETED, EXIT_STOPPED):
            self.fail(s.ending.result.detail)

    def fail(self, detail: str) -> None:
        """Say that the job has failed, unless that has been said."""
        if self._notifier.has_targets:
            self._raise("failed", f"has failed: {brief(detail)}")

    def close(self) -> None:
        """Wait a little for the alerts that are under way."""
        self._notifier.close()
        self._report_problems()

    def _watch_commits(self, s: RosterState) -> None:
        # The start of an epoch is no progress, or a job that only restarts would never count as stalled.
        has_committed = s.newest.commit_index.index > self._newest.index > NO_COMMIT.index
        self._newest = s.newest.commit_index
        if has_committed or not s.progress.was_ever_ready:
            self._committed_at = s.now
        seconds = s.now - self._committed_at
        if seconds > self._config.stall_seconds:
            why = s.progress.waiting or "see its status"
            self._raise("stalled", f"has made no commit for {duration(seconds)}; {why}")
        else:
            self._clear("stalled", "commits again")

    def _watch_size(self, s: RosterState) -> None:
        num_seated = len(s.seated)
        if num_seated >= s.size:
            self._full_size_at = s.now
        seconds = s.now - self._full_size_at
        if seconds > self._config.short_seconds:
            what = f"has {num_seated} of its {s.size} replicas, and has been short for {duration(seconds)}"
            self._raise("short", what)
        else:
            self._clear("short", f"has all its {s.size} replicas again")

    def _watch_saves(self, s: RosterState) -> None:
        saved_step = s.saves.saved_step or 0
        is_overdue = is_save_overdue(s.newest.step, saved_step, s.rules.save_steps)
        if not is_overdue or saved_step != self._saved_step:
            self._saves_kept_up_at = s.now
            self._saved_step = saved_step
        unsaved = s.saves.unsaved
        if unsaved is not None:
            self._raise("unsaved", f"could not save step {unsaved.step}: {brief(unsaved.detail)}")
        elif s.now - self._saves_kept_up_at > self._config.stall_seconds:
            self._raise("unsaved", f"has saved nothing since step {saved_step}, although saves fell due")
        elif s.saves.saved != NO_COMMIT:
            self._clear("unsaved", f"has step {saved_step} on disk")

    def _raise(self, kind: str, what: str) -> None:
        if kind not in self._raised:
            self._raised.add(kind)
            self._send(kind, what)

    def _clear(self, kind: str, what: str) -> None:
        if kind in self._raised:
            self._raised.remove(kind)
            self._send("recovered", what)

    def _send(self, kind: str, what: str) -> None:
        self._emit(events.AlertEvent(kind=kind, step=self._step, detail=f"the job {what}"))
        fields = {"kind": kind, "run_dir": self._run_dir, "step": self._step, "time": time.time()}
        self._notifier.send({"text": f"{self._run_dir}, step {self._step}: the job {what}", **fields})

    def _report_problems(self) -> None:
        for problem in self._notifier.take_problems():
            self._emit(events.WarningEvent(detail=f"An alert was not delivered: {problem}."))
