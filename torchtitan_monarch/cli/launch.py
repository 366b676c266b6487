"""The `launch` command runs a script of the user's own under the same controller as `train`."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from torchtitan_monarch.adapters.pytorch.workload import Script, read_script
from torchtitan_monarch.config import launch as launch_config
from torchtitan_monarch.config import render
from torchtitan_monarch.config.launch import LaunchConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten, shared_keys
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.sync_choice import choose_sync
from torchtitan_monarch.observe.exporters import parse_bind
from torchtitan_monarch.store.settings import CheckpointSettings


class ScriptLaunch:
    """Turns the command's words into a `Job`, which it can then describe or run."""

    def __init__(self, flags: Sequence[str], command: Sequence[str]) -> None:
        """Refuse bad input, with no import of torch. `command` is the script and its arguments."""
        config = self._config = launch_config.resolve(flags, command[0] if command else "")
        if not command:
            raise ConfigError(
                "launch needs a script after its flags, as in: torchtitan-monarch launch train.py"
            )
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ConfigError(
                "launch starts the ranks itself; run it without torchrun, and set monarch.procs_per_host."
            )
        if config.monarch.prometheus_bind is not None:
            parse_bind(config.monarch.prometheus_bind)
        path, *arguments = command
        run_dir = Path(config.dump_folder).absolute()
        config.fault_tolerance = choose_sync(config.fault_tolerance, _checkpointing_of(config, arguments))
        checkpointing = _checkpointing_of(config, arguments)
        self._script = Script(
            os.path.abspath(path), read_script(path), tuple(arguments), checkpointing, config.metrics.log_freq
        )
        self.job = Job(
            config.monarch, config.fault_tolerance, config.chaos, run_dir, self._script, len(command)
        )

    def describe(self) -> str:
        """Return the resolved settings and what would be started, for `--dry-run`."""
        from torchtitan_monarch.launcher.schedulers import open_scheduler

        command = shlex.join([self._script.path, *self._script.arguments])
        sync_note = self.job.fault_tolerance.sync_note
        lines = [sync_note, f"Each rank runs: {command}", open_scheduler(self.job).describe()]
        comments = (f"# {part}".rstrip() for line in lines for part in line.split("\n"))
        return "\n".join([render.settings(self._config), *comments])

    def run(self) -> int:
        """Run the job to its end, and return the exit status."""
        from torchtitan_monarch.launcher.controller.main import run_controller
        from torchtitan_monarch.launcher.schedulers import is_outside
        from torchtitan_monarch.observe.exporters import Exporter
        from torchtitan_monarch.observe.scalars import ScalarLogger, TensorBoardRun
        from torchtitan_monarch.store.folders import folders_of
        from torchtitan_monarch.store.lineage import Lineage

        job = self.job
        checkpointing = self._script.checkpointing
        if checkpointing.load_step is not None and not is_outside(job.monarch.scheduler):
            Lineage(folders_of(checkpointing), checkpointing).candidates()
        loggers: dict[str, Callable[[], ScalarLogger]] = {}
        if self._config.metrics.enable_tensorboard:
            loggers["TensorBoard"] = lambda: TensorBoardRun(job.run_dir / "tb")
        bind = job.monarch.prometheus_bind
        return run_controller(
            job,
            checkpointing,
            None,
            lambda: [Exporter(job.run_dir, loggers, bind)] if loggers or bind else [],
        )


def _checkpointing_of(config: LaunchConfig, arguments: list[str]) -> CheckpointSettings:
    checkpoint = config.checkpoint
    fallback = config.fault_tolerance.fallback_checkpoint_folder
    recorded = dict(flatten("checkpoint", checkpoint)) | shared_keys(config.fault_tolerance)
    del recorded["checkpoint.load_step"]
    return CheckpointSettings(
        run_dir=os.path.abspath(config.dump_folder),  # The script may change its working folder.
        folder=checkpoint.folder,
        is_enabled=checkpoint.enable,
        is_load_only=False,
        interval=checkpoint.interval,
        saves_first_commit=False,
        num_kept=checkpoint.keep_latest_k,
        load_step=None if checkpoint.load_step == -1 else checkpoint.load_step,
        excluded=tuple(checkpoint.exclude_from_loading),
        fallback_folder=fallback and os.path.abspath(fallback),
        settings=recorded | {"script.arguments": ascii(arguments)},
    )
