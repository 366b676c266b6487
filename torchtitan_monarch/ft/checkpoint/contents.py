"""Works out what a checkpoint holds under each key, and where in host memory those values are.

A checkpoint has the framework's keys with the global weights in the model's, the method's outer state shaped
like the weights, and the writer's own weights where they differ. Nearly all of that is live tensors, in a new
arrangement. So only the arrangement is noted here, and the writer puts each value together as it writes.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from torchtitan_monarch.ft.checkpoint.context import CheckpointContext, on_each
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy, HostValue, have_same_bits
from torchtitan_monarch.ft.checkpoint.interfaces import Contents, HeldCopy
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.methods.fragment import SliceState, WeightSlice
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.cursor import Cursor, loader_state_in
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.schemas import rank_key


def capture(
    ctx: CheckpointContext, ranks: Ranks, ledger: Ledger, held: HeldCopy | None, *, with_own_work: bool
) -> DcpCopy:
    """Return this rank's part of a checkpoint. Whatever the `held` memory copy lacks is copied now.

    With `with_own_work` the writer's slot can resume exactly where it is, and else from the commit.
    """
    state = ctx.state

    def prepare() -> tuple[RankRecord, Cursor | None]:
        tensors.reshard(state.model_parts)
        state.notice_changes()
        state.trainable.create_state()  # A resume expects optimizer state for every weight in the record.
        changes = state.trainable.changes or None
        if with_own_work:
            return RankRecord(ledger, ctx.progress.uncommitted(), changes), ctx.trainer.cursor()
        committed = ledger.cursors.get(ctx.progress.slot)
        return RankRecord(ledger, None, changes), Cursor.decode(committed) if committed else None

    # A model's `state_dict()` may be a collective, so no rank enters it unless all do.
    record, cursor = on_each(ranks, prepare)
    assigned = ledger.commit.assignment.by_slot.get(ctx.progress.slot)
    loader = loader_state_in(ledger.last_bookmark(assigned.shard if assigned else 0))
    read_contents = functools.partial(ctx.trainer.checkpoint_contents, cursor, loader, ledger.commit.step)
    contents = on_each(ranks, read_contents)

    # What the model's hooks make of the weights must be made again, of the global weights.
    derived, sources = on_each(ranks, lambda: _find_derived(state, contents))
    if not ranks.all(not sources):
        with contextlib.ExitStack() as stack:
            on_each(ranks, lambda: stack.enter_context(_global_weights(state, sources, held)))
            contents |= on_each(ranks, lambda: _clones_of(read_contents(), derived))

    def copy() -> DcpCopy:
        host = HostTensors(held)
        values = _StoredValues(state, host)
        ours = values.add_outer_state()
        ours[rank_key(ctx.rank, "record")] = record.encode()
        if with_own_work:
            ours |= values.add_own_weights(ctx.rank, compares_now=held is None)
        averages = state.inner.averages.contents() if held is None else values.add_averages()
        return DcpCopy(contents | averages | ours, values.value_of)

    with torch.no_grad():
        return on_each(ranks, copy)


class _Place(NamedTuple):
    """Two contiguous tensors that are alive at once have one place only if they are the same elements."""

    device: torch.device
    address: int
    num_elements: int
    dtype: torch.dtype


def _place_of(tensor: torch.Tensor) -> _Place | None:
    """Return None unless this rank's shard is plain, consecutive bytes."""
    shard = tensors.shard_of(tensor)
    is_plain = type(shard) in (torch.Tensor, torch.nn.Parameter) and shard.layout == torch.strided
    if not is_plain or shard.is_quantized or not shard.is_contiguous() or not shard.numel():
        return None
    return _Place(shard.device, shard.data_ptr(), shard.numel(), shard.dtype)


class HostTensors:
    """Gives the present values of live tensors in host memory, where training does not change them."""

    def __init__(self, held: HeldCopy | None) -> None:
        self._held = held
        self._known: dict[_Place, torch.Tensor] = {}
        """Tied weights, and anchors that have two keys, are copied only once."""

    def of(self, live: torch.Tensor) -> torch.Tensor:
        """A view of the memory copy has its values only once that copy is complete."""
        live = tensors.shard_of(live)
        place = _place_of(live)
        if place is None:
            return _copy_to_host(live)
        if place not in self._known:
            view = self._held.host_view(live) if self._held else None
            self._known[place] = _copy_to_host(live) if view is None else _on_own_storage(view, live.dtype)
        return self._known[place].view(live.shape)


