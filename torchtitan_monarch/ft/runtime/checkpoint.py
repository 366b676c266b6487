"""Saving and restoring a commit, in TorchTitan's DCP layout with the outer state added."""

import dataclasses
import json
import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.checkpointer.base import ModelWrapper

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.ledger import Ledger
from torchtitan_monarch.ft.protocol.schedule import crosses_multiple
from torchtitan_monarch.ft.runtime import checkpoint_folder as folders
from torchtitan_monarch.ft.runtime.progress import Progress
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.threads import in_background
from torchtitan_monarch.ft.state.shared import SharedState
from torchtitan_monarch.supervision import Supervisor


class Checkpoints:
    def __init__(
        self,
        trainer: Any,
        state: SharedState,
        progress: Progress,
        supervisor: Supervisor,
        settings: FaultToleranceConfig,
    ) -> None:
        self._trainer = trainer
        self._stock = trainer.checkpointer
        self._config = trainer.config.checkpoint
        self._state = state
        self._progress = progress
        self._supervisor = supervisor
        self._ranks = Ranks()  # The write runs beside syncs, so it has a group of its own.
        self._key = f"outer.rank{self._ranks.rank}"
        self._layout = folders.layout_of(settings, self._ranks.size)
        self._folder = folders.CheckpointFolder(trainer.run_dir, self._config.folder)
        self._writing: Future[bool] | None = None
        self._is_confirmed: Future[bool] = Future()

    def is_due(self, previous_step: int, step: int) -> bool:
        config = self._config
        is_first = config.enable_first_step_checkpoint and previous_step == 0
        is_on = config.enable and not config.load_only
        return is_on and (is_first or crosses_multiple(previous_step, step, config.interval))

    def is_needed_to_close(self, ledger: Ledger, *, is_stopping: bool) -> bool:
        """A stop saves even with checkpointing off, and the end then supersedes that checkpoint."""

        def decide() -> bool:
            try:
                return folders.verify(self._folder.path(ledger.step))["digest"] != ledger.digest
            except folders.DamagedCheckpointError:
                is_on = self._config.enable or bool(self._folder.steps())
                return is_stopping or (is_on and not self._config.load_only)

        self.confirm(True)
        self.wait()
        return self._ranks.from_first(decide)

    def save(self) -> None:
        """Copy the state to host memory and write it in the background.

        It is published only after `confirm`, once the next quorum has agreed on its digest.
        """
        ledger, trainer = self._state.ledger, self._trainer
        assert ledger is not None
        self.wait()
        self._is_confirmed = Future()
        if not self._ranks.all(self._state.is_intact(self._state.parts)):
            self._emit("checkpoint_failed", step=ledger.step, detail="the writer's state is corrupt")
            return
        partial = self._ranks.from_first(lambda: self._folder.new_partial(ledger.step))
        with self._state.global_weights() as local_weights:
            record = {"ledger": ledger.to_json(), "progress": self._progress.to_json()}
            contents = {
                **ModelWrapper(trainer.model_parts).state_dict(),
                **self._outer_tensors(),
                **{f"{self._key}.local.{name}": weights for name, weights in local_weights.items()},
                f"{self._key}.record": json.dumps(record),
                "optimizer": trainer.optimizers,
                "lr_scheduler": trainer.lr_schedulers,
                "dataloader": trainer.dataloader,
                "train_state": trainer,
            }
            written = dcp.async_save(contents, checkpoint_id=partial, process_group=self._ranks.group)
        is_confirmed = self._is_confirmed
        self._writing = in_background(
            "checkpoint", lambda: self._finish(written, is_confirmed, partial, ledger)
        )
        self._supervisor.reach("save", ledger.step)

    def confirm(self, is_right: bool) -> None:
        if not self._is_confirmed.done():
            self._is_confirmed.set_result(is_right)

    def wait(self) -> bool:
        """Whether the last save was published."""
        writing, self._writing = self._writing, None
        return writing is not None and writing.result()

    def export(self, step: int) -> None:
        """Give the final weights the dtype or Hugging Face form that the recipe asks for."""
        config = self._config
        wants_dtype = config.last_save_model_only and config.export_dtype != "float32"
        if config.enable and (config.last_save_in_hf or wants_dtype):
            self._stock.folder = str(self._folder.root / "export")
            self._stock.save(step, last_step=True)

    def restore(self) -> None:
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

    def _finish(self, written: Any, is_confirmed: Future[bool], partial: Path, ledger: Ledger) -> bool:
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
        if not problem and not is_confirmed.result():
            problem = "the other replicas did not confirm its state"
        return self._ranks.from_first(lambda: self._publish(partial, ledger, files, problem))

    def _publish(self, partial: Path, ledger: Ledger, files: dict[str, str], problem: str) -> bool:
        manifest = {
            "job": self._supervisor.job,
            "load_step": self._config.load_step,
            "digest": ledger.digest,
            "writer": self._progress.slot,
            "layout": self._layout,
            "files": files,
        }
        try:
            if problem or self._supervisor.is_fenced():
                raise OSError(problem or "another controller or attempt has taken over")
            self._folder.publish(partial, ledger.step, manifest)
            self._folder.tidy(ledger.step, self._config.keep_latest_k)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._emit("checkpoint_failed", step=ledger.step, detail=str(error))
            return False
        self._emit("checkpoint", step=ledger.step, path=str(self._folder.path(ledger.step)))
        return True

    def _candidates(self) -> list[Path]:
        paths = [self._folder.path(step) for step in self._folder.steps()]
        if (load_step := self._config.load_step) == -1:
            return paths

        def descends_from_it(path: Path) -> bool:
            try:
                manifest = folders.read_manifest(path)
            except folders.DamagedCheckpointError:
                return False
            return (manifest["job"], manifest["load_step"]) == (self._supervisor.job, load_step)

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
        state, excluded = self._state, self._config.exclude_from_loading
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

        model = ModelWrapper(self._trainer.model_parts)
        contents = {**model.state_dict(), f"{self._key}.record": ""}
        if "optimizer" not in excluded:
            contents["optimizer"] = self._trainer.optimizers
        load(contents)
        model.load_state_dict(contents)
        record = json.loads(contents[f"{self._key}.record"])
        for fragment in state.anchored:
            fragment.anchor_to_weights()

        # The writer's slot carries on exactly where it was. The others start from the anchors.
        is_writer = manifest["writer"] == self._progress.slot and "dataloader" not in excluded
        outer = self._outer_tensors()
        for fragment in state.anchored if is_writer else []:
            outer |= {f"{self._key}.local.{piece.name}": piece.weights for piece, _, _ in fragment.views()}
        load({key: tensor for key, tensor in outer.items() if key in stored})

        state.ledger = None
        ledger = Ledger.from_json(record["ledger"])
        changes = {**state.digest_fields(self._ranks, state.parts), "participants": ()}
        if "dataloader" in excluded:
            changes |= {"cursors": {}, "data_end_step": None}
        if manifest["layout"] != self._layout:
            changes["norms"] = {}
        state.ledger = dataclasses.replace(ledger, **changes)
        self._progress.return_to(state.ledger, record["progress"] if is_writer else None)
        self._emit("restored", step=ledger.step, path=str(path), digest=state.ledger.digest)

    def _restore_with_stock_loader(self, path: Path | None) -> None:
        state = self._state
        self._progress.return_to(Ledger())
        source = str(path) if path else self._config.initial_load_path
        if path is not None:
            self._stock.folder = str(self._folder.root)
        try:
            is_loaded = self._stock.load(step=int(path.name.removeprefix("step-")) if path else -1)
        except AssertionError as error:
            raise ConfigError(
                f"{source} does not fit this job ({error}). To read the data from the start, "
                'set checkpoint.exclude_from_loading = ["dataloader"].'
            ) from error
        for fragment in state.anchored:
            fragment.anchor_to_weights()
        state.ledger = None
        state.ledger = Ledger(
            step=self._trainer.step,
            cursors={self._progress.slot: self._progress.cursor()} if self._trainer.step else {},
            **state.digest_fields(self._ranks, state.parts),
        )
        self._progress.return_to(state.ledger)
        self._emit(
            "restored", step=state.ledger.step, path=source if is_loaded else None, digest=state.ledger.digest
        )

    def _emit(self, event: str, **fields: Any) -> None:
        if self._ranks.rank == 0:
            self._supervisor.emit(event, **fields)
