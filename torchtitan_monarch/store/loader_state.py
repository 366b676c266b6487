"""The stored form of the `state_dict()` of our two dataloaders.

These states lie in bookmarks, and under `dataloader.` in a checkpoint. TorchTitan loads a checkpoint only if
it has every key that the loader asks for, so the set of keys can never grow. Whatever else a loader must
store goes as JSON text into the value of a key that is there.
"""

import json
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from torchtitan_monarch.store.cursors import StateDict
from torchtitan_monarch.store.schemas import SchemaError

T = TypeVar("T")

TEXT_VERSION = 3
MIXTURE_VERSION = 1


# The text loader


class TextFingerprint(Struct, frozen=True, kw_only=True):
    """Identifies the files that a text loader reads, without reading them through."""

    content: str
    """A hash of the files' sizes and of a sample of their bytes."""

    heads: str
    """A hash of each file's first document, which mending a later line leaves as it is."""

    bad_heads: tuple[int, ...]
    """The numbers of the files that start with a bad line, and so are not in `heads`."""

    is_sound: bool
    """The files are known to have no bad line."""

    version: int
    files: tuple[str, ...] | None
    """The run's own list of files, in order and relative to the data's folder. None if the rule chooses."""


class StoredReadHistory(NamedTuple):
    """What a text loader had read in its pass. `data.text_files.ReadHistory` explains the fields."""

    since: int
    num_documents: int
    digest: int
    skips: tuple[tuple[int, int], ...]
    had_skips: bool


class StoredTextState(Struct, frozen=True, kw_only=True):
    """One rank's place in local text. `recipes.dataloader.TextCursor` explains the fields."""

    epoch: int
    file: int
    position: int
    document: int
    token: int
    history: StoredReadHistory
    world_size: int
    fingerprint: TextFingerprint


class _TextPlace(Struct):
    epoch: int
    file: int
    document: int
    token: int
    position: str
    """JSON of the position and the history. The position is text, because `tell()` can exceed 64 bits."""


def encode_text_state(state: StoredTextState, dp_rank: int) -> StateDict:
    """Return a `state_dict()`. A checkpoint keeps one rank's copy of each key, so a key names the rank."""
    position = msgspec.json.encode([str(state.position), state.history]).decode()
    place = _TextPlace(state.epoch, state.file, state.document, state.token, position)
    return {
        f"dp_rank_{dp_rank}": msgspec.structs.asdict(place),
        "world_size": state.world_size,
        "fingerprint": json.dumps(msgspec.structs.asdict(state.fingerprint)),
    }


def decode_text_state(state_dict: StateDict, dp_rank: int) -> StoredTextState:
    """Check a state that has been through `upgrade.text_loader_state`."""
    place = _convert(state_dict.get(f"dp_rank_{dp_rank}"), _TextPlace)
    position, history = _convert(json.loads(place.position), tuple[str, StoredReadHistory])
    return StoredTextState(
        epoch=place.epoch,
        file=place.file,
        position=int(position),
        document=place.document,
        token=place.token,
        history=history,
        world_size=_convert(state_dict.get("world_size"), int),
        fingerprint=decode_text_fingerprint(state_dict.get("fingerprint")),
    )


def decode_text_fingerprint(text: object) -> TextFingerprint:
    return _convert(json.loads(_convert(text, str)), TextFingerprint)


# The indexed loader


class MixtureFingerprint(Struct, frozen=True, kw_only=True):
    """All that decides which tokens an indexed loader gives for each sample's number."""

    version: int
    settings: dict[str, bool | int | str | None]
    """By the words that an error has for each setting."""

    sources: list[str]
    """A digest of each source's tokens."""

    quotas: list[int]
    first: list[tuple[int, int]]
    """The source and the row of the first few samples. Another version of Grain could shuffle differently."""

    skips: dict[str, tuple[str, list[int]]]
    """For each file with bad lines, by "source file": the digest of its tokens, and the skipped entries."""

    date: str | UnsetType = UNSET
    """The date that the chat template writes. The key is left out if the template writes none."""

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


class StoredIndexedState(Struct, frozen=True, kw_only=True):
    """The place in indexed data, which is the same for every rank."""

    next_sample: int
    fingerprint: str
    """An encoded `MixtureFingerprint`."""


def encode_indexed_state(state: StoredIndexedState) -> StateDict:
    return msgspec.structs.asdict(state)


def decode_indexed_state(state_dict: StateDict) -> StoredIndexedState:
    return _convert(state_dict, StoredIndexedState)


def decode_mixture_fingerprint(text: str) -> MixtureFingerprint | None:
    """Return None if a later release wrote it."""
    fields = json.loads(text)
    if fields.get("version", MIXTURE_VERSION) != MIXTURE_VERSION:
        return None
    return _convert(fields, MixtureFingerprint)


def _convert(value: object, schema: type[T]) -> T:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise SchemaError("The dataloader's saved state", str(error)) from None
