"""This module opens the exporters that a config asks for. W&B goes through TorchTitan's logger."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch.observe.exporters import Exporter
from torchtitan_monarch.observe.facts import Scalars
from torchtitan_monarch.observe.scalars import ScalarLogger, TensorBoardRun

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


def open_exporters(config: "Trainer.Config", run_dir: str | os.PathLike[str]) -> list[Exporter]:
    """Return the exporters that `config` turns on. The caller feeds them every later event.

    A malformed `monarch.prometheus_bind` raises `ConfigError`. Any other failure is a warning.
    """
    folder = Path(run_dir) / config.metrics.save_tb_folder
    loggers: dict[str, Callable[[], ScalarLogger]] = {}
    if config.metrics.enable_tensorboard:
        loggers["TensorBoard"] = lambda: TensorBoardRun(folder)
    if config.metrics.enable_wandb:
        loggers["W&B"] = lambda: WandBRun(folder, config.to_dict())
    bind = config.monarch.prometheus_bind
    return [Exporter(Path(run_dir), loggers, bind)] if loggers or bind else []


class WandBRun:
    """Logs to a single W&B run, through all the launches of a run folder."""

    def __init__(self, folder: Path, config: dict[str, object]) -> None:
        import wandb

        from torchtitan_monarch.adapters.titan.upstream import metrics

        # TorchTitan's logger passes none of these, so they go in as the defaults of its `wandb.init`.
        settings = wandb.setup().settings
        settings.console = "off"
        if not (settings.resume_from or settings.fork_from):
            settings.run_id = settings.run_id or _read_or_create_run_id(folder)
            settings.resume = settings.resume or "allow"
        self._wandb = wandb
        self._logger = metrics.WandBLogger(str(folder), config_dict=config)
        wandb.define_metric("*", step_metric="step")

    def log(self, metrics: Scalars, step: int) -> None:
        # W&B drops a row whose own step goes back, as ours does after a return to a checkpoint.
        self._logger.log({**metrics, "step": step}, None)

    def close(self) -> None:
        self._logger.close()
        self._wandb.teardown()


def _read_or_create_run_id(folder: Path) -> str:
    path = folder / "wandb_run_id"
    if not path.exists() or not path.read_text().strip():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(uuid.uuid4().hex[:12])
    return path.read_text().strip()
