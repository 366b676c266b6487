"""The trainer of `throughput.py`. It trains only in its turn, so that several jobs can share a GPU."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import debug_recipe
import stopwatches
import torch

from torchtitan_monarch.adapters.titan.upstream import Trainer, derive


class TakingTurns(Trainer):
    """Turn 0 is the first steps, which compile. Each later turn is one step to settle, and the timed steps.

    Between turns the trainer gives its cached memory back to the GPU.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        turn_folder: str = "."
        """A turn starts when `turn-N` appears here, and each process ends it with a `done-N-PID`."""

        first_turn_steps: int = 3
        turn_steps: int = 20
        times_all_reduce: bool = False
        """Time a bare all-reduce of the gradients after each turn. This is for plain TorchTitan."""

    _started = 0.0

    def train_step(self, data_iterator: Iterator[object]) -> None:
        config = self.config
        steps_since = self.engine.num_completed_steps - config.first_turn_steps
        turns_since, place = divmod(steps_since, config.turn_steps + 1)
        if steps_since < 0:
            self._await_turn(0)
        elif place == 0:
            self._end_turn(turns_since)
            self._await_turn(turns_since + 1)
        elif place == 1:
            self._begin_timing()
        super().train_step(data_iterator)

    def _await_turn(self, turn: int) -> None:
        signal = Path(self.config.turn_folder, f"turn-{turn}")
        if not signal.exists():
            self._tell_watchdog("wait")
            while not signal.exists():
                time.sleep(0.01)
            self._tell_watchdog("compute")

    def _tell_watchdog(self, activity: str) -> None:
        """The watchdog would otherwise take the wait for a turn for a hang."""
        if getattr(self, "has_replica", False):
            self._rank_context.link.report_activity(activity, self.engine.step)

    def _begin_timing(self) -> None:
        if self.engine.device.type != "cpu":
            self.engine.device_memory_monitor.reset_peak_stats = lambda: None  # Each log would reset them.
            torch.cuda.reset_peak_memory_stats()
        self._started = stopwatches.now(self.engine.device)

    def _end_turn(self, turn: int) -> None:
        engine = self.engine
        metrics = self.metrics_processor
        report = {
            "seconds": stopwatches.now(engine.device) - self._started,
            "tokens_per_step": self.config.training.num_tokens_per_microbatch_per_dp_rank
            * self.gradient_accumulation_steps,
            "num_weights": engine.model_param_count,
        }
        if engine.device.type != "cpu":
            report["mfu_per_token_per_second"] = metrics.num_flops_per_token / metrics.gpu_peak_flops
            report["allocated_bytes"] = torch.cuda.max_memory_allocated()
            report["reserved_bytes"] = torch.cuda.max_memory_reserved()
        if turn and self.config.times_all_reduce:
            seconds = stopwatches.all_reduce_seconds(engine.model_param_count, engine.device)
            report["all_reduce_seconds"] = seconds
        torch.cuda.empty_cache()
        draft = Path(self.config.turn_folder, f"draft-{os.getpid()}")
        draft.write_text(json.dumps(report))
        draft.rename(draft.with_name(f"done-{turn}-{os.getpid()}"))


def recipe() -> Trainer.Config:
    return derive(debug_recipe.recipe(), TakingTurns.Config)
