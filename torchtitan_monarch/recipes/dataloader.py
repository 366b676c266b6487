"""A dataloader for local text that can resume at any batch."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.config.schema import require_at_least
from torchtitan_monarch.data import documents
from torchtitan_monarch.errors import ConfigError

# `check` reads this much in full, and then only the first document of each file.
CHECKED_CHARS = 32 * 2**20


@dataclass(frozen=True, slots=True)
class Cursor:
    """The next token to train on."""

    epoch: int = 0
    file: int = 0
    position: int = 0
    """Where the document starts in its file."""
    document: int = 0
    """Documents before it, in all files. This decides its split and its rank."""
    token: int = 0


class LocalTextLoader(BaseDataLoader):
    """Packs documents into rows of `seq_len` tokens. Ranks take the documents in turn."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset: str = "local_text"
        """Only a label. `dataset_path` chooses the data."""

        dataset_path: str | None = None
        """A file, folder or glob of text, JSON lines or Parquet. Unset, it is the sources of
        Python's standard library."""

        text_field: str = "text"
        """The JSON field or Parquet column that holds the text."""

        infinite: bool = True
        """Start again at the end of the data."""

        split: Literal["all", "train", "validation"] = "all"
        """`validation` is the held-out documents, and `train` is the others."""

        holdout_every: int = 50
        """One document in this many is held out."""

        def __post_init__(self) -> None:
            require_at_least("dataloader", self, holdout_every=2)
            if self.dataset_path is not None and not self.dataset_path.strip():
                raise ConfigError("dataloader.dataset_path is empty; name a file, a folder or a glob.")
            if self.dataset_path is None and self.dataset != "local_text":
                raise ConfigError(
                    f'dataloader.dataset is "{self.dataset}", but this dataloader reads local files; '
                    'set dataloader.dataset_path, or dataloader.type = "huggingface".'
                )

        def check(self, num_shards: int = 1) -> None:
            """Refuse data that is missing, malformed, or too little for `num_shards` ranks."""
            num_chars = num_documents = 0
            for file in _files(self):
                for _, text in _read(self, file, 0):
                    num_chars += len(text)
                    num_documents += 1
                    if num_chars > CHECKED_CHARS:
                        break
            available = sum(_index_in_split(self, index) is not None for index in range(num_documents))
            if available < num_shards and num_chars <= CHECKED_CHARS:
                raise _too_little(self, num_documents, num_shards)

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: BaseTokenizer,
        seq_len: int,
        local_batch_size: int,
        **_: Any,
    ) -> None:
        self.config = config
        self.dp_world_size = dp_world_size
        self.dp_rank = dp_rank
        self._tokenizer = tokenizer
        self._shape = (local_batch_size, seq_len)
        self._files = _files(config)
        self._cursor = Cursor()
        # Sizes and not names, so that the files can move between a stop and a resume.
        self._fingerprint = zlib.crc32(str([file.stat().st_size for file in self._files if file]).encode())

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        num_rows, seq_len = self._shape
        while True:
            # `load_state_dict` may move the cursor between two batches; then read from there.
            cursor = self._cursor
            pieces = self._pieces(cursor)
            while self._cursor is cursor:
                inputs: list[int] = []
                labels: list[int] = []
                positions: list[int] = []
                while len(inputs) < num_rows * seq_len:
                    piece = next(pieces, None)
                    if piece is None:
                        return
                    tokens, cursor = piece
                    inputs += tokens[:-1]
                    labels += tokens[1:]
                    positions += range(len(tokens) - 1)
                self._cursor = cursor
                batch = [torch.tensor(values).view(self._shape) for values in (inputs, positions, labels)]
                yield {"input": batch[0], "positions": batch[1]}, batch[2]

    def _pieces(self, start: Cursor) -> Iterator[tuple[list[int], Cursor]]:
        """Runs of tokens that stay in one row and one document, with one more for the last label."""
        seq_len = self._shape[1]
        room = seq_len
        for cursor, text in self._shard(start):
            tokens = self._tokenizer.encode(text, add_bos=True, add_eos=True)
            first = cursor.token
            while first < len(tokens) - 1:
                last = min(first + room, len(tokens) - 1)
                yield tokens[first : last + 1], replace(cursor, token=last)
                room = room - (last - first) or seq_len
                first = last

    def _shard(self, start: Cursor) -> Iterator[tuple[Cursor, str]]:
        """This rank's documents, from the one that `start` is in."""
        while True:
            is_empty = True
            document = start.document
            for file, path in islice(enumerate(self._files), start.file, None):
                for position, text in _read(self.config, path, start.position if file == start.file else 0):
                    index = _index_in_split(self.config, document)
                    if index is not None and index % self.dp_world_size == self.dp_rank:
                        is_empty = False
                        token = start.token if document == start.document else 0
                        yield Cursor(start.epoch, file, position, document, token), text
                    document += 1
            if is_empty:
                raise _too_little(self.config, document, self.dp_world_size)
            if not self.config.infinite:
                return
            start = Cursor(epoch=start.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint keeps one rank's copy of each key, so the key names the rank.
        return {
            f"dp_rank_{self.dp_rank}": asdict(self._cursor),
            "world_size": self.dp_world_size,
            "fingerprint": self._fingerprint,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        if state_dict["world_size"] != self.dp_world_size:
            raise ConfigError(
                f"The data was saved as {state_dict['world_size']} shards and is now {self.dp_world_size}; "
                'restore the layout, or set checkpoint.exclude_from_loading = ["dataloader"].'
            )
        if state_dict["fingerprint"] != self._fingerprint:
            raise ConfigError(
                f"{self.config.dataset_path or 'The built-in text'} is not the data that this run was saved "
                'with; choose a new dump_folder, or set checkpoint.exclude_from_loading = ["dataloader"].'
            )
        self._cursor = Cursor(**state_dict[f"dp_rank_{self.dp_rank}"])


def _files(config: LocalTextLoader.Config) -> list[Path | None]:
    """None stands for the built-in text."""
    return [None] if config.dataset_path is None else [*documents.find_files(config.dataset_path)]


def _read(config: LocalTextLoader.Config, file: Path | None, position: int) -> documents.Documents:
    if file is None:
        return documents.read_python_library(position)
    return documents.read(file, config.text_field, position)


def _index_in_split(config: LocalTextLoader.Config, document: int) -> int | None:
    if config.split == "all":
        return document
    num_held_out, remainder = divmod(document + 1, config.holdout_every)
    if config.split == "validation":
        return None if remainder else num_held_out - 1
    return document - num_held_out if remainder else None


def _too_little(config: LocalTextLoader.Config, num_documents: int, num_shards: int) -> ConfigError:
    if num_documents == 0:
        return ConfigError(f"{config.dataset_path} has no text; point dataset_path at files that do.")
    fix = "lower dataloader.holdout_every" if config.split == "validation" else "use fewer replicas or ranks"
    return ConfigError(
        f"{config.dataset_path or 'The built-in text'} has {num_documents} document(s), too few for "
        f'{num_shards} shard(s) of the "{config.split}" split; add text, or {fix}.'
    )


def hold_out_for_validation(config: Any) -> None:
    """Give a validator that names no data of its own the held-out part of the training data."""
    training, validation = config.dataloader, getattr(config.validator, "dataloader", None)
    if (
        config.validator.enable
        and isinstance(training, LocalTextLoader.Config)
        and isinstance(validation, LocalTextLoader.Config)
        and validation.dataset_path is None
    ):
        config.dataloader = replace(training, split="train")
        config.validator.dataloader = replace(training, split="validation")
