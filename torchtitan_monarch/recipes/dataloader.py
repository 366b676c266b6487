"""A dataloader for local text that can resume at any batch."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.adapters.titan import layout, patches
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader
from torchtitan_monarch.config.schema import require_at_least
from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data import read_history as trail
from torchtitan_monarch.data.documents import BadLine
from torchtitan_monarch.data.faults import START_AGAIN, over_budget
from torchtitan_monarch.data.read_history import Fingerprint, ReadHistory
from torchtitan_monarch.errors import BadDataError, ConfigError
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.loader_config import LoaderConfig

logger = logging.getLogger(__name__)
batches = patches.of_this_release("batches")

# `check` reads this much in full, and then only the first document of each file.
CHECKED_CHARS = 32 * 2**20
# From this many shards on, a job is told that another loader would read less.
MANY_SHARDS = 8


@dataclass(frozen=True, slots=True)
class TextCursor:
    """The next token to train on."""

    epoch: int = 0
    file: int = 0
    position: int = 0
    """Where the document starts in its file."""
    document: int = 0
    """Documents and bad lines before it, in all files. This decides its split and its rank."""
    token: int = 0
    trail: ReadHistory = field(default_factory=ReadHistory)


class LocalTextLoader(BaseDataLoader):
    """Packs documents into rows of `seq_len` tokens. Ranks take the documents in turn."""

    @dataclass(kw_only=True, slots=True)
    class Config(LoaderConfig):
        dataset: str = "local_text"
        """Only a label. `dataset_path` chooses the data."""

        dataset_path: str | None = None
        """A file, folder or glob of text, JSON lines or Parquet. Unset, it is the sources of
        Python's standard library."""

        text_field: str = "text"
        """The JSON field or Parquet column that holds the text."""

        format: Literal["auto", "text", "jsonl", "parquet"] = "auto"
        """`auto` goes by each file's suffix and first bytes."""

        infinite: bool = True
        """Start again at the end of the data."""

        split: Literal["all", "train", "validation"] = "all"
        """`validation` is the held-out documents, and `train` is the others."""

        holdout_every: int = 50
        """One document in this many is held out."""

        max_skipped_lines: int | None = None
        """Bad lines that may be skipped, over all files. Unset, it is
        `fault_tolerance.max_skipped_batches`."""

        def __post_init__(self) -> None:
            LoaderConfig.__post_init__(self)
            require_at_least("dataloader", self, holdout_every=2, max_skipped_lines=0)
            if self.dataset_path is not None and not self.dataset_path.strip():
                raise ConfigError("dataloader.dataset_path is empty; name a file, a folder or a glob.")
            if self.dataset_path is None and self.dataset != "local_text":
                raise ConfigError(
                    f'dataloader.dataset is "{self.dataset}", but this dataloader reads local files; '
                    'set dataloader.dataset_path, or dataloader.type = "huggingface".'
                )

        def check(self, num_shards: int = 1) -> None:
            """Refuse data that is missing, malformed, or too little for `num_shards` ranks."""
            num_chars = num_documents = num_bad = 0
            for file in _files(self):
                for _, entry in _read(self, file, 0):
                    if isinstance(entry, BadLine):
                        if (num_bad := num_bad + 1) > (limit := self.max_skipped_lines or 0):
                            raise ConfigError(over_budget(entry.detail, limit))
                        continue
                    num_chars += len(entry)
                    num_documents += 1
                    if num_chars > CHECKED_CHARS:
                        break
            available = sum(_index_in_split(self, index) is not None for index in range(num_documents))
            if available < num_shards and num_chars <= CHECKED_CHARS:
                raise _too_little(self, num_documents, num_shards)

        def describe(self, num_shards: int) -> list[str]:
            """What will be read and left out. Nothing for the built-in text."""
            if self.dataset_path is None:
                return []
            choice = files.choose(self.dataset_path, keeps_release_1=True)
            first, *lines = choice.describe()
            if num_shards >= MANY_SHARDS:
                lines.append(
                    f"each of the {num_shards} data-parallel ranks reads all of this; "
                    'with dataloader.type = "indexed", each reads only its own part'
                )
            return [f"{self.dataset_path}: {first}", *(f"  {line}" for line in lines)]

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: BaseTokenizer,
        on_skip: Callable[[str], None] | None = None,
        **arguments: Any,
    ) -> None:
        self.config = config
        self.dp_world_size = dp_world_size
        self.dp_rank = dp_rank
        self._tokenizer = tokenizer
        self._shape = batches.shape_of(arguments)
        self._files = _files(config)
        self._cursor = TextCursor()
        self._on_skip = on_skip or functools.partial(logger.warning, "data: skips %s")

    def __iter__(self) -> Iterator[Any]:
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
                    try:
                        piece = next(pieces, None)
                    except ConfigError as error:
                        raise BadDataError(str(error)) from None
                    if piece is None:
                        return
                    tokens, cursor = piece
                    inputs += tokens[:-1]
                    labels += tokens[1:]
                    positions += range(len(tokens) - 1)
                self._cursor = cursor
                batch = [torch.tensor(values).view(self._shape) for values in (inputs, positions, labels)]
                yield batches.of_rows(self.config, *batch)

    def _pieces(self, start: TextCursor) -> Iterator[tuple[list[int], TextCursor]]:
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

    def _shard(self, start: TextCursor) -> Iterator[tuple[TextCursor, str]]:
        """This rank's documents, from the one that `start` is in."""
        while True:
            is_empty, num_bad = True, 0
            document, met = start.document, start.trail
            for (file, position), entry in self._entries(start):
                index = _index_in_split(self.config, document)
                is_own = index is not None and index % self.dp_world_size == self.dp_rank
                if isinstance(entry, BadLine):
                    # It takes a turn, so that mending it leaves every other document with its rank.
                    num_bad += 1
                    self._skip(entry, document, len(met.skips) + num_bad)
                else:
                    is_resumed = document == start.document and bool(start.trail.count)
                    if not is_resumed:
                        met, num_bad = met.after(entry, num_bad), 0
                    if is_own or is_resumed:
                        token = start.token if document == start.document else 0
                        is_empty = False
                        yield TextCursor(start.epoch, file, position, document, token, met), entry
                document += 1
            if is_empty:
                raise _too_little(self.config, document, self.dp_world_size)
            if not self.config.infinite:
                return
            start = TextCursor(epoch=start.epoch + 1, trail=ReadHistory(had_skips=bool(met.skips or num_bad)))

    def _entries(self, start: TextCursor) -> Iterator[tuple[tuple[int, int], str | BadLine]]:
        for file, path in islice(enumerate(self._files), start.file, None):
            for position, entry in _read(self.config, path, start.position if file == start.file else 0):
                yield (file, position), entry

    def _skip(self, line: BadLine, document: int, count: int) -> None:
        """Every rank meets every bad line, so each one's count is the job's, and one of them tells."""
        if count > (limit := self.config.max_skipped_lines or 0):
            raise ConfigError(over_budget(line.detail, limit))
        if document % self.dp_world_size == self.dp_rank:
            self._on_skip(line.detail)

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return trail.fingerprint(self._paths, self.config.text_field, self.config.format)

    @property
    def _paths(self) -> list[Path]:
        return [file for file in self._files if file]

    def state_dict(self) -> dict[str, Any]:
        # TorchTitan loads a checkpoint only if it has every key, so the keys stay those of release 1, and the
        # trail goes with the position. A checkpoint keeps one rank's copy of each key, so one names the rank.
        cursor = self._cursor
        place = {name: getattr(cursor, name) for name in ("epoch", "file", "document", "token")}
        place["position"] = msgspec.json.encode([str(cursor.position), cursor.trail]).decode()
        return {
            f"dp_rank_{self.dp_rank}": place,
            "world_size": self.dp_world_size,
            "fingerprint": msgspec.json.encode(self._fingerprint).decode(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        if "world_size" not in state_dict or "fingerprint" not in state_dict:
            raise ConfigError(
                f"This run was saved with another dataloader.type; set that back, {START_AGAIN}."
            )
        if state_dict["world_size"] != self.dp_world_size:
            raise ConfigError(
                f"The data was saved as {state_dict['world_size']} shards and is now {self.dp_world_size}; "
                'restore the layout, or set checkpoint.exclude_from_loading = ["dataloader"].'
            )
        place, saved = state_dict[f"dp_rank_{self.dp_rank}"], state_dict["fingerprint"]
        cursor = self._from_release_1(place, saved) if isinstance(saved, int) else self._from(place, saved)
        if cursor is None:
            raise ConfigError(
                f"{self.config.dataset_path or 'The built-in text'} is not the data that this run was saved "
                f"with; put that back, choose a new dump_folder, {START_AGAIN}."
            )
        self._cursor = cursor

    def _from_release_1(self, place: dict[str, Any], saved: int) -> TextCursor | None:
        """Its fingerprint is of the files' sizes alone."""
        if saved != zlib.crc32(str([path.stat().st_size for path in self._paths]).encode()):
            return None
        for path in self._paths if self.config.format == "auto" else ():
            if (
                files.suffix_of(path) not in (*files.JSON_SUFFIXES, ".parquet")
                and documents.format_of(path) != "text"
            ):
                raise ConfigError(
                    f"This run has read {path} as plain text, and it is JSON lines; to go on so, set "
                    f'dataloader.format = "text", {START_AGAIN}.'
                )
        return TextCursor(**place, trail=ReadHistory(since=place["document"]))

    def _from(self, place: dict[str, Any], saved_text: str) -> TextCursor | None:
        position, met = msgspec.json.decode(place["position"], type=tuple[str, ReadHistory])
        cursor = TextCursor(**{**place, "position": int(position)}, trail=met)
        saved = msgspec.json.decode(saved_text, type=Fingerprint)
        return cursor if saved == self._fingerprint else self._after_mending(cursor, saved)

    def _after_mending(self, cursor: TextCursor, saved: Fingerprint) -> TextCursor | None:
        """The same place in changed files, if all that was read up to it is still there."""
        config = self.config
        if saved.is_sound or (cursor.epoch and not cursor.trail.had_skips):
            return None
        if (
            trail.fingerprint(self._paths, config.text_field, config.format, saved.bad_heads).heads
            != saved.heads
        ):
            return None
        if (found := cursor.trail.find(self._entries(TextCursor()))) is None:
            return None
        document, (file, position) = found
        note = "only in bad lines, or where this pass has not been; the run goes on"
        if document != cursor.document:
            note += ". Skipped lines are gone, so the ranks' turns shift: documents between the slowest rank"
            note += " and the fastest may be read twice or not at all, and others are held out"
        logger.warning("data: %s has changed, but %s.", config.dataset_path, note)
        return replace(cursor, file=file, position=position, document=document)


def _files(config: LocalTextLoader.Config) -> list[Path | None]:
    """None stands for the built-in text."""
    if config.dataset_path is None:
        return [None]
    return [*files.choose(config.dataset_path, keeps_release_1=True).files]


def _read(config: LocalTextLoader.Config, file: Path | None, position: int) -> documents.Entries:
    if file is None:
        return documents.read_python_library(position)
    return documents.entries(file, config.text_field, position, config.format)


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
    if not layout.validator_of(config) or not isinstance(
        training, LocalTextLoader.Config | IndexedLoader.Config
    ):
        return
    if isinstance(validation, LocalTextLoader.Config | IndexedLoader.Config) and not (
        validation.dataset_path is not None or getattr(validation, "sources", None)
    ):
        config.dataloader = replace(training, split="train")
        config.validator.dataloader = replace(training, split="validation")
