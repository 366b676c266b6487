"""Gives a rank what it needs of the controller: a link, [chaos] faults, and an end if the controller dies."""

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
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.effects import End
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.roster.link.wire import Downward, FaultStriking, LinkRefusal, SlotAssignment
from torchtitan_monarch.launcher.host import copy_store, frozen_ranks
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.stacks import StackWriter
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store import events
from torchtitan_monarch.store.settings import CheckpointSettings

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime

_FAULT_ACK_SECONDS = 5.0


class _Link(RankLink):
    """Adds the controller's own messages to a rank's link, and ends a rank that has no reason to live.

    The link's thread calls the `_on_` methods. The replica's threads call `begin_replica` and `end_replica`.
    """

    def __init__(self, on_assignment: Callable[[SlotAssignment], None]) -> None:
        super().__init__()
        self._on_assignment = on_assignment
        self._has_replica = False
        """True from the end of the replica's start-up until its end. Only then may it have state to save."""

        self.is_roster_dead = False

    def begin_replica(self) -> None:
        self._has_replica = True

    def end_replica(self) -> None:
        self._has_replica = False

    def _on_message(self, message: Downward) -> None:
        if isinstance(message, SlotAssignment):
            self._on_assignment(message)
        elif isinstance(message, LinkRefusal):
            _exit(message.detail, EXIT_FAILED)
        super()._on_message(message)

    def _on_roster_died(self) -> None:
        self.is_roster_dead = True
        if not self._has_replica:
            _exit("The controller is gone.", EXIT_FAILED)
        self._post(ev.RosterDied())


def _exit(why: str, status: int) -> None:
    print(f"{why} This rank ends itself.", file=sys.stderr, flush=True)
    os._exit(status)


class ControllerRankContext:
    """Implements `RankContext` for a rank that the controller has started. Make it on the training thread.

    The link's thread stores each assignment, and any thread may read it at a fault point or wait for it,
    under `_assigned`.
    """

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
        self._injector = FaultInjector(job.chaos, job.run_dir)
        self._job = job
        self._rank = rank
        self._stacks = stacks
        self._on_slot = on_slot
        self._assignment: SlotAssignment | None = None
        self._assigned = threading.Condition()
        self._struck: set[int] = set()
        self._copy_store: CopyStoreClient | None = None

    def await_assignment(self) -> None:
        """Wait for the first assignment, without which a fault meant for start-up would come too late."""
        with self._assigned:
            self._assigned.wait_for(lambda: self._assignment)

    def await_epilogue(self) -> None:
        with self._assigned:
            self._assigned.wait_for(lambda: self._assignment and self._assignment.runs_epilogue)

    def on_ranks_met(self) -> None:
        """Do nothing, since the controller knew the ranks before they knew each other."""

    def open_copy_store(self) -> CopyStoreClient | None:
        if self._copy_store is None and self._job.fault_tolerance.enable_memory_copies is not False:
            self._copy_store = copy_store.attach(self._job, self._rank)
        return self._copy_store

    def on_ready(self, replica: "ReplicaRuntime") -> None:
        self._injector.attach(replica)
        self._stacks.catch_crashes()  # TorchTitan's `train` has pointed crash dumps at the log.
        self._catch_notice()
        self.link.begin_replica()

    def on_taking(self, commit: Commit, checkpointing: CheckpointSettings) -> None:
        frozen_ranks.record_commit(self._job.id, commit, checkpointing)

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        if phase == "compute":
            self._injector.slow_down(self.link.last_step_seconds)
        assignment = self._assignment or SlotAssignment()
        if phase in ("startup", "heal"):  # A joiner has no step of its own.
            step = assignment.job_step
        for number, fault in assignment.faults.items():
            # Faults take turns at the ranks, but only rank 0 confirms.
            rank = 0 if phase == "confirm" else number % self._job.num_ranks
            is_due = fault.phase == phase and step >= fault.step and rank == self._rank
            if is_due and self._announce(number, step):
                self._injector.inject(fault.kind)

    def on_end(self, end: End, step: int) -> None:
        """Leave this process for the controller to end.

        If the controller is dead, write the events that it missed, and exit.
        """
        if not end.is_alone:
            self.link.end_replica()
            if not self.link.is_roster_dead:  # It may have died since the machine decided to end.
                return
        if self._copy_store is not None:
            self._copy_store.leave(is_saved=end.ending != "failed")
        log = EventLog(self._job.run_dir)
        log.emit_missing([each.event for each in self.link.client.recent_events()])
        if end.speaks_for_job and self._rank == 0:
            log.emit(events.JobFinishedEvent(status=end.ending, step=step, detail="The controller was gone."))
        log.close()
        _exit("The controller is gone.", EXIT_FAILED if end.ending == "failed" else EXIT_STOPPED)

    def _announce(self, number: int, step: int) -> bool:
        """Tell the controller of a fault before it strikes, or the replacement would get the same fault.

        Returns False if another thread has taken the fault.
        """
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
        """Take SIGTERM as a notice to leave at the next commit.

        Monarch owns the main thread, where Python's handlers run. `faulthandler` installs a handler from
        any thread, and its dump into a pipe wakes our thread. It dumps only the main thread, which Linux
        gives the signal to: reading the frames of a thread that is running can crash the process.
        """
        read_end, write_end = os.pipe()
        faulthandler.register(signal.SIGTERM, file=write_end, all_threads=False)

        def wait() -> None:
            while os.read(read_end, 1 << 16):
                self.link.note_preemption()

        background.keep_running("notice", wait)
