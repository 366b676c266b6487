"""Turns what older releases stored into today's schemas. No other file knows of those releases.

| Stored by | Checkpoints | Differences |
|---|---|---|
| Release 1 | Format 1 | Few keys, a shard of the data for each slot, and outer state by rank |
| Release 2 | Format 3 | It lacks a few keys that were added to format 3 later |

Format 2 was never released. The functions here take and return plain decoded JSON, spelled as it is on disk,
and `schemas.decode` then checks the result. Nothing on disk is rewritten. Where an older run must go on
behaving as it did, the upgrade says so in the run's own data, such as `keeps_fixed_outer_rule`.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.events import RawEvent

Fields = dict[str, Any]
"""A decoded JSON object that has not been checked yet."""

FIXED_OUTER_RULE_KEY = "is_from_release_1"
"""The key of `keeps_fixed_outer_rule` in a stored commit. Release 2 named it after its only cause."""

_ENDLESS = 2**62
_RELEASE_2_MANIFEST_KEYS = (
    "format", "step", "epoch", "form", "job", "load_step", "digest", "digest_version", "writer", "layout",
    "lr", "files", "settings",
)  # fmt: skip
_RELEASE_2_COMMIT_KEYS = (
    "mark", "id", "step", "members", "member_steps", "digest", "data_end_step", "bound_step", "is_winding_up",
    "stops", "deal", "pace", "total_tokens", "num_skipped", "yardsticks", "outer", FIXED_OUTER_RULE_KEY,
    "lighthouse",
)  # fmt: skip
_SHORT_OUTER_MEMORY = (True, None)
"""Release 2's adaptive rule had plain Nesterov momentum."""


def _with_later_key(fields: object, release_2_keys: tuple[str, ...], key: str, value: object) -> Any:
    """Add a key that release 2 lacked, but only to an object that has exactly release 2's keys.

    An object with any other keys is left to fail its schema, so that a renamed key gets no default.
    """
    if isinstance(fields, dict) and fields.keys() == set(release_2_keys):
        return fields | {key: value}
    return fields


# Manifests


def manifest(fields: Fields) -> Fields:
    """Upgrade a manifest. It keeps its `format`, which the checkpoint's other files still have."""
    if fields["format"] == 1:
        return _manifest_of_format_1(fields)
    if fields["format"] == 2:
        raise msgspec.ValidationError(
            "no release has written format 2; resume it with release 2 of torchtitan-monarch, which reads "
            "that format, and stop the job"
        )
    if fields["format"] != 3:
        raise msgspec.ValidationError(f"no release has written format {fields['format']}")
    return _with_later_key(fields, _RELEASE_2_MANIFEST_KEYS, "run", "")


def _manifest_of_format_1(fields: Fields) -> Fields:
    unrecorded = {"epoch": 0, "form": "dcp", "run": "", "digest_version": 1, "lr": None, "settings": {}}
    upgraded = unrecorded | fields
    if isinstance(fields.get("layout"), dict):
        unknown = dict.fromkeys(["data_ranks", "model", "sharding", "batch_tokens"])
        upgraded["layout"] = unknown | {"is_indexed": False} | fields["layout"]
    return upgraded


def known_settings(stored: dict[str, str], layout: Struct, present: Mapping[str, str]) -> dict[str, str]:
    """Return a manifest's settings, to compare with the present ones.

    Format 1 stored no settings, and its layout has only four. The rest are taken to be unchanged.
    """
    if stored:
        return stored
    names = ("num_replicas", "semi_sync_method", "sync_steps", "num_fragments")
    return {**present, **{f"fault_tolerance.{name}": repr(getattr(layout, name)) for name in names}}


def has_outer_state_by_rank(format: int) -> bool:
    """Return whether the momentum and the anchors are stored as each rank's flat slices.

    Such a checkpoint has them under `outer.rankN.`, and they cannot be resharded.
    """
    return format == 1


