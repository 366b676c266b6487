"""Private upstream names that have no public equivalent. Remove each when it gets one."""

import copy
from collections.abc import Callable
from typing import Any


def owner_of(config: Any) -> type:
    """The class that a TorchTitan config builds."""
    return config._owner


def building_with(config: Any, build: Callable[..., Any]) -> Any:
    """A copy of a config that has another `build`."""
    proxy = copy.copy(config)
    proxy.__class__ = type(type(config).__name__, (type(config),), {"__slots__": (), "build": build})
    return proxy


def forget_auxiliary_losses(model_parts: Any) -> None:
    """TorchTitan 0.4 sums them over a step, and clears the sums only in the optimizer's step."""
    from torchtitan.models.common.aux_loss import _zero_aux_losses

    _zero_aux_losses(model_parts)
