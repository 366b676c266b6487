"""Recipes for jobs whose replicas take over each other's rows."""

import dataclasses

import exact_recipe
import paced_recipe
import torch

from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.indexed import IndexedLoader


def packed():
    """A model with experts. On TorchTitan 0.4 it reads a stream that TorchTitan's own loader has packed."""
    config = exact_recipe.experts()
    if is_0_4():
        from torchtitan.components import data
        from torchtitan.components.data.sources import IndexedJsonlSource
        from torchtitan.components.data.text_datasets import DATASETS

        text = dataclasses.replace(DATASETS["c4"], source=IndexedJsonlSource.Config(patterns=("text.jsonl",)))
        config.dataloader = data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=text)
        )
    return config


class NoisyTrainer(paced_recipe.PacedTrainer):
    """Draws numbers in the forward pass, as dropout does, and as it prepares the inputs, as Flux does."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        model = self.model_parts[0]
        model.norm.register_forward_hook(lambda _, inputs, output: torch.dropout(output, 0.3, train=True))
        if is_0_4():
            prepare = model.preprocess_inputs

            def add_noise(inputs, **others):
                noise = torch.rand(inputs["input"].shape) < 0.3
                return prepare(inputs | {"input": inputs["input"].masked_fill(noise, 0)}, **others)

            model.preprocess_inputs = add_noise


def noisy():
    dataloader = IndexedLoader.Config(dataset_path="text.jsonl")
    return derive(paced_recipe.tiny(), NoisyTrainer.Config, dataloader=dataloader)
