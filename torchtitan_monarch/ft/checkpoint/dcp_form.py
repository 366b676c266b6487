"""The ordinary form: torch's DCP layout, written from host copies with no collective between its calls."""

import contextlib
import io
import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import Contents
from torchtitan_monarch.store import files
from torchtitan_monarch.store.schemas import Form


class _Files(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Generator[io.IOBase, None, None]:
        with files.create(Path(path)) as sink:
            yield sink
        self.checksums[Path(path).name] = sink.checksum


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[object, torch.Tensor | io.BytesIO] = {}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        return self.copies[write_item.index]


class DcpCopy:
    """One rank's share of a checkpoint, in host memory."""

    form: Form = "dcp"

    def __init__(self, live: Contents, copied: Contents) -> None:
        """It keeps the tensors of `copied` as they are, and copies the rest."""
        states = {
            key: each.state_dict() if isinstance(each, Stateful) else each for key, each in live.items()
        }
        source = dcp.DefaultSavePlanner()
        source.set_up_planner(states | copied)
        self._plan = source.create_local_plan()
        self._planner = _Planner()
        for item in self._plan.items:
            data = source.resolve_data(item)
            if isinstance(data, torch.Tensor) and item.index.fqn not in copied:
                # Each view is copied by itself. Torch's own staging cannot copy one with an offset.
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

    def write(
        self, folder: Path, items: list[WriteItem] | None = None, label: str = ""
    ) -> tuple[dict[str, str], list[WriteResult]]:
        """All of it, or those items in a file whose name has that label."""
        writer, written = _writer(folder)
        names = replace(self._plan.storage_data, prefix=self._plan.storage_data.prefix + label)
        plan = replace(self._plan, items=self.items if items is None else items, storage_data=names)
        results = writer.write_data(plan, self._planner).wait()
        return written.checksums, results

    def finish(self, folder: Path, results: Sequence[list[WriteResult]]) -> dict[str, str]:
        _writer(folder)[0].finish(self._metadata, list(results))
        return {".metadata": files.checksum(folder / ".metadata")}

    def free(self) -> None:
        self._planner.copies = {}


def _writer(folder: Path) -> tuple[dcp.FileSystemWriter, _Files]:
    writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = written = _Files()
    return writer, written


def stored_keys(path: Path) -> list[str]:
    return list(dcp.FileSystemReader(path).read_metadata().state_dict_metadata)


def load(path: Path, contents: Contents, ranks: Ranks) -> None:
    try:
        dcp.load(contents, checkpoint_id=path, process_group=ranks.group)
    except CheckpointException as error:
        if isinstance(cause := cause_of(error), OSError):
            raise cause from None
        raise ConfigError(
            f"{path} does not fit this job ({cause}). Use the model and the optimizer that it was saved "
            'with, set checkpoint.exclude_from_loading = ["optimizer"], or choose another dump_folder.'
        ) from None


def cause_of(error: BaseException) -> BaseException:
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
