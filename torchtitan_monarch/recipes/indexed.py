"""A dataloader over one global order of samples, which does not depend on the number of ranks."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader
from torchtitan_monarch.config.schema import require_at_least
from torchtitan_monarch.data import files
from torchtitan_monarch.data.documents import START_AGAIN
from torchtitan_monarch.data.order import Split
from torchtitan_monarch.data.sources import Format, Source, TokenDtype, check_source
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.loader_config import LoaderConfig
from torchtitan_monarch.recipes.mixture import Mixture
from torchtitan_monarch.store import loader_state
from torchtitan_monarch.store.cursors import StateDict

__all__ = ["IndexedLoader", "Source"]

logger = logging.getLogger(__name__)


class IndexedLoader(BaseDataLoader):
    """Reads samples by their numbers, so that a resume may change the ranks and the batch size.

    Of each `dp_world_size * local_batch_size` samples, a rank reads only its own `local_batch_size`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(LoaderConfig):
        """The settings of `[dataloader]` with `type = "indexed"`."""

        is_indexed: ClassVar[bool] = True

        dataset: str = "indexed"
        """Only a label. `dataset_path` or `sources` chooses the data."""

        dataset_path: str | None = None
        """The one source: a file, a folder, a glob, or what comes before Megatron's `.bin` and `.idx`."""

        sources: list[Source] = field(default_factory=list)
        """The sources of a mixture, in place of `dataset_path`."""

        format: Format = "auto"
        """`auto` goes by each file's suffix and first bytes. Conversations need `chat`."""

        text_field: str | None = None
        """The JSON field or Parquet column to read. Unset, it is `text`, and for `chat` it is
        `messages` or `conversations`."""

        token_dtype: TokenDtype | None = None
        """The type of the ids in token files that have no header or index."""

        vocab_size: int | None = None
        """Ids in token files must be below this. Unset, it is the tokenizer's size."""

        eos_id: int | None = None
        """The id that ends a document in token files with no index. Unset, it is the tokenizer's,
        unless `vocab_size` differs from that tokenizer's."""

        shuffle: bool = True
        """Give the samples of each source in a new random order in each pass."""

        seed: int = 0
        """Chooses that order."""

        infinite: bool = True
        """Go on after the first epoch."""

        split: Split = "all"
        """`validation` is the held-out samples, and `train` is the others."""

        holdout_every: int = 50
        """One sample in this many is held out."""

        cache_folder: str | None = None
        """Where tokenized documents are kept. Runs may share it. Unset, it is `prepared` in `dump_folder`."""

        max_skipped_lines: int | None = None
        """Bad lines that may be skipped, over all files. Unset, it is
        `fault_tolerance.max_skipped_batches`."""

        _run_dir: str | None = None
        """The job's `dump_folder`, which keeps the date for a chat template. The plugin sets it."""

        @property
        def run_dir(self) -> Path | None:
            return None if self._run_dir is None else Path(self._run_dir)

        def __post_init__(self) -> None:
            LoaderConfig.__post_init__(self)
            require_at_least("dataloader", self, holdout_every=2, vocab_size=1, eos_id=0, max_skipped_lines=0)
            if self.dataset_path is not None and self.sources:
                raise ConfigError(
                    "dataloader has both dataset_path and sources; make the path one more source."
                )
            paths = [self.dataset_path, *(source.path for source in self.sources)]
            if any(path is not None and not path.strip() for path in paths):
                raise ConfigError("a path of the dataloader is empty; name a file, a folder or a glob.")
            for number, source in enumerate(self.sources):
                require_at_least(f"dataloader.sources.{number}", source, weight=0)
                if (source.weight is None) != (self.sources[0].weight is None):
                    raise ConfigError("only some of dataloader.sources have a weight; give all one, or none.")
            if self.sources and all(source.weight == 0 for source in self.sources):
                raise ConfigError("every weight in dataloader.sources is 0; raise one.")

        def resolved_sources(self) -> list[Source]:
            """Return the sources that are read, with their unset settings taken from this table."""
            if self.dataset_path is None and not self.sources:
                raise ConfigError(
                    "The dataloader has no data; set dataloader.dataset_path or dataloader.sources."
                )
            return [
                replace(
                    source,
                    format=source.format or self.format,
                    text_field=source.text_field or self.text_field,
                    token_dtype=source.token_dtype or self.token_dtype,
                )
                for source in self.sources or [Source(path=self.dataset_path or "")]
                if source.weight != 0
            ]

        def check(self, num_shards: int = 1) -> None:
            """Refuse missing or damaged files. Any number of ranks can share any data."""
            for source in self.resolved_sources():
                check_source(source)

        def describe(self) -> list[str]:
            """Return the lines about the files, for a host that has no tokenizer."""
            chosen = [(source.path, files.choose(source.path)) for source in self.resolved_sources()]
            return [f"{path}: {line}" for path, selection in chosen for line in selection.describe()]

        def prepare(
            self, tokenizer: BaseTokenizer, seq_len: int, report_progress: Callable[[str], None]
        ) -> list[str]:
            """Check the files, and tokenize those that need it. Return what is read and left out."""
            return Mixture(self, tokenizer, seq_len, report_progress).describe()

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: BaseTokenizer,
        **arguments: object,
    ) -> None:
        self.config = config
        self.dp_world_size = dp_world_size
        self.dp_rank = dp_rank
        self._shape = installed.batches.shape_of(arguments)
        self._mixture = Mixture(config, tokenizer, self._shape[1], lambda line: logger.info("data: %s", line))
        self._next_sample = 0

    @property
    def samples_per_epoch(self) -> int:
        return self._mixture.samples_per_epoch

    @property
    def num_samples(self) -> int | None:
        return None if self.config.infinite else self.samples_per_epoch

    @property
    def next_sample(self) -> int:
        return self._next_sample

    def seek_sample(self, sample: int) -> None:
        """Start rank 0's next batch with this sample, also in an iterator that is in use."""
        self._next_sample = sample

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        if self.num_samples is not None and self._next_sample >= self.num_samples:
            raise StopIteration
        num_rows = self._shape[0]
        batch = self._batch(self._next_sample + self.dp_rank * num_rows)
        self._next_sample += self.dp_world_size * num_rows
        return batch

    def _batch(self, first: int) -> object:
        num_rows, seq_len = self._shape
        ids = np.zeros((num_rows, seq_len + 1), np.int32)
        starts = np.zeros(ids.shape, bool)
        counts = np.zeros(ids.shape, bool)
        # Past the end of the data, rows stay empty and do not count.
        num_filled = num_rows if self.num_samples is None else min(num_rows, self.num_samples - first)
        for row in range(num_filled):
            span = self._mixture.read(first + row)
            length = len(span.ids)
            ids[row, :length] = span.ids
            starts[row, :length] = span.starts
            counts[row, :length] = span.counts
        columns = np.arange(seq_len, dtype=np.int32)
        positions = columns - np.maximum.accumulate(columns * starts[:, :-1], axis=1)
        labels = np.where(counts[:, 1:], ids[:, 1:], IGNORE_INDEX)
        tensors = [torch.from_numpy(array.astype(np.int64)) for array in (ids[:, :-1], positions, labels)]
        return installed.batches.of_rows(self.config, *tensors)

    def state_dict(self) -> StateDict:
        state = loader_state.StoredIndexedState(
            next_sample=self._next_sample, fingerprint=self._mixture.encoded_fingerprint
        )
        return loader_state.encode_indexed_state(state)

    def load_state_dict(self, state_dict: StateDict) -> None:
        if not state_dict:
            return
        if "next_sample" not in state_dict:
            raise ConfigError(
                f"This run was saved with another dataloader.type; set that back, {START_AGAIN}."
            )
        saved = loader_state.decode_indexed_state(state_dict)
        self._mixture = self._mixture.as_saved(saved.fingerprint)
        self._next_sample = saved.next_sample
