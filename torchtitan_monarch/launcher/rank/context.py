"""A rank under the controller: its link, its [chaos] faults, and its end if the controller dies."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchtitan_monarch import background
from torchtitan_monarch.chaos.faults import FaultInjector
from torchtitan_monarch.config.schema import FaultPhase
from torchtitan_monarch.errors import EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.effects import End
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.roster.link.wire import Downward, FaultStriking, LinkRefusal, SlotAssignment
from torchtitan_monarch.launcher.host import frozen_ranks
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.stacks import StackWriter
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store import events
from torchtitan_monarch.store.settings import CheckpointSettings

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime

_FAULT_ACK_SECONDS = 5.0


class _Link(RankLink):
    def __init__(self, on_assignment: Callable[[SlotAssignment], None]) -> None:
        super().__init__()
        self._on_assignment = on_assignment
        self.has_replica = False
        self.is_roster_dead = False
        """From the end of its start-up until it has ended. Only then may it have state to save."""

    def _on_message(self, message: Downward) -> None:
        if isinstance(message, SlotAssignment):
            self._on_assignment(message)
        elif isinstance(message, LinkRefusal):
            _exit(message.detail, EXIT_FAILED)
        super()._on_message(message)

    def _on_roster_died(self) -> None:
        self.is_roster_dead = True
        if not self.has_replica:
            _exit("The controller is gone.", EXIT_FAILED)
        self._post(ev.RosterDied())


def _exit(why: str, status: int) -> None:
    print(f"{why} This rank ends itself.", file=sys.stderr, flush=True)
    os._exit(status)


class ControllerRankContext:
    """Make it on the training thread."""

    logs_metrics = True

    def __init__(
        self,
        job: Job,
        rules: Rules,
        name: str,
        rank: int,
        host: str,
        stacks: StackWriter,
        on_slot: Callable[[Member], None],
    ) -> None:
        self.name = f"{job.id}-{name}"
        self.rules = rules
        self.token = job.token
        self.host = host
        self.backend = ""
        self.link = _Link(self._on_assignment)
        self.injector = FaultInjector(job.chaos, job.run_dir)
        self._job, self._rank, self._stacks, self._on_slot = job, rank, stacks, on_slot
        self._assignment: SlotAssignment | None = None
        self._assigned = threading.Condition()
        self._struck: set[int] = set()

    def await_assignment(self) -> None:
        """Or a fault that is meant for its start-up would come too late."""
        with self._assigned:
            self._assigned.wait_for(lambda: self._assignment)

    def await_epilogue(self) -> None:
        with self._assigned:
            self._assigned.wait_for(lambda: self._assignment and self._assignment.runs_epilogue)

    def on_ranks_met(self) -> None:
        """The controller knew them before they knew each other."""

    def on_ready(self, replica: "ReplicaRuntime") -> None:
        self.injector.attach(replica)
        self._stacks.catch_crashes()  # TorchTitan's `train` has pointed them at the log.
        self._catch_notice()
        self.link.has_replica = True

    def on_taking(self, commit: Commit, checkpointing: CheckpointSettings) -> None:
        frozen_ranks.record_commit(self._job.id, commit, checkpointing)

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        if phase == "compute":
            self.injector.slow_down(self.link.last_step_seconds)
        assignment = self._assignment or SlotAssignment()
        if phase in ("startup", "heal"):  # A joiner has no step of its own.
            step = assignment.job_step
        for number, fault in assignment.faults.items():
            # Faults take turns at the ranks, but only rank 0 confirms.
            rank = 0 if phase == "confirm" else number % self._job.num_ranks
            if (
                fault.phase == phase
                and step >= fault.step
                and rank == self._rank
                and self._announce(number, step)
            ):
                self.injector.inject(fault.kind)

    def on_end(self, end: End, step: int) -> None:
        """A live controller ends the process. Without one, what it was not told goes to the log from here."""
        if not end.is_alone:
            self.link.has_replica = False
            if not self.link.is_roster_dead:  # It may have died since the machine decided to end.
                return
        log = EventLog(self._job.run_dir)
        log.emit_missing([each.event for each in self.link.client.recent_events()])
        if end.speaks_for_job and self._rank == 0:
            log.emit(events.JobFinishedEvent(status=end.ending, step=step, detail="The controller was gone."))
        log.close()
        _exit("The controller is gone.", EXIT_FAILED if end.ending == "failed" else EXIT_STOPPED)

    def _announce(self, number: int, step: int) -> bool:
        """The controller must know first, or it would hand the fault to the replacement too."""
        with self._assigned:
            if number in self._struck:
                return False
            self._struck.add(number)
            self.link.client.deliver(FaultStriking(number=number, step=step))
            self._assigned.wait_for(
                lambda: self._assignment and number not in self._assignment.faults, _FAULT_ACK_SECONDS
            )
        return True

    def _on_assignment(self, assignment: SlotAssignment) -> None:
        if assignment.member is not None and not (self._assignment and self._assignment.member):
            self._on_slot(assignment.member)
        with self._assigned:
            self._assignment = assignment
            self._assigned.notify_all()

    def _catch_notice(self) -> None:
        """SIGTERM is a notice to leave at the next commit.

        Monarch owns the main thread, where Python's handlers run. `faulthandler` installs one from
        any thread, and its dump into a pipe wakes ours. It dumps only the main thread, which Linux gives
        the signal to: reading the frames of a thread that is running can crash the process.
        """
        read_end, write_end = os.pipe()
        faulthandler.register(signal.SIGTERM, file=write_end, all_threads=False)

        def wait() -> None:
            while os.read(read_end, 1 << 16):
                self.link.has_notice = True

        background.keep_running("notice", wait)
