"""A dataloader for local text that can resume at any batch."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import torch
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader
from torchtitan_monarch.config.schema import require_at_least
from torchtitan_monarch.data.documents import START_AGAIN, BadLine, describe_too_many_bad_lines
from torchtitan_monarch.data.text_files import ReadHistory, TextFiles, TextPlace
from torchtitan_monarch.errors import BadDataError, ConfigError
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.loader_config import LoaderConfig
from torchtitan_monarch.store import loader_state, upgrade
from torchtitan_monarch.store.cursors import StateDict

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.config import JobConfig

logger = logging.getLogger(__name__)

# `check` reads this much in full, and then only the first document of each file.
CHECKED_CHARS = 32 * 2**20
# From this many shards on, a job is told that another loader would read less.
MANY_SHARDS = 8


@dataclass(frozen=True, slots=True)
class TextCursor:
    """The place of the next token to train on."""

    epoch: int = 0
    file: int = 0
    position: int = 0
    """Where the document starts in its file."""

    document: int = 0
    """The number of documents and bad lines before this document. That decides its split and its rank."""

    token: int = 0
    history: ReadHistory = field(default_factory=ReadHistory)


class LocalTextLoader(BaseDataLoader):
    """Packs documents into rows of `seq_len` tokens. Ranks take the documents in turn."""

    @dataclass(kw_only=True, slots=True)
    class Config(LoaderConfig):
        """The settings of `[dataloader]` with `type = "local_text"`."""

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

        _own_list: tuple[str, ...] | None = None
        """The files of a stored run that keeps its own list. The plugin takes them from the checkpoint."""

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

        def files(self) -> TextFiles:
            return TextFiles(self.dataset_path, self.text_field, self.format, self._own_list)

        def check(self, num_shards: int = 1) -> None:
            """Refuse data that is missing, malformed, or too little for `num_shards` ranks."""
            files = self.files()
            max_bad_lines = self.max_skipped_lines or 0
            num_chars = num_documents = num_bad_lines = 0
            for file in range(files.num_files):
                for _, entry in files.entries_of(file):
                    if isinstance(entry, BadLine):
                        num_bad_lines += 1
                        if num_bad_lines > max_bad_lines:
                            raise ConfigError(describe_too_many_bad_lines(entry.detail, max_bad_lines))
                        continue
                    num_chars += len(entry)
                    num_documents += 1
                    if num_chars > CHECKED_CHARS:
                        break
            in_split = [index for index in range(num_documents) if _index_in_split(self, index) is not None]
            if len(in_split) < num_shards and num_chars <= CHECKED_CHARS:
                raise _too_little(self, num_documents, num_shards)

        def describe(self, num_shards: int) -> list[str]:
            """Return the lines that say what is read and left out. The built-in text has none."""
            selection = self.files().selection
            if selection is None:
                return []
            first, *lines = selection.describe()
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
        **arguments: object,
    ) -> None:
        self.config = config
        self.dp_world_size = dp_world_size
        self.dp_rank = dp_rank
        self._tokenizer = tokenizer
        self._shape = installed.batches.shape_of(arguments)
        self._files = config.files()
        _ = self._files.selection  # A bad path is refused now, and not at the first batch.
        self._cursor = TextCursor()
        self._on_skip = on_skip or functools.partial(logger.warning, "data: skips %s")

    def __iter__(self) -> Iterator[object]:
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
                yield installed.batches.of_rows(self.config, *batch)

    def _pieces(self, start: TextCursor) -> Iterator[tuple[list[int], TextCursor]]:
        """Yield runs of tokens that stay in one row and one document, with one more for the last label."""
        seq_len = self._shape[1]
        room = seq_len
        for cursor, text in self._own_documents(start):
            tokens = self._tokenizer.encode(text, add_bos=True, add_eos=True)
            first = cursor.token
            while first < len(tokens) - 1:
                last = min(first + room, len(tokens) - 1)
                yield tokens[first : last + 1], replace(cursor, token=last)
                room -= last - first
                if not room:
                    room = seq_len
                first = last

    def _own_documents(self, start: TextCursor) -> Iterator[tuple[TextCursor, str]]:
        """Yield this rank's documents, pass after pass, beginning with the document that `start` is in."""
        while True:
            is_empty = True
            num_bad_lines = 0  # The bad lines since the last document, which the history lacks so far.
            document = start.document
            history = start.history
            for place, entry in self._files.entries(TextPlace(start.file, start.position)):
                if isinstance(entry, BadLine):
                    # A bad line takes a turn, so that mending it leaves every other document with its rank.
                    num_bad_lines += 1
                    self._skip(entry, document, len(history.skips) + num_bad_lines)
                else:
                    is_resumed = document == start.document and start.history.num_documents > 0
                    if not is_resumed:
                        history = history.after(entry, num_bad_lines)
                        num_bad_lines = 0
                    if is_resumed or self._is_own(document):
                        token = start.token if document == start.document else 0
                        is_empty = False
                        yield (
                            TextCursor(start.epoch, place.file, place.position, document, token, history),
                            entry,
                        )
                document += 1
            if is_empty:
                raise _too_little(self.config, document, self.dp_world_size)
            if not self.config.infinite:
                return
            had_skips = bool(history.skips or num_bad_lines)
            start = TextCursor(epoch=start.epoch + 1, history=ReadHistory(had_skips=had_skips))

    def _is_own(self, document: int) -> bool:
        index = _index_in_split(self.config, document)
        return index is not None and index % self.dp_world_size == self.dp_rank

    def _skip(self, line: BadLine, document: int, num_skipped: int) -> None:
        """Every rank meets every bad line, so each rank's count is the job's. One rank reports the line."""
        limit = self.config.max_skipped_lines or 0
        if num_skipped > limit:
            raise ConfigError(describe_too_many_bad_lines(line.detail, limit))
        if document % self.dp_world_size == self.dp_rank:
            self._on_skip(line.detail)

    def state_dict(self) -> StateDict:
        cursor = self._cursor
        state = loader_state.StoredTextState(
            epoch=cursor.epoch,
            file=cursor.file,
            position=cursor.position,
            document=cursor.document,
            token=cursor.token,
            history=loader_state.StoredReadHistory(*cursor.history),
            world_size=self.dp_world_size,
            fingerprint=self._files.fingerprint,
        )
        return loader_state.encode_text_state(state, self.dp_rank)

    def load_state_dict(self, state_dict: StateDict) -> None:
        if not state_dict:
            return
        if not is_text_state(state_dict):
            raise ConfigError(
                f"This run was saved with another dataloader.type; set that back, {START_AGAIN}."
            )
        if state_dict["world_size"] != self.dp_world_size:
            raise ConfigError(
                f"The data was saved as {state_dict['world_size']} shards and is now {self.dp_world_size}; "
                'restore the layout, or set checkpoint.exclude_from_loading = ["dataloader"].'
            )
        upgraded = upgrade.text_loader_state(state_dict, self._files)
        saved = loader_state.decode_text_state(upgraded, self.dp_rank)
        files = self._files.with_list(saved.fingerprint.files)
        history = ReadHistory(*saved.history)
        cursor = TextCursor(saved.epoch, saved.file, saved.position, saved.document, saved.token, history)
        if not files.matches(saved.fingerprint):
            cursor = self._find_after_mending(files, cursor, saved.fingerprint)
        self._files = files
        self._cursor = cursor

    def _find_after_mending(
        self, files: TextFiles, cursor: TextCursor, saved: loader_state.TextFingerprint
    ) -> TextCursor:
        """Return the same place in changed files, if all that was read up to that place is still there."""
        has_clean_pass = cursor.epoch > 0 and not cursor.history.had_skips
        had_nothing_to_mend = saved.is_sound or has_clean_pass
        found = None
        if not had_nothing_to_mend and files.starts_like(saved):
            found = cursor.history.find(files.entries(TextPlace(0, 0)))
        if found is None:
            raise ConfigError(
                f"{self.config.dataset_path or 'The built-in text'} is not the data that this run was saved "
                f"with; put that back, choose a new dump_folder, {START_AGAIN}."
            )
        document, place = found
        note = "only in bad lines, or where this pass has not been; the run goes on"
        if document != cursor.document:
            note += ". Skipped lines are gone, so the ranks' turns shift: documents between the slowest rank"
            note += " and the fastest may be read twice or not at all, and others are held out"
        logger.warning("data: %s has changed, but %s.", self.config.dataset_path, note)
        return replace(cursor, file=place.file, position=place.position, document=document)


def is_text_state(state_dict: StateDict) -> bool:
    """Return whether a `LocalTextLoader` saved this state."""
    return "world_size" in state_dict and "fingerprint" in state_dict


def _index_in_split(config: LocalTextLoader.Config, document: int) -> int | None:
    """Return a document's number among those of the config's split, or None if it is in the other."""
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


def hold_out_for_validation(config: "JobConfig") -> None:
    """Give a validator that names no data of its own the held-out part of the training data."""
    ours = (LocalTextLoader.Config, IndexedLoader.Config)
    training = config.dataloader
    validation = getattr(config.validator, "dataloader", None)
    if not queries.validator_of(config) or not isinstance(training, ours) or not isinstance(validation, ours):
        return
    has_own_data = validation.dataset_path is not None or getattr(validation, "sources", None)
    if not has_own_data:
        config.dataloader = replace(training, split="train")
        config.validator.dataloader = replace(training, split="validation")
