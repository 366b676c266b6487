"""Folds a run's events into the job's present state. Every view of a run is built on this fold."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torchtitan_monarch.observe.alerts import is_save_overdue
from torchtitan_monarch.observe.events import finite, flag, integer, items, schema_of, text
from torchtitan_monarch.observe.facts import (
    BLAMELESS_CAUSES,
    CheckpointChange,
    CheckpointRecord,
    CommitRecord,
    Fact,
    FailureRecord,
    Loss,
    MemoryCopyRecord,
    RewindRecord,
    TimeSpent,
    Wait,
)
from torchtitan_monarch.observe.job_metrics import JobMetrics
from torchtitan_monarch.observe.slots import SlotTracker, hosts_of
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import (
    CommitEvent,
    JobStartedEvent,
    RawEvent,
    ReplicaFailedEvent,
    RunEvent,
    StepEvent,
)

# Replicas are never more than a round apart, so this bounds memory and changes no result.
_MAX_RECENT_COMMITS = 64
_SLOT_IS_VACATED = (ReplicaFailedEvent, events.ReplicaLeftEvent, events.ReplicaGivenUpEvent)


class JobState:
    """A job as its events so far describe it. Its size does not grow with the length of the run.

    Every replica reports the same step and the same commit, and the reports come in any order. So `apply`
    returns a fact, such as a step's mean loss, only once that fact is complete. The class has no lock.
    """

    def __init__(self, *, with_scalars: bool = False) -> None:
        """With `with_scalars`, the facts also have all the scalars that a dashboard shows."""
        self.status = "starting"
        self.detail = ""
        self.wait: Wait | None = None
        self.queued = ""
        """Why a replica has no hosts yet."""
        self.launch: RawEvent = {}
        """The latest `job_started` event."""
        self.size: int | None = None
        """The number of slots that was last asked for."""
        self.time = 0.0
        self.started_at: float | None = None
        self.progressed_at: float | None = None
        """The time of this launch's last commit, or else when its first replica was ready."""
        self.short_since: float | None = None
        """Since when the job has had fewer replicas than its size."""
        self.step = 0
        self.committed_step = 0
        self.checkpoint_step: int | None = None
        self.memory_copy: MemoryCopyRecord | None = None
        """The newest that an event has named in this launch. The hosts may have a later one."""
        self.fault_cost = ""
        """What this launch last said that a fault would cost."""
        self.num_memory_restarts = 0
        """How often the job has gone on from a memory copy. A copy that failed to load does not count."""
        self.num_other_restarts = 0
        self.num_undone_steps = 0
        """The steps that the job took and then went back on, over all launches."""
        self.unsaved: RawEvent | None = None
        """The `checkpoint_failed` event of this launch's last save, if that save has failed."""
        self.save_overdue_since: float | None = None
        self.shrunk: RawEvent | None = None
        """The last `batch_shrunk` event, while the batch is not whole."""
        self.commit: CommitRecord | None = None
        self.slots: dict[int, SlotTracker] = {}
        self.counts: Counter[str] = Counter()
        """The events seen, by name."""
        self.has_epochs = False
        """Some commit has given its epoch and index."""
        self.num_commits = 0
        self.num_forks = 0
        """The number of commit events whose digest differs from another participant's."""
        self.failures_by_cause: Counter[str] = Counter()
        self.failures_by_host: Counter[str] = Counter()
        self.retired_hosts: set[str] = set()
        self.drained_hosts: set[str] = set()
        self.spare_hosts: tuple[str, ...] = ()
        self.num_spares_wanted = 0

        self._spent = TimeSpent()
        self._facts: list[Fact] = []
        self._first_step: int | None = None
        self._end_step: int | None = None
        """Where the last commit expects the job to end. It moves if the job is bounded by its data."""
        self._may_rewind = False
        """The job is starting or restarting, and no event has said yet from which step."""
        self._restored_at = 0.0
        self._is_memory_restart_announced = False
        self._newest_commit: tuple[int, int] | None = None
        """The epoch and index of this launch's newest commit, if its commits have them."""
        self._is_set_aside = False
        """A checkpoint was set aside, so `checkpoint_step` may name a checkpoint that is gone."""
        self._rollback_step: int | None = None
        """Where a rollback has taken the run, until a replica has started from there."""
        self._metrics = JobMetrics(self.slots, self._facts, with_scalars=with_scalars)
        self._digests: dict[tuple[int, int | None], str] = {}
        """The digests of the recent commits, by step and index."""
        self._pace: deque[tuple[float, int]] = deque(maxlen=200)

    @property
    def loss(self) -> Loss | None:
        return self._metrics.loss

    @property
    def held_out_loss(self) -> Loss | None:
        return self._metrics.held_out_loss

    @property
    def num_replicas(self) -> int:
        return self.size or len(self.slots)

    @property
    def total_steps(self) -> int | None:
        return self._end_step or integer(self.launch, JobStartedEvent.total_steps)

    @property
    def num_up(self) -> int:
        return sum(slot.state == "training" for slot in self.slots.values())

    @property
    def finished(self) -> bool:
        return self.status not in ("starting", "running", "waiting", "stopping")

    @property
    def time_spent(self) -> TimeSpent:
        spent = replace(self._spent)
        for slot in self.slots.values():
            slot.add_open_time(spent, self.time)
        return spent

    @property
    def seconds_left(self) -> float | None:
        """The time to the last step at the recent pace."""
        if self.finished or self.total_steps is None or len(self._pace) < 2:
            return None
        first_time, first_step = self._pace[0]
        last_time, last_step = self._pace[-1]
        return max(self.total_steps - self.step, 0) * (last_time - first_time) / (last_step - first_step)

    def apply(self, event: RawEvent) -> list[Fact]:
        """Take in the next event, and return the facts that it completes."""
        schema = schema_of(event)
        if schema is JobStartedEvent:
            self._end_launch(kept=False)
        # `events_dropped` is written ahead of the older events that were kept.
        if schema is not events.EventsDroppedEvent:
            # Under torchrun the hosts' clocks may disagree, and no stretch may be negative.
            self.time = max(self.time, finite(event, RunEvent.time) or 0.0)
        if self.started_at is None:
            self.started_at = self.time
        self.counts[event["event"]] += 1
        replica = integer(event, RunEvent.replica)
        if replica is not None:
            self._slot(replica).apply(event, self.time)
        if schema in self._HANDLERS:
            self._HANDLERS[schema](self, event)
        if replica is not None:
            if self.finished and self._newest_commit:
                self.slots[replica].leave("ended", self.time)
            elif schema in _SLOT_IS_VACATED:
                self._drop_if_surplus(self.slots[replica])
        return self._take_facts()

    def flush(self) -> list[Fact]:
        """Return the facts that are still open where the record ends. Apply no event afterwards."""
        self._metrics.close_all(self.time)
        for slot in self.slots.values():
            slot.flush(self.time)
        return self._take_facts()

    def _take_facts(self) -> list[Fact]:
        facts = self._facts.copy()
        self._facts.clear()
        return facts

    def _slot(self, replica: int) -> SlotTracker:
        if replica not in self.slots:
            self.slots[replica] = SlotTracker(replica, self._spent, self._facts)
            self.slots[replica].launch(self.time)
        return self.slots[replica]

    # A launch, from its start to its end

    def _on_job_started(self, event: RawEvent) -> None:
        self.launch = event
        self.status = "starting"
        self.detail = ""
        self.wait = None
        self.queued = ""
        self.size = integer(event, JobStartedEvent.num_replicas)
        self.progressed_at = None
        self.short_since = self.time
        self.unsaved = None
        self.save_overdue_since = None
        self.retired_hosts.clear()
        self.drained_hosts.clear()
        self._newest_commit = None
        self._rollback_step = None
        self._end_step = None
        self._may_rewind = True
        for replica in range(self.num_replicas):
            self._slot(replica).launch(self.time)

    def _on_batch_changed(self, event: RawEvent) -> None:
        self.shrunk = event if schema_of(event) is events.BatchShrunkEvent else None

    def _on_job_resized(self, event: RawEvent) -> None:
        self.size = integer(event, events.JobResizedEvent.num_replicas) or self.size
        for replica in range(self.num_replicas):
            slot = self._slot(replica)
            if slot.state == "ended":
                slot.launch(self.time)
        for slot in self.slots.values():
            if slot.state in ("starting", "restarting", "given_up", "absent"):
                self._drop_if_surplus(slot)

    def _drop_if_surplus(self, slot: SlotTracker) -> None:
        """Nobody will fill a slot beyond the job's size again, so its time counts as nothing."""
        if self.size is not None and slot.replica >= self.size:
            slot.given_up = False
            slot.leave("ended", self.time)

    def _on_waiting(self, event: RawEvent) -> None:
        detail = text(event, events.WaitingEvent.detail)
        if not self.finished:
            self.wait = Wait(self.wait.since if self.wait else self.time, detail)
        if self.status in ("starting", "running", "waiting"):
            self.status = "waiting"
            self.detail = detail

    def _on_stop_requested(self, event: RawEvent) -> None:
        if not self.finished:
            self.status = "stopping"
            self.detail = text(event, events.StopRequestedEvent.detail)

    def _on_job_finished(self, event: RawEvent) -> None:
        self.status = text(event, events.JobFinishedEvent.status) or "completed"
        self.detail = text(event, events.JobFinishedEvent.detail)
        self._end_launch(kept=self.status != "failed")
        step = integer(event, events.JobFinishedEvent.step)
        if step is not None:
            self.step = step
        if self._rollback_step is not None:  # The old branch's last events may have come after the rollback.
            self._start_from(self._rollback_step)
            self.checkpoint_step = self._rollback_step

    def _end_launch(self, *, kept: bool) -> None:
        self._metrics.close_all(self.time)
        self.memory_copy = None
        self.fault_cost = ""
        self.spare_hosts = ()
        self.num_spares_wanted = 0
        for slot in self.slots.values():
            slot.leave("ended", self.time, kept=kept)

    # Going back to an earlier step

    def _on_rollback(self, event: RawEvent) -> None:
        step = integer(event, events.RollbackEvent.step)
        self._restart(step)
        self.memory_copy = None
        self.checkpoint_step = self._rollback_step = step
        self.unsaved = None
        for slot in self.slots.values():
            slot.step = slot.loss = None

    def _on_job_restarted(self, event: RawEvent) -> None:
        step = integer(event, events.JobRestartedEvent.step)
        self._restart(step)
        self._is_memory_restart_announced = flag(event, events.JobRestartedEvent.is_from_memory)
        if not self._is_memory_restart_announced:
            self.num_other_restarts += 1
            self.memory_copy = None

    def _restart(self, step: int | None) -> None:
        """With no step, a later event says where the job goes on."""
        self._may_rewind = True
        if step is not None:
            self._start_from(step)

    def _on_restored(self, event: RawEvent) -> None:
        step = integer(event, events.RestoredEvent.step)
        replica = integer(event, RunEvent.replica)
        self._rollback_step = None
        if self._is_memory_restart_announced and flag(event, events.RestoredEvent.is_from_memory):
            self._is_memory_restart_announced = False
            self.num_memory_restarts += 1
        if self._is_set_aside and text(event, events.RestoredEvent.path):
            self.checkpoint_step = step
            self._is_set_aside = False
        # Under torchrun, a replacement that reads the disk is the only sign that all replicas died.
        recovery = None if replica is None else self.slots[replica].recovery
        is_replacement = recovery is not None and recovery.failure.time > self._restored_at
        if step is not None and (self._may_rewind or is_replacement):
            self._start_from(step)

    def _start_from(self, step: int) -> None:
        """Go on from this step, and count whatever was committed after it as lost."""
        self.shrunk = None
        self._metrics.close_all(self.time)
        if self._first_step is None:
            self._first_step = step
        if step < self.committed_step:
            kept = max(step - self._first_step, 0)
            self._spent.discard(1 - kept / max(self.committed_step - self._first_step, 1))
            self._first_step = min(self._first_step, step)
        if step < self.step:
            self._facts.append(RewindRecord(step, self.time, self.step - step))
            self.num_undone_steps += self.step - step
            self._metrics.loss = None
            self.commit = None
        if self.memory_copy is not None and self.memory_copy.step > step:
            self.memory_copy = None
        self.step = self.committed_step = step
        self._may_rewind = False
        self._restored_at = self.time
        self._digests.clear()
        self._pace.clear()

    # Steps and losses

    def _advance(self, step: int) -> None:
        if self._may_rewind and self._newest_commit is None:
            # No `restored` event has said where this launch begins.
            self._start_from(min(integer(self.launch, JobStartedEvent.step) or 0, step))
        if self.status == "starting":
            self.status = "running"
        if step > self.step:
            self.step = step
            self._pace.append((self.time, step))

    def _on_step(self, event: RawEvent) -> None:
        step = integer(event, StepEvent.step)
        if step is None:
            return
        self._advance(step)
        self._on_metrics(event)

    def _on_metrics(self, event: RawEvent) -> None:
        step = integer(event, StepEvent.step)
        if step is not None:
            self._metrics.num_replicas = self.num_replicas
            self._metrics.add(event, step, self.time)

    # Commits

    def _on_commit(self, event: RawEvent) -> None:
        """Every participant reports a commit. The first report counts, and the others are only compared."""
        step = integer(event, CommitEvent.step)
        if step is None:
            return
        epoch = integer(event, CommitEvent.epoch)
        index = integer(event, CommitEvent.index)
        if epoch is None or index is None:
            self._advance(step)
        else:
            self.has_epochs = True
            if self._is_outdated(step, epoch, index):
                return
            newest = self._newest_commit
            if newest and epoch > newest[0] and self._may_rewind:
                self._start_from(self._step_before(event, step, index))
            self._advance(step)
            self._newest_commit = max(newest or (epoch, index), (epoch, index))

        key = (step, index)
        digest = text(event, CommitEvent.digest)
        if key in self._digests:
            if digest and self._digests[key] not in ("", digest):
                self.num_forks += 1
            self._digests[key] = self._digests[key] or digest
            return
        self._digests[key] = digest
        if len(self._digests) > _MAX_RECENT_COMMITS:
            del self._digests[next(iter(self._digests))]
        self._count_commit(event, step)

    def _is_outdated(self, step: int, epoch: int, index: int) -> bool:
        """Return whether an outage held this report back, so that the fold has moved on from its commit."""
        if self._newest_commit is None:
            return False
        if epoch < self._newest_commit[0]:
            return True
        return (epoch, index) <= self._newest_commit and (step, index) not in self._digests

    def _step_before(self, commit: RawEvent, step: int, index: int) -> int:
        """Return the step of a commit's parent. When all go back to a live copy, no `restored` names it."""
        steps = [earlier for earlier, its_index in self._digests if its_index == index - 1]
        return steps[-1] if steps else max(step - (integer(commit, CommitEvent.steps) or 1), 0)

    def _count_commit(self, event: RawEvent, step: int) -> None:
        self.wait = None
        self._end_step = integer(event, CommitEvent.end_step)
        if self.status == "waiting":
            self.status = "running"
            self.detail = ""
        participants = tuple(items(event, CommitEvent.participants))
        if self.commit and "participants" not in event:  # Another member lists them, and they are as before.
            participants = self.commit.participants
        if self.commit and participants:
            for slot in self.slots.values():
                if slot.replica not in participants:
                    slot.miss_commit(self.commit.time, self.time)
        self._metrics.close_passed(self.committed_step, self.time)
        self.num_commits += 1
        self.committed_step = max(self.committed_step, step)
        self.progressed_at = self.time

        saved_step = self.checkpoint_step or integer(self.launch, JobStartedEvent.step) or 0
        if is_save_overdue(step, saved_step, integer(self.launch, JobStartedEvent.save_steps) or 0):
            self.save_overdue_since = self.save_overdue_since or self.time
        else:
            self.save_overdue_since = None
        if len(participants) < self.num_replicas:
            self.short_since = self.short_since or self.time
        else:
            self.short_since = None

        self.commit = CommitRecord(
            step=step,
            time=self.time,
            participants=participants,
            blocked_seconds=finite(event, CommitEvent.blocked_seconds),
            total_tokens=integer(event, CommitEvent.total_tokens),
            num_replicas=self.num_replicas,
        )
        self._facts.append(self.commit)

    # Replicas and hosts

    def _on_replica_started(self, event: RawEvent) -> None:
        self.queued = ""

    def _on_replica_ready(self, event: RawEvent) -> None:
        self.progressed_at = self.progressed_at or self.time

    def _on_queued(self, event: RawEvent) -> None:
        self.queued = text(event, events.QueuedEvent.detail)

    def _on_replica_failed(self, event: RawEvent) -> None:
        replica = integer(event, ReplicaFailedEvent.replica)
        if replica is not None:
            slot = self.slots[replica]
            failure = self._count_failure(f"replica {replica}", event, slot)
            slot.fail(failure, integer(event, ReplicaFailedEvent.attempt))

    def _on_standby_failed(self, event: RawEvent) -> None:
        name = text(event, events.StandbyFailedEvent.name)
        self._count_failure(name if name.startswith("standby") else f"standby {name}".strip(), event)

    def _on_lighthouse_failed(self, event: RawEvent) -> None:
        self._count_failure("the Lighthouse", {"cause": "lighthouse", **event})

    def _count_failure(self, who: str, event: RawEvent, slot: SlotTracker | None = None) -> FailureRecord:
        """The other events of a failure have some of `replica_failed`'s fields."""
        failure = FailureRecord(
            who=who,
            replica=slot.replica if slot else None,
            time=self.time,
            step=integer(event, ReplicaFailedEvent.step) or self.step,
            cause=text(event, ReplicaFailedEvent.cause) or "unknown",
            detail=text(event, ReplicaFailedEvent.detail),
            hosts=hosts_of(event) or (slot.hosts if slot else ()),
            log=text(event, ReplicaFailedEvent.log) or (slot.log if slot else ""),
            batch=integer(event, ReplicaFailedEvent.batch),
        )
        self.failures_by_cause[failure.cause] += 1
        if failure.cause not in BLAMELESS_CAUSES:
            self.failures_by_host.update(failure.hosts)
        self._facts.append(failure)
        return failure

    def _on_hosts_checked(self, event: RawEvent) -> None:
        self.launch = {**self.launch, "platform": text(event, events.HostsCheckedEvent.platform)}

    def _on_host_retired(self, event: RawEvent) -> None:
        self.retired_hosts.add(text(event, events.HostRetiredEvent.host))

    def _on_host_reinstated(self, event: RawEvent) -> None:
        self.retired_hosts.discard(text(event, events.HostReinstatedEvent.host))

    def _on_host_drained(self, event: RawEvent) -> None:
        self.drained_hosts.add(text(event, events.HostDrainedEvent.host))

    def _on_spare_hosts(self, event: RawEvent) -> None:
        if not self.finished:
            self.spare_hosts = hosts_of(event)
            self.num_spares_wanted = integer(event, events.SpareHostsEvent.num_wanted) or 0

    # Memory copies and checkpoints

    def _on_fault_cost(self, event: RawEvent) -> None:
        self.fault_cost = text(event, events.FaultCostEvent.detail)

    def _on_memory_copy(self, event: RawEvent) -> None:
        step = integer(event, events.MemoryCopyEvent.step)
        if step is not None and not self.finished:
            self.memory_copy = MemoryCopyRecord(step, self.time)

    def _on_checkpoint(self, event: RawEvent) -> None:
        self.checkpoint_step = integer(event, events.CheckpointEvent.step)
        self._is_set_aside = False
        self.unsaved = None
        self.save_overdue_since = None
        self._note_checkpoint("rescued" if flag(event, events.CheckpointEvent.is_rescue) else "saved", event)

    def _on_exported(self, event: RawEvent) -> None:
        self._note_checkpoint("exported", event)

    def _on_checkpoint_failed(self, event: RawEvent) -> None:
        if not flag(event, events.CheckpointFailedEvent.is_skipped):
            self.unsaved = event
        self._note_checkpoint("failed", event)

    def _on_checkpoint_skipped(self, event: RawEvent) -> None:
        self._note_checkpoint("unusable", event)

    def _on_checkpoint_set_aside(self, event: RawEvent) -> None:
        self._is_set_aside = True
        if not self._may_rewind and (self.checkpoint_step or 0) > self.committed_step:
            self.checkpoint_step = self.committed_step
        self._note_checkpoint("set aside", event)

    def _note_checkpoint(self, what: CheckpointChange, event: RawEvent) -> None:
        """Each event about a checkpoint has some of these three fields."""
        step = integer(event, events.CheckpointEvent.step)
        path = text(event, events.CheckpointEvent.path)
        detail = text(event, events.CheckpointFailedEvent.detail)
        self._facts.append(CheckpointRecord(what, self.time, step, path, detail))

    # Any other event, known or not, is only counted.
    _HANDLERS: ClassVar[dict[type[RunEvent] | None, Callable[["JobState", RawEvent], None]]] = {
        events.JobStartedEvent: _on_job_started,
        events.JobResizedEvent: _on_job_resized,
        events.BatchShrunkEvent: _on_batch_changed,
        events.BatchRestoredEvent: _on_batch_changed,
        events.WaitingEvent: _on_waiting,
        events.StopRequestedEvent: _on_stop_requested,
        events.JobFinishedEvent: _on_job_finished,
        events.RollbackEvent: _on_rollback,
        events.JobRestartedEvent: _on_job_restarted,
        events.RestoredEvent: _on_restored,
        events.StepEvent: _on_step,
        events.ValidationEvent: _on_metrics,
        events.ScalarsEvent: _on_metrics,
        events.CommitEvent: _on_commit,
        events.ReplicaStartedEvent: _on_replica_started,
        events.ReplicaReadyEvent: _on_replica_ready,
        events.QueuedEvent: _on_queued,
        events.ReplicaFailedEvent: _on_replica_failed,
        events.StandbyFailedEvent: _on_standby_failed,
        events.LighthouseFailedEvent: _on_lighthouse_failed,
        events.HostsCheckedEvent: _on_hosts_checked,
        events.HostRetiredEvent: _on_host_retired,
        events.HostReinstatedEvent: _on_host_reinstated,
        events.HostDrainedEvent: _on_host_drained,
        events.SpareHostsEvent: _on_spare_hosts,
        events.FaultCostEvent: _on_fault_cost,
        events.MemoryCopyEvent: _on_memory_copy,
        events.CheckpointEvent: _on_checkpoint,
        events.ExportedEvent: _on_exported,
        events.CheckpointFailedEvent: _on_checkpoint_failed,
        events.CheckpointSkippedEvent: _on_checkpoint_skipped,
        events.CheckpointSetAsideEvent: _on_checkpoint_set_aside,
    }
