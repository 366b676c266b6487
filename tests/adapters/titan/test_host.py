import logging

import pytest
import torch

from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.adapters.titan.patches import cpu, older_torch
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config_registry import load
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.main


def test_adapt_logs_each_change_once(monkeypatch, caplog):
    config = load("quickstart")
    monkeypatch.setattr(cpu, "is_selected", lambda: True)
    with caplog.at_level(logging.INFO, host.logger.name):
        host.adapt(host.adapt(config))
    assert config.training.mixed_precision_param == "float32"
    assert caplog.text.count("training.mixed_precision_param is set to 'float32'") == 1
    monkeypatch.setattr(older_torch, "RELEASE", (2, 14))
    config.parallelism.context_parallel_degree = 2
    with pytest.raises(ConfigError, match="Context parallelism needs GPUs"):
        host.adapt(config)


def test_adapt_on_a_gpu_changes_only_what_the_release_needs(monkeypatch):
    new, old = (load("quickstart", ["--loss.type", "chunked"]) for _ in range(2))
    monkeypatch.setattr(cpu, "is_selected", lambda: False)
    monkeypatch.setattr(older_torch, "RELEASE", (2, 14))
    monkeypatch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", object)
    host.adapt(new)
    assert (new.training, new.parallelism, new.loss) == (old.training, old.parallelism, old.loss)

    monkeypatch.setattr(older_torch, "RELEASE", (2, 11))
    monkeypatch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", older_torch.DataParallelMeshDims)
    host.adapt(old)
    assert old.training.disable_cuda_graphs
    assert is_0_4() or old.parallelism.spmd_backend == "partial_dtensor"
    assert old.loss == new.loss.loss_fn
