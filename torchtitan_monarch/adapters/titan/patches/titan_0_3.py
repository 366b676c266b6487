"""Let TorchTitan import without Triton, which CPU builds of torch do not bring.

Its trainer imports one module of GPU kernels. That module is replaced, not `triton` itself, so
torch and TorchFT still see that Triton is absent. Remove when TorchTitan imports the kernels lazily.
"""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from torchtitan_monarch.errors import ConfigError

KERNELS = "torchtitan.distributed.minimal_async_ep.kernels"


class _MissingKernels(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise ConfigError(f"The expert-parallel kernel {name} needs Triton; run pip install triton.")

        return missing


def install() -> None:
    if importlib.util.find_spec("triton") is None:
        sys.modules.setdefault(KERNELS, _MissingKernels(KERNELS))
