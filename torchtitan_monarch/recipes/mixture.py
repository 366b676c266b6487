"""The sources of an indexed loader, opened and put in their one order."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.data import chat_date, files, order, sources
from torchtitan_monarch.data.faults import START_AGAIN
from torchtitan_monarch.data.prepared import BadLineBudget, Preparer
from torchtitan_monarch.data.token_files import TokenSpan, Vocabulary
from torchtitan_monarch.data.tokenizing import Tokenization
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes import tokenizer_facts

if TYPE_CHECKING:
    from torchtitan_monarch.recipes.indexed import IndexedLoader

# For each file with bad lines, as "source file": the digest of its tokens, and the entries that were skipped.
Skips = dict[str, tuple[str, list[int]]]

_VERSION = 1


def has_dated_chats(config: "IndexedLoader.Config", tokenizer: BaseTokenizer) -> bool:
    has_chats = any(source.format == "chat" for source in config.resolved_sources())
    return has_chats and tokenizer_facts.writes_date(tokenizer)


class Mixture:
    def __init__(
        self,
        config: "IndexedLoader.Config",
        tokenizer: BaseTokenizer,
        seq_len: int,
        say: Callable[[str], None],
        omitted: dict[str, list[int]] | None = None,
        day: date | None = None,
    ) -> None:
        """`day` takes the place of the run's own date in a chat template."""
        self._config, self._tokenizer, self._seq_len, self._say = config, tokenizer, seq_len, say
        omitted = omitted or {}
        self._settings = config.resolved_sources()
        self._run_dir = None if config._run_dir is None else Path(config._run_dir)
        self.day = day or self._own_day()
        """The date that the chat template writes. None if it writes none."""

        budget = BadLineBudget((config.max_skipped_lines or 0) + sum(map(len, omitted.values())))
        self._sources = [self._open(number, budget, omitted) for number in range(len(self._settings))]
        self._parts = [
            order.SplitRows(len(each.rows), config.split, config.holdout_every) for each in self._sources
        ]
        lengths = [len(part) for part in self._parts]
        if not any(lengths):
            raise ConfigError(
                f"The data has {sum(part.num_rows for part in self._parts)} sample(s), too few to hold "
                "any out; add data, or lower dataloader.holdout_every."
            )
        weights = [source.weight for source in self._settings if source.weight is not None]
        self._quotas = order.quotas(lengths, weights or None)
        self._order = order.SampleOrder(self._parts, self._quotas, config.seed if config.shuffle else None)
        self.samples_per_epoch = self._order.samples_per_epoch
        self.fingerprint = json.dumps(self._facts())

    def _own_day(self) -> date | None:
        if not has_dated_chats(self._config, self._tokenizer):
            return None
        return chat_date.today() if self._run_dir is None else chat_date.of_run(self._run_dir)

    def _open(self, number: int, budget: BadLineBudget, omitted: dict[str, list[int]]) -> sources.OpenSource:
        source, tokenizer = self._settings[number], self._tokenizer
        choice = files.choose(source.path)
        if sources.holds_tokens(source, choice):
            opened = sources.open_token_files(source, choice, self._vocabulary(), self._seq_len)
        else:
            is_chat = source.format == "chat"
            day = self.day if is_chat else None
            recipe = Tokenization(
                format=source.format or "auto",
                field=sources.field_of(source, choice),
                seq_len=self._seq_len,
                tokenizer=tokenizer,
                tokenizer_digest=tokenizer_facts.digest(tokenizer, is_chat=is_chat, day=day),
                encode_all=functools.partial(tokenizer_facts.encode_all, tokenizer),
                day=day,
            )
            folder = Path(self._config.cache_folder or _users_cache()).expanduser()
            by_path = {path: omitted.get(f"{number} {file}", []) for file, path in enumerate(choice.files)}
            preparer = Preparer(recipe, folder, budget, self._say)
            opened = sources.open_documents(choice, preparer, self._seq_len, by_path)
        if not len(opened.rows):
            raise ConfigError(f"{source.path} has no text to train on; point the path at files that do.")
        return opened

    def _vocabulary(self) -> Vocabulary:
        config, size = self._config, self._tokenizer.get_vocab_size()
        # A tokenizer of another size did not write the files, so its marks mean nothing in them.
        eos_id = self._tokenizer.eos_id if config.vocab_size in (None, size) else None
        return Vocabulary(config.vocab_size or size, eos_id if config.eos_id is None else config.eos_id)

    def read(self, sample: int) -> TokenSpan:
        source, row = self._order.locate(sample)
        return self._sources[source].rows.read(row)

    def describe(self) -> list[str]:
        config, lines = self._config, []
        for source, opened, part, quota in zip(
            self._settings, self._sources, self._parts, self._quotas, strict=True
        ):
            line = f"{source.path}: {opened.rows.num_tokens:,} tokens, {part.num_rows:,} samples"
            if config.split != "all":
                line += f', {len(part):,} of them in the "{config.split}" split'
            if len(self._sources) > 1 and quota:
                share, passes = quota / self.samples_per_epoch, quota / len(part)
                line += f"; {share:.1%} of the mixture, read {passes:.3g} time(s) in an epoch"
            lines += [line, *(f"  {each}" for each in opened.lines)]
        lines += [f"leaves out {each.path} (its weight is 0)" for each in config.sources if each.weight == 0]
        if self.day is not None:
            lines.append(f"the chat template writes the date as {self.day} for the whole run")
        how = f"shuffled with seed {config.seed}" if config.shuffle else "in the order of the files"
        return [*lines, f"an epoch is {self.samples_per_epoch:,} samples of {self._seq_len:,} tokens, {how}"]

    def _facts(self) -> dict[str, Any]:
        config = self._config
        facts = {
            "version": _VERSION,
            "settings": {
                "training.seq_len": self._seq_len,
                "dataloader.shuffle": config.shuffle,
                "dataloader.seed": config.seed if config.shuffle else None,
                "dataloader.split, which validator.enable can set,": config.split,
                "dataloader.holdout_every": None if config.split == "all" else config.holdout_every,
                "the number of sources": len(self._sources),
            },
            "sources": [source.digest for source in self._sources],
            "quotas": self._quotas,
            # Another release of Grain could shuffle in another way.
            "first": [self._order.locate(sample) for sample in range(4)],
            "skips": self._skips(),
        }
        return facts if self.day is None else facts | {"date": self.day.isoformat()}

    def _skips(self) -> Skips:
        return {
            f"{source} {number}": (file.summary.digest, [entry for entry, _ in file.summary.tally.skipped])
            for source, opened in enumerate(self._sources)
            for number, file in enumerate(opened.prepared)
            if file.summary.tally.skipped
        }

    def as_saved(self, fingerprint: str, saved_by: Path | None = None) -> "Mixture":
        """Return the mixture that gave `fingerprint`, or raise an error that says what has changed since.

        `saved_by` is the folder of the run that saved it, if that is another run.
        """
        if fingerprint == self.fingerprint:
            return self
        saved = json.loads(fingerprint)
        if saved["version"] != _VERSION:
            raise ConfigError(f"The place in the data was saved by a later release; use that, {START_AGAIN}.")
        changes = []
        for day in self._possible_days(saved, saved_by or self._run_dir):
            mixture = self if day == self.day else self._with(day=day)
            mixture = mixture._with_lines_skipped_in(saved)
            changes.append(mixture._change_from(saved))
            if not changes[-1]:
                return mixture
        raise ConfigError(f"{changes[0]}; put that back, {START_AGAIN}.")

    def _possible_days(self, saved: dict[str, Any], run_dir: Path | None) -> Iterator[date | None]:
        if self.day is not None and "date" in saved:
            yield date.fromisoformat(saved["date"])
            return
        yield self.day
        if self.day is not None and run_dir is not None:
            yield from (day for day in chat_date.possible_in_release_2(run_dir) if day != self.day)

    def _with(self, *, day: date | None, omitted: dict[str, list[int]] | None = None) -> "Mixture":
        return Mixture(self._config, self._tokenizer, self._seq_len, self._say, omitted, day)

    def _with_lines_skipped_in(self, saved: dict[str, Any]) -> "Mixture":
        """A line that has been mended would move every later token, so it stays skipped in this run."""
        digests = {
            f"{source} {number}": file.summary.digest
            for source, opened in enumerate(self._sources)
            for number, file in enumerate(opened.prepared)
        }
        mended = {key: skip[1] for key, skip in saved["skips"].items() if digests.get(key) != skip[0]}
        return self._with(day=self.day, omitted=mended) if mended else self

    def _change_from(self, saved: dict[str, Any]) -> str:
        facts = json.loads(self.fingerprint)
        for name, value in facts["settings"].items():
            if saved["settings"][name] != value:
                return f"When this run was saved, {name} was {saved['settings'][name]}, and now it is {value}"
        for source, old, new in zip(self._settings, saved["sources"], facts["sources"], strict=True):
            if old != new:
                return f"{source.path} is not the data that this run was saved with, or the tokenizer differs"
        if saved["quotas"] != facts["quotas"]:
            return "The sources' weights are not those that this run was saved with"
        return "" if saved["first"] == facts["first"] else "This release of Grain shuffles in another way"


def _users_cache() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan-monarch", "prepared")
