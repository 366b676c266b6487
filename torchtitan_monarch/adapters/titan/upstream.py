"""This module imports TorchTitan's classes, after the patches without which an older torch cannot.

Import from here any class that TorchTitan 0.3 keeps in another module, and whatever is needed before
`patches.install` has surely run.
"""

from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.versions import is_0_4

patches.install()

from torchtitan.config.override import derive  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

if TYPE_CHECKING or is_0_4():
    from torchtitan.components.data.loader import BaseDataLoader, DataloaderExhaustedError
    from torchtitan.components.optim import LRSchedulersContainer
    from torchtitan.components.validator import Validator
    from torchtitan.observability import metrics
    from torchtitan.observability.logging import init_logger
    from torchtitan.observability.metrics import MetricsProcessor
else:
    from torchtitan_monarch.adapters.titan.compat.titan_0_3.upstream import (
        BaseDataLoader,
        DataloaderExhaustedError,
        LRSchedulersContainer,
        MetricsProcessor,
        Validator,
        init_logger,
        metrics,
    )

__all__ = [
    "BaseDataLoader",
    "DataloaderExhaustedError",
    "LRSchedulersContainer",
    "MetricsProcessor",
    "Trainer",
    "Validator",
    "derive",
    "init_logger",
    "metrics",
]
