"""Writes a memory copy to disk when no replica is left that could: a spill.

The result is a checkpoint of raw blocks, as a rescue's is. Its ranks lie in several stores, which share
nothing but the storage. So they all work out the same name for one draft, and meet there:

    .partial-STEP-EPOCH-SLOT-*/
        rank-N-*/       A store writes a rank's files here, and then checks the memory that they came from.
        step-STEP/      It then moves them here,
        rank-N.done     and lists their checksums.
        publisher/      The first store to find every rank done makes this, and publishes the checkpoint.

A draft that is never completed is removed when the next epoch is claimed. Nothing here needs torch.
"""

import contextlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from torchtitan_monarch.background import in_background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.spill_plan import SpillPlan
from torchtitan_monarch.ft.memory import layout
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy, Spill, SpillResult
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store import events, files, folders, run_folder, schemas
from torchtitan_monarch.store.files import STALL_SECONDS, StorageRunner
from torchtitan_monarch.store.folders import CheckpointFolder, Draft, SupersededError
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import Manifest

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 3 * STALL_SECONDS
"""A store that is done gives the others up once their draft has not grown for this long."""

_POLL_SECONDS = 0.1
_SUPERSEDED = "the job has started again without this copy"


class SealedPart(NamedTuple):
    """This is one rank's part of a memory copy, as a store holds it."""

    part: RankCopy
    description: bytes
    memory: memoryview


class SpillError(Exception):
    """A spill has failed for a reason that another folder would not mend."""


def write_ordered(order: Spill, roster: str, parts: Sequence[SealedPart]) -> SpillResult:
    """Write these parts of the roster's order, and return once any store has published it, or cannot."""
    # With a sync at every step the parts may be different replicas', and the stores must name one draft.
    name = CopyName(order.source.commit_index, order.source.step, slot=0)
    try:
        with _spill_of(name, parts, order.epoch, roster) as spill:
            path = spill.run(awaits_others=True)
    except SpillError as error:
        return SpillResult(order.epoch, problem=str(error))
    return SpillResult(order.epoch, is_published=True, path=str(path or ""))


def write_unsaved(parts: Sequence[SealedPart], epoch: int, roster: str) -> None:
    """Save what a store holds that is newer than the disk, after the death of the roster of that epoch.

    Nobody can say which copy the other stores have too. So each store writes its parts of every copy, newest
    first, and waits for nobody. Whichever copies turn out whole are published.
    """
    for name in sorted({each.part.name for each in parts}, reverse=True):
        of_copy = [each for each in parts if each.part.name == name]
        try:
            with _spill_of(name, of_copy, max(epoch, name.commit_index.epoch), roster) as spill:
                spill.run(awaits_others=False)
                spill.record_publication()
        except SpillError as error:
            logger.error("The memory copy of step %d could not be saved: %s", name.step, error)


@dataclass(frozen=True)
class _RankFiles:
    """What one rank's files are made of."""

    sealed: SealedPart
    plan: SpillPlan
    record: schemas.StoredRecord
    lr: float

    @classmethod
    def of(cls, sealed: SealedPart) -> "_RankFiles | None":
        """Return None if the description is damaged."""
        if layout.part_digest(sealed.description) != sealed.part.digest:
            return None
        description = layout.decode_description(sealed.description)
        record = schemas.decode(description.record, schemas.StoredRecord, "A memory copy's record")
        # Raw blocks have the commit's weights, so the replica's own steps beyond it are taken again.
        record = replace(record, progress=None)
        return cls(sealed, SpillPlan.decode(description.spill_plan), record, description.lr)

    def write(self, folder: Path) -> dict[str, str]:
        """Return the files' checksums. A bit that flips before or during the write is found after it."""
        part, description, memory = self.sealed
        data: list[bytes | memoryview] = [self.plan.header]
        data += (memory[offset : offset + length] for offset, length in self.plan.extents)
        checksums = folders.write_blocks(folder, part.rank, data, self.plan.index, self.record.encode())
        check = in_background("spill check", lambda: layout.verify(memory, description, part.digest))
        while not wait([check], _POLL_SECONDS).done:
            files.note_progress()  # The check of a large part must not pass for storage that has stalled.
        if not check.result():
            raise SpillError(f"rank {part.rank}'s memory copy does not match its digest")
        return checksums


