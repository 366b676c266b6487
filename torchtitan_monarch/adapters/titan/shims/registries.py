"""The short names that TorchTitan's `--module` accepts. Remove when it exports them."""

from torchtitan.experiments import _supported_experiments
from torchtitan.models import _supported_models

MODELS = {name: f"torchtitan.models.{name}" for name in _supported_models}
EXPERIMENTS = {name: f"torchtitan.experiments.{name}" for name in _supported_experiments}
