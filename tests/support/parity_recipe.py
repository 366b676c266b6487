"""Tiny recipes that plain TorchTitan and a job both train, on data that differs as much as it can by shard.

`parity_experts.py` has those that need TorchTitan 0.4.
"""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import paced_recipe
import torch
from either_release import set_batch
from torchtitan.components.loss import IGNORE_INDEX

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader, derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.loader_config import LoaderConfig

SEQ_LEN = 32


class UnevenLoader(BaseDataLoader):
    """Shard 1 has other tokens than shard 0, shorter documents, fewer labels, and on 0.4 padding."""

    @dataclass(kw_only=True, slots=True)
    class Config(LoaderConfig):
        infinite: bool = True
        seed: int = 0
        unlabelled_batches: tuple[int, ...] = ()
        """These batches of shard 1 have no label at all."""

    def __init__(self, config, *, dp_world_size, dp_rank, **arguments):
        self._config, self._shard = config, dp_rank
        self._shape = installed.batches.shape_of(arguments)
        self._next = 0

    def __iter__(self):
        while True:
            self._next += 1
            yield self._batch(self._next - 1)

    def _batch(self, number):
        config, shard, (num_rows, length) = self._config, self._shard, self._shape
        random = torch.Generator().manual_seed(config.seed * 10**6 + shard * 10**3 + number)
        strides = torch.randint(1, 4, (num_rows, length + 1), generator=random)
        tokens = strides.cumsum(1) % 24 + 16 * shard
        positions = (torch.arange(length) % (length if shard == 0 else 7)).repeat(num_rows, 1)
        is_masked = torch.rand(num_rows, length, generator=random) < (0.1 if shard == 0 else 0.7)
        is_padding = torch.zeros_like(is_masked)
        if shard == 1:
            is_padding[-1, 14:] = True
            is_masked |= is_padding | (number in config.unlabelled_batches)
        labels = tokens[:, 1:].masked_fill(is_masked, IGNORE_INDEX)
        batch = installed.batches.of_rows(config, tokens[:, :-1].contiguous(), positions, labels)
        if is_0_4():
            from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

            batch.padding_mask = is_padding.flatten()
            _, batch.routing_token_counts = get_mtp_token_counts(
                target_mask=batch.labels != IGNORE_INDEX,
                positions=batch.positions,
                padding_mask=batch.padding_mask,
                num_mtp_layers=config.num_mtp_layers,
            )
        return batch

    def state_dict(self):
        return {f"dp_rank_{self._shard}": self._next}

    def load_state_dict(self, state_dict):
        self._next = state_dict.get(f"dp_rank_{self._shard}", 0)


class _MetricsFile:
    def __init__(self, path):
        self._path = path

    def log(self, metrics, step):
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **metrics}, default=float), file=file)

    def close(self):
        pass


class RecordingTrainer(paced_recipe.PacedTrainer):
    """Without the flag, it writes what it logs to RUN_DIR/metrics.jsonl, with every digit."""

    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def train(self):
        if not hasattr(self, "run_dir") and torch.distributed.get_rank() == 0:
            logger = _MetricsFile(Path(self.config.dump_folder, "metrics.jsonl"))
            private.add_metrics_logger(self.metrics_processor, logger)
        super().train()


def common(config_class=RecordingTrainer.Config, **data):
    """Every step is clipped and logged, and every other step is validated."""
    config = derive(paced_recipe.sharded(), config_class)
    set_batch(config, num_rows=2, seq_len=SEQ_LEN)
    config.dataloader = UnevenLoader.Config(**data)
    config.validator.dataloader = UnevenLoader.Config(**data | {"seed": 1, "unlabelled_batches": ()})
    config.validator.enable, config.validator.freq, config.validator.steps = True, 2, 2
    config.metrics.log_freq = 1
    (config.optim if is_0_4() else config.training).max_norm = 0.1
    as_0_4(config).optim.lr_scheduler.warmup_steps = 2
    return config


class SkippingTrainer(RecordingTrainer):
    """Leaves the feed-forward layer out of every third step, so that its weights get no gradient.

    In a job, replica 1 is killed as it scores its share of step 4's validation. Its norms are also a
    little low, as they could be on other hardware.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(RecordingTrainer.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        layer = self.model_parts[0].layers["0"].feed_forward
        forward = layer.forward

        def forward_or_skip(x):
            if not layer.training:
                self._kill_in_validation()
            is_skipped = layer.training and self._step_under_way % 3 == 0
            return torch.zeros_like(x) if is_skipped else forward(x)

        layer.forward = forward_or_skip
        total_norm = torch.nn.utils.get_total_norm

        def norm_on_this_hardware(*args, **kwargs):
            norm = total_norm(*args, **kwargs)
            return norm * 0.999 if self.replica is not None and self.replica.slot == 1 else norm

        torch.nn.utils.get_total_norm = norm_on_this_hardware

    def _kill_in_validation(self):
        if self.replica is None or self.step != 4:
            return
        # Replica 0 waits, or it might score both shares before replica 1 has asked for one.
        while not paced_recipe.has_event(self.run_dir, "replica_failed"):
            if self.replica.slot == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)

    @property
    def _step_under_way(self):
        counts_once_applied = is_0_4()
        return self.engine.num_completed_steps + 1 if counts_once_applied else self.step


def dense():
    """Two passes a step. In step 2, no label of shard 1 counts."""
    config = common(SkippingTrainer.Config, unlabelled_batches=(2, 3))
    config.debug.enable_structured_logging = True
    return config


class LateIntervalTrainer(RecordingTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(RecordingTrainer.Config):
        pass

    def __init__(self, config):
        as_0_4(config).checkpointer.interval = 7
        super().__init__(config)


def late_interval():
    return common(LateIntervalTrainer.Config)
