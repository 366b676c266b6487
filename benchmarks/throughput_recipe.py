"""The trainer of `throughput.py`. It trains only in its turn, so that two jobs can share a GPU."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchtitan.config.override import derive
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.trainer import Trainer


class TakingTurns(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        turn_folder: str = "."
        """A turn starts when `turn-N` appears here, and each process ends it with a `done-N-PID`."""

        turn_steps: int = 20
        """Timed steps. One more goes before them, to take back the memory given up between turns."""

        first_turn_step: int = 3

    _started = 0.0

    def train_step(self, data_iterator: Any) -> None:
        config: Any = self.config
        turn, place = divmod(self.step - config.first_turn_step, config.turn_steps + 1)
        if turn >= 0 and place == 0:
            self._end_turn(Path(config.turn_folder, f"done-{turn}-{os.getpid()}"))
        if not (signal := Path(config.turn_folder, f"turn-{max(0, turn + 1)}")).exists():
            self._report("wait")
            while not signal.exists():
                time.sleep(0.01)
            self._report("compute")
        if place == 1:
            self._started = self._now()
        super().train_step(data_iterator)

    def _report(self, activity: str) -> None:
        """Or the watchdog would take the wait for a turn for a hang."""
        if getattr(self, "has_replica", False):
            self._rank_context.link.report_activity(activity, self.step)

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.cuda.current_stream().synchronize()
        return time.monotonic()

    def _end_turn(self, path: Path) -> None:
        metrics = self.metrics_processor
        report = {
            "seconds": self._now() - self._started,
            "mfu_per_token_per_second": metrics.num_flops_per_token / metrics.gpu_peak_flops,
        }
        torch.cuda.empty_cache()
        (draft := path.with_name(f"draft-{path.name}")).write_text(json.dumps(report))
        draft.rename(path)


def recipe() -> Any:
    return derive(llama3_debugmodel(), TakingTurns.Config)
