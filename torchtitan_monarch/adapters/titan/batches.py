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


def document_starts(pair: Batch) -> list[int] | None:
    """Return the tokens at which attention starts again, or None unless the microbatch is plain text."""
    batch = pair[0]["microbatch"]
    if type(batch) is not TokenizedTrainingMicrobatch or batch.model_kwargs or batch.labels.ndim != 1:
        return None
    return (batch.positions == 0).nonzero().flatten().tolist()


def part_of(pair: Batch, start: int, end: int, size: int, row_length: int) -> Batch:
    """Return some of a microbatch's tokens, padded to `size` with tokens that count nowhere."""
    batch = from_pair(pair)
    num_padded = size - (end - start)

    def part(tokens: torch.Tensor, padding: int) -> torch.Tensor:
        return torch.cat([tokens[start:end], tokens.new_full((num_padded,), padding)])

    labels = part(batch.labels, IGNORE_INDEX)
    padding_mask = part(batch.padding_mask, True)
    positions = part(batch.positions, 0)
    positions[end - start :] = torch.arange(num_padded) % row_length
    depth = batch.loss_token_counts.numel() - 1
    loss_counts, routing_counts = _count_tokens(labels, positions, padding_mask, depth)
    return to_pair(
        TokenizedTrainingMicrobatch(
            input=part(batch.input, 0),
            labels=labels,
            positions=positions,
            padding_mask=padding_mask,
            loss_token_counts=loss_counts.view_as(batch.loss_token_counts),
            routing_token_counts=routing_counts.view_as(batch.routing_token_counts),
        )
    )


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
