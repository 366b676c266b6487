"""The built-in models train on a CPU core, with a vocabulary for `ByteTokenizer`.

`builtin.py` builds them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, Unpack

from torch import nn
from torchtitan.config import Configurable, ParallelismConfig

from torchtitan_monarch.adapters.titan import installed

# The tokenizer's 258, rounded up so that tensor parallelism divides it.
VOCAB_SIZE = 272
# The least that flex attention's GPU kernels accept.
HEAD_DIM = 16
SEQ_LEN = 128


@dataclass(frozen=True)
class ModelSize:
    """Defines one flavor of the built-in model."""

    dim: int
    hidden_dim: int
    num_layers: int
    tied: bool = False
    """The embedding and the output layer share their weight."""

    num_experts: int = 0
    """A model with experts is a Qwen3, since Llama 3 has none."""


FLAVORS = {
    "small": ModelSize(dim=128, hidden_dim=384, num_layers=4),
    "tiny": ModelSize(dim=64, hidden_dim=96, num_layers=2),
    "tiny_tied": ModelSize(dim=64, hidden_dim=96, num_layers=2, tied=True),
    "tiny_moe": ModelSize(dim=64, hidden_dim=32, num_layers=2, num_experts=4),
}


class _ModelOptions(TypedDict, total=False):
    seq_len: int
    parallelism: ParallelismConfig


def model_registry(flavor: str, **options: Unpack[_ModelOptions]) -> Configurable.Config:
    """Return the config of one of `FLAVORS`, which is parallelized as any other model of its family.

    It is built for the `seq_len` and the `parallelism` in `options`, or else for the quickstart's. On
    TorchTitan 0.3 there are no options, and the result is a `ModelSpec`.
    """
    return installed.builtin.build_model(flavor, **options)


def normal(std: float) -> dict[str, Callable[..., object]]:
    """Return a `param_init` that draws a module's weight from a normal distribution."""
    return {"weight": partial(nn.init.normal_, std=std)}
