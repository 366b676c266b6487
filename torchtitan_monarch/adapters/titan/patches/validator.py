"""These patches let TorchTitan's validator score a part of the held-out data.

Why: its `validate` builds the loader, scores all of it and logs the mean, with no hook in between. And it
stops on each rank when that rank's data ends, after which the other ranks hang in a collective.

Remove when the validator has a method that takes a loader, and returns the sum of the loss and the tokens.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchtitan.components.validator import Validator


def replace_validate(validator: Validator, replacement: Callable[..., None]) -> None:
    """Call `replacement(validate, model_parts, step)` in place of TorchTitan's own `validate`.

    A recipe's subclass keeps its override, and reaches the replacement through `super()`.
    """
    own_class = type(validator)
    upstream = next(each for each in own_class.__mro__ if each.__module__.startswith("torchtitan."))

    def validate(self: Validator, model_parts: object, step: int) -> None:
        replacement(upstream.validate.__get__(self), model_parts, step)  # type: ignore[attr-defined]

    replaced = type(upstream.__name__, (upstream,), {"validate": validate})
    bases = (replaced,) if own_class is upstream else (own_class, replaced)
    validator.__class__ = type(own_class.__name__, bases, {})


@contextlib.contextmanager
def reading_from(validator: Validator, loader_config: object) -> Iterator[None]:
    """Have the validator build its loader from another config for a while."""
    original = validator.dl_config
    validator.dl_config = loader_config
    try:
        yield
    finally:
        validator.dl_config = original


@contextlib.contextmanager
def holding_losses(validator: Validator) -> Iterator[list[float]]:
    """Collect the losses that the validator would log."""
    processor = validator.metrics_processor
    original = processor.log_validation
    losses: list[float] = []
    processor.log_validation = lambda loss, step: losses.append(loss)
    try:
        yield losses
    finally:
        processor.log_validation = original
