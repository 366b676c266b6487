"""Tells a person when the job fails, stalls, is short of replicas or cannot save, and when that is over."""

import time

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.roster.state import RosterState
from torchtitan_monarch.observe.alerts import Notifier, is_save_overdue
from torchtitan_monarch.observe.error_text import brief
from torchtitan_monarch.observe.wording import duration
from torchtitan_monarch.store import events


class AlertMonitor:
    """It reads the roster and not the run folder, so it works while the storage is down."""

    def __init__(
        self, config: AlertsConfig, notifier: Notifier, run_dir: str, emit: events.EventSink
    ) -> None:
        self._config, self._notifier, self._run_dir, self._emit = config, notifier, run_dir, emit
        self._mark, self._step, self._saved_step = NO_COMMIT, 0, 0
        self._committed_at = self._whole_at = self._saves_kept_up_at = 0.0
        self._raised: set[str] = set()

    def watch(self, s: RosterState) -> None:
        if not self._notifier.has_targets:
            return
        self._report_problems()
        commit_index, self._step = s.newest.commit_index, s.newest.step or s.saved_step or 0
        # The start of an epoch is no progress, or a job that only restarts would never count as stalled.
        if not s.was_ever_ready or commit_index.index > self._mark.index > NO_COMMIT.index:
            self._committed_at = s.now
        self._mark, num_up = commit_index, len(s.seated)
        if num_up >= s.size:
            self._whole_at = s.now
        self._watch_saves(s)
        if s.ending is not None:
            if s.ending.exit_status not in (EXIT_COMPLETED, EXIT_STOPPED):
                self.fail(s.ending.detail)
            return
        quiet, short = s.now - self._committed_at, s.now - self._whole_at
        if quiet > self._config.stall_seconds:
            self._raise(
                "stalled", f"has made no commit for {duration(quiet)}; {s.waiting or 'see its status'}"
            )
        else:
            self._clear("stalled", "commits again")
        if short > self._config.short_seconds:
            self._raise(
                "short", f"has {num_up} of its {s.size} replicas, and has been short for {duration(short)}"
            )
        else:
            self._clear("short", f"has all its {s.size} replicas again")

    def fail(self, detail: str) -> None:
        if self._notifier.has_targets:
            self._raise("failed", f"has failed: {brief(detail)}")

    def close(self) -> None:
        """Waits a little for the alerts that are under way."""
        self._notifier.close()
        self._report_problems()

    def _watch_saves(self, s: RosterState) -> None:
        saved_step = s.saved_step or 0
        if (
            not is_save_overdue(s.newest.step, saved_step, s.rules.save_steps)
            or saved_step != self._saved_step
        ):
            self._saves_kept_up_at, self._saved_step = s.now, saved_step
        if s.unsaved is not None:
            self._raise("unsaved", f"could not save step {s.unsaved.step}: {brief(s.unsaved.detail)}")
        elif s.now - self._saves_kept_up_at > self._config.stall_seconds:
            self._raise("unsaved", f"has saved nothing since step {saved_step}, although saves fell due")
        elif s.saved != NO_COMMIT:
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
