"""Reads a checkpoint in which another version of the framework had the weights in other pieces.

Each rank reads the sources of one tensor whole, and keeps its own shard of the result.
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

import torch

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import Contents, Fusion
from torchtitan_monarch.ft.methods.fragment import SPAN_ELEMENTS, WeightSlice
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store.schemas import rank_key
from torchtitan_monarch.store.tensors import DcpReader, copy_shard, is_weight

# Splits a key into what comes before a weight's name, the name, and what comes after.
_KEY = re.compile(r"(optimizer\.state\.)(.+)(\.\w+)|(outer\.(?:momentum|anchor)\.|)(.+)()")


class FusingReader:
    """Presents a checkpoint as this version of the framework would have written it. Nothing is rewritten."""

    def __init__(self, path: Path, fusions: dict[str, Fusion]) -> None:
        self._path = path
        self._stored = DcpReader.at(path)
        self._fusions = fusions
        by_first = {fusion.sources[0]: (name, fusion) for name, fusion in fusions.items()}
        self.made: dict[str, Fusion] = {}
        """How to make each tensor that is stored in other pieces, moments included, by its new key."""

        for key in self._stored.tensors:
            match = _KEY.fullmatch(key)
            assert match is not None
            before, source, after = (group for group in match.groups() if group is not None)
            if source in by_first:
                name, fusion = by_first[source]
                keys = tuple(before + each + after for each in fusion.sources)
                self.made[before + name + after] = Fusion(keys, fusion.fuse)

    def check(self, live: dict[str, torch.Size]) -> None:
        """Refuse the checkpoint unless its weights, once fused, are exactly the model's."""
        stored = {key: entry.size for key, entry in self._stored.tensors.items() if is_weight(key)}
        for name, fusion in self._fusions.items():
            try:
                parts = [torch.empty(stored[source], device="meta") for source in fusion.sources]
                stored[name] = fusion.fuse(parts).shape
            except (KeyError, RuntimeError):  # Its sources then stay, and are named below.
                continue
            for source in fusion.sources:
                del stored[source]
        differing = [name for name in live | stored if live.get(name) != stored.get(name)]
        if differing:
            name = min(differing)
            old = tuple(stored[name]) if name in stored else "absent"
            new = tuple(live[name]) if name in live else "absent"
            raise ConfigError(
                f"{self._path} cannot be migrated to this model: {name} is {old} there, and {new} "
                "here. It is unchanged. Use the model, or the framework's version, that it was saved with."
            )

    def fill(self, contents: Contents, load: Callable[[Contents], None]) -> None:
        """Fill in the fused tensors, and have `load` fill in whatever is stored as it is."""
        rest = self._fill_made(contents, "")
        load(rest)
        _merge(contents, rest)

    def load_slices(self, state: SharedState, kind: str) -> None:
        """Load a kind that each rank stored flat, by slices: `local`, `momentum` or `anchor`."""
        pieces = itertools.groupby(state.method.slices_of_kind(kind), lambda pair: _weight_of(pair[0]))
        for name, group in pieces:
            fusion = self._fusions.get(name)
            if fusion is None or self._sharded_like(name):  # The parameter was fused already.
                whole = self._from_slices(name, kind)
            else:
                whole = fusion.fuse([self._from_slices(source, kind) for source in fusion.sources])
            slices = list(group)
            with torch.no_grad():
                shard = torch.empty_like(slices[0][0].tensor, dtype=whole.dtype)
            copy_shard(shard, whole)
            for piece, live in slices:
                live.copy_(tensors.local(shard)[piece.start : piece.start + piece.count])

    def _fill_made(self, contents: Contents, prefix: str) -> Contents:
        """Fill in the tensors that have to be fused, and return the other contents."""
        rest: Contents = {}
        for key, value in contents.items():
            if isinstance(value, dict):
                rest[key] = self._fill_made(value, f"{prefix}{key}.")
            elif prefix + key in self.made:
                copy_shard(value, self._read(prefix + key))
            else:
                rest[key] = value
        return rest

    def _read(self, key: str) -> torch.Tensor:
        if key not in self.made:
            return self._stored.read(key)
        parts = [self._stored.read(source) for source in self.made[key].sources]
        # A scalar is a count of optimizer steps, which is the same for all the sources.
        return self.made[key].fuse(parts) if parts[0].ndim else parts[0]

    def _from_slices(self, name: str, kind: str) -> torch.Tensor:
        """Assemble a whole tensor from the ranks' flat slices.

        Where no slice is stored, the momentum is zero, and the other kinds equal the global weights.
        """
        whole = self._read(name).float()
        if kind == "momentum":
            whole.zero_()
        for rank, part in self._stored.shards(self._sharded_like(name) or name, whole):
            flat = part.flatten()
            for index, span in enumerate(flat.split(SPAN_ELEMENTS)):
                key = rank_key(rank, f"{kind}.{name}.{index}")
                if key in self._stored.tensors:
                    span.copy_(self._stored.read(key))
            part.copy_(flat.view(part.shape))
        return whole

    def _sharded_like(self, name: str) -> str | None:
        """Return the key of a moment of that weight, if any, which shows how the ranks held the weight.

        The weight's own key does not always show that, since the model may have gathered it for the save.
        """
        key = f"optimizer.state.{name}.exp_avg"
        return key if key in self._stored.tensors else None


def _weight_of(piece: WeightSlice) -> str:
    return piece.name.rpartition(".")[0]


def _merge(contents: Contents, loaded: Contents) -> None:
    """Copy loaded values back into `contents`. A load fills tensors in place, but replaces other values."""
    for key, value in loaded.items():
        if isinstance(value, dict):
            _merge(contents[key], value)
        else:
            contents[key] = value
