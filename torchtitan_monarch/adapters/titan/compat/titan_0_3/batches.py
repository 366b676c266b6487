"""TorchTitan 0.3's batches, which are the runtime's own pairs of inputs and labels."""

from typing import Any

import torch

from torchtitan_monarch.ft.replica.readers import Batch


def shape_of(arguments: dict[str, Any]) -> tuple[int, int]:
    """The rows of a batch and their length, from the arguments that a loader is built with."""
    return arguments["local_batch_size"], arguments["seq_len"]


def of_rows(config: Any, inputs: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor) -> Batch:
    return {"input": inputs, "positions": positions}, labels


def to_pair(batch: Batch, num_rows: int | None = None) -> Batch:
    return batch


def from_pair(pair: Batch) -> Batch:
    """The trainer changes the dictionary that it is given."""
    return dict(pair[0]), pair[1]


def build_loader(config: Any, arguments: dict[str, Any]) -> Any:
    return config.build(**arguments)
