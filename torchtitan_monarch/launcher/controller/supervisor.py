"""The controller's view of the job: who holds which slot, who holds state, and when it is over."""

import dataclasses
import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchtitan_monarch.chaos.plan import FaultPlan
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.launcher.controller.lighthouse_keeper import LighthouseKeeper
from torchtitan_monarch.launcher.controller.loop import Loop
from torchtitan_monarch.launcher.controller.meshes import Worker
from torchtitan_monarch.launcher.controller.restart_policy import HostRecord, RestartBudget
from torchtitan_monarch.launcher.controller.seat import Failure, Seat, Site
from torchtitan_monarch.launcher.controller.watchdog import Pulse, Watchdog, find_hang
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.messages import Orders, Report
from torchtitan_monarch.launcher.processes import describe_signal
from torchtitan_monarch.launcher.rank.actor import log_path
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.supervision import Donor, Member, View

_RENEW_ORDERS_SECONDS = 2.0
# How long replicas that are ready wait for those that are still building, so that all start together.
_START_TOGETHER_SECONDS = 60.0
_WIND_DOWN_SECONDS = 20.0
_STALL_SECONDS = 2.0
_FATAL_TO_THE_PROCESS = ("kill", "segfault", "exception", "oom", "hang", "freeze", "host_loss", "nan")


@dataclass(frozen=True)
class Result:
    exit_status: int
    detail: str = ""


@dataclass
class Slot:
    budget: RestartBudget
    attempt: int = -1
    worker: Worker | None = None
    not_before: float = 0.0
    is_given_up: bool = False