def has_comparable_digest(format: int) -> bool:
    """Return whether the same state would have the manifest's digest today. Release 1 hashed another way."""
    return format != 1


def records_training_changes(format: int) -> bool:
    """Return whether a rank's record can tell of weights that were frozen or unfrozen in mid-run."""
    return format != 1


# Each rank's record


class _Format1Ledger(Struct):
    index: int
    step: int
    data_end_step: int | None
    total_tokens: int
    cursors: dict[int, bytes]


class _Format1Progress(Struct):
    cursor: bytes
    synced_tokens: list[int]


class _Format1Record(Struct):
    ledger: _Format1Ledger
    progress: _Format1Progress


def record(
    fields: Fields, *, format: int, writer: int, num_slots: int, batches_read: Callable[[bytes], int]
) -> Fields:
    """Upgrade a rank's record.

    `format`, `writer` and `num_slots` are from the checkpoint's manifest. `batches_read` decodes a cursor.
    """
    if format == 1:
        old = msgspec.convert(fields, _Format1Record, str_keys=True)
        return _record_of_format_1(old, writer, num_slots, batches_read)
    fields = _with_later_key(fields, ("ledger", "progress"), "changes", None)
    if "ledger" not in fields:
        return fields
    ledger_keys = ("commit", "digests", "cursors", "bookmarks")
    no_additions: Fields = {"synced": [], "optimized": []}
    ledger = _with_later_key(fields["ledger"], ledger_keys, "additions", no_additions)
    if isinstance(ledger, dict) and "commit" in ledger:
        commit = _with_later_key(
            ledger["commit"], _RELEASE_2_COMMIT_KEYS, "outer_memory", _SHORT_OUTER_MEMORY
        )
        ledger = ledger | {"commit": commit}
    return fields | {"ledger": ledger}


def _record_of_format_1(
    old: _Format1Record, writer: int, num_slots: int, batches_read: Callable[[bytes], int]
) -> Fields:
    """In release 1 each slot read a shard of its own, and the slot's cursor held its loader's state.

    So each slot's shard is done up to that slot's cursor, which also serves as the shard's bookmark.
    """
    done = {slot: batches_read(cursor) for slot, cursor in old.ledger.cursors.items()}
    free = [[[slot, done.get(slot, 0), _ENDLESS]] for slot in range(num_slots)]
    commit = {
        "mark": [0, old.ledger.index],
        "id": "",
        "step": old.ledger.step,
        "members": [],
        "member_steps": [],
        "digest": None,
        "data_end_step": old.ledger.data_end_step,
        "bound_step": None,
        "is_winding_up": False,
        "stops": False,
        "deal": {"free": free, "hands": {}, "samples_per_epoch": 0},
        "pace": [old.ledger.step, 0.0],
        "total_tokens": old.ledger.total_tokens,
        "num_skipped": 0,
        "yardsticks": {},
        "outer": [1.0, 0.0, False],
        FIXED_OUTER_RULE_KEY: True,  # Release 1 had no adaptive rule.
        "outer_memory": _SHORT_OUTER_MEMORY,
        "lighthouse": None,
    }
    ledger = {
        "commit": commit,
        "digests": {},
        "cursors": old.ledger.cursors,
        "bookmarks": {slot: {done[slot]: cursor} for slot, cursor in old.ledger.cursors.items()},
        "additions": {"synced": [], "optimized": []},
    }
    start = done.get(writer, 0)
    end = batches_read(old.progress.cursor)
    progress = {
        "cursor": old.progress.cursor,
        "synced_tokens": old.progress.synced_tokens,
        "unsynced_efforts": [0.0] * len(old.progress.synced_tokens),
        "num_steps": 0,
        "data": [[writer, start, end]] if start < end else [],
    }
    return {"ledger": ledger, "progress": progress, "changes": None}


# checkpoint/.lineage/


