"""Writing to the first folder that takes it. Every rank calls the same methods, with the same `ranks`."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.ft.checkpoint.capture import Capture
from torchtitan_monarch.ft.checkpoint.context import (
    Context,
    SaveError,
    UnfitError,
    on_each,
    on_first,
)
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy
from torchtitan_monarch.ft.checkpoint.releases import Release
from torchtitan_monarch.ft.checkpoint.shares import write_share
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.digest import DIGEST_VERSION
from torchtitan_monarch.store import descriptions, files, run_folder
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.files import STALL_SECONDS, StorageRunner
from torchtitan_monarch.store.folders import (
    SET_ASIDE,
    CheckpointFolder,
    Draft,
    fallback_of,
    folders_of,
    inspect,
)
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import CHECKPOINT_FORMAT, MANIFEST, Form, Manifest

T = TypeVar("T")

ANY_FORM: tuple[Form, ...] = ("dcp", "blocks")
_POLL_SECONDS = 0.2
_EXIT_STALL_SECONDS = 1.0


class Writer:
    def __init__(self, context: Context) -> None:
        self._c = context
        self._run_storage, self._fallback_storage = StorageRunner(), StorageRunner()
        held = run_folder.holder_of(Path(context.config.run_dir))
        self._identity = held.identity if held else None
        self._others_drafts: list[tuple[Path, int]] = []
        self._others_wrote_at = 0.0

    def save(self, ranks: Ranks, capture: Capture, release: Release) -> bool:
        """Whether it is on disk. It is not, and no error is raised, if the release discards it."""
        try:
            on_each(ranks, lambda: capture.copy.share_out(ranks))
            return self.in_a_draft(
                ranks, capture.commit, lambda draft: self._save(ranks, draft, capture, release)
            )
        finally:
            capture.copy.free()

    def help(self, ranks: Ranks, capture: Capture) -> None:
        """Leave this replica's share in a draft, which the writer removes."""
        commit = capture.commit
        try:
            folder = self._find_folders(ranks)[0]
            draft = ranks.from_first(
                lambda: Draft.name(folder, commit.step, commit.commit_index.epoch, self._c.progress.slot)
            )
            on_each(ranks, lambda: capture.copy.share_out(ranks))
            on_each(ranks, lambda: self._run_storage.call(lambda: self._write(draft, capture)))
            if self.is_on_disk(ranks, commit, ANY_FORM):  # The writer has done without it.
                self.on_first(ranks, folder, draft.discard)
        finally:
            capture.copy.free()

    def in_a_draft(self, ranks: Ranks, commit: Commit, work: Callable[[Draft], T]) -> T:
        """Do the work in a draft of each folder in turn, until it succeeds."""
        c = self._c
        folders, problems = self._reachable_folders(ranks)
        for folder in folders:
            name = functools.partial(
                Draft.name, folder, commit.step, commit.commit_index.epoch, c.progress.slot
            )
            draft = ranks.from_first(name)
            try:
                result = work(draft)
            except UnfitError:
                raise
            except SaveError as error:
                problems.append(SaveError(f"{folder.root}: {error}", error.trace))
            else:
                if problems:
                    c.emit("warning", detail=f"Step {commit.step} went to the fallback folder. {problems[0]}")
                return result
            finally:
                with contextlib.suppress(SaveError):
                    self.on_first(ranks, folder, draft.discard)
        raise SaveError("; ".join(map(str, problems)), problems[0].trace)

    def on_first(self, ranks: Ranks, folder: CheckpointFolder, work: Callable[[], T]) -> T:
        return on_first(ranks, lambda: self._storage_of(folder).call(work))

    def is_on_disk(self, ranks: Ranks, commit: Commit, forms: Collection[Form]) -> bool:
        return any(self._ask_each(ranks, lambda folder: self._holds(folder, commit, forms)))

    def is_set_aside(self, ranks: Ranks, commit: Commit) -> bool:
        """Whether another replica has set aside a copy with this digest."""

        def has_copy(folder: CheckpointFolder) -> bool:
            paths = folder.root.glob(f"{SET_ASIDE}/epoch-{commit.commit_index.epoch}/step-{commit.step}*")
            manifests = (inspect(path).manifest for path in paths)
            return any(
                each and (each.step, each.digest) == (commit.step, commit.digest) for each in manifests
            )

        return any(self._ask_each(ranks, has_copy))

    def has_checkpoints(self, ranks: Ranks) -> bool:
        return any(self._ask_each(ranks, lambda folder: any(c.is_own for c in folder.checkpoints())))

    def await_others(self, ranks: Ranks, commit: Commit, seconds: float) -> bool:
        """Whether another replica saves the commit. Waits that long, and on while one is seen writing it."""

        def sizes(folder: CheckpointFolder) -> list[tuple[Path, int]]:
            drafts = (draft for draft in folder.drafts() if draft.slot != self._c.progress.slot)
            return [
                (d.path, d.size())
                for d in drafts
                if (d.epoch, d.step) >= (commit.commit_index.epoch, commit.step)
            ]

        started_at = time.monotonic()
        while True:
            # Drafts are listed first, so that one that is published meanwhile is not missed twice.
            writing = [size for found in self._ask_each(ranks, sizes) for size in found]
            if self.is_on_disk(ranks, commit, ANY_FORM):
                return True
            now = time.monotonic()
            if writing != self._others_drafts:
                self._others_drafts, self._others_wrote_at = writing, now
            is_quiet = not writing or now - self._others_wrote_at > STALL_SECONDS
            if ranks.all(is_quiet and now - started_at >= seconds):
                return False
            time.sleep(_POLL_SECONDS)

    def hurry(self) -> None:
        """The process is about to exit, so it waits only for writes that are making progress."""
        for storage in (self._run_storage, self._fallback_storage):
            storage.set_stall_seconds(_EXIT_STALL_SECONDS)

    def announce(self, aside: Path | None) -> None:
        if aside is not None:
            self._c.emit("checkpoint_set_aside", path=str(aside), detail="a new one of its step replaces it")

    def _storage_of(self, folder: CheckpointFolder) -> StorageRunner:
        return self._fallback_storage if folder.is_fallback else self._run_storage

    def _find_folders(self, ranks: Ranks) -> list[CheckpointFolder]:
        """They are looked for each time, because the run folder may have been moved or deleted."""
        return on_first(ranks, lambda: self._run_storage.call(lambda: folders_of(self._c.config)))

    def _reachable_folders(self, ranks: Ranks) -> tuple[list[CheckpointFolder], list[SaveError]]:
        """If the run folder cannot be read, that leaves the fallback and the error."""
        config = self._c.config
        try:
            return self._find_folders(ranks), []
        except SaveError as error:
            problem = SaveError(f"{Path(config.run_dir, config.folder)}: {error}", error.trace)
            return fallback_of(config, self._identity), [problem]

    def _ask_each(self, ranks: Ranks, question: Callable[[CheckpointFolder], T]) -> Iterator[T]:
        """A folder that cannot be read gives no answer."""
        for folder in self._reachable_folders(ranks)[0]:
            with contextlib.suppress(SaveError):
                yield self.on_first(ranks, folder, functools.partial(question, folder))

    def _holds(self, folder: CheckpointFolder, commit: Commit, forms: Collection[Form]) -> bool:
        return Lineage([folder], self._c.config).holds(
            commit.commit_index.epoch, commit.step, commit.digest, forms
        )

    def _save(self, ranks: Ranks, draft: Draft, capture: Capture, release: Release) -> bool:
        storage, copy = self._storage_of(draft.folder), capture.copy
        try:
            share = on_each(
                ranks, lambda: storage.call(lambda: self._write(draft, capture), release.is_refused)
            )
        except SaveError:
            if ranks.all(not release.is_refused()):
                raise
            return False
        shares = ranks.gather(share)
        if not release.wait():
            return False

        def publish() -> tuple[Path, Path | None] | None:
            checksums = copy.finish(draft.contents, [results for _, results in shares])
            checksums |= {name: checksum for written, _ in shares for name, checksum in written.items()}
            return self._publish(draft, capture, checksums)

        published = self.on_first(ranks, draft.folder, publish)
        if published and capture.sets_aside:
            detail = f"it is replica {draft.slot}'s copy, which the job cannot go on from"
            self._c.emit("checkpoint_set_aside", path=str(published[0]), detail=detail)
        elif published:
            self._c.emit("checkpoint", step=draft.step, path=str(published[0]), is_rescue=capture.is_rescue)
            self.announce(published[1])
            self._tidy(ranks, draft, copy.form)
            with contextlib.suppress(SaveError):  # The next start writes it too.
                on_first(ranks, lambda: self._run_storage.call(lambda: self._describe_in_new_folder(draft)))
        return True

    def _describe_in_new_folder(self, draft: Draft) -> None:
        """`export` needs the model's config, which a deleted run folder took with it."""
        run_dir = Path(self._c.config.run_dir)
        place = run_folder.locate(run_dir)
        if place != run_dir and descriptions.find(place, draft.epoch) is None:
            descriptions.keep(place, draft.epoch, self._c.model.describe)

    def _write(self, draft: Draft, capture: Capture) -> tuple[dict[str, str], list[WriteResult]]:
        if capture.share is None or not isinstance(capture.copy, DcpCopy):
            return capture.copy.write(draft.create())
        return write_share(capture.copy, draft, self._c.rank, capture.share)

    def _publish(
        self, draft: Draft, capture: Capture, checksums: dict[str, str]
    ) -> tuple[Path, Path | None] | None:
        c, commit, form = self._c, capture.commit, capture.copy.form
        wanted = draft.folder.root / f"step-{commit.step}"
        rivals = [each for each in draft.folder.checkpoints() if each.path == wanted and each.is_own]
        is_there = any(
            r.manifest and r.epoch >= draft.epoch and r.manifest.form in ("dcp", form) for r in rivals
        )
        if is_there and not capture.sets_aside:
            return None
        manifest = Manifest(
            format=CHECKPOINT_FORMAT,
            step=commit.step,
            epoch=commit.commit_index.epoch,
            form=form,
            job=c.context.rules.job,
            run=self._identity.id if self._identity else "",
            load_step=-1 if c.config.load_step is None else c.config.load_step,
            digest=commit.digest,
            digest_version=DIGEST_VERSION,
            writer=draft.slot,
            layout=c.layout,
            lr=capture.lr,
            files=checksums,
            settings=c.config.settings,
        )
        files.write(draft.contents / MANIFEST, manifest.encode())
        if capture.sets_aside:
            return draft.set_aside(), None
        return draft.publish(wanted, replaces=bool(rivals))

    def _tidy(self, ranks: Ranks, draft: Draft, form: Form) -> None:
        """What fails here is tried again after the next save."""
        c = self._c

        def is_held() -> bool:
            return ControlFolder(run_folder.locate(Path(c.config.run_dir))).is_pruning_held()

        def tidy(may_prune: bool) -> None:
            draft.folder.discard_drafts(lambda other: other != draft and other.order <= draft.order)
            if may_prune:
                found = Lineage([draft.folder], c.config)
                spared = found.spared_steps(c.context.rules.schedule.round_steps, c.is_exempt)
                draft.prune(found.history, c.config.num_kept, spared)
            draft.discard()

        # Raw blocks fit only one layout, so they displace no ordinary checkpoint.
        may_prune = form == "dcp" and c.config.num_kept > 0
        with contextlib.suppress(SaveError):  # No command can be at work in a run folder that is down.
            may_prune = may_prune and not on_first(ranks, lambda: self._run_storage.call(is_held))
        try:
            self.on_first(ranks, draft.folder, lambda: tidy(may_prune))
        except SaveError as error:
            c.emit("warning", detail=f"Older checkpoints in {draft.folder.root} are not removed: {error}")
