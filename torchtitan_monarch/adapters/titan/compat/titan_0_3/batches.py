"""TorchTitan 0.3's batches are pairs of inputs and labels already, as the runtime's are."""

from collections.abc import Mapping

import torch
from torchtitan.components.dataloader import BaseDataLoader

from torchtitan_monarch.ft.replica.readers import Batch


def shape_of(arguments: Mapping[str, int]) -> tuple[int, int]:
    return arguments["local_batch_size"], arguments["seq_len"]


def of_rows(
    config: BaseDataLoader.Config, inputs: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor
) -> Batch:
    return {"input": inputs, "positions": positions}, labels


def to_pair(batch: Batch, num_rows: int | None = None) -> Batch:
    return batch


def from_pair(pair: Batch) -> Batch:
    """Copy the inputs, because the trainer changes the dictionary that it is given."""
    return dict(pair[0]), pair[1]


def build_loader(config: BaseDataLoader.Config, arguments: Mapping[str, object]) -> BaseDataLoader:
    return config.build(**arguments)
