"""Models that train on a CPU core, with a vocabulary for `ByteTokenizer`."""

import importlib
from typing import Any

from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.shapes import FLAVORS, HEAD_DIM, VOCAB_SIZE, Shape

__all__ = ["FLAVORS", "HEAD_DIM", "VOCAB_SIZE", "Shape", "model_registry"]

release = importlib.import_module(
    "torchtitan_monarch.recipes.builtin"
    if is_0_4()
    else "torchtitan_monarch.adapters.titan.compat.titan_0_3.builtin"
)


def model_registry(flavor: str, **options: Any) -> Any:
    """One of `FLAVORS`, parallelized as any other model of its family.

    On TorchTitan 0.3 it is a `ModelSpec`. On 0.4 it is the model's config, for the `seq_len` and the
    `parallelism` in `options`, or else for the quickstart's.
    """
    return release.build_model(flavor, **options)