def _copy_to_host(live: torch.Tensor) -> torch.Tensor:
    return live.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _on_own_storage(view: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the same memory as a whole storage, since `torch.save` writes all of a view's storage."""
    return torch.from_numpy(view.view(-1).view(torch.uint8).numpy()).view(dtype)


class _StoredValues:
    """Knows the keys whose values are not those of the tensor that stands under the key."""

    def __init__(self, state: SharedState, host: HostTensors) -> None:
        self._state = state
        self._host = host
        self._by_key: dict[str, HostValue] = {}
        self._anchors: dict[_Place | None, dict[int, torch.Tensor]] = {}
        """For each weight that has anchors, those of its slices, by their starts and in order."""

        for piece, anchor, _ in sorted(_anchored_slices(state), key=lambda each: each.piece.start):
            self._anchors.setdefault(_place_of(piece.tensor), {})[piece.start] = anchor
        self._anchors.pop(None, None)

    def add_outer_state(self) -> Contents:
        """Return the method's keys. Under each stands its weight, whose shape and sharding the key has."""
        slices: dict[str, list[tuple[WeightSlice, torch.Tensor]]] = {}
        stored = self._state.method.stored_slices()
        for key, piece, live in sorted(stored, key=lambda each: each[1].start):
            slices.setdefault(key, []).append((piece, live))
        for key, pairs in slices.items():
            self._by_key[key] = HostValue([self._host.of(live) for _, live in pairs], torch.float32)
        return {key: pairs[0][0].tensor for key, pairs in slices.items()}

    def add_averages(self) -> Contents:
        """Return the keys of the weights' averages. Only a memory copy has waited for their last update."""
        contents, elsewhere = self._state.inner.averages.contents_in_place()
        for key, average in elsewhere.items():
            self._by_key[key] = HostValue([self._host.of(average)], average.dtype)
        return contents

    def add_own_weights(self, rank: int, *, compares_now: bool) -> Contents:
        """Return a key for each slice of the replica's own weights, which is stored only if it differs.

        Comparing now spares the copy of a slice that is left out. Otherwise the writer compares.
        """
        contents: Contents = {}
        for piece, anchor, _ in _anchored_slices(self._state):
            weights = piece.weights
            if compares_now and have_same_bits(weights, anchor):
                continue
            key = rank_key(rank, f"local.{piece.name}")
            default = None if compares_now else self._host.of(anchor)
            self._by_key[key] = HostValue([self._host.of(weights)], weights.dtype, default)
            contents[key] = weights
        return contents

    def value_of(self, key: str, shard: torch.Tensor) -> HostValue:
        if key in self._by_key:
            return self._by_key[key]
        slices = self._anchors.get(_place_of(shard), {0: shard}).values()
        return HostValue([self._host.of(each) for each in slices], shard.dtype)


def _anchored_slices(state: SharedState) -> list[SliceState]:
    return [each for fragment in state.anchored for each in fragment.slices()]


# Values that a model's hooks derive from its weights, as TorchTitan 0.3 splits a fused weight


def _find_derived(state: SharedState, contents: Contents) -> tuple[list[str], set[str]]:
    """Return the keys of the model's tensors that are no parameter or buffer, and the weights behind them.

    A hook makes keys under its module's name, from that module's weights. A hook that renames as well leaves
    its weight without a key. Only weights that have anchors count.
    """
    anchored = {each.piece.weight_name: each.piece.tensor for each in _anchored_slices(state)}
    own = {_place_of(each) for part in state.model_parts for each in (*part.parameters(), *part.buffers())}
    places = {
        key: _place_of(value)
        for key, value in contents.items()
        if isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
    }
    unknown = (key for key, place in places.items() if place is None or place not in own)
    derived = [key for key in unknown if tensors.shard_of(contents[key]).numel()]  # A shard may be empty.
    with_key = set(places.values()) - {None}
    sources = {name for name, weight in anchored.items() if _place_of(weight) not in with_key}
    names = state.model.trained | state.model.averaged | state.model.copied
    for module in {_module_of(key, names) for key in derived}:
        sources |= {name for name in anchored if name.startswith(module)}
    return derived, sources


def _module_of(key: str, names: Collection[str]) -> str:
    """Return the longest start of the key, up to a dot, with which the name of some weight starts."""
    prefix = key
    while prefix:
        prefix = prefix.rpartition(".")[0]
        if any(name.startswith(f"{prefix}.") for name in names):
            return f"{prefix}."
    return ""


@contextlib.contextmanager
def _global_weights(state: SharedState, names: Collection[str], held: HeldCopy | None) -> Iterator[None]:
    if held is not None:
        held.wait()  # The copy must have read the replica's own weights first.
    with state.global_weights(names):
        yield


def _clones_of(contents: Contents, keys: Iterable[str]) -> Contents:
    """A derived value may be a view of its weight, which is about to change back."""
    return {key: contents[key].clone() for key in keys}