@contextlib.contextmanager
def _spill_of(name: CopyName, parts: Sequence[SealedPart], epoch: int, roster: str) -> Iterator["_Spill"]:
    """Hold the run folder meanwhile as the ranks did, so that nothing is written into another run's."""
    ranks = []
    for sealed in parts:
        rank_files = _RankFiles.of(sealed)
        if rank_files is None:
            raise SpillError(f"rank {sealed.part.rank}'s memory copy does not match its digest")
        ranks.append(rank_files)
    run_dir = Path(ranks[0].plan.config.run_dir)
    was_held = run_folder.holder_of(run_dir) is not None
    if not was_held:
        run_folder.take_over_hold(ranks[0].plan.hold)
    try:
        yield _Spill(name, ranks, epoch, roster)
    finally:
        if not was_held:
            run_folder.release(run_dir)


class _Spill:
    """One store's share in writing one memory copy.

    The draft belongs to `epoch`, so the claim of a later epoch stops it. The manifest has the commit's own
    epoch, so that a job which goes on from the same copy keeps the checkpoint in its history.
    """

    def __init__(self, name: CopyName, ranks: list[_RankFiles], epoch: int, roster: str) -> None:
        self._name = name
        self._ranks = ranks
        self._epoch = epoch
        self._roster = roster
        self._config = ranks[0].plan.config
        self._num_ranks = ranks[0].sealed.part.num_ranks
        self._digest = ranks[0].record.ledger.commit.digest
        self._published: Path | None = None
        """The checkpoint, if this store has given it its name."""

    def run(self, *, awaits_others: bool) -> Path | None:
        """Write to the checkpoint folder, or else to the fallback. Return the spill, if it is published."""
        problems = []
        try:
            found = StorageRunner().call(lambda: folders.folders_of(self._config))
        except (OSError, ConfigError) as error:
            problems.append(f"{Path(self._config.run_dir, self._config.folder)}: {error}")
            held = run_folder.holder_of(Path(self._config.run_dir))
            found = folders.fallback_of(self._config, held.identity if held else None)
        runners = [(folder, StorageRunner()) for folder in found]

        # 1. See whether there is anything to do, and claim the epoch wherever that can be done.
        for folder, storage in runners:
            with contextlib.suppress(OSError, ConfigError):
                if storage.call(partial(self._is_saved, folder)):
                    return storage.call(partial(self._find_spill, folder))
        for folder, storage in runners:
            with contextlib.suppress(OSError, ConfigError):
                storage.call(partial(self._claim, folder))

        # 2. Write. A store that fails removes the draft, which sends the others on to the fallback too.
        for folder, storage in runners:
            try:
                return storage.call(partial(self._save_in, folder, awaits_others))
            except SupersededError as error:
                raise SpillError(str(error)) from None
            except (OSError, ConfigError) as error:
                problems.append(f"{folder.root}: {error}")
        raise SpillError("; ".join(problems))

    def record_publication(self) -> None:
        """Write the event that the roster would have written."""
        if self._published is not None:
            path = str(self._published)
            event = events.CheckpointEvent(step=self._name.step, path=path, is_rescue=True, is_spill=True)
            with contextlib.closing(EventLog(self._config.run_dir)) as log:
                log.emit(event)

    def _claim(self, folder: CheckpointFolder) -> None:
        """The commit's own epoch has been claimed by those that opened it, maybe for another roster."""
        is_new = self._epoch > self._name.commit_index.epoch
        if is_new and folders.open_epoch([folder], self._epoch, self._roster) is not None:
            raise SpillError(_SUPERSEDED)

    def _save_in(self, folder: CheckpointFolder, awaits_others: bool) -> Path | None:
        name = self._name
        token = hash_of((name.commit_index, awaits_others))[:8]
        draft = Draft.name(folder, name.step, self._epoch, name.slot, token)
        try:
            for rank_files in self._ranks:
                if folder.epochs.is_over(self._epoch):
                    raise SupersededError(_SUPERSEDED)
                self._add_rank(draft, rank_files)
            self._publish_if_whole(draft)
            if awaits_others:
                self._await_publication(draft)
        except (OSError, SpillError):
            # With no order, a partner may still bring the rank that has failed here.
            if not self._is_saved(folder):
                if awaits_others or len(self._ranks) == self._num_ranks or folder.epochs.is_over(self._epoch):
                    draft.discard()
                raise
        if not self._is_saved(folder):
            return None
        if self._published is not None:
            folder.discard_drafts(lambda other: other == draft or other.order < draft.order)
        elif not (draft.path / "publisher").exists():  # This store has come late, and made the draft anew.
            draft.discard()
        return self._find_spill(folder)

    def _add_rank(self, draft: Draft, rank_files: _RankFiles) -> None:
        rank = rank_files.sealed.part.rank
        draft.create()
        if _receipt_of(draft, rank).exists():
            return
        own = draft.path / f"rank-{rank}-{secrets.token_hex(4)}"
        own.mkdir()
        try:
            checksums = rank_files.write(own)
            files.write(own / "receipt", msgspec.json.encode(checksums))
            for file_name in checksums:
                (own / file_name).rename(draft.contents / file_name)
            (own / "receipt").rename(_receipt_of(draft, rank))
        finally:
            shutil.rmtree(own, ignore_errors=True)

    def _publish_if_whole(self, draft: Draft) -> None:
        receipts = [_receipt_of(draft, rank) for rank in range(self._num_ranks)]
        if not {receipt.name for receipt in receipts} <= set(files.names_in(draft.path)):
            return
        try:
            (draft.path / "publisher").mkdir()
        except FileExistsError:
            return
        checksums: dict[str, str] = {}
        for receipt in receipts:
            checksums |= msgspec.json.decode(receipt.read_bytes(), type=dict[str, str])
        publication = draft.publish_checkpoint(self._manifest(checksums))
        if publication is None:
            draft.discard()
        else:
            self._published = publication.path

    def _manifest(self, checksums: dict[str, str]) -> Manifest:
        return replace(
            self._ranks[0].plan.manifest,
            step=self._name.step,
            epoch=self._name.commit_index.epoch,
            digest=self._digest,
            writer=self._ranks[0].sealed.part.name.slot,
            lr=self._ranks[0].lr,
            files=checksums,
        )

    def _await_publication(self, draft: Draft) -> None:
        """Raises `OSError` if the draft goes, or stops growing. The caller then looks for the checkpoint."""
        last_size = -1
        grew_at = time.monotonic()
        while self._published is None:
            files.note_progress()
            if not _receipt_of(draft, self._ranks[0].sealed.part.rank).exists():
                raise OSError("another host has failed to write its part")
            size = _bytes_under(draft.path)
            if size != last_size:
                last_size = size
                grew_at = time.monotonic()
            if time.monotonic() - grew_at > PATIENCE_SECONDS:
                raise OSError(f"another host has written nothing for {PATIENCE_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)
            # On a network file system, the last two stores may each have missed the other's receipt.
            self._publish_if_whole(draft)

    def _is_saved(self, folder: CheckpointFolder) -> bool:
        epoch = self._name.commit_index.epoch
        return Lineage([folder], self._config).holds(epoch, self._name.step, self._digest, ("dcp", "blocks"))

    def _find_spill(self, folder: CheckpointFolder) -> Path | None:
        for checkpoint in Lineage([folder], self._config).at_step(self._name.step):
            if checkpoint.manifest is not None and checkpoint.manifest.form == "blocks":
                return checkpoint.path
        return None


def _receipt_of(draft: Draft, rank: int) -> Path:
    return draft.path / f"rank-{rank}.done"


def _bytes_under(folder: Path) -> int:
    """Other stores move and remove files and folders meanwhile, which is no error."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).stat().st_size
    return total
