"""What a checkpoint holds for each rank besides tensors, and its conversions to and from the stored form.

This is the only place where the structs of a running job meet those of `store/schemas.py`. Every field is
named on both sides, so that either side can be renamed without changing the other.
"""

from pathlib import Path

from msgspec import Struct

from torchtitan_monarch.ft.protocol.assignments import AssignedRanges, DataAssignment
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, DataProgress, Member, ReferenceNorm
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.protocol.spans import Span, Spans
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted
from torchtitan_monarch.ft.state.trainable import Additions, GroupChange, Switch, TrainingChanges
from torchtitan_monarch.store import cursors, schemas


class RankRecord(Struct, frozen=True):
    """One rank's state at a commit, apart from its tensors."""

    ledger: Ledger
    progress: Uncommitted | None = None
    """The writer's own work beyond the commit, if that was saved."""

    changes: TrainingChanges | None = None
    """Which weights the writer had frozen or unfrozen since the run began, if any."""

    def encode(self) -> str:
        stored = schemas.StoredRecord(
            ledger=_store_ledger(self.ledger),
            progress=None if self.progress is None else _store_progress(self.progress),
            changes=None if self.changes is None else _store_changes(self.changes),
        )
        return stored.encode()

    @classmethod
    def decode(cls, checkpoint: Path, manifest: schemas.Manifest, text: str) -> "RankRecord":
        return cls.of_stored(cursors.decode_record(checkpoint, manifest, text))

    @classmethod
    def of_stored(cls, stored: schemas.StoredRecord) -> "RankRecord":
        return cls(
            ledger=_load_ledger(stored.ledger),
            progress=None if stored.progress is None else _load_progress(stored.progress),
            changes=None if stored.changes is None else _load_changes(stored.changes),
        )


def _store_ledger(ledger: Ledger) -> schemas.StoredLedger:
    additions = ledger.additions
    return schemas.StoredLedger(
        commit=_store_commit(ledger.commit),
        digests=ledger.digests,
        cursors=ledger.cursors,
        bookmarks=ledger.bookmarks,
        additions=schemas.StoredAdditions(synced=additions.synced, optimized=additions.optimized),
    )


def _load_ledger(stored: schemas.StoredLedger) -> Ledger:
    return Ledger(
        commit=_load_commit(stored.commit),
        digests=stored.digests,
        cursors=stored.cursors,
        bookmarks=stored.bookmarks,
        additions=Additions(synced=stored.additions.synced, optimized=stored.additions.optimized),
    )


def _store_commit(commit: Commit) -> schemas.StoredCommit:
    return schemas.StoredCommit(
        index=schemas.StoredCommitIndex(commit.commit_index.epoch, commit.commit_index.index),
        id=commit.id,
        step=commit.step,
        members=tuple(schemas.StoredMember(each.slot, each.attempt, each.turn) for each in commit.members),
        member_steps=commit.member_steps,
        digest=commit.digest,
        data_end_step=commit.data_end_step,
        bound_step=commit.bound_step,
        is_winding_up=commit.is_winding_up,
        stops=commit.stops,
        data=_store_assignment(commit.assignment),
        read_by=schemas.StoredDataProgress(commit.data_progress.step, commit.data_progress.tokens_per_unit),
        total_tokens=commit.total_tokens,
        num_skipped=commit.num_skipped,
        reference_norms={
            fragment: schemas.StoredReferenceNorm(each.norm, each.lr_sum)
            for fragment, each in commit.reference_norms.items()
        },
        outer=schemas.StoredOuterStep(commit.outer.lr, commit.outer.momentum, commit.outer.nesterov),
        keeps_fixed_outer_rule=commit.has_fixed_outer_rule,
        outer_memory=schemas.StoredOuterMemory(commit.has_short_outer_memory, commit.outer.lookahead),
        lighthouse=commit.lighthouse,
    )


