"""A recipe's own `Trainer` subclass may do in its constructor what it does under plain TorchTitan."""

from unittest.mock import Mock

import pytest
import torch

from torchtitan_monarch.adapters.titan import data
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.trainer import FaultTolerantTrainer
from torchtitan_monarch.adapters.titan.upstream import Trainer
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config_registry import load
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.main

JOB_PASSES = 6


class OwnTrainer(Trainer):
    """Builds no model, and calls the hooks that building an engine and running a pass would call."""

    def __init__(self, config):
        self.config = config
        self._context = self._session = self._engine = self.is_warming_up = "the recipe's own"
        training = config.training
        if is_0_4():
            training.num_tokens_per_microbatch_per_dp_rank //= 2
        else:
            training.seq_len //= 2  # Flux's trainer also works out the length here.
        self.on_ranks_met(dp_degree=1)
        self.gradient_accumulation_steps = 1
        self.dataloader = Mock(data.AssignedDataLoader, is_indexed=False, dp_degree=1)
        self.before_last_pass()
        self.after_last_pass()


def test_a_constructor_may_resize_the_batch_run_a_pass_and_use_common_names(monkeypatch):
    monkeypatch.setattr("torchtitan_monarch.adapters.titan.trainer.limit_waits", lambda seconds: None)
    config = load("quickstart", ["--fault_tolerance.num_replicas", "2"])
    if is_0_4():
        config.training.num_tokens_per_train_step = JOB_PASSES * queries.pass_tokens(config) // 2
    else:
        config.training.global_batch_size = JOB_PASSES * config.training.local_batch_size
    context = Mock()
    context.name = "replica0"

    trainer = type("Both", (FaultTolerantTrainer, OwnTrainer), {})(config, config.fault_tolerance, context)

    context.on_ranks_met.assert_called_once_with()
    assert not trainer.has_replica and not trainer.is_idle
    assert as_0_4(config).training.num_tokens_per_train_step == JOB_PASSES // 2 * queries.pass_tokens(config)
    spec = data.data_spec_of(trainer, config.fault_tolerance, Mock(), trainer._job_passes_per_step)
    assert spec.global_passes == JOB_PASSES


@pytest.mark.titan03
def test_a_step_may_give_no_count_of_tokens_unless_it_must_take_a_peers_passes():
    from torchtitan_monarch.adapters.titan.compat.titan_0_3.engine import EnginelessTrainer

    class OwnMean(Trainer):
        def forward_backward_step(self, *, labels, global_valid_tokens=None):
            return labels.sum() / (global_valid_tokens or len(labels))

    trainer = object.__new__(type("Both", (EnginelessTrainer, OwnMean), {}))
    trainer.device = "cpu"
    trainer._rank_context = Mock()
    trainer._hooked_engine = Mock()
    labels = torch.ones(4)
    assert trainer.forward_backward_step(labels=labels, global_valid_tokens=8) == 0.5
    with pytest.raises(ConfigError, match="enable_constant_global_batch = false"):
        trainer.forward_backward_step(labels=labels)
    trainer._rank_context.rules.data_spec.keeps_global_batch = False
    assert trainer.forward_backward_step(labels=labels) == 1
