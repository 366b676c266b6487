"""The names of TorchTitan's that code outside this adapter uses. Install the shims before importing it."""

from torchtitan.config.override import derive
from torchtitan.trainer import Trainer

__all__ = ["Trainer", "derive"]
