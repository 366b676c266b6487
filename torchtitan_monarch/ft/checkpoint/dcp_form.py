"""The ordinary form of a checkpoint: torch's DCP layout, which plain TorchTitan can load.

`dcp.save` runs collectives between its phases, so one rank on frozen storage would hang the others. Here the
phases are separate calls with no collective in them, and the caller decides how the ranks fail together.
"""

import contextlib
import io
import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.context import cause_of
from torchtitan_monarch.ft.checkpoint.interfaces import Contents
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import files
from torchtitan_monarch.store.schemas import Form


class WrittenFiles(NamedTuple):
    """What one rank has written into a draft."""

    checksums: dict[str, str]
    """The checksum of each file, by the file's name."""

    results: list[WriteResult]
    """Where each of DCP's items lies in those files."""

    def plus(self, other: "WrittenFiles") -> "WrittenFiles":
        return WrittenFiles(self.checksums | other.checksums, self.results + other.results)


class _ChecksummedFiles(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Generator[io.IOBase, None, None]:
        with files.create(Path(path)) as stream:
            yield stream
        self.checksums[Path(path).name] = stream.checksum


class _HostCopyPlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[object, torch.Tensor | io.BytesIO] = {}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        return self.copies[write_item.index]


class DcpCopy:
    """One rank's part of a checkpoint, in host memory. Call `share_out`, `write`, `finish` and `free`."""

    form: Form = "dcp"

    def __init__(self, live: Contents, copied: Contents) -> None:
        """Copy the tensors of `live`. Those of `copied` are host copies already, and are kept as they are."""
        states = {
            key: each.state_dict() if isinstance(each, Stateful) else each for key, each in live.items()
        }
        source = dcp.DefaultSavePlanner()
        source.set_up_planner(states | copied)
        self._plan = source.create_local_plan()
        self._planner = _HostCopyPlanner()
        for item in self._plan.items:
            data = source.resolve_data(item)
            if isinstance(data, torch.Tensor) and item.index.fqn not in copied:
                # Each view is copied by itself. Torch's own staging cannot copy a view with an offset.
                data = data.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._planner.copies[item.index] = data

    def share_out(self, ranks: Ranks) -> None:
        """Agree on who writes what several ranks hold. Each rank works out the same answer."""
        plans, self._metadata = self._planner.create_global_plan(ranks.gather(self._plan))
        self._plan = dcp.FileSystemWriter("").prepare_global_plan(plans)[ranks.rank]
        self._planner.copies = {item.index: self._planner.copies[item.index] for item in self._plan.items}

    @property
    def items(self) -> list[WriteItem]:
        return self._plan.items

    def write(self, folder: Path, items: list[WriteItem] | None = None, label: str = "") -> WrittenFiles:
        """Write all of this rank's items, or only those items, in a file whose name has that label."""
        writer, written = _open_writer(folder)
        names = replace(self._plan.storage_data, prefix=self._plan.storage_data.prefix + label)
        plan = replace(self._plan, items=self.items if items is None else items, storage_data=names)
        results = writer.write_data(plan, self._planner).wait()
        return WrittenFiles(written.checksums, results)

    def finish(self, folder: Path, written: Sequence[WrittenFiles]) -> dict[str, str]:
        """Write DCP's index of what every rank has written, and return its checksum. One rank calls this."""
        writer, _ = _open_writer(folder)
        writer.finish(self._metadata, [each.results for each in written])
        return {".metadata": files.checksum(folder / ".metadata")}

    def free(self) -> None:
        self._planner.copies = {}


def _open_writer(folder: Path) -> tuple[dcp.FileSystemWriter, _ChecksummedFiles]:
    written = _ChecksummedFiles()
    writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = written
    return writer, written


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
