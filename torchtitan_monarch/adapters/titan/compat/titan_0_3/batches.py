"""TorchTitan 0.3's batches are pairs of inputs and labels already, as the runtime's are."""

from collections.abc import Mapping

import torch
from torchtitan.components.dataloader import BaseDataLoader

from torchtitan_monarch.ft.replica.readers import IGNORED_LABEL, Batch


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


def document_starts(pair: Batch) -> list[int] | None:
    """Only whole rows can be taken out of a batch."""
    inputs, labels = pair
    is_text = inputs.keys() <= {"input", "positions"} and labels.ndim == 2
    if not is_text or any(each.shape != labels.shape for each in inputs.values()):
        return None
    return list(range(0, labels.numel(), labels.shape[1]))


def part_of(pair: Batch, start: int, end: int, size: int, row_length: int) -> Batch:
    """A batch has no mask for padding, so other rows with ignored labels fill it."""
    inputs, labels = pair
    rows = torch.arange(start // row_length, (start + size) // row_length) % len(labels)
    labels = labels[rows]
    labels[(end - start) // row_length :] = IGNORED_LABEL
    return {name: each[rows] for name, each in inputs.items()}, labels


def build_loader(config: BaseDataLoader.Config, arguments: Mapping[str, object]) -> BaseDataLoader:
    return config.build(**arguments)