def rollback_order(fields: Fields) -> Fields:
    return _with_later_key(fields, ("id", "step", "skipped"), "after_epoch", 0)


def fork(fields: Fields) -> Fields:
    fields = _with_later_key(fields, ("epoch", "step", "load_step", "rollback", "abandoned"), "adopted", [])
    if "rollback" not in fields:
        return fields
    return fields | {"rollback": rollback_order(fields["rollback"])}


# The text loader's state


class TextListing(NamedTuple):
    """What today's rule finds under a text loader's `dataset_path`."""

    root: Path
    is_folder: bool
    found: list[Path]
    """The documents, before the rule has left out second copies or refused scraps."""

    left_out: list[Path]
    chosen: list[Path]
    """What a new run would read. It is empty if a new run would be refused."""


class TextSource(Protocol):
    """The present files of a text loader, from which an upgrade works out what was not recorded."""

    def listing(self) -> TextListing | None:
        """Return None for the built-in text."""

    def content_of(self, paths: list[Path]) -> str | None:
        """Return only the `content` of a fingerprint of these files, or None if a file cannot be read."""

    def fingerprint_of(self, paths: list[Path]) -> Fields:
        """Return the fields of a fingerprint of these files."""

    def is_format_guessed(self, path: Path) -> bool:
        """Return whether only the file's first bytes have it read as something other than plain text."""


_RELEASE_1_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".json", ".parquet")


def text_loader_state(state: Fields, source: TextSource) -> Fields:
    """Upgrade a text loader's `state_dict()`. An older state gains the list of the files that it was in."""
    if isinstance(state["fingerprint"], int):
        return _text_state_of_release_1(state, source)
    fingerprint = json.loads(state["fingerprint"])
    is_todays = fingerprint.get("version") == 3 and "files" in fingerprint
    if fingerprint.get("version") != 2 and not is_todays:
        return state
    fingerprint |= {"version": 3, "files": own_list_of_files(state["fingerprint"], source)}
    return state | {"fingerprint": json.dumps(fingerprint)}


def own_list_of_files(fingerprint: int | str, source: TextSource) -> tuple[str, ...] | None:
    """Return the names of the files that a state was saved in, or None if today's rule gives those files.

    Older releases recorded no names, so the files are those that their rule finds. A recorded list is worked
    out again in the same way once a file has been renamed. Where the two rules differ, the saved fingerprint
    has the last word: a folder may have gained files that only one rule reads.
    """
    listing = source.listing()
    if listing is None:
        return None
    fields: Fields = {} if isinstance(fingerprint, int) else json.loads(fingerprint)
    names = fields.get("files")
    if names and _has_all(listing, names):
        return tuple(names)

    def fits(paths: list[Path]) -> bool:
        if isinstance(fingerprint, int):
            return fingerprint == _hash_of_sizes(paths)
        return source.content_of(paths) == fields.get("content")

    older = _files_of_older_releases(listing)
    if not older or older == listing.chosen:
        return None
    followed_todays_rule = "files" in fields and names is None
    if followed_todays_rule and not fits(older):
        return None
    if not followed_todays_rule and fits(listing.chosen):
        return None
    return tuple(os.path.relpath(path, listing.root) for path in older)


def _has_all(listing: TextListing, names: list[str]) -> bool:
    """Return whether the path still names each listed file. A narrower glob must not be overruled."""
    present = {*listing.found, *filter(Path.is_file, listing.left_out)}
    return all(listing.root / name in present for name in names)


def _hash_of_sizes(paths: list[Path]) -> int:
    return zlib.crc32(str([path.stat().st_size for path in paths]).encode())


