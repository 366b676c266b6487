"""The outer state under a checkpoint's keys, shaped and sharded like the weights that it belongs to."""

from collections.abc import Callable, Collection

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.fragment import WeightSlice
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import Contents
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store.schemas import JobLayout


def rank_key(rank: int, name: str) -> str:
    """For what differs between ranks, because DCP keeps only one rank's copy of a plain value."""
    return f"outer.rank{rank}.{name}"


def copy_to_host(state: SharedState) -> dict[str, torch.Tensor]:
    return state.method.checkpoint_tensors()


def load(state: SharedState, stored: Collection[str], fill: Callable[[Contents], None]) -> None:
    state.method.load_checkpoint_tensors(stored, fill)


def slices(state: SharedState, kind: str) -> list[tuple[WeightSlice, torch.Tensor]]:
    return state.method.slices_of_kind(kind)


def layout_of(
    state: SharedState, settings: FaultToleranceConfig, data_spec: DataSpec, data_rank: int, ranks: Ranks
) -> JobLayout:
    weights = state.model.trained | state.model.averaged | state.model.copied
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    shards = [
        (name, tensors.local(tensor).numel(), str(getattr(tensor, "placements", "")))
        for name, tensor in weights.items()
    ]
    data_ranks, all_shapes, all_shards = zip(*ranks.gather((data_rank, shapes, hash_of(shards))), strict=True)
    return JobLayout(
        num_ranks=ranks.size,
        num_replicas=settings.num_replicas,
        semi_sync_method=settings.semi_sync_method,
        sync_steps=settings.sync_steps,
        num_fragments=settings.num_fragments,
        data_ranks=data_ranks,
        model=hash_of(sorted({pair for each in all_shapes for pair in each.items()})),
        sharding=hash_of((data_ranks, all_shards)),
        is_indexed=data_spec.is_indexed,
        batch_tokens=data_spec.pass_tokens // data_spec.batches_per_pass,
    )
