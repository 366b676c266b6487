"""The fold over events that the console, the exporters, `status` and `report` share."""

from collections import Counter, deque
from dataclasses import replace

from torchtitan_monarch.observe.alerts import is_save_overdue
from torchtitan_monarch.observe.events import RawEvent, finite, integer, items, number, text
from torchtitan_monarch.observe.facts import (
    BLAMELESS_CAUSES,
    CheckpointChange,
    CheckpointRecord,
    CommitRecord,
    Fact,
    FailureRecord,
    Loss,
    RewindRecord,
    Wait,
)
from torchtitan_monarch.observe.goodput import TimeSpent
from torchtitan_monarch.observe.slots import SlotTracker, hosts_of

# Replicas are never more than a round apart, so these bound memory and change no result.
_MAX_OPEN_STEPS = 4096
_MAX_RECENT_COMMITS = 64


class JobState:
    """A job as its events so far describe it. Its size does not grow with the length of the run."""

    def __init__(self) -> None:
        self.status = "starting"
        self.detail = ""
        self.wait: Wait | None = None
        self.queued = ""
        """Why a replica has no hosts yet."""
        self.launch: RawEvent = {}
        """The latest `job_started`."""
        self.size: int | None = None
        """The number of slots that was last asked for."""
        self.time = 0.0
        self.started_at: float | None = None
        self.progressed_at: float | None = None
        """Of this launch's last commit, or else of its first replica that was ready."""
        self.short_since: float | None = None
        self.step = 0
        self.committed_step = 0
        self.checkpoint_step: int | None = None
        self.unsaved: RawEvent | None = None
        """The `checkpoint_failed` event of this launch's last save, if that has failed."""
        self.save_overdue_since: float | None = None
        self.loss: Loss | None = None
        self.held_out_loss: Loss | None = None
        self.commit: CommitRecord | None = None
        self.slots: dict[int, SlotTracker] = {}
        self.counts: Counter[str] = Counter()
        """Events seen, by name."""
        self.has_epochs = False
        self.num_commits = 0
        self.num_forks = 0
        """Commit events whose digest differs from another participant's."""
        self.failures_by_cause: Counter[str] = Counter()
        self.failures_by_host: Counter[str] = Counter()
        self.retired_hosts: set[str] = set()
        self.drained_hosts: set[str] = set()

        self._spent = TimeSpent()
        self._facts: list[Fact] = []
        self._first_step: int | None = None
        self._end_step: int | None = None
        """Where the last commit expects the job to end. It moves if the job is bounded by its data."""
        self._may_rewind = False
        self._restored_at = 0.0
        self._mark: tuple[int, int] | None = None
        """The epoch and index of this launch's newest commit, if its commits have them."""
        self._is_set_aside = False
        self._rollback_step: int | None = None
        """Where a rollback has taken the run, until a replica has started from there."""
        self._losses: dict[int, list[Loss]] = {}
        self._held_out: tuple[int, list[float]] | None = None
        self._digests: dict[tuple[int, int | None], str] = {}
        self._pace: deque[tuple[float, int]] = deque(maxlen=200)

    @property
    def num_replicas(self) -> int:
        return self.size or len(self.slots)

    @property
    def total_steps(self) -> int | None:
        return self._end_step or integer(self.launch, "total_steps")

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
        """Time to the last step at the recent pace."""
        if self.finished or self.total_steps is None or len(self._pace) < 2:
            return None
        (start, first), (end, last) = self._pace[0], self._pace[-1]
        return max(self.total_steps - self.step, 0) * (end - start) / (last - first)

    def apply(self, event: RawEvent) -> list[Fact]:
        """Take in the next event, and return the facts that it completes."""
        name = text(event, "event")
        if name == "job_started":
            self._end_launch(kept=False)
        # Under torchrun the hosts' clocks may disagree, and no stretch may be negative.
        if name != "events_dropped":  # It is written ahead of the older events that were kept.
            self.time = max(self.time, finite(event, "time") or 0.0)
        if self.started_at is None:
            self.started_at = self.time
        self.counts[name] += 1
        replica = integer(event, "replica")
        if replica is not None:
            self._slot(replica).apply(name, event, self.time)
        if handler := getattr(self, f"_on_{name}", None):
            handler(event)
        if self.finished and self._mark and replica is not None:
            self.slots[replica].leave("ended", self.time)
        elif replica is not None and name in ("replica_failed", "replica_left", "replica_given_up"):
            self._drop_if_surplus(self.slots[replica])
        return self._take_facts()

    def flush(self) -> list[Fact]:
        """Return the facts that are still open where the record ends. Apply no event afterwards."""
        self._close_losses(self.step)
        self._close_held_out()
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

    def _end_launch(self, *, kept: bool) -> None:
        self._close_losses(self.step)
        self._close_held_out()
        for slot in self.slots.values():
            slot.leave("ended", self.time, kept=kept)

    def _on_job_started(self, event: RawEvent) -> None:
        self.launch, self.status, self.detail = event, "starting", ""
        self.wait, self.queued, self._mark = None, "", None
        self.unsaved = self.save_overdue_since = self._rollback_step = None
        self.size = integer(event, "num_replicas")
        self.progressed_at, self.short_since, self._end_step = None, self.time, None
        self.retired_hosts.clear()
        self.drained_hosts.clear()
        self._may_rewind = True
        for replica in range(self.num_replicas):
            self._slot(replica).launch(self.time)

    def _on_job_resized(self, event: RawEvent) -> None:
        self.size = integer(event, "num_replicas") or self.size
        for replica in range(self.num_replicas):
            if (slot := self._slot(replica)).state == "ended":
                slot.launch(self.time)
        for slot in self.slots.values():
            if slot.state in ("starting", "restarting", "given_up", "absent"):
                self._drop_if_surplus(slot)

    def _drop_if_surplus(self, slot: SlotTracker) -> None:
        """Nobody will fill it again, so its time counts as nothing."""
        if self.size is not None and slot.replica >= self.size:
            slot.given_up = False
            slot.leave("ended", self.time)

    def _on_rollback(self, event: RawEvent) -> None:
        self._on_job_restarted(event)
        self.checkpoint_step = self._rollback_step = integer(event, "step")
        self.unsaved = None
        for slot in self.slots.values():
            slot.step = slot.loss = None

    def _on_host_drained(self, event: RawEvent) -> None:
        self.drained_hosts.add(text(event, "host"))

    def _on_job_restarted(self, event: RawEvent) -> None:
        self._may_rewind = True
        if (step := integer(event, "step")) is not None:
            self._start_from(step)

    def _on_restored(self, event: RawEvent) -> None:
        step, replica = integer(event, "step"), integer(event, "replica")
        slot = None if replica is None else self.slots[replica]
        self._rollback_step = None
        if self._is_set_aside and text(event, "path"):
            self.checkpoint_step, self._is_set_aside = step, False
        # Under torchrun, a replacement that reads the disk is the only sign that all replicas died.
        is_replacement = slot and slot.recovery and slot.recovery.failure.time > self._restored_at
        if step is not None and (self._may_rewind or is_replacement):
            self._start_from(step)

    def _start_from(self, step: int) -> None:
        self._close_losses(self.step)
        self._close_held_out()
        if self._first_step is None:
            self._first_step = step
        if step < self.committed_step:
            kept = max(step - self._first_step, 0)
            self._spent.discard(1 - kept / max(self.committed_step - self._first_step, 1))
            self._first_step = min(self._first_step, step)
        if step < self.step:
            self._facts.append(RewindRecord(step, self.time))
            self.loss = self.commit = None
        self.step = self.committed_step = step
        self._may_rewind, self._restored_at = False, self.time
        self._digests.clear()
        self._pace.clear()

    def _advance(self, step: int) -> None:
        if self._may_rewind and self._mark is None:  # No `restored` event said where this launch begins.
            self._start_from(min(integer(self.launch, "step") or 0, step))
        if self.status == "starting":
            self.status = "running"
        if step > self.step:
            self.step = step
            self._pace.append((self.time, step))

    def _on_step(self, event: RawEvent) -> None:
        step, loss = integer(event, "step"), number(event, "loss")
        if step is None:
            return
        self._advance(step)
        if loss is None or (self.loss and step <= self.loss.step):
            return
        losses = self._losses.setdefault(step, [])
        losses.append(
            Loss(step, loss, self.time, lr=finite(event, "lr"), grad_norm=number(event, "grad_norm"))
        )
        if len(losses) >= self.num_up:
            self._close_losses(step)
        elif len(self._losses) > _MAX_OPEN_STEPS:
            self._close_losses(min(self._losses))

    def _close_losses(self, last_step: int) -> None:
        for step in sorted(step for step in self._losses if step <= last_step):
            losses = self._losses.pop(step)
            norms = [loss.grad_norm for loss in losses if loss.grad_norm is not None]
            self.loss = Loss(
                step,
                sum(loss.loss for loss in losses) / len(losses),
                self.time,
                lr=losses[0].lr,
                grad_norm=sum(norms) / len(norms) if norms else None,
            )
            self._facts.append(self.loss)

    def _on_validation(self, event: RawEvent) -> None:
        step, loss = integer(event, "step"), number(event, "loss")
        if step is None or loss is None:
            return
        if self._held_out and self._held_out[0] != step:
            self._close_held_out()
        self._held_out = self._held_out or (step, [])
        self._held_out[1].append(loss)
        if len(self._held_out[1]) >= self.num_up:
            self._close_held_out()

    def _close_held_out(self) -> None:
        if self._held_out:
            step, losses = self._held_out
            self.held_out_loss = Loss(step, sum(losses) / len(losses), self.time, held_out=True)
            self._facts.append(self.held_out_loss)
            self._held_out = None

    def _on_commit(self, event: RawEvent) -> None:
        step = integer(event, "step")
        if step is None:
            return
        epoch, index = integer(event, "epoch"), integer(event, "index")
        key, digest = (step, index), text(event, "digest")
        if epoch is not None and index is not None:
            last, self.has_epochs = self._mark, True
            if last and (epoch < last[0] or ((epoch, index) <= last and key not in self._digests)):
                return  # An outage held it back, and another participant has reported it.
            if last and epoch > last[0] and self._may_rewind:
                self._start_from(self._step_before(event, step, index))
            self._advance(step)
            self._mark = max(last or (epoch, index), (epoch, index))
        else:
            self._advance(step)
        if key in self._digests:
            self.num_forks += bool(digest) and self._digests[key] not in ("", digest)
            self._digests[key] = self._digests[key] or digest
            return
        self._digests[key] = digest
        if len(self._digests) > _MAX_RECENT_COMMITS:
            del self._digests[next(iter(self._digests))]
        self.wait, self._end_step = None, integer(event, "end_step")
        if self.status == "waiting":
            self.status, self.detail = "running", ""
        participants = tuple(items(event, "participants"))
        if self.commit and participants:
            for slot in self.slots.values():
                if slot.replica not in participants:
                    slot.miss_commit(self.commit.time, self.time)
        self._close_losses(self.committed_step)
        self.num_commits += 1
        self.committed_step = max(self.committed_step, step)
        saved_step = self.checkpoint_step or integer(self.launch, "step") or 0
        is_overdue = is_save_overdue(step, saved_step, integer(self.launch, "save_steps") or 0)
        self.save_overdue_since = (self.save_overdue_since or self.time) if is_overdue else None
        blocked = finite(event, "blocked_seconds")
        size, self.progressed_at = self.num_replicas, self.time
        self.short_since = self.short_since or self.time if len(participants) < size else None
        self.commit = CommitRecord(
            step, self.time, participants, blocked, integer(event, "total_tokens"), size
        )
        self._facts.append(self.commit)

    def _step_before(self, commit: RawEvent, step: int, index: int) -> int:
        """The step of a commit's parent. When all go back to a live copy, no `restored` event names it."""
        steps = [earlier for earlier, its_index in self._digests if its_index == index - 1]
        return steps[-1] if steps else max(step - (integer(commit, "steps") or 1), 0)

    def _on_replica_started(self, event: RawEvent) -> None:
        self.queued = ""

    def _on_replica_ready(self, event: RawEvent) -> None:
        self.progressed_at = self.progressed_at or self.time

    def _on_queued(self, event: RawEvent) -> None:
        self.queued = text(event, "detail")

    def _on_replica_failed(self, event: RawEvent) -> None:
        replica = integer(event, "replica")
        if replica is not None:
            slot = self.slots[replica]
            slot.fail(self._fail(f"replica {replica}", event, slot), integer(event, "attempt"))

    def _on_standby_failed(self, event: RawEvent) -> None:
        name = text(event, "name")
        self._fail(name if name.startswith("standby") else f"standby {name}".strip(), event)

    def _on_lighthouse_failed(self, event: RawEvent) -> None:
        self._fail("the Lighthouse", {"cause": "lighthouse", **event})

    def _fail(self, who: str, event: RawEvent, slot: SlotTracker | None = None) -> FailureRecord:
        failure = FailureRecord(
            who=who,
            replica=slot.replica if slot else None,
            time=self.time,
            step=integer(event, "step") or self.step,
            cause=text(event, "cause") or "unknown",
            detail=text(event, "detail"),
            hosts=hosts_of(event) or (slot.hosts if slot else ()),
            log=text(event, "log") or (slot.log if slot else ""),
            batch=integer(event, "batch"),
        )
        self.failures_by_cause[failure.cause] += 1
        if failure.cause not in BLAMELESS_CAUSES:
            self.failures_by_host.update(failure.hosts)
        self._facts.append(failure)
        return failure

    def _on_hosts_checked(self, event: RawEvent) -> None:
        self.launch = {**self.launch, "platform": text(event, "platform")}

    def _on_host_retired(self, event: RawEvent) -> None:
        self.retired_hosts.add(text(event, "host"))

    def _on_host_reinstated(self, event: RawEvent) -> None:
        self.retired_hosts.discard(text(event, "host"))

    def _on_checkpoint(self, event: RawEvent) -> None:
        self.checkpoint_step, self._is_set_aside = integer(event, "step"), False
        self.unsaved = self.save_overdue_since = None
        self._note_checkpoint("rescued" if event.get("is_rescue") is True else "saved", event)

    def _on_exported(self, event: RawEvent) -> None:
        self._note_checkpoint("exported", event)

    def _on_checkpoint_failed(self, event: RawEvent) -> None:
        if event.get("is_skipped") is not True:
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
        step, path, detail = integer(event, "step"), text(event, "path"), text(event, "detail")
        self._facts.append(CheckpointRecord(what, self.time, step, path, detail))

    def _on_waiting(self, event: RawEvent) -> None:
        if not self.finished:
            self.wait = Wait(self.wait.since if self.wait else self.time, text(event, "detail"))
        if self.status in ("starting", "running", "waiting"):
            self.status, self.detail = "waiting", text(event, "detail")

    def _on_stop_requested(self, event: RawEvent) -> None:
        if not self.finished:
            self.status, self.detail = "stopping", text(event, "detail")

    def _on_job_finished(self, event: RawEvent) -> None:
        self.status, self.detail = text(event, "status") or "completed", text(event, "detail")
        self._end_launch(kept=self.status != "failed")
        step = integer(event, "step")
        self.step = self.step if step is None else step
        if self._rollback_step is not None:  # The last events of the old branch may have come after it.
            self._start_from(self._rollback_step)
            self.checkpoint_step = self._rollback_step
