"""A model with experts, tied weights and labels of which a different number are masked in each batch.

Only a job may import this, since it patches torch for the whole process.
"""

from dataclasses import dataclass

import paced_recipe
import torch
from either_release import use_model
from torchtitan.components.loss import IGNORE_INDEX

from torchtitan_monarch.adapters.titan.data import batches
from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.ft.methods import gradients
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.recipes import models
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.transport import blocks

gradients.BUCKET_ELEMENTS = 4096  # So that this small model has several.
torch.Tensor.bfloat16 = lambda tensor: tensor  # The experts' rounding would hide a small error.
models.FLAVORS["tied_moe"] = models.ModelSize(dim=64, hidden_dim=32, num_layers=2, num_experts=4, tied=True)


class MaskingLoader(LocalTextLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(LocalTextLoader.Config):
        pass

    def __iter__(self):
        for inputs, labels in map(batches.to_pair, super().__iter__()):
            yield batches.from_pair((inputs, labels.masked_fill(labels == ord(" "), IGNORE_INDEX)))


class SlowDonor(paced_recipe.PacedTrainer):
    """Gives a joiner a few small chunks between two commits, however fast the machine is."""

    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def __init__(self, config):
        blocks.CHUNK_BYTES = 64 << 10
        DonorState.is_due = lambda donor: True
        super().__init__(config)


class LateEditor(paced_recipe.PacedTrainer):
    """From step 16 on it doubles a gradient after the backward pass, which the warm-up cannot show."""

    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        after_last_pass = self.after_last_pass

        def edit_first(**options):
            weight = self.model_parts[0].norm.weight
            if self.step >= 16 and weight.grad is not None:
                weight.grad.mul_(2)
            after_last_pass(**options)

        self.after_last_pass = edit_first


def late_editor():
    return derive(paced_recipe.tiny(), LateEditor.Config)


def slow_donors():
    return derive(experts(), SlowDonor.Config)


def experts():
    config = paced_recipe.tiny()
    use_model(config, "tied_moe")
    if is_0_4():
        for layer in config.model.layers:
            layer.feed_forward.load_balance_coeff = 0.01
    else:
        from torchtitan.components.optimizer import register_moe_load_balancing_hook

        config.model_spec.post_optimizer_build_fn = register_moe_load_balancing_hook
        for layer in config.model_spec.model.layers:
            layer.moe.load_balance_coeff = 0.01
    config.dataloader = derive(config.dataloader, MaskingLoader.Config)
    return config
