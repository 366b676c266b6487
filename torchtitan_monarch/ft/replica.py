"""One replica's course through a job: join, train and commit in rounds, close."""

import dataclasses
import logging
import time
from concurrent.futures import Future
from typing import Any

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import FatalError
from torchtitan_monarch.ft.flight import Flight
from torchtitan_monarch.ft.protocol.ledger import Ledger
from torchtitan_monarch.ft.protocol.schedule import Schedule, Sync
from torchtitan_monarch.ft.protocol.verdict import Ballot, Verdict
from torchtitan_monarch.ft.runtime.checkpoint import Checkpoints
from torchtitan_monarch.ft.runtime.offer import Offer
from torchtitan_monarch.ft.runtime.progress import Progress
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.recovery import Fetcher
from torchtitan_monarch.ft.runtime.threads import in_background
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.shared import SharedState
from torchtitan_monarch.ft.sync import Outcome, Request, Syncer
from torchtitan_monarch.supervision import Donor, Ending, Holding, Member, Supervisor, View
from torchtitan_monarch.transport import open_server

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# A joiner that the donors outrun this often stays in the quorum, so that their next sync waits for it.
_MAX_BACKGROUND_FETCHES = 3
_MAX_REJECTIONS_IN_A_ROW = 3
_CLOSING_SAVE_WAITS_SECONDS = (0, 5, 15, 40)


