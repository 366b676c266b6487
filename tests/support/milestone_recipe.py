"""A recipe for TorchTitan 0.4 with a rule of its own for keeping checkpoints."""

import paced_recipe
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.function import Function


def keeps_every_tenth():
    config = paced_recipe.tiny()
    config.checkpointer = CheckpointManager.Config(
        purge_exempt=Function.Config(fn=lambda step: step % 10 == 0)
    )
    return config
