"""Saving and restoring a commit, in torch's DCP layout with the outer state added."""

import base64
import json
import queue
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from msgspec.structs import replace
from torch.distributed.checkpoint.api import CheckpointException

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.ledger import Commit, Mark
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.runtime import checkpoint_folder as folders
from torchtitan_monarch.ft.runtime.digests import with_digests
from torchtitan_monarch.ft.runtime.epochs import Epochs
from torchtitan_monarch.ft.runtime.progress import Progress
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.threads import in_background
from torchtitan_monarch.ft.runtime.trainer import Site, Trainer
from torchtitan_monarch.ft.state.digest import DIGEST_VERSION
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.shared import SharedState

_IDLE_SECONDS = 10.0


class Checkpoints:
    def __init__(
        self,
        site: Site,
        trainer: Trainer,
        state: SharedState,
        progress: Progress,
        settings: FaultToleranceConfig,
        post: Callable[[ev.Event], None],
        trainer_lock: threading.Lock,
    ) -> None:
        self._site, self._trainer, self._state, self._progress = site, trainer, state, progress
        self._post, self._trainer_lock = post, trainer_lock
        self._config = trainer.checkpointing
        self._ranks = Ranks(needs_group=True)  # The write runs beside syncs, so it has a group of its own.
        self._key = f"outer.rank{self._ranks.rank}"
        self._layout = folders.layout_of(settings, self._ranks.size)
        self._folder = folders.CheckpointFolder(self._config.run_dir, self._config.folder)
        self._epochs = Epochs(self._config.run_dir)
        self._writing: Future[str] | None = None
        self._releases: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def begin(self, begin: fx.Begin) -> ev.Started:
        start, state = begin.start, self._state
        self.wait()
        if last_epoch := self._ranks.from_first(lambda: self._epochs.claim(start.epoch, begin.roster)):
            return ev.Started(begin.task, None, last_epoch)
        if start.copy is None:
            self._restore()
        assert state.ledger is not None
        commit = replace(
            state.ledger.commit,
            mark=Mark(start.epoch, state.ledger.commit.mark.index),
            id=f"start of epoch {start.epoch}",
            members=start.members,
            stops=False,
            lighthouse=None,
        )
        state.ledger = replace(state.ledger, commit=commit)
        return ev.Started(begin.task, commit)

    def snapshot(self, commit: Commit) -> None:
        """Copy the state to host memory and write it in the background. It is published after `release`."""
        self._write(commit, self._releases.get)

    def release(self, is_confirmed: bool) -> None:
        self._releases.put(is_confirmed)

    def save_last(self, save: fx.SaveLast) -> ev.Saved:
        """A stop saves even with checkpointing off, and the end then supersedes that checkpoint."""
        time.sleep(save.delay_seconds)
        self.wait()
        config = self._config

        def is_needed() -> bool:
            is_on = (config.is_enabled or bool(self._folder.steps())) and not config.is_load_only
            return (is_on or not save.is_complete) and not self._is_on_disk(save.commit)

        if self._ranks.from_first(is_needed):
            self._write(save.commit, lambda: True)
            if problem := self.wait():
                return ev.Saved(save.task, problem)
        if save.is_complete:
            self._trainer.export(self._folder.root / "export", save.commit.step)
        return ev.Saved(save.task)

    def rescue(self, rescue: fx.Rescue) -> ev.Saved:
        time.sleep(rescue.delay_seconds)
        is_idle = self._trainer_lock.acquire(timeout=_IDLE_SECONDS)
        try:
            self.wait()
            state = self._state
            if not self._ranks.all(is_idle and state.ledger is not None and not state.is_torn):
                return ev.Saved(rescue.task, "its trainer is stuck", is_hopeless=True)
            assert state.ledger is not None
            if state.ledger.commit.digest is None:
                state.ledger = with_digests(state.ledger, state.parts, self._ranks)
            commit = state.ledger.commit
            if self._ranks.from_first(lambda: self._is_on_disk(commit)):
                return ev.Saved(rescue.task)
            state.weights_to_anchors()
            self._progress.return_to(state.ledger)
            self._write(commit, lambda: True)
            return ev.Saved(rescue.task, self.wait())
        finally:
            if is_idle:
                self._trainer_lock.release()

    def wait(self) -> str:
        """Why the last save was not published, if it was not."""
        writing, self._writing = self._writing, None
        return writing.result() if writing is not None else ""

    def _is_on_disk(self, commit: Commit) -> bool:
        try:
            return folders.verify(self._folder.path(commit.step))["digest"] == commit.digest
        except folders.DamagedCheckpointError:
            return False

    def _write(self, commit: Commit, is_confirmed: Callable[[], bool]) -> None:
        state, trainer = self._state, self._trainer
        assert state.ledger is not None
        ledger = replace(state.ledger, commit=commit)
        self.wait()
        partial = self._ranks.from_first(lambda: self._folder.new_partial(commit.step))
        written: Any = Future()
        if self._ranks.all(state.is_intact(state.parts)):
            with state.global_weights() as local_weights:
                record = {
                    "ledger": msgspec.to_builtins(ledger, str_keys=True),
                    "progress": self._progress.to_json(),
                }
                contents = {
                    **trainer.checkpoint_contents(trainer.cursor()),
                    **self._outer_tensors(),
                    **{f"{self._key}.local.{name}": weights for name, weights in local_weights.items()},
                    f"{self._key}.record": json.dumps(record),
                }
                written = dcp.async_save(contents, checkpoint_id=partial, process_group=self._ranks.group)
        else:
            written.set_exception(RuntimeError("the writer's state is corrupt"))
        self._writing = in_background(
            "checkpoint", lambda: self._finish(written, is_confirmed, partial, commit)
        )
        self._site.reach("save", commit.step)

    def _finish(self, written: Any, is_confirmed: Callable[[], bool], partial: Path, commit: Commit) -> str:
        rank, size = self._ranks.rank, self._ranks.size
        checksums, problem = {}, ""
        try:
            written.result()
            checksums = {
                file.name: folders.file_checksum(file) for file in sorted(partial.iterdir())[rank::size]
            }
        except CheckpointException as error:
            problem = str(next(iter(error.failures.values()))[0])
        except (OSError, RuntimeError) as error:
            problem = str(error)
        shares = self._ranks.gather((checksums, problem))
        problem = next((problem for _, problem in shares if problem), "")
        files = {name: checksum for checksums, _ in shares for name, checksum in checksums.items()}
        if not is_confirmed():
            problem = problem or "the other replicas did not confirm its state"
        return self._ranks.from_first(lambda: self._publish(partial, commit, files, problem))

    def _publish(self, partial: Path, commit: Commit, files: dict[str, str], problem: str) -> str:
        manifest = {
            "job": self._site.rules.job,
            "epoch": commit.mark.epoch,
            "load_step": -1 if self._config.load_step is None else self._config.load_step,
            "digest": commit.digest,
            "digest_version": DIGEST_VERSION,
            "writer": self._progress.slot,
            "layout": self._layout,
            "files": files,
        }
        try:
            if problem or self._epochs.is_over(commit.mark.epoch):
                raise OSError(problem or "the job has started again without this replica")
            self._folder.publish(partial, commit.step, manifest)
            self._folder.tidy(commit.step, self._config.num_kept)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._emit("checkpoint_failed", step=commit.step, detail=str(error))
            return str(error)
        self._emit("checkpoint", step=commit.step, path=str(self._folder.path(commit.step)))
        self._post(ev.Published(commit.mark, commit.step))
        return ""

    def _restore(self) -> None:
        """Start from the newest sound checkpoint, else from the recipe's initial one, else from the seed."""
        for path in self._ranks.from_first(self._candidates):
            if folders.is_from_stock_trainer(path):
                return self._restore_with_stock_loader(path)
            manifest, problem = {}, ""
            try:
                manifest = folders.verify(path, self._ranks.rank, self._ranks.size)
            except folders.DamagedCheckpointError as error:
                problem = str(error)
            if problem := next(filter(None, self._ranks.gather(problem)), ""):
                self._emit("checkpoint_skipped", path=str(path), detail=problem)
            else:
                return self._load(path, manifest)
        return self._restore_with_stock_loader(None)

    def _candidates(self) -> list[Path]:
        paths = [self._folder.path(step) for step in self._folder.steps()]
        if (load_step := self._config.load_step) is None:
            return paths

        def descends_from_it(path: Path) -> bool:
            try:
                manifest = folders.read_manifest(path)
            except folders.DamagedCheckpointError:
                return False
            return (manifest["job"], manifest["load_step"]) == (self._site.rules.job, load_step)

        return [*filter(descends_from_it, paths), self._folder.path(load_step)]

    def _outer_tensors(self) -> dict[str, torch.Tensor]:
        """Each rank has keys of its own, because DCP keeps only one rank's copy of a plain tensor."""
        outer = {}
        for fragment in self._state.anchored:
            for piece, anchor, momentum in fragment.views():
                if momentum is not None:
                    outer[f"{self._key}.momentum.{piece.name}"] = momentum
                if piece.tensor.dtype != anchor.dtype:
                    outer[f"{self._key}.anchor.{piece.name}"] = anchor
        return outer

    def _load(self, path: Path, manifest: dict[str, Any]) -> None:
        state, excluded = self._state, self._config.excluded
        folders.check_layout(path, manifest["layout"], self._layout, keeps_data="dataloader" not in excluded)
        stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata

        def load(contents: dict[str, Any]) -> None:
            try:
                dcp.load(contents, checkpoint_id=path, process_group=self._ranks.group)
            except CheckpointException as error:
                cause = next(iter(error.failures.values()))[0]
                raise ConfigError(
                    f"{path} does not fit this job ({cause}); choose another dump_folder."
                ) from None

        self._trainer.load_contents(load, with_optimizer="optimizer" not in excluded)
        for fragment in state.anchored:
            fragment.anchor_to_weights()

        # The writer's slot carries on exactly where it was. The others start from the anchors.
        is_writer = manifest["writer"] == self._progress.slot and "dataloader" not in excluded
        outer = self._outer_tensors()
        for fragment in state.anchored if is_writer else []:
            outer |= {f"{self._key}.local.{piece.name}": piece.weights for piece, _, _ in fragment.views()}
        contents: dict[str, Any] = {key: tensor for key, tensor in outer.items() if key in stored}
        load(contents := contents | {f"{self._key}.record": ""})
        record = json.loads(contents[f"{self._key}.record"])

        ledger = _read_ledger(record["ledger"], manifest["format"])
        if "dataloader" in excluded:
            ledger = replace(ledger, cursors={}, commit=replace(ledger.commit, data_end_step=None))
        if manifest["layout"] != self._layout:
            ledger = replace(ledger, commit=replace(ledger.commit, yardsticks={}))
        state.ledger = with_digests(replace(ledger, digests={}), state.parts, self._ranks)
        self._progress.return_to(state.ledger, record["progress"] if is_writer else None)
        self._emit("restored", step=ledger.commit.step, path=str(path), digest=state.ledger.commit.digest)

    def _restore_with_stock_loader(self, path: Path | None) -> None:
        state, trainer = self._state, self._trainer
        self._progress.return_to(Ledger(Commit()))
        source = trainer.load_own_checkpoint(path)
        for fragment in state.anchored:
            fragment.anchor_to_weights()
        cursors = {self._progress.slot: trainer.cursor().encode()} if trainer.step else {}
        ledger = Ledger(Commit(mark=Mark(0, 0), step=trainer.step), cursors=cursors)
        state.ledger = with_digests(ledger, state.parts, self._ranks)
        self._progress.return_to(state.ledger)
        self._emit("restored", step=trainer.step, path=source, digest=state.ledger.commit.digest)

    def _emit(self, event: str, **fields: Any) -> None:
        if self._ranks.rank == 0:
            self._site.link.emit(event, **fields)


def _read_ledger(stored: dict[str, Any], format: int) -> Ledger:
    if format > 1:
        return msgspec.convert(stored, Ledger, str_keys=True)
    commit = Commit(
        mark=Mark(0, stored["index"]),
        step=stored["step"],
        data_end_step=stored["data_end_step"],
        total_tokens=stored["total_tokens"],
        is_from_release_1=True,
    )
    return Ledger(
        commit, cursors={int(slot): base64.b64decode(text) for slot, text in stored["cursors"].items()}
    )