def _text_state_of_release_1(state: Fields, source: TextSource) -> Fields:
    """Release 1 knew its files by their sizes alone, and kept no history of what it had read."""
    names = own_list_of_files(state["fingerprint"], source)
    listing = source.listing()
    paths: list[Path] = []
    if listing is not None:
        paths = listing.chosen if names is None else [listing.root / name for name in names]
    if state["fingerprint"] == _hash_of_sizes(paths):
        for path in filter(source.is_format_guessed, paths):
            raise ConfigError(
                f"This run has read {path} as plain text, and it is JSON lines; to go on so, set "
                'dataloader.format = "text", or set checkpoint.exclude_from_loading = ["dataloader"] to '
                "start the data again."
            )
        fingerprint = source.fingerprint_of(paths)
    else:  # No files have this fingerprint, so the loader refuses the present ones.
        fingerprint = {"content": "", "heads": "", "bad_heads": [], "is_sound": True}
    upgraded = state | {"fingerprint": json.dumps(fingerprint | {"version": 3, "files": names})}
    for key, place in state.items():
        if key.startswith("dp_rank_"):
            history: list[object] = [place["document"], 0, 0, [], False]
            upgraded[key] = place | {"position": json.dumps([str(place["position"]), history])}
    return upgraded


def _files_of_older_releases(listing: TextListing) -> list[Path]:
    """Return the files that releases 1 and 2 read.

    In a folder, release 1 read any paperwork but READMEs, no compression but gzip, and no linked folder.
    Release 2 did the same, except where that found no data: there it read every document, even second copies.
    """
    if not listing.is_folder:
        return listing.found
    everything = [*listing.found, *listing.left_out]
    paths = sorted(path for path in everything if _was_read_by_release_1(path, listing.root))
    return listing.found if set(paths).isdisjoint(listing.found) else paths


def _was_read_by_release_1(path: Path, root: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _RELEASE_1_SUFFIXES or path.stem.lower() == "readme":
        return False
    if path.name.startswith((".", "_")) or not path.is_file():
        return False
    subfolders = path.relative_to(root).parents[:-1]
    return not any((root / folder).is_symlink() for folder in subfolders)


# The sync method of a run that has no checkpoint


def sync_settings(events: Iterable[RawEvent]) -> Fields:
    """Return the sync settings of a run's last launch, by their keys in `[fault_tolerance]`.

    Releases 1 and 2 recorded only `sync_steps`. Their default was DiLoCo, so that is a launch's method unless
    it has committed two steps in a row with no word of DiLoCo, whose rounds release 2 began that short.
    """
    launch: RawEvent = {}
    committed_steps: set[int] = set()
    spoke_of_diloco = False
    for event in events:
        if event["event"] == "job_started":
            launch = event
            committed_steps = set()
            spoke_of_diloco = False
        elif event["event"] == "commit" and len(committed_steps) < 3:
            committed_steps.add(event.get("step", 0))
        elif event["event"] == "note" and str(event.get("detail")).startswith("DiLoCo"):
            spoke_of_diloco = True
    if not launch or isinstance(launch.get("sync_settings"), dict):
        return dict(launch.get("sync_settings", {}))
    has_steps_in_a_row = any(step + 1 in committed_steps for step in committed_steps)
    is_exact = has_steps_in_a_row and not spoke_of_diloco and launch.get("sync_steps") != 1
    return {"semi_sync_method": "none" if is_exact else "diloco", "sync_steps": launch.get("sync_steps")}


# The date in a chat template


def unrecorded_chat_dates(events: Iterable[RawEvent]) -> list[date]:
    """Return the dates that a run's data may have if the run has trained and recorded none, likeliest first.

    Release 2 took the local date of each launch, and recorded neither that date nor the time zone.
    """
    launched_at = trained_at = None
    for event in events:
        if event["event"] == "job_started":
            launched_at = event.get("time")
        elif event["event"] == "commit":
            trained_at = launched_at
    if trained_at is None:
        return []
    in_utc = datetime.fromtimestamp(trained_at, UTC).date()
    in_any_zone = [in_utc + timedelta(days=days) for days in (0, -1, 1)]
    return list(dict.fromkeys([date.fromtimestamp(trained_at), *in_any_zone]))