class Replica:
    """Every rank has one, and calls the same methods in the same order."""

    def __init__(self, trainer: Any, settings: FaultToleranceConfig, supervisor: Supervisor) -> None:
        """Does all that needs no slot, so that a standby has done it already."""
        self._trainer = trainer
        self._settings = settings
        self._supervisor = supervisor
        self._schedule = Schedule.of(settings)
        self._ranks = Ranks()
        self.state = SharedState(trainer, settings)
        self.state.inner.clear()  # Of what the warm-up steps left.
        self.state.warm_up()
        self._progress = Progress(trainer, self.state.inner, len(self.state.fragments))
        self._checkpoints = Checkpoints(trainer, self.state, self._progress, supervisor, settings)
        self._offer = Offer(self.state, lambda: supervisor.reach("donate", trainer.step))
        self._server = open_server(
            self._offer,
            host=supervisor.host,
            token=supervisor.token,
            device=self.state.device,
            settings=settings,
        )
        self._addresses = tuple(self._ranks.gather(self._server.address))
        self.syncer = Syncer(supervisor, self.state, self._ranks, settings, self._on_verdict)
        self._member = Member(0, 0)
        self._flight: tuple[Flight, Future[Outcome]] | None = None
        self._is_witness = False
        self._is_closing = False
        self._rejections = 0
        self._fetcher: Fetcher | None = None
        self.ending: Ending | None = None

    @property
    def slot(self) -> int:
        return self._member.slot

    @property
    def is_joining(self) -> bool:
        """Per-step sync only: the next step takes the others' gradients and computes none."""
        return self._fetcher is not None

    def start(self) -> None:
        self._member = self.syncer.member = self._supervisor.wait_for_slot()
        self._progress.slot = self.slot
        self._ranks.gather(None)
        self._emit("replica_ready")
        self._rejoin("restart", None)

    def should_continue(self) -> bool:
        while self.ending is None and (self._is_closing or self._ledger.step >= self._end_step):
            self._close()
        return self.ending is None

    def after_step(self, *, is_out_of_data: bool = False) -> None:
        """Start a sync or commit one, as the schedule says. With no data, skip to the next commit."""
        sync = self._next_sync()
        if self._flight is None and (is_out_of_data or self._trainer.step >= sync.start):
            self._launch(is_out_of_data)
        if is_out_of_data:
            self._progress.jump_to(sync.step)
        if self._trainer.step >= sync.step and self._land():
            self.commit()

    def reduce_gradients(self) -> bool:
        """Per-step sync: average the gradients. If True, step the optimizer and `commit`."""
        self._launch(False)
        return self._land()

    def commit(self) -> None:
        assert self._flight is not None
        (flight, _), self._flight = self._flight, None
        before, verdict, step = self._ledger, flight.outcome.verdict, flight.sync.step
        self._supervisor.reach("commit", step)
        saves = self._checkpoints.is_due(before.step, step)
        self._is_closing = verdict.stops
        is_ordinary = self.state.is_per_step and not (
            saves
            or verdict.stops
            or verdict.excluded
            or flight.sync.is_last
            or len(verdict.senders) < len(verdict.members)
            or step % self._settings.sync_steps == 0
        )
        with flight.blocked:
            self.state.ledger = flight.next_ledger(before, with_digest=not is_ordinary)
        self._offer.is_committing = False
        self._is_witness = True
        if flight.is_joining:
            self._train_from_ledger()
        else:
            self._rejections = 0
        self._emit("commit", **flight.describe(before, self._ledger))
        if saves and verdict.writer == self._member and not (self._is_closing or flight.sync.is_last):
            self._supervisor.report_activity("save", step)
            self._checkpoints.save()
        is_leaving = any(ballot.is_leaving for ballot in verdict.members if ballot.member == self._member)
        if is_leaving and not (verdict.stops or flight.sync.is_last):
            self._end("stopped")

    def end_data(self) -> None:
        """Per-step sync: this slot's shard has run out, so the last commit stands as the final one."""
        self.state.ledger = dataclasses.replace(self._ledger, data_end_step=self._ledger.step)
        self._progress.jump_to(self._ledger.step)

    def close(self) -> None:
        """Also runs after an error, so it waits for nobody."""
        self.syncer.leave()
        self._server.close()

    @property
    def _ledger(self) -> Ledger:
        assert self.state.ledger is not None
        return self.state.ledger

    @property
    def _end_step(self) -> int:
        steps, data_end_step = self._trainer.config.training.steps, self._ledger.data_end_step
        return steps if data_end_step is None else min(steps, data_end_step)

    def _next_sync(self) -> Sync:
        return self._schedule.next_sync(self._ledger.step, self._end_step)

    def _ballot(self, **fields: Any) -> Ballot:
        if ledger := self.state.ledger:
            fields |= {"index": ledger.index, "digest": ledger.digest, "is_witness": self._is_witness}
        return Ballot(self._member, addresses=self._addresses, **fields)

    def _launch(self, is_out_of_data: bool) -> None:
        flight = Flight(self._next_sync(), self._ballot(), self.state, self._progress, self._ranks)
        tensors.synchronize(self.state.device)  # So that the step's own time is not counted as blocked.
        with flight.blocked:
            if not self.is_joining:
                dp_degree = self._trainer.dataloader.dp_degree
                flight.take_update(self._ledger, dp_degree=dp_degree, is_out_of_data=is_out_of_data)
            self._flight = flight, in_background("sync", lambda: self.syncer.run(flight.request))

    def _land(self) -> bool:
        """Wait for the sync in flight and apply it. If False, the replica has been put right instead."""
        if not self._await_flight():
            verdict = self._drop_flight()
            if self._member in verdict.excluded:
                self._rejoin(verdict.excluded[self._member], verdict)
            else:
                self._train_from_ledger(verdict)
        return self._flight is not None

    def _await_flight(self) -> bool:
        assert self._flight is not None
        flight, running = self._flight
        tensors.synchronize(self.state.device)
        self._supervisor.report_activity("wait", flight.sync.step)
        with flight.blocked:
            flight.outcome = running.result()
            if not flight.outcome.reduced:
                return False
            is_exact = flight.sync.start == flight.sync.step and self._settings.delta_dtype == "float32"
            flight.apply(keep_progress=not (is_exact or flight.sync.is_last))
        return True

    def _drop_flight(self) -> Verdict:
        assert self._flight is not None
        (flight, _), self._flight = self._flight, None
        return flight.outcome.verdict

    def _on_verdict(self, verdict: Verdict) -> None:
        is_member = self._member not in verdict.excluded
        if verdict.members or verdict.excluded:
            self._checkpoints.confirm(verdict.excluded.get(self._member) in (None, "rejected"))
        self._offer.is_committing = is_member and verdict.action == "reduce"
        if is_member and verdict.excluded and not self._offer.is_committing:
            self._offer.digest_for_joiners()

    def _train_from_ledger(self, verdict: Verdict | None = None) -> None:
        """Drop all work since the last commit."""
        self.state.weights_to_anchors()
        self._progress.return_to(self._ledger)
        self._fetcher = None
        self._hold("offer")
        if verdict is not None and verdict.action == "close":
            self._is_closing = True
            if self._ledger.step < self._end_step and any(b.is_out_of_data for b in verdict.members):
                self.end_data()

    def _hold(self, holding: Holding) -> None:
        self._offer.is_open = holding == "offer"
        if self._ranks.rank == 0:
            self._supervisor.report_holding(holding, self._addresses)

    def _rejoin(self, reason: str, verdict: Verdict | None) -> None:
        """Get a current state from a donor or from disk, and a place in the quorum."""
        state = self.state
        self._supervisor.report_activity("wait", self._trainer.step)
        self._is_closing = False
        self._note_exclusion(reason)
        fetcher = self._fetcher = self._fetcher or Fetcher(
            self._supervisor, state, self._ranks, self._settings, reason
        )
        while True:
            holds_others = state.is_per_step or fetcher.num_fetches >= _MAX_BACKGROUND_FETCHES
            if not holds_others:
                self.syncer.leave()
            self._hold("state" if state.ledger else "nothing")
            view = self._ranks.from_first(self._supervisor.view)
            if view.finished or not self._ranks.all(not self._supervisor.is_preempted()):
                return self._end("completed" if view.finished else "stopped")
            donors = self._donors(view, verdict)
            if state.ledger is None and view.may_restore:
                return self._restore()
            if donors and (verdict is not None or not holds_others):
                self._hold("fetching")
                if fetcher.fetch(donors):
                    self._is_witness = False
                self._hold("state" if state.ledger else "nothing")

            if state.ledger is not None:
                self._progress.return_to(state.ledger)
                if state.is_per_step:
                    return state.weights_to_anchors()
                self._launch(False)
                if self._await_flight():
                    return self.commit()
                verdict = self._drop_flight()
                if self._member not in verdict.excluded:
                    return self._train_from_ledger(verdict)
                self._note_exclusion(verdict.excluded[self._member])
            elif holds_others and donors:
                verdict = self.syncer.run(Request(self._ballot(), 0)).verdict
            else:
                verdict = None
            if verdict is None or not verdict.members:
                time.sleep(_POLL_SECONDS)

    def _donors(self, view: View, verdict: Verdict | None) -> list[Donor]:
        """The quorum's choice comes first. Joiners start at different donors, to share the load."""
        excluded = {self._member, *(verdict.excluded if verdict else ())}
        donors = verdict.donors if verdict else []
        donors = [donor for donor in donors if not view.is_dead(donor.member)] or list(view.donors)
        donors = [donor for donor in donors if donor.member not in excluded]
        return sorted(donors, key=lambda donor: (donor.member.slot - self.slot) % self._settings.num_replicas)

    def _note_exclusion(self, reason: str) -> None:
        step = self._trainer.step
        if reason == "corrupt":
            self.state.ledger = None
            self._emit("state_corrupt", step=step, detail="its shared state fails the digest check")
        elif reason == "rejected":
            self._emit(
                "update_rejected", step=step, detail="its update is not finite, or far larger than usual"
            )
            if not self.state.is_per_step:
                self.state.inner.clear()
            self._rejections += 1
            if self._rejections >= _MAX_REJECTIONS_IN_A_ROW:
                raise RuntimeError(
                    f"{self._rejections} updates in a row were not finite or far larger than usual. Look at "
                    "this slot's data and the learning rate, or raise fault_tolerance.outlier_factor."
                )

    def _restore(self) -> None:
        if self._fetcher is not None and self._fetcher.has_written:
            raise RuntimeError(
                "No replica holds state any more; starting again from disk needs a fresh process."
            )
        self.syncer.join()
        self._hold("state")
        self._checkpoints.restore()
        self._is_witness, self._fetcher = True, None
        self._hold("offer")

    def _close(self) -> None:
        """Agree on the final state and have one member save it. If that one dies, another does."""
        ledger = self._ledger
        is_stopping = ledger.step < self._end_step
        self._supervisor.report_activity("wait", ledger.step)
        if ledger.digest is None:
            fields = self.state.digest_fields(self._ranks, self.state.parts)
            ledger = self.state.ledger = dataclasses.replace(ledger, **fields)
        has_saved = False
        while True:
            ballot = self._ballot(is_closing=True, has_saved=has_saved, is_out_of_data=not is_stopping)
            verdict = self.syncer.run(Request(ballot, ledger.step)).verdict
            if self._member in verdict.excluded:
                return self._rejoin(verdict.excluded[self._member], verdict)
            if any(member.has_saved for member in verdict.members):
                self._checkpoints.wait()
                return self._end("stopped" if is_stopping else "completed")
            if verdict.writer == self._member:
                self._supervisor.report_activity("save", ledger.step)
                self._save_to_close(is_stopping)
                has_saved = True

    def _save_to_close(self, is_stopping: bool) -> None:
        if not self._checkpoints.is_needed_to_close(self._ledger, is_stopping=is_stopping):
            return
        for seconds in _CLOSING_SAVE_WAITS_SECONDS:
            time.sleep(seconds)
            self._checkpoints.save()
            self._checkpoints.confirm(True)
            if self._checkpoints.wait():
                return None if is_stopping else self._checkpoints.export(self._ledger.step)
        raise FatalError(
            f"The checkpoint of step {self._ledger.step} could not be written; make room on the disk."
        )

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        self.syncer.leave()
        if self._ranks.rank == 0:
            self._supervisor.report_ending(ending, self.state.ledger.step if self.state.ledger else 0)

    def _emit(self, event: str, **fields: Any) -> None:
        if self._ranks.rank == 0:
            self._supervisor.emit(event, **fields)
