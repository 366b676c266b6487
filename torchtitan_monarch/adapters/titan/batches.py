"""TorchTitan 0.4's microbatches, to and from the runtime's pairs of inputs and labels."""

import copy
import dataclasses
from typing import Any

import torch
from torchtitan.components.data import GrainDataLoader, TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from torchtitan_monarch.ft.replica.readers import Batch


def shape_of(arguments: dict[str, Any]) -> tuple[int, int]:
    """The rows of a batch and their length, from the arguments that a loader is built with."""
    length = arguments["max_context_length"]
    return arguments["num_tokens_per_microbatch"] // length, length


def of_rows(config: Any, inputs: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor) -> Any:
    """Each row starts at position 0, so attention does not cross from one to the next."""
    positions, labels = positions.flatten(), labels.flatten()
    padding = torch.zeros_like(labels, dtype=torch.bool)
    loss_counts, routing_counts = _counts(labels, positions, padding, config.num_mtp_layers)
    return TokenizedTrainingMicrobatch(
        input=inputs.flatten(),
        labels=labels,
        positions=positions,
        padding_mask=padding,
        loss_token_counts=loss_counts,
        routing_token_counts=routing_counts,
    )


def to_pair(batch: Any, num_rows: int | None = None) -> Batch:
    """With `num_rows`, the labels have a row for each sample, so that the last samples can be left out."""
    return {"microbatch": batch}, batch.labels if num_rows is None else batch.labels.view(num_rows, -1)


def from_pair(pair: Batch) -> Any:
    """The pair may have other labels than the microbatch, with more of them ignored."""
    batch, labels = pair[0]["microbatch"], pair[1]
    if labels.data_ptr() == batch.labels.data_ptr():
        return batch
    batch = copy.copy(batch)
    batch.labels = labels.view_as(batch.labels)
    if batch.loss_token_counts.ndim == 0:
        batch.loss_token_counts = (labels != IGNORE_INDEX).sum()
    else:
        depth = len(batch.loss_token_counts) - 1
        counts, _ = _counts(batch.labels, batch.positions, batch.padding_mask, depth)
        batch.loss_token_counts = counts.view_as(batch.loss_token_counts)
    return batch


def _counts(
    labels: torch.Tensor, positions: torch.Tensor, padding: torch.Tensor, num_mtp_layers: int
) -> tuple[torch.Tensor, torch.Tensor]:
    loss_counts, routing_counts = get_mtp_token_counts(
        target_mask=labels != IGNORE_INDEX,
        positions=positions,
        padding_mask=padding,
        num_mtp_layers=num_mtp_layers,
    )
    return loss_counts if num_mtp_layers else loss_counts[0], routing_counts


def build_loader(config: Any, arguments: dict[str, Any]) -> Any:
    """Grain's loader refuses to cut finite data, lest the ranks end at different steps. Ours may."""
    if not isinstance(config, GrainDataLoader.Config) or config.repeat:
        return config.build(**arguments)
    config = dataclasses.replace(config, dataset=_Cut(config.dataset, arguments["dp_world_size"]))
    return config.build(**{**arguments, "dp_world_size": 1})


@dataclasses.dataclass(frozen=True)
class _Cut:
    dataset: Any
    num_ranks: int

    def build(self, *, context: Any, dataset_iteration_policy: Any) -> Any:
        policy = dataclasses.replace(dataset_iteration_policy, dp_world_size=self.num_ranks)
        return self.dataset.build(context=context, dataset_iteration_policy=policy)
