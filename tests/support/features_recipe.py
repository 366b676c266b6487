"""A recipe with uneven masks, an EMA, CUDA graphs and scalars of its own, for TorchTitan 0.4."""

import os
from dataclasses import dataclass

import fake_cuda_graphs
import paced_recipe
from exact_recipe import MaskingLoader
from torchtitan.components.optim import EMA

from torchtitan_monarch.adapters.titan.upstream import derive


class FeaturesTrainer(paced_recipe.GraphedTrainer):
    """A lone rank replays fake graphs. Several ranks have FSDP, and so run eagerly."""

    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.GraphedTrainer.Config):
        pass

    def __init__(self, config):
        if os.environ["WORLD_SIZE"] == "1":
            fake_cuda_graphs.install()
            config.optim.enable_cuda_graph = True
        super().__init__(config)
        log = self.metrics_processor.log

        def log_more(step, *values, extra_metrics):
            log(step, *values, extra_metrics=extra_metrics | {"recipe/twice": 2 * step})
            self.metrics_processor.logger.log({"recipe/apart": 3 * step}, step)

        self.metrics_processor.log = log_more


def features():
    config = derive(paced_recipe.tiny(), FeaturesTrainer.Config)
    config.dataloader = derive(config.dataloader, MaskingLoader.Config)
    config.optim.ema = EMA.Config(decays=[0.8], half_life_fractions=[0.3])
    return config
