"""The runtime's batch is a pair of inputs and labels, and this module converts TorchTitan's microbatches.

Import it as `installed.batches`.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torchtitan.components.data import (
    DatasetBuildContext,
    DatasetConfig,
    DatasetIterationPolicy,
    GrainDataLoader,
    TokenizedTrainingMicrobatch,
    TrainingMicrobatch,
)
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from torchtitan_monarch.ft.replica.readers import Batch

BuildArguments = Mapping[str, Any]
"""The keyword arguments with which TorchTitan builds a dataloader."""


def shape_of(arguments: BuildArguments) -> tuple[int, int]:
    """Return the number of rows in a batch, and their length."""
    length = arguments["max_context_length"]
    return arguments["num_tokens_per_microbatch"] // length, length


def of_rows(
    config: BaseDataLoader.Config, inputs: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor
) -> TokenizedTrainingMicrobatch:
    """Pack rows into one microbatch. Each row starts at position 0, so attention stays within it."""
    positions = positions.flatten()
    labels = labels.flatten()
    padding = torch.zeros_like(labels, dtype=torch.bool)
    loss_counts, routing_counts = _count_tokens(labels, positions, padding, config.num_mtp_layers)
    return TokenizedTrainingMicrobatch(
        input=inputs.flatten(),
        labels=labels,
        positions=positions,
        padding_mask=padding,
        loss_token_counts=loss_counts,
        routing_token_counts=routing_counts,
    )


def to_pair(batch: TrainingMicrobatch, num_rows: int | None = None) -> Batch:
    """Wrap a microbatch.

    With `num_rows` the labels get a row for each sample, so that some can be left out.
    """
    labels = batch.labels if num_rows is None else batch.labels.view(num_rows, -1)
    return {"microbatch": batch}, labels


def from_pair(pair: Batch) -> TrainingMicrobatch:
    """Unwrap a microbatch. The runtime may have given the pair other labels, with more of them ignored."""
    inputs, labels = pair
    batch = inputs["microbatch"]
    if labels.data_ptr() == batch.labels.data_ptr():
        return batch
    batch = copy.copy(batch)
    batch.labels = labels.view_as(batch.labels)
    if batch.loss_token_counts.ndim == 0:
        batch.loss_token_counts = (labels != IGNORE_INDEX).sum()
    else:
        depth = len(batch.loss_token_counts) - 1
        counts, _ = _count_tokens(batch.labels, batch.positions, batch.padding_mask, depth)
        batch.loss_token_counts = counts.view_as(batch.loss_token_counts)
    return batch


def _count_tokens(
    labels: torch.Tensor, positions: torch.Tensor, padding: torch.Tensor, num_mtp_layers: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return how many tokens count for the loss, and for the routing, at each depth of prediction."""
    loss_counts, routing_counts = get_mtp_token_counts(
        target_mask=labels != IGNORE_INDEX,
        positions=positions,
        padding_mask=padding,
        num_mtp_layers=num_mtp_layers,
    )
    return loss_counts if num_mtp_layers else loss_counts[0], routing_counts


def build_loader(config: BaseDataLoader.Config, arguments: BuildArguments) -> BaseDataLoader:
    """Build a loader for one shard of the data, which may be finite.

    Grain's loader refuses to shard finite data, because the ranks could end at different steps. The runtime
    copes with that, so the loader is told of one rank, and its dataset of the true number.
    """
    if not isinstance(config, GrainDataLoader.Config) or config.repeat:
        return config.build(**arguments)
    config = dataclasses.replace(config, dataset=_ShardedDataset(config.dataset, arguments["dp_world_size"]))
    return config.build(**{**arguments, "dp_world_size": 1})


@dataclasses.dataclass(frozen=True)
class _ShardedDataset:
    dataset: DatasetConfig
    num_ranks: int

    def build(
        self, *, context: DatasetBuildContext, dataset_iteration_policy: DatasetIterationPolicy
    ) -> object:
        policy = dataclasses.replace(dataset_iteration_policy, dp_world_size=self.num_ranks)
        return self.dataset.build(context=context, dataset_iteration_policy=policy)
