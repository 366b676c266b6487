"""What a checkpoint holds for each rank besides tensors."""

import base64

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint.manifest import Manifest
from torchtitan_monarch.ft.protocol import assignments
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, DataProgress
from torchtitan_monarch.ft.protocol.spans import Span
from torchtitan_monarch.ft.replica.progress import Uncommitted
from torchtitan_monarch.ft.state.cursor import Cursor
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.trainable import TrainingChanges


class Record(Struct, frozen=True):
    ledger: Ledger
    progress: Uncommitted | None = None
    """The writer's own work beyond the commit, if that was saved."""

    changes: TrainingChanges | None = None
    """Which weights the writer had frozen or unfrozen since the run began, if any."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class _Format1Ledger(Struct):
    index: int
    step: int
    data_end_step: int | None
    total_tokens: int
    cursors: dict[int, str]


class _Format1Record(Struct):
    ledger: _Format1Ledger
    progress: Uncommitted


def decode(text: str, manifest: Manifest) -> Record:
    if manifest.format == 1:
        stored = msgspec.json.decode(text, type=_Format1Record)
        record = Record(_ledger_of_format_1(stored.ledger), stored.progress)
    else:
        record = msgspec.json.decode(text, type=Record)
    return record if manifest.format > 2 else _with_a_shard_for_each_slot(record, manifest)


def _with_a_shard_for_each_slot(record: Record, manifest: Manifest) -> Record:
    """Before format 3 a slot read only its own shard, and its cursor held the loader's state."""
    ledger, progress = record.ledger, record.progress
    done = {slot: Cursor.decode(cursor).position.batches for slot, cursor in ledger.cursors.items()}
    deal = assignments.starting_at([done.get(slot, 0) for slot in range(manifest.layout.num_replicas)])
    bookmarks = {slot: {done[slot]: cursor} for slot, cursor in ledger.cursors.items()}
    if progress is not None:
        slot = manifest.writer
        span = Span(slot, done.get(slot, 0), Cursor.decode(progress.cursor).position.batches)
        progress = replace(progress, data=(span,) if span.start < span.end else ())
    commit = replace(ledger.commit, deal=deal, pace=DataProgress(ledger.commit.step))
    return Record(replace(ledger, commit=commit, bookmarks=bookmarks), progress)


def _ledger_of_format_1(stored: _Format1Ledger) -> Ledger:
    commit = Commit(
        mark=CommitIndex(0, stored.index),
        step=stored.step,
        data_end_step=stored.data_end_step,
        total_tokens=stored.total_tokens,
        is_from_release_1=True,
    )
    return Ledger(commit, cursors={slot: base64.b64decode(text) for slot, text in stored.cursors.items()})
