"""Takes a staged commit from host memory to a published folder, on storage that may fail or freeze."""

import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint import block_form
from torchtitan_monarch.ft.checkpoint.context import (
    CheckpointContext,
    SaveError,
    UnfitError,
    on_each,
    on_first,
)
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy, WrittenFiles
from torchtitan_monarch.ft.checkpoint.shares import write_share
from torchtitan_monarch.ft.checkpoint.spill_plan import SpillPlan
from torchtitan_monarch.ft.checkpoint.staging import StagedCommit
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.digest import DIGEST_VERSION
from torchtitan_monarch.store import descriptions, events, files, run_folder
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.files import STALL_SECONDS, StorageRunner
from torchtitan_monarch.store.folders import (
    SET_ASIDE,
    CheckpointFolder,
    Draft,
    Publication,
    fallback_of,
    folders_of,
    inspect,
)
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import CHECKPOINT_FORMAT, MANIFEST, FinalExportReceipt, Form, Manifest

T = TypeVar("T")

_ANY_FORM: tuple[Form, ...] = ("dcp", "blocks")
_POLL_SECONDS = 0.2
_EXIT_STALL_SECONDS = 1.0
_EXPORT_RECEIPT = ".exported.json"


class CheckpointWriter:
    """Carries out the steps of a save that use storage. `Checkpointer.snapshot` shows their order.

    Every rank calls the same methods, and passes the `Ranks` of the calling thread. A storage call that fails
    or stalls on any rank raises `SaveError` on all. Each file system has a `StorageRunner` of its own, so a
    frozen run folder does not hold up the fallback.

    The `checkpoint` thread, the training thread and a rescue's thread all call the writer. Only a rescue
    calls `await_others`, which is the one method that keeps state here.
    """

    def __init__(self, ctx: CheckpointContext) -> None:
        self._ctx = ctx
        self._run_storage = StorageRunner()
        self._fallback_storage = StorageRunner()
        held = run_folder.holder_of(Path(ctx.config.run_dir))
        self._identity = held.identity if held else None
        self._others_drafts: list[tuple[Path, int]] = []
        """The other replicas' drafts and their sizes, when they were last seen to change."""

        self._others_wrote_at = 0.0

    # The steps of a save

    def save_with(self, ranks: Ranks, staged: StagedCommit, save_in: Callable[[Draft], T]) -> T:
        """Call `save_in` with a draft in each folder in turn, until it succeeds. Then free the copy."""
        try:
            on_each(ranks, staged.copy.drop_redundant)
            on_each(ranks, lambda: staged.copy.share_out(ranks))
            return self._in_a_draft(ranks, staged.commit, save_in)
        finally:
            staged.copy.free()

    def write(
        self, ranks: Ranks, draft: Draft, staged: StagedCommit, *, is_refused: Callable[[], bool]
    ) -> list[WrittenFiles] | None:
        """Write each rank's files, and return what each has written, or None if a refusal cut that short."""
        storage = self._storage_of(draft.folder)
        with profiler_span("ft::save::write"):
            try:
                own = on_each(ranks, lambda: storage.call(lambda: self._write_own(draft, staged), is_refused))
            except SaveError:
                if ranks.all(not is_refused()):
                    raise
                return None
            return ranks.gather(own)

    def publish(self, ranks: Ranks, draft: Draft, staged: StagedCommit, written: list[WrittenFiles]) -> bool:
        """Complete the draft and give it its name. Return whether that added to the run's history.

        Nothing is added if another replica has published the same step, or if the commit is to be set aside.
        """
        with profiler_span("ft::save::publish"):
            publication = self._on_first(ranks, draft.folder, lambda: self._publish(draft, staged, written))
        if publication is None:
            return False
        path = str(publication.path)
        if staged.sets_aside:
            detail = f"it is replica {draft.slot}'s copy, which the job cannot go on from"
            self._ctx.emit(events.CheckpointSetAsideEvent(path=path, detail=detail))
            return False
        self._ctx.emit(
            events.CheckpointEvent(
                step=draft.step,
                path=path,
                is_rescue=staged.is_rescue,
                is_from_memory=staged.is_from_memory,
                blocked_seconds=staged.blocked_seconds,
            )
        )
        self._announce_replaced(publication)
        return True

    def tidy(self, ranks: Ranks, draft: Draft, staged: StagedCommit) -> None:
        """Remove older drafts, and prune older checkpoints. What fails is tried again after the next save."""
        with profiler_span("ft::save::prune"):
            # Raw blocks fit only one layout, so they displace no ordinary checkpoint.
            wants_pruning = staged.copy.form == "dcp" and self._ctx.config.num_kept > 0
            may_prune = wants_pruning and not self._is_pruning_held(ranks)
            try:
                self._on_first(ranks, draft.folder, lambda: self._remove_older(draft, may_prune))
            except SaveError as error:
                detail = f"Older checkpoints in {draft.folder.root} are not removed: {error}"
                self._ctx.emit(events.WarningEvent(detail=detail))
        with contextlib.suppress(SaveError):  # The next start writes the description too.
            on_first(ranks, lambda: self._run_storage.call(lambda: self._describe_in_new_folder(draft)))

    def _write_own(self, draft: Draft, staged: StagedCommit) -> WrittenFiles:
        if staged.share is not None and isinstance(staged.copy, DcpCopy):
            return write_share(staged.copy, draft, self._ctx.rank, staged.share)
        return staged.copy.write(draft.create())

    def _publish(self, draft: Draft, staged: StagedCommit, written: list[WrittenFiles]) -> Publication | None:
        checksums = staged.copy.finish(draft.contents, written)
        for each in written:
            checksums |= each.checksums
        manifest = replace(
            self._blank_manifest(staged.copy.form),
            step=draft.step,
            epoch=draft.epoch,
            digest=staged.commit.digest,
            writer=draft.slot,
            lr=staged.lr,
            files=checksums,
        )
        if not staged.sets_aside:
            return draft.publish_checkpoint(manifest)
        files.write(draft.contents / MANIFEST, manifest.encode())
        return Publication(draft.set_aside())

    def _blank_manifest(self, form: Form) -> Manifest:
        """Return a manifest that has all but what differs between commits."""
        config = self._ctx.config
        return Manifest(
            format=CHECKPOINT_FORMAT,
            step=0,
            epoch=0,
            form=form,
            job=self._ctx.rules.job,
            run=self._identity.id if self._identity else "",
            load_step=-1 if config.load_step is None else config.load_step,
            digest=None,
            digest_version=DIGEST_VERSION,
            writer=0,
            layout=self._ctx.layout,
            lr=None,
            files={},
            settings=config.settings,
        )

    def _announce_replaced(self, publication: Publication) -> None:
        if publication.replaced is not None:
            detail = "a new one of its step replaces it"
            self._ctx.emit(events.CheckpointSetAsideEvent(path=str(publication.replaced), detail=detail))

    def _is_pruning_held(self, ranks: Ranks) -> bool:
        def is_held() -> bool:
            return ControlFolder(run_folder.locate(Path(self._ctx.config.run_dir))).is_pruning_held()

        try:
            return on_first(ranks, lambda: self._run_storage.call(is_held))
        except SaveError:  # No command can be at work in a run folder that is down.
            return False

    def _remove_older(self, draft: Draft, may_prune: bool) -> None:
        ctx = self._ctx
        draft.folder.discard_drafts(lambda other: other != draft and other.order <= draft.order)
        if may_prune:
            found = Lineage([draft.folder], ctx.config)
            spared = found.spared_steps(ctx.rules.schedule.round_steps, ctx.is_exempt)
            draft.prune(found.history, ctx.config.num_kept, spared)
        draft.discard()

    def _describe_in_new_folder(self, draft: Draft) -> None:
        """`export` needs the model's config, which a deleted run folder took with it."""
        run_dir = Path(self._ctx.config.run_dir)
        place = run_folder.locate(run_dir)
        if place != run_dir and descriptions.find(place, draft.epoch) is None:
            descriptions.keep(place, draft.epoch, self._ctx.model.describe)

    # A save without this rank

    def plan_spill(self, offset_of: Callable[[torch.Tensor], int]) -> SpillPlan:
        """Return how a copy store writes this rank's blocks, given each live tensor's offset in a buffer."""
        config = self._ctx.config
        fallback = config.fallback_folder and os.path.abspath(config.fallback_folder)
        header, live, index = block_form.describe(self._ctx.state)
        return SpillPlan(
            config=dataclasses.replace(
                config, run_dir=os.path.abspath(config.run_dir), fallback_folder=fallback, settings={}
            ),
            hold=run_folder.describe_hold(Path(config.run_dir)),
            manifest=self._blank_manifest("blocks"),
            header=header,
            extents=[(offset_of(tensor), tensor.nbytes) for tensor in live],
            index=index,
        )

    # The end of a job

    def write_as_helper(self, ranks: Ranks, staged: StagedCommit) -> None:
        """Leave this replica's share of a checkpoint in a draft, from which the first writer takes it."""
        try:
            folder = self._find_folders(ranks)[0]
            draft = self._name_draft(ranks, folder, staged.commit)
            on_each(ranks, lambda: staged.copy.share_out(ranks))
            with profiler_span("ft::save::write"):
                on_each(ranks, lambda: self._run_storage.call(lambda: self._write_own(draft, staged)))
            if self.is_on_disk(ranks, staged.commit, _ANY_FORM):  # The first writer has done without it.
                self._on_first(ranks, folder, draft.discard)
        finally:
            staged.copy.free()

    def export(self, ranks: Ranks, commit: Commit) -> None:
        """Have the framework write the final weights in its own form. The export is complete or absent."""
        ctx = self._ctx
        receipt = FinalExportReceipt(step=commit.step, digest=commit.digest, form=ctx.config.export_form)
        receipt_text = json.dumps(msgspec.to_builtins(receipt)).encode()

        def create_unless_done(draft: Draft) -> bool:
            parent = draft.folder.root / "export"
            if any(_receipt_in(parent / name) == receipt_text for name in files.names_in(parent)):
                return False
            draft.create()
            return True

        def write(draft: Draft) -> None:
            with ctx.state.global_weights():
                ctx.trainer.export(draft.path, commit.step)

        def flush(draft: Draft) -> None:
            for path in sorted(draft.contents.rglob("*"))[ranks.rank :: ranks.size]:
                with contextlib.suppress(IsADirectoryError), path.open("rb") as file:
                    os.fsync(file.fileno())

        def publish(draft: Draft) -> Publication:
            wanted = draft.folder.root / "export" / f"step-{commit.step}"
            wanted.parent.mkdir(exist_ok=True)
            files.write(draft.contents / _EXPORT_RECEIPT, receipt_text)
            return draft.publish(wanted, replaces=bool(_receipt_in(wanted)))

        def discard_drafts(draft: Draft) -> None:
            draft.folder.discard_drafts(lambda other: other.epoch <= draft.epoch)

        def export_in(draft: Draft) -> None:
            if not self._on_first(ranks, draft.folder, lambda: create_unless_done(draft)):
                return
            on_each(ranks, lambda: write(draft))
            on_each(ranks, lambda: flush(draft))
            publication = self._on_first(ranks, draft.folder, lambda: publish(draft))
            ctx.emit(events.ExportedEvent(step=commit.step, path=str(publication.path)))
            self._announce_replaced(publication)
            with contextlib.suppress(SaveError):
                self._on_first(ranks, draft.folder, lambda: discard_drafts(draft))

        with profiler_span("ft::save::export"):
            self._in_a_draft(ranks, commit, export_in)

    def hurry(self) -> None:
        """Wait only for writes that are making progress from now on, since the process is about to exit."""
        for storage in (self._run_storage, self._fallback_storage):
            storage.set_stall_seconds(_EXIT_STALL_SECONDS)

    # Questions about what is saved already

    def is_on_disk(self, ranks: Ranks, commit: Commit, forms: Collection[Form]) -> bool:
        """Return whether the commit, or a newer commit, is saved in one of these forms."""

        def holds(folder: CheckpointFolder) -> bool:
            found = Lineage([folder], self._ctx.config)
            return found.holds(commit.commit_index.epoch, commit.step, commit.digest, forms)

        return any(self._ask_each(ranks, holds))

    def is_set_aside(self, ranks: Ranks, commit: Commit) -> bool:
        """Return whether another replica has set aside a copy with this commit's digest."""

        def has_copy(folder: CheckpointFolder) -> bool:
            paths = folder.root.glob(f"{SET_ASIDE}/epoch-{commit.commit_index.epoch}/step-{commit.step}*")
            manifests = filter(None, (inspect(path).manifest for path in paths))
            return any(each.step == commit.step and each.digest == commit.digest for each in manifests)

        return any(self._ask_each(ranks, has_copy))

    def has_checkpoints(self, ranks: Ranks) -> bool:
        return any(self._ask_each(ranks, lambda folder: any(each.is_own for each in folder.checkpoints())))

    def await_others(self, ranks: Ranks, commit: Commit, seconds: float) -> bool:
        """Return whether another replica saves the commit.

        This waits for that many seconds, and beyond them for as long as another replica's draft grows.
        """

        def others_drafts(folder: CheckpointFolder) -> list[tuple[Path, int]]:
            drafts = (draft for draft in folder.drafts() if draft.slot != self._ctx.progress.slot)
            order = (commit.commit_index.epoch, commit.step)
            return [(draft.path, draft.size()) for draft in drafts if draft.order >= order]

        started_at = time.monotonic()
        while True:
            # Drafts are listed first, so that a draft that is published meanwhile is not missed twice.
            writing = [draft for found in self._ask_each(ranks, others_drafts) for draft in found]
            if self.is_on_disk(ranks, commit, _ANY_FORM):
                return True
            now = time.monotonic()
            if writing != self._others_drafts:
                self._others_drafts = writing
                self._others_wrote_at = now
            is_quiet = not writing or now - self._others_wrote_at > STALL_SECONDS
            if ranks.all(is_quiet and now - started_at >= seconds):
                return False
            time.sleep(_POLL_SECONDS)

    # The folders

    def _in_a_draft(self, ranks: Ranks, commit: Commit, work: Callable[[Draft], T]) -> T:
        """Do the work in a draft of each folder in turn, until it succeeds. No draft is left behind."""
        folders, problems = self._reachable_folders(ranks)
        for folder in folders:
            draft = self._name_draft(ranks, folder, commit)
            try:
                result = work(draft)
            except UnfitError:
                raise
            except SaveError as error:
                problems.append(SaveError(f"{folder.root}: {error}", error.trace))
            else:
                if problems:
                    detail = f"Step {commit.step} went to the fallback folder. {problems[0]}"
                    self._ctx.emit(events.WarningEvent(detail=detail))
                return result
            finally:
                with contextlib.suppress(SaveError):
                    self._on_first(ranks, folder, draft.discard)
        raise SaveError("; ".join(map(str, problems)), problems[0].trace)

    def _name_draft(self, ranks: Ranks, folder: CheckpointFolder, commit: Commit) -> Draft:
        slot = self._ctx.progress.slot
        return ranks.from_first(lambda: Draft.name(folder, commit.step, commit.commit_index.epoch, slot))

    def _on_first(self, ranks: Ranks, folder: CheckpointFolder, work: Callable[[], T]) -> T:
        return on_first(ranks, lambda: self._storage_of(folder).call(work))

    def _storage_of(self, folder: CheckpointFolder) -> StorageRunner:
        return self._fallback_storage if folder.is_fallback else self._run_storage

    def _find_folders(self, ranks: Ranks) -> list[CheckpointFolder]:
        """The folders are looked for each time, because the run folder may have been moved or deleted."""
        return on_first(ranks, lambda: self._run_storage.call(lambda: folders_of(self._ctx.config)))

    def _reachable_folders(self, ranks: Ranks) -> tuple[list[CheckpointFolder], list[SaveError]]:
        """Return the folders, or if the run folder cannot be read, the fallback and the reason."""
        config = self._ctx.config
        try:
            return self._find_folders(ranks), []
        except SaveError as error:
            problem = SaveError(f"{Path(config.run_dir, config.folder)}: {error}", error.trace)
            return fallback_of(config, self._identity), [problem]

    def _ask_each(self, ranks: Ranks, question: Callable[[CheckpointFolder], T]) -> Iterator[T]:
        """Yield each folder's answer. A folder that cannot be read gives none."""
        folders, _ = self._reachable_folders(ranks)
        for folder in folders:
            with contextlib.suppress(SaveError):
                yield self._on_first(ranks, folder, functools.partial(question, folder))


def _receipt_in(path: Path) -> bytes:
    """Return what marks a final export as ours, or nothing for any other folder."""
    try:
        return (path / _EXPORT_RECEIPT).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