def _load_commit(stored: schemas.StoredCommit) -> Commit:
    return Commit(
        commit_index=CommitIndex(epoch=stored.index.epoch, index=stored.index.number),
        id=stored.id,
        step=stored.step,
        members=tuple(
            Member(slot=each.slot, attempt=each.attempt, turn=each.turn) for each in stored.members
        ),
        member_steps=stored.member_steps,
        digest=stored.digest,
        data_end_step=stored.data_end_step,
        bound_step=stored.bound_step,
        is_winding_up=stored.is_winding_up,
        stops=stored.stops,
        assignment=_load_assignment(stored.data),
        data_progress=DataProgress(step=stored.read_by.step, tokens_per_unit=stored.read_by.tokens_per_unit),
        total_tokens=stored.total_tokens,
        num_skipped=stored.num_skipped,
        reference_norms={
            fragment: ReferenceNorm(norm=each.norm, lr_sum=each.lr_sum)
            for fragment, each in stored.reference_norms.items()
        },
        outer=OuterSGD(
            lr=stored.outer.lr,
            momentum=stored.outer.momentum,
            nesterov=stored.outer.nesterov,
            lookahead=stored.outer_memory.lookahead,
        ),
        has_short_outer_memory=stored.outer_memory.is_short,
        has_fixed_outer_rule=stored.keeps_fixed_outer_rule,
        lighthouse=stored.lighthouse,
    )


def _store_assignment(data: DataAssignment) -> schemas.StoredDataAssignment:
    return schemas.StoredDataAssignment(
        free=tuple(_store_ranges(shard) for shard in data.free),
        assigned={
            slot: schemas.StoredAssignedRanges(each.shard, each.passes, _store_ranges(each.spans))
            for slot, each in data.by_slot.items()
        },
        samples_per_epoch=data.samples_per_epoch,
    )


def _load_assignment(stored: schemas.StoredDataAssignment) -> DataAssignment:
    return DataAssignment(
        free=tuple(load_ranges(shard) for shard in stored.free),
        by_slot={
            slot: AssignedRanges(shard=each.shard, passes=each.passes, spans=load_ranges(each.ranges))
            for slot, each in stored.assigned.items()
        },
        samples_per_epoch=stored.samples_per_epoch,
    )


def _store_ranges(spans: Spans) -> schemas.StoredRanges:
    return tuple(schemas.StoredRange(span.shard, span.start, span.end) for span in spans)


def load_ranges(stored: schemas.StoredRanges) -> Spans:
    return tuple(Span(shard=each.shard, start=each.start, end=each.end) for each in stored)


def _store_progress(progress: Uncommitted) -> schemas.StoredProgress:
    return schemas.StoredProgress(
        cursor=progress.cursor,
        synced_tokens=progress.synced_tokens,
        unsynced_lr_sums=progress.unsynced_lr_sums,
        num_steps=progress.num_steps,
        data=_store_ranges(progress.data),
    )


def _load_progress(stored: schemas.StoredProgress) -> Uncommitted:
    return Uncommitted(
        cursor=stored.cursor,
        synced_tokens=stored.synced_tokens,
        unsynced_lr_sums=stored.unsynced_lr_sums,
        num_steps=stored.num_steps,
        data=load_ranges(stored.data),
    )


def _store_changes(changes: TrainingChanges) -> schemas.StoredTrainingChanges:
    return schemas.StoredTrainingChanges(
        switches={
            name: schemas.StoredSwitch(each.step, each.requires_grad)
            for name, each in changes.switches.items()
        },
        groups=tuple(
            schemas.StoredGroupChange(
                optimizer=each.optimizer, index=each.index, names=each.names, options=each.options
            )
            for each in changes.groups
        ),
    )


def _load_changes(stored: schemas.StoredTrainingChanges) -> TrainingChanges:
    return TrainingChanges(
        switches={
            name: Switch(step=each.step, requires_grad=each.requires_grad)
            for name, each in stored.switches.items()
        },
        groups=tuple(
            GroupChange(optimizer=each.optimizer, index=each.index, names=each.names, options=each.options)
            for each in stored.groups
        ),
    )
