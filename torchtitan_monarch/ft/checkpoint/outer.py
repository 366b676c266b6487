"""The outer state under a checkpoint's keys, shaped and sharded like the weights that it belongs to."""

from collections.abc import Callable, Collection, Iterator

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
    whole = _empty_tensors(state)
    for key, piece, live in _pieces(state):
        _part(whole[key], piece).copy_(live)
    return whole


def load(state: SharedState, stored: Collection[str], fill: Callable[[Contents], None]) -> None:
    """What the checkpoint lacks, as after a change of the sync method, stays as it is."""
    whole = {key: tensor for key, tensor in _empty_tensors(state).items() if key in stored}
    fill(whole)
    for key, piece, live in _pieces(state):
        if key in whole:
            live.copy_(_part(whole[key], piece))


def slices(state: SharedState, kind: str) -> list[tuple[WeightSlice, torch.Tensor]]:
    """The live tensors of one kind: the `local` weights, the `momentum`, or an `anchor` of another dtype."""
    if kind == "local":
        return [(piece, piece.weights) for fragment in state.anchored for piece, _, _ in fragment.views()]
    return [(piece, live) for key, piece, live in _pieces(state) if key.startswith(f"outer.{kind}.")]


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


def _pieces(state: SharedState) -> Iterator[tuple[str, WeightSlice, torch.Tensor]]:
    for fragment in state.anchored:
        for piece, anchor, momentum in fragment.views():
            name = piece.name.rpartition(".")[0]
            if momentum is not None:
                yield f"outer.momentum.{name}", piece, momentum
            if piece.tensor.dtype != anchor.dtype:
                yield f"outer.anchor.{name}", piece, anchor


def _empty_tensors(state: SharedState) -> dict[str, torch.Tensor]:
    """A rank whose shard of a weight is empty has no key for it."""
    weights = {key: piece.tensor for key, piece, _ in _pieces(state)}
    with torch.no_grad():
        return {
            key: torch.empty_like(each, dtype=torch.float32, device="cpu") for key, each in weights.items()
        }


def _part(whole: torch.Tensor, piece: WeightSlice) -> torch.Tensor:
    return tensors.local(whole)[piece.start : piece.start + piece.count]