class Supervisor:
    def __init__(
        self,
        job: Job,
        loop: Loop,
        scheduler: Scheduler,
        controller: str,
        reports: Any,
        emit: Callable[..., None],
        *,
        saved_step: int | None,
        saves_checkpoints: bool,
    ) -> None:
        monarch, settings = job.monarch, job.fault_tolerance
        self._job, self._emit = job, emit
        host_record = HostRecord(monarch.max_host_failures)
        site = Site(
            job, loop, scheduler, controller, reports, emit, self._on_death, self._on_failure, host_record
        )
        self.lighthouse = LighthouseKeeper(site)
        self._seats = [Seat(site) for _ in range(job.num_seats)]
        self._slots = [
            Slot(RestartBudget(monarch.max_restarts, monarch.restart_backoff_seconds))
            for _ in range(settings.num_replicas)
        ]
        self._watchdog = Watchdog(settings.hang_timeout_seconds)
        self._faults = FaultPlan(job.chaos, settings.num_replicas)
        self._dead_attempts: dict[int, int] = {}
        self._broken_groups: deque[str] = deque(maxlen=8)
        self._view = View()
        self._saved_step = saved_step
        self._saves_checkpoints = saves_checkpoints
        self.step = saved_step or 0
        self._furthest_step = 0
        self._has_state = False
        self._was_ever_ready = False
        self._first_error = ""
        self._enough_ready_at: float | None = None
        self._ticked_at = time.monotonic()
        self._stop: Result | None = None
        self._ending: tuple[Result, float] | None = None
        self.result: Result | None = None

    def request_stop(self, result: Result) -> None:
        """Have the replicas commit and save. Asked twice, end at once."""
        if self._stop is None:
            self._stop = result
            self._emit("stop_requested", detail=result.detail)
        elif result.exit_status == EXIT_STOPPED:
            self._end_unsaved("was stopped at once by a second signal")

    def tick(self, now: float) -> None:
        if now - self._ticked_at > _STALL_SECONDS:
            self._forgive_silence(now)
        self._ticked_at = now
        is_open = self._stop is None and self._ending is None
        spare = self._job.num_seats - sum(slot.is_given_up for slot in self._slots) - len(self._workers())
        for seat in self._seats:
            had_worker = seat.worker is not None
            seat.tick(now, wants_worker=is_open and spare > 0)
            spare -= seat.worker is not None and not had_worker
        self.lighthouse.tick(now)
        if self._ending is None:
            self._watch(now)
            self._fill_slots(now)
            self._tend_state(now)
        elif now > self._ending[1] or not any(self._is_winding_down(worker) for worker in self._workers()):
            self.result = self._ending[0]
        if self._furthest_step and self._has_state and is_open:  # Or they would pile up and strike together.
            self._faults.tick(now)
        self._give_orders(now)

    def on_mesh_failure(self, mesh_name: str, report: str) -> None:
        name, detail = mesh_name.partition("-")[0], _describe_crash(report)
        self.lighthouse.on_mesh_failure(name, detail)
        for seat in self._seats:
            seat.on_mesh_failure(name, detail)

    def on_report(self, report: Report) -> None:
        now = time.monotonic()
        self.lighthouse.on_report(report, now)
        for seat in self._seats:
            if report.kind == "died":
                seat.on_crash(report.sender, report.fields["detail"], report.rank)
            elif seat.hosts is not None and report.sender == seat.hosts.name:
                seat.hosts.heard_at[report.rank] = now
            elif seat.worker is not None and report.sender == seat.worker.name:
                self._on_worker_report(seat, seat.worker, report, now)

    def _on_worker_report(self, seat: Seat, worker: Worker, report: Report, now: float) -> None:
        fields = report.fields
        match report.kind:
            case "pulse" if worker.ranks:
                worker.pulses[report.rank] = (Pulse(**fields), now)
                if worker.member is not None and report.rank == 0:
                    self._watchdog.observe(worker.member.slot, Pulse(**fields))
            case "ready":
                worker.ready_ranks.add(report.rank)
                worker.pulses[report.rank] = (Pulse("wait"), now)  # Ends start-up's long allowance at once.
                self._was_ever_ready |= worker.is_ready
                if worker.is_ready and worker.member is None:
                    self._emit("standby_ready", name=worker.name, **self._whereabouts(worker))
            case "holding":
                worker.holding, worker.addresses = fields["holding"], fields["addresses"]
                worker.may_restore &= worker.holding == "nothing"
            case "broken" if fields["group"] not in self._broken_groups:
                self._broken_groups.append(fields["group"])
            case "event" if worker.member is not None:
                self._on_event(worker.member, fields)
            case "fault" if fault := self._faults.strike(fields["number"]):
                worker.is_struck |= fault.kind in _FATAL_TO_THE_PROCESS
                self._emit(
                    "fault_injected",
                    replica=fault.replica,
                    kind=fault.kind,
                    phase=fault.phase,
                    step=fields["step"],
                )
                if fault.kind == "lighthouse":
                    self.lighthouse.kill()
            case "ending":
                self._on_ending(seat, worker, fields["ending"], fields["step"], now)
            case "done":
                worker.done_ranks.add(report.rank)
            case "failed":
                seat.fail(Failure(fields["cause"], fields["detail"], report.rank))

    def _on_event(self, member: Member, fields: dict[str, Any]) -> None:
        self._emit(replica=member.slot, attempt=member.attempt, **fields)
        match fields["event"]:
            case "commit":
                self.step = fields["step"]
                self._furthest_step = max(self._furthest_step, self.step)
                if fields["tokens"]:
                    self._slots[member.slot].budget.record_progress(self.step)
            case "restored":
                self.step = fields["step"]
            case "checkpoint":
                self._saved_step = fields["step"]

    def _on_ending(self, seat: Seat, worker: Worker, ending: str, step: int, now: float) -> None:
        if self._ending is not None:
            return
        if ending == "completed" or (
            self._stop is not None and step == self._saved_step and worker.holding == "offer"
        ):
            self.step = step
            result = self._stop if ending == "stopped" and self._stop else Result(EXIT_COMPLETED)
            self._ending = (result, now + _WIND_DOWN_SECONDS)
        else:
            seat.fail(Failure("preempted", f"it had notice, and left at step {step} with its work committed"))

    def _is_winding_down(self, worker: Worker) -> bool:
        return worker.holding == "offer" and len(worker.done_ranks) < len(worker.ranks)

    def _workers(self) -> list[Worker]:
        return [seat.worker for seat in self._seats if seat.worker is not None]

    def _whereabouts(self, worker: Worker) -> dict[str, Any]:
        return {
            "pids": [process.pid for process in worker.ranks],
            "hosts": worker.hosts.allocation.hosts,
            "log": str(log_path(self._job, worker.name, worker.member)),
        }

    def _forgive_silence(self, now: float) -> None:
        """The controller itself was held up, so it has heard nothing from anyone."""
        self.lighthouse.forgive_silence(now)
        for seat in self._seats:
            if seat.hosts is not None:
                seat.hosts.heard_at = [now] * len(seat.hosts.heard_at)
            if seat.worker is not None:
                seat.worker.pulses = [(pulse, now) for pulse, _ in seat.worker.pulses]

    def _watch(self, now: float) -> None:
        timeout_seconds, startup_seconds = (
            self._watchdog.timeout_seconds,
            self._job.monarch.startup_timeout_seconds,
        )
        for seat in self._seats:
            if (worker := seat.worker) is None:
                continue
            if hang := find_hang(worker.pulses, now, timeout_seconds):
                seat.fail(Failure("hang", hang[1], hang[0]))
            elif not worker.is_ready and now - worker.started_at > startup_seconds:
                seat.fail(
                    Failure(
                        "startup", f"not ready after {startup_seconds:g} s (monarch.startup_timeout_seconds)"
                    )
                )
        for slot, detail in self._watchdog.new_stragglers().items():
            self._emit("straggler", replica=slot, detail=detail)

    def _fill_slots(self, now: float) -> None:
        spares = [worker for worker in self._workers() if worker.member is None and worker.ranks]
        spares.sort(key=lambda worker: (not worker.is_ready, worker.started_at))
        for number, slot in enumerate(self._slots):
            if spares and slot.worker is None and not slot.is_given_up and now >= slot.not_before:
                worker = slot.worker = spares.pop(0)
                slot.attempt += 1
                worker.member = Member(number, slot.attempt)
                where = self._whereabouts(worker)
                self._emit(
                    "replica_started", replica=number, attempt=slot.attempt, standby=worker.is_ready, **where
                )

    def _tend_state(self, now: float) -> None:
        """When no replica holds state, have those that are ready load it. Only this can start a lineage."""
        replicas = [worker for worker in self._workers() if worker.member is not None]
        if any(worker.holding != "nothing" or worker.may_restore for worker in replicas):
            self._has_state = True
            return
        if self._stop is not None:
            return self._end_unsaved("lost its last replica while stopping")
        if self._has_state:
            self._has_state, self._enough_ready_at = False, None
            if self._saved_step is None and self._furthest_step and not self._saves_checkpoints:
                detail = "No replica holds the model any more, and checkpoint.enable is off."
                self.result = Result(EXIT_FAILED, detail)
                return
            self._emit(
                "job_restarted", detail="No replica holds the model any more; all start again from disk."
            )
        ready = [worker for worker in replicas if worker.is_ready]
        if len(ready) < self._job.fault_tolerance.min_replica_size or self.lighthouse.url is None:
            return
        self._enough_ready_at = self._enough_ready_at or now
        if len(ready) == len(replicas) or now - self._enough_ready_at > _START_TOGETHER_SECONDS:
            for worker in ready:
                worker.may_restore = True

    def _end_unsaved(self, how: str) -> None:
        assert self._stop is not None
        if self.step == (self._saved_step or 0) or self._stop.exit_status == EXIT_FAILED:
            self.result = self._stop
        else:
            self.result = Result(
                EXIT_FAILED, f"The job {how}; the work after step {self._saved_step or 0} is not saved."
            )

    def _give_orders(self, now: float) -> None:
        workers = [worker for worker in self._workers() if worker.ranks]
        view = View(
            lighthouse=self.lighthouse.url,
            donors=tuple(Donor(w.member, w.addresses) for w in workers if w.member and w.holding == "offer"),
            dead_attempts=dict(self._dead_attempts),
            broken_groups=tuple(self._broken_groups),
            stop=self._stop is not None,
            finished=self._ending is not None,
        )
        # The same object, if nothing changed, makes each worker's comparison quick.
        view = self._view = self._view if view == self._view else view
        for worker in workers:
            faults = self._faults.armed_for(worker.member.slot) if worker.member else {}
            own_view = dataclasses.replace(view, may_restore=True) if worker.may_restore else view
            orders = Orders(own_view, worker.member, faults, self.step if faults else 0)
            worker.order(orders, now, renew_after_seconds=_RENEW_ORDERS_SECONDS)

    def _on_death(self, worker: Worker) -> None:
        if worker.member is not None:
            self._dead_attempts[worker.member.slot] = worker.member.attempt
            self._watchdog.forget(worker.member.slot)

    def _on_failure(self, worker: Worker | None, failure: Failure) -> None:
        if self._ending is not None:
            return
        fields = {"cause": failure.cause, "detail": failure.detail}
        if worker is not None and worker.member is not None:
            slot, attempt = worker.member
            self._emit("replica_failed", replica=slot, attempt=attempt, **fields, **self._whereabouts(worker))
            self._vacate(worker, slot, failure)
        elif worker is not None:
            self._emit("standby_failed", name=worker.name, **fields, **self._whereabouts(worker))

        last_line = failure.detail.strip().rpartition("\n")[2]
        has_holder = any(other.holding == "offer" for other in self._workers())
        if failure.cause == "fatal" or (failure.cause == "config" and not has_holder):
            self.result = Result(EXIT_FAILED if failure.cause == "fatal" else EXIT_BAD_INPUT, failure.detail)
        elif failure.cause == "no_majority":
            # A joiner may hold a copy of either side, so nobody's state can be trusted.
            for seat in self._seats:
                if seat.worker is not None and seat.worker.holding != "nothing":
                    seat.fail(Failure("no_majority", failure.detail))
        elif failure.cause == "exception" and not self._was_ever_ready and not (worker and worker.is_struck):
            if last_line == self._first_error:
                self.result = Result(EXIT_FAILED, f"No replica can start: {last_line}")
            self._first_error = last_line

        usable = min(sum(not s.is_given_up for s in self._slots), sum(not s.is_given_up for s in self._seats))
        if self.result is None and usable < self._job.fault_tolerance.min_replica_size:
            detail = (
                f"{usable} replicas can still start, fewer than min_replica_size. Last error: {last_line}"
            )
            self.request_stop(Result(EXIT_FAILED, detail))
            if not has_holder:
                self.result = self._stop

    def _vacate(self, worker: Worker, number: int, failure: Failure) -> None:
        slot = self._slots[number]
        slot.worker = None
        if worker.is_struck or failure.cause == "preempted":
            return
        seconds = slot.budget.record_failure(self._furthest_step)
        if seconds is None:
            slot.is_given_up = True
            detail = (
                f"it failed {slot.budget.failures_in_a_row} times with no progress (monarch.max_restarts)"
            )
            self._emit("replica_given_up", replica=number, detail=detail)
        else:
            slot.not_before = time.monotonic() + seconds


def _describe_crash(report: str) -> str:
    if found := re.search(r"Killed\(sig=(\d+)", report):
        return describe_signal(int(found[1]))
    return report
