"""TorchTitan's names, wherever the installed release keeps them."""

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.versions import is_0_4

patches.install()  # On an old torch, TorchTitan does not import without them.

from torchtitan.config.override import derive  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

if is_0_4():
    from torchtitan.components.data.loader import BaseDataLoader, DataloaderExhaustedError
    from torchtitan.components.optim import LRSchedulersContainer
    from torchtitan.components.validator import Validator
    from torchtitan.observability import metrics
    from torchtitan.observability.logging import init_logger
else:
    from torchtitan.components import metrics
    from torchtitan.components.dataloader import BaseDataLoader, DataloaderExhaustedError
    from torchtitan.components.optimizer import LRSchedulersContainer
    from torchtitan.components.validate import Validator
    from torchtitan.tools.logging import init_logger

MetricsProcessor = metrics.MetricsProcessor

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
