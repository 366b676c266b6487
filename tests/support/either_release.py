"""Lets the tests' recipes be written once, for both releases of TorchTitan."""

import contextlib
import operator
import os
from dataclasses import dataclass
from unittest import mock

import torch

from torchtitan_monarch.adapters.titan import upstream
from torchtitan_monarch.adapters.versions import is_0_4


class Trainer(upstream.Trainer):
    """On TorchTitan 0.4 it also has, under 0.3's names, what has moved to the engine."""

    @dataclass(kw_only=True, slots=True)
    class Config(upstream.Trainer.Config):
        skips_lone_fsdp: bool = False
        """On TorchTitan 0.4, the model of a lone rank on the CPU stays a plain module."""

    def __init__(self, config):
        is_lone_on_cpu = os.environ.get("WORLD_SIZE") == "1" and not torch.cuda.is_available()
        with contextlib.ExitStack() as stack:
            if config.skips_lone_fsdp and is_lone_on_cpu:
                stack.enter_context(mock.patch("torchtitan.models.llama3.model.Llama3Model._apply_fsdp"))
            super().__init__(config)

    @property
    def replica(self):
        """The runtime behind our session. It is None in the warm-up, and under plain TorchTitan."""
        return self._replica_session._replica if hasattr(self, "_replica_session") else None

    if is_0_4():
        step, device, model_parts, checkpointer, optimizers, lr_schedulers = (
            property(operator.attrgetter(f"engine.{name}"))
            for name in (
                "step",
                "device",
                "model_parts",
                "checkpointer",
                "optim.optimizers",
                "optim.lr_schedulers",
            )
        )


def set_batch(config, num_rows, seq_len):
    if is_0_4():
        from torchtitan_monarch.adapters.titan.config.fitting import with_length

        config.training.num_tokens_per_microbatch_per_dp_rank = num_rows * seq_len
        config.training.max_context_length, config.model = seq_len, with_length(config.model, seq_len)
    else:
        config.training.local_batch_size, config.training.seq_len = num_rows, seq_len


def use_model(config, flavor):
    from torchtitan_monarch.recipes.models import model_registry

    if is_0_4():
        config.model = model_registry(flavor, seq_len=config.training.max_context_length)
    else:
        config.model_spec = model_registry(flavor)
