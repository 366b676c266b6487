"""The sources of an indexed loader, opened and put in their one order."""

import functools
import os
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from msgspec import UNSET
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer

from torchtitan_monarch.data import chat, chat_date, files, order, sources
from torchtitan_monarch.data.documents import START_AGAIN
from torchtitan_monarch.data.prepared import BadLineBudget, PreparedSummary, Preparer, Tokenization
from torchtitan_monarch.data.token_files import TokenSpan, Vocabulary
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import loader_state
from torchtitan_monarch.store.loader_state import MixtureFingerprint

if TYPE_CHECKING:
    from torchtitan_monarch.recipes.indexed import IndexedLoader

_PROBE = "The 1,234 naïve façades weren't\tTHERE.\n\n    def f(x): return x**2  # 漢字 Привет 🙂"
_PROBE_CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def has_dated_chats(config: "IndexedLoader.Config", tokenizer: BaseTokenizer) -> bool:
    """Return whether the data has conversations whose template writes the date."""
    has_chats = any(source.format == "chat" for source in config.resolved_sources())
    return has_chats and _writes_date(tokenizer)


class Mixture:
    """Gives the tokens of any sample by its number. Building it tokenizes the documents that need it."""

    def __init__(
        self,
        config: "IndexedLoader.Config",
        tokenizer: BaseTokenizer,
        seq_len: int,
        report_progress: Callable[[str], None],
        omitted: dict[str, list[int]] | None = None,
        day: date | None = None,
    ) -> None:
        """`omitted` has entries to skip, by `_file_key`. `day` replaces the run's date in a chat template."""
        self._config = config
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._report_progress = report_progress
        self._settings = config.resolved_sources()
        self.day = day or self._own_day()
        """The date that the chat template writes, or None if it writes none."""

        omitted = omitted or {}
        budget = BadLineBudget((config.max_skipped_lines or 0) + sum(map(len, omitted.values())))
        self._sources = [self._open(number, budget, omitted) for number in range(len(self._settings))]
        self._splits = [
            order.SplitRows(len(each.rows), config.split, config.holdout_every) for each in self._sources
        ]
        lengths = [len(split) for split in self._splits]
        if not any(lengths):
            raise ConfigError(
                f"The data has {sum(split.num_rows for split in self._splits)} sample(s), too few to hold "
                "any out; add data, or lower dataloader.holdout_every."
            )
        weights = [source.weight for source in self._settings if source.weight is not None]
        self._quotas = order.quotas(lengths, weights or None)
        self._order = order.SampleOrder(self._splits, self._quotas, config.seed if config.shuffle else None)
        self.samples_per_epoch = self._order.samples_per_epoch
        self.fingerprint = self._take_fingerprint()
        self.encoded_fingerprint = self.fingerprint.encode()

    def _own_day(self) -> date | None:
        if not has_dated_chats(self._config, self._tokenizer):
            return None
        run_dir = self._config.run_dir
        return chat_date.today() if run_dir is None else chat_date.of_run(run_dir)

    def _open(self, number: int, budget: BadLineBudget, omitted: dict[str, list[int]]) -> sources.OpenSource:
        source = self._settings[number]
        selection = files.choose(source.path)
        if sources.holds_tokens(source, selection):
            opened = sources.open_token_files(source, selection, self._vocabulary(), self._seq_len)
        else:
            folder = Path(self._config.cache_folder or _users_cache()).expanduser()
            preparer = Preparer(self._tokenization(source, selection), folder, budget, self._report_progress)
            by_path = {
                path: omitted.get(_file_key(number, file), []) for file, path in enumerate(selection.files)
            }
            opened = sources.open_documents(selection, preparer, self._seq_len, by_path)
        if not len(opened.rows):
            raise ConfigError(f"{source.path} has no text to train on; point the path at files that do.")
        return opened

    def _tokenization(self, source: sources.Source, selection: files.FileSelection) -> Tokenization:
        is_chat = source.format == "chat"
        day = self.day if is_chat else None
        return Tokenization(
            format=source.format or "auto",
            field=sources.field_of(source, selection),
            seq_len=self._seq_len,
            tokenizer=self._tokenizer,
            tokenizer_digest=_tokenizer_digest(self._tokenizer, is_chat=is_chat, day=day),
            encode_all=functools.partial(_encode_all, self._tokenizer),
            day=day,
        )

    def _vocabulary(self) -> Vocabulary:
        size = self._tokenizer.get_vocab_size()
        eos_id = self._config.eos_id
        # A tokenizer of another size did not write the files, so its end token means nothing in them.
        if eos_id is None and self._config.vocab_size in (None, size):
            eos_id = self._tokenizer.eos_id
        return Vocabulary(self._config.vocab_size or size, eos_id)

    def read(self, sample: int) -> TokenSpan:
        source, row = self._order.locate(sample)
        return self._sources[source].rows.read(row)

    def describe(self) -> list[str]:
        """Return the lines that a job prints as it starts."""
        config = self._config
        lines = []
        for source, opened, split, quota in zip(
            self._settings, self._sources, self._splits, self._quotas, strict=True
        ):
            line = f"{source.path}: {opened.rows.num_tokens:,} tokens, {split.num_rows:,} samples"
            if config.split != "all":
                line += f', {len(split):,} of them in the "{config.split}" split'
            if len(self._sources) > 1 and quota:
                share = quota / self.samples_per_epoch
                line += f"; {share:.1%} of the mixture, read {quota / len(split):.3g} time(s) in an epoch"
            lines += [line, *(f"  {each}" for each in opened.lines)]
        lines += [f"leaves out {each.path} (its weight is 0)" for each in config.sources if each.weight == 0]
        if self.day is not None:
            lines.append(f"the chat template writes the date as {self.day} for the whole run")
        how = f"shuffled with seed {config.seed}" if config.shuffle else "in the order of the files"
        return [*lines, f"an epoch is {self.samples_per_epoch:,} samples of {self._seq_len:,} tokens, {how}"]

    # Going on from a saved state

    def _take_fingerprint(self) -> MixtureFingerprint:
        config = self._config
        return MixtureFingerprint(
            version=loader_state.MIXTURE_VERSION,
            settings={
                "training.seq_len": self._seq_len,
                "dataloader.shuffle": config.shuffle,
                "dataloader.seed": config.seed if config.shuffle else None,
                "dataloader.split, which validator.enable can set,": config.split,
                "dataloader.holdout_every": None if config.split == "all" else config.holdout_every,
                "the number of sources": len(self._sources),
            },
            sources=[source.digest for source in self._sources],
            quotas=self._quotas,
            first=[self._order.locate(sample) for sample in range(4)],
            skips={
                key: (summary.digest, [entry for entry, _ in summary.counts.skipped])
                for key, summary in self._prepared_files().items()
                if summary.counts.skipped
            },
            date=UNSET if self.day is None else self.day.isoformat(),
        )

    def _prepared_files(self) -> dict[str, PreparedSummary]:
        return {
            _file_key(source, number): file.summary
            for source, opened in enumerate(self._sources)
            for number, file in enumerate(opened.prepared)
        }

    def as_saved(self, fingerprint: str, saved_by: Path | None = None) -> "Mixture":
        """Return the mixture that gave `fingerprint`, or raise an error that says what has changed since.

        `saved_by` is the folder of the run that saved it, if that is another run.
        """
        if fingerprint == self.encoded_fingerprint:
            return self
        saved = loader_state.decode_mixture_fingerprint(fingerprint)
        if saved is None:
            raise ConfigError(f"The place in the data was saved by a later release; use that, {START_AGAIN}.")
        changes = []
        for day in self._possible_days(saved, saved_by or self._config.run_dir):
            mixture = self if day == self.day else self._reopen(day)
            # A line that has been mended would move every later token, so it stays skipped in this run.
            if mended := mixture.lines_mended_since(saved):
                mixture = self._reopen(day, mended)
            change = self._describe_change(saved, mixture.fingerprint)
            if not change:
                return mixture
            changes.append(change)
        raise ConfigError(f"{changes[0]}; put that back, {START_AGAIN}.")

    def lines_mended_since(self, saved: MixtureFingerprint) -> dict[str, list[int]]:
        """Return the entries that were skipped as bad, in each file whose tokens have changed since."""
        digests = {key: summary.digest for key, summary in self._prepared_files().items()}
        return {key: entries for key, (digest, entries) in saved.skips.items() if digests.get(key) != digest}

    def _possible_days(self, saved: MixtureFingerprint, run_dir: Path | None) -> Iterator[date | None]:
        if self.day is not None and saved.date is not UNSET:
            yield date.fromisoformat(saved.date)
            return
        yield self.day
        if self.day is not None and run_dir is not None:
            yield from (day for day in chat_date.unrecorded(run_dir) if day != self.day)

    def _reopen(self, day: date | None, omitted: dict[str, list[int]] | None = None) -> "Mixture":
        return Mixture(self._config, self._tokenizer, self._seq_len, self._report_progress, omitted, day)

    def _describe_change(self, saved: MixtureFingerprint, present: MixtureFingerprint) -> str:
        """Return the first difference that changes the samples, or an empty string."""
        for name, value in present.settings.items():
            if saved.settings[name] != value:
                return f"When this run was saved, {name} was {saved.settings[name]}, and now it is {value}"
        for source, old, new in zip(self._settings, saved.sources, present.sources, strict=True):
            if old != new:
                return f"{source.path} is not the data that this run was saved with, or the tokenizer differs"
        if saved.quotas != present.quotas:
            return "The sources' weights are not those that this run was saved with"
        if saved.first != present.first:
            return "This release of Grain shuffles in another way"
        return ""


