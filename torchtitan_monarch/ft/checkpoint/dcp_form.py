"""The ordinary form of a checkpoint: torch's DCP layout, which plain TorchTitan can load.

`dcp.save` runs collectives between its phases, so one rank on frozen storage would hang the others. Here the
phases are separate calls with no collective in them, and the caller decides how the ranks fail together.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.context import cause_of
from torchtitan_monarch.ft.checkpoint.interfaces import Contents
from torchtitan_monarch.ft.patches import private_names
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import files
from torchtitan_monarch.store.schemas import Form

_WORDS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WrittenFiles(NamedTuple):
    """What one rank has written into a draft."""

    checksums: dict[str, str]
    """The checksum of each file, by the file's name."""

    results: list[WriteResult]
    """Where each of DCP's items lies in those files."""

    def plus(self, other: "WrittenFiles") -> "WrittenFiles":
        return WrittenFiles(self.checksums | other.checksums, self.results + other.results)


class HostValue(NamedTuple):
    """A tensor of a checkpoint, as the slices in host memory from which it is made when it is written."""

    slices: list[torch.Tensor]
    dtype: torch.dtype
    default: torch.Tensor | None = None
    """What a resume has in place of the only slice. If that is the same, the key is left out."""

    def is_redundant(self) -> bool:
        return self.default is not None and have_same_bits(self.slices[0], self.default)

    def assemble(self, shape: torch.Size) -> torch.Tensor:
        """Return the tensor. It takes new memory only if it has several slices, or another dtype."""
        first = self.slices[0]
        if len(self.slices) == 1 and first.dtype == self.dtype:
            return first if first.shape == shape else first.view(shape)
        whole = torch.empty(shape, dtype=self.dtype)
        places = whole.view(-1).split([each.numel() for each in self.slices])
        for place, values in zip(places, self.slices, strict=True):
            place.copy_(values.view(-1))
        return whole


def have_same_bits(weights: torch.Tensor, anchor: torch.Tensor) -> bool:
    """Return whether these flat weights are what setting them to the anchor would make them."""
    words = _WORDS_BY_SIZE.get(weights.element_size(), torch.uint8)
    return torch.equal(weights.view(words), anchor.to(weights).view(words))


class DcpCopy:
    """One rank's part of a checkpoint, in host memory. Call `share_out`, `write`, `finish` and `free`."""

    form: Form = "dcp"

    def __init__(self, live: Contents, value_of: Callable[[str, torch.Tensor], HostValue]) -> None:
        """`value_of` takes a key and this rank's shard of its tensor, and returns what to store there."""
        states = {
            key: each.state_dict() if isinstance(each, Stateful) else each for key, each in live.items()
        }
        self._planner = dcp.DefaultSavePlanner()
        self._planner.set_up_planner(states)
        self._plan = self._planner.create_local_plan()
        self._values: dict[MetadataIndex, HostValue | bytes] = {}
        pickled: dict[str, bytes] = {}
        for item in self._plan.items:
            if item.tensor_data is None:
                self._values[item.index] = _pickle(self._planner.state_dict[item.index.fqn], pickled)
                continue
            shard = self._planner.resolve_data(item)
            assert isinstance(shard, torch.Tensor)
            value = value_of(item.index.fqn, shard)
            self._values[item.index] = value
            item.tensor_data.properties.dtype = value.dtype
            item.tensor_data.properties.requires_grad = False
        self._planner.state_dict = {}  # It may hold tensors that hooks have made on the device.

    def share_out(self, ranks: Ranks) -> None:
        """Agree on who writes what several ranks hold. Each rank works out the same answer."""
        plans, self._metadata = self._planner.create_global_plan(ranks.gather(self._plan))
        self._plan = plans[ranks.rank]
        self._rank = ranks.rank
        self._values = {item.index: self._values[item.index] for item in self._plan.items}

    def drop_redundant(self) -> None:
        """Leave out the keys that a resume does not need. Call this before `share_out`, if at all."""
        values = self._values.items()
        dropped = {index.fqn for index, each in values if isinstance(each, HostValue) and each.is_redundant()}
        self._plan = replace(
            self._plan,
            items=[item for item in self._plan.items if item.index.fqn not in dropped],
            planner_data={key: path for key, path in self._plan.planner_data.items() if key not in dropped},
        )

    @property
    def items(self) -> list[WriteItem]:
        return self._plan.items

    def write(self, folder: Path, items: list[WriteItem] | None = None, label: str = "") -> WrittenFiles:
        """Write all of this rank's items, or only those items, in a file whose name has that label."""
        name = f"__{self._rank}_{label}0.distcp"
        results = []
        with files.create(folder / name) as stream:
            for item in self.items if items is None else items:
                offset = stream.tell()
                self._write_item(item, stream)
                if stream.problem:
                    break
                length = stream.tell() - offset
                location = private_names.dcp_location(name, offset, length)
                results.append(WriteResult(item.index, length, location))
        return WrittenFiles({name: stream.checksum}, results)

    def finish(self, folder: Path, written: Sequence[WrittenFiles]) -> dict[str, str]:
        """Write DCP's index of what every rank has written, and return its checksum. One rank calls this."""
        dcp.FileSystemWriter(folder).finish(self._metadata, [each.results for each in written])
        return {".metadata": files.checksum(folder / ".metadata")}

    def free(self) -> None:
        self._values = {}

    def _write_item(self, item: WriteItem, stream: files.ChecksumWriter) -> None:
        value = self._values[item.index]
        if isinstance(value, bytes):
            stream.write(value)
            return
        assert item.tensor_data is not None
        torch.save(value.assemble(item.tensor_data.chunk.sizes), stream)  # type: ignore[arg-type]


def _pickle(value: object, known: dict[str, bytes]) -> bytes:
    """Return the value as DCP stores it. An optimizer repeats a few `known` settings for every weight."""
    key = repr(value) if _is_literal(value) else None
    if key in known:
        return known[key]
    buffer = io.BytesIO()
    torch.save(value, buffer)
    if key is not None:
        known[key] = buffer.getvalue()
    return buffer.getvalue()


def _is_literal(value: object) -> bool:
    if type(value) is tuple or type(value) is list:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def stored_keys(path: Path) -> list[str]:
    return list(dcp.FileSystemReader(path).read_metadata().state_dict_metadata)


def load(path: Path, contents: Contents, ranks: Ranks) -> None:
    """Fill in `contents` from a checkpoint, resharding as needed. Every rank calls this."""
    try:
        dcp.load(contents, checkpoint_id=path, process_group=ranks.group)
    except CheckpointException as error:
        cause = cause_of(error)
        if isinstance(cause, OSError):
            raise cause from None
        raise ConfigError(
            f"{path} does not fit this job ({cause}). Use the model and the optimizer that it was saved "
            'with, set checkpoint.exclude_from_loading = ["optimizer"], or choose another dump_folder.'
        ) from None
