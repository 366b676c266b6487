"""TorchTitan 0.3 has these classes in other modules than 0.4."""

from torchtitan.components import metrics
from torchtitan.components.dataloader import BaseDataLoader, DataloaderExhaustedError
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.components.optimizer import LRSchedulersContainer
from torchtitan.components.validate import Validator
from torchtitan.tools.logging import init_logger

__all__ = [
    "BaseDataLoader",
    "DataloaderExhaustedError",
    "LRSchedulersContainer",
    "MetricsProcessor",
    "Validator",
    "init_logger",
    "metrics",
]