def _file_key(source: int, file: int) -> str:
    return f"{source} {file}"


def _users_cache() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan-monarch", "prepared")


# What preparing text needs from a tokenizer beyond TorchTitan's interface


@functools.lru_cache(maxsize=4)
def _tokenizer_digest(tokenizer: BaseTokenizer, *, is_chat: bool, day: date | None) -> str:
    """Return a hash that tells tokenizers apart. A tokenizer with no files is known by what it does."""
    facts = [type(tokenizer).__qualname__, tokenizer.get_vocab_size(), _encode_all(tokenizer, [_PROBE])]
    if isinstance(tokenizer, HuggingFaceTokenizer):
        facts.append(tokenizer.tokenizer.to_str())
        facts += _settings_files(tokenizer)
    if is_chat:
        facts.append(_render_probe(tokenizer, day))
    if day is not None:
        facts.append(day.isoformat())
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _writes_date(tokenizer: BaseTokenizer) -> bool:
    """Return whether the chat template may read the clock. It may do so only for some conversations."""
    contents = _settings_files(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else []
    if any(b"strftime_now" in content for content in contents if content):
        return True
    return _render_probe(tokenizer, date(2001, 1, 1)) != _render_probe(tokenizer, date(2002, 2, 2))


def _settings_files(tokenizer: HuggingFaceTokenizer) -> list[bytes | None]:
    names = ("tokenizer_config.json", tokenizer.CHAT_TEMPLATE_FILE)
    paths = [Path(tokenizer.tokenizer_path, name) for name in names]
    return [path.read_bytes() if path.is_file() else None for path in paths]


def _render_probe(tokenizer: BaseTokenizer, day: date | None) -> str:
    try:
        return tokenizer.apply_chat_template(_PROBE_CHAT, bos_token="", eos_token="", **chat.clock_at(day))
    except ValueError:
        raise ConfigError(
            'format = "chat" needs a chat template, and the tokenizer has none; '
            "put a chat_template.jinja in hf_assets_path."
        ) from None


def _encode_all(tokenizer: BaseTokenizer, texts: list[str]) -> list[list[int]]:
    """Encode each text between a start and an end token. Hugging Face's tokenizer uses every core."""
    if type(tokenizer) is not HuggingFaceTokenizer:
        return [tokenizer.encode(text, add_bos=True, add_eos=True) for text in texts]
    bos = [] if tokenizer.hf_adds_bos or tokenizer.bos_id is None else [tokenizer.bos_id]
    eos = [] if tokenizer.hf_adds_eos or tokenizer.eos_id is None else [tokenizer.eos_id]
    return [bos + encoding.ids + eos for encoding in tokenizer.tokenizer.encode_batch_fast(texts)]
