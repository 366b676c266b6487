"""The model of `quality.py`: a Llama 3 of 2.8M parameters, a size that the search for the rule never saw."""

from typing import Any

from torchtitan_monarch.recipes import models, quickstart


def recipe() -> Any:
    models.FLAVORS["quality"] = models.Shape(dim=192, hidden_dim=512, num_layers=6)
    config = quickstart.quickstart()
    config.model_spec = models.model_registry("quality")
    config.training.seq_len = 256
    config.training.disable_cuda_graphs = True
    config.lr_scheduler.warmup_steps = 100
    config.metrics.log_freq = 100
    config.checkpoint.enable = False
    return config
