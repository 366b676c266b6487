"""This module finds a pretrained model in a folder or on the Hub, and copies its small files for a run."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from torchtitan_monarch.config.overlay import naming
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models.architecture import Architecture, from_config
from torchtitan_monarch.hf_models.weights import EMBEDDING, HEAD, WeightMap
from torchtitan_monarch.store import schemas
from torchtitan_monarch.store.schemas import StoredOrigin

JsonObject = dict[str, Any]
"""The contents of one of a model's JSON files, whose keys transformers decides."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TOKENIZER_FILES = (
    TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja", "merges.txt",
    "tokenizer.model", "vocab.json",
)  # fmt: skip
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, *TOKENIZER_FILES)
# This file is written last, so it shows that a run's copy is complete.
_ORIGIN = "origin.json"
_NO_WEIGHTS = (
    f"has no {WEIGHTS} or {INDEX}. If the weights are in another form, load them in transformers, call "
    "save_pretrained, and name that folder."
)
_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class PretrainedSource:
    """Tells the ranks where a pretrained model is, as a field of the model's config."""

    name: str
    """The value of `base.hf_model`."""

    revision: str | None
    """The commit on the Hub. None for a folder."""

    config: str
    """The text of `config.json`."""

    folder: str
    """Where the config and the tokenizer are."""

    weights_folder: str | None = None
    """None until a run that has no checkpoint has fetched the weights."""

    @property
    def architecture(self) -> Architecture:
        return from_config(json.loads(self.config))


def blaming(name: str) -> contextlib.AbstractContextManager[None]:
    """Put `base.hf_model NAME` before the message of any `ConfigError` within the block."""
    return naming(f"base.hf_model {name}")


def find(name: str, run_dir: str) -> PretrainedSource:
    """Find the model, and fetch all but its weights.

    A run that has its own copy needs neither Hub nor folder.
    """
    if not name.strip():
        raise ConfigError("base.hf_model is empty; name a model on the Hugging Face Hub, or a folder.")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    kept = _kept_folder(name, run_dir)
    with blaming(name):
        if path.is_dir():
            folder = path
            revision = None
        elif (kept / _ORIGIN).exists():
            folder = kept
            revision = _read_origin(kept / _ORIGIN).revision
        elif path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise ConfigError(f"{path} is not a folder; name the one with {CONFIG}, or a model on the Hub.")
        else:
            folder = _download_small_files(name)
            revision = folder.name
        config = read_json(folder / CONFIG)
        from_config(config)
    return PretrainedSource(os.path.normpath(name), revision, json.dumps(config), str(folder))


def keep(source: PretrainedSource, run_dir: str, *, is_resumed: bool) -> Path:
    """Copy the small files into the run folder, which every host sees. Processes may do so at once."""
    folder = Path(source.folder)
    kept = _kept_folder(source.name, run_dir)
    if folder == kept or (is_resumed and (kept / _ORIGIN).exists()):
        return kept
    kept.mkdir(parents=True, exist_ok=True)
    for name in _SMALL_FILES:
        if (folder / name).is_file():
            _replace(kept / name, _for_training(folder, name))
        else:
            (kept / name).unlink(missing_ok=True)
    origin = StoredOrigin(name=source.name, revision=source.revision)
    _replace(kept / _ORIGIN, json.dumps(msgspec.to_builtins(origin)).encode())
    return kept


def fetch_weights(source: PretrainedSource, into: Path | None) -> Path:
    """Fetch and check the weights, and return their folder. With `into` None, they go to the Hub's cache."""
    if source.revision is None:
        folder = Path(os.path.abspath(os.path.expanduser(source.name)))
    else:
        folder = _download_weights(source, into)
    WeightFiles(folder, source.architecture).check_tie()
    return folder


class WeightFiles:
    """Reads the weights in a folder, and refuses any that do not fit the architecture.

    The files are mapped into memory, so only what is asked for is read.
    """

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        if not (folder / _shards(folder)[0]).exists() and not (folder / INDEX).exists():
            raise ConfigError(f"{folder} {_NO_WEIGHTS}")
        self._architecture = architecture
        self._paths: dict[str, Path] = {}
        headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in (folder / name for name in _shards(folder)):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    self._paths[name] = path
                    headers[name] = (tuple(header.get_shape()), header.get_dtype())
        if architecture.tie_word_embeddings and HEAD in headers:
            headers.setdefault(EMBEDDING, headers.pop(HEAD))
        sizes = WeightMap(architecture, is_interleaved=False).sizes
        for name in sorted(headers.keys() - sizes):
            # Old files hold RoPE's frequencies, which transformers too works out anew.
            if not name.endswith("rotary_emb.inv_freq"):
                raise ConfigError(f"it has a weight {name}, for which its {CONFIG} has no place.")
        for name, size in sizes.items():
            if name not in headers:
                raise ConfigError(f"its {CONFIG} calls for a weight {name}, which {folder} lacks.")
            stored_size, dtype = headers[name]
            if stored_size != size:
                raise ConfigError(f"{name} has shape {stored_size}, and its {CONFIG} calls for {size}.")
            if dtype not in _FLOATS:
                raise ConfigError(f"{name} is stored as {dtype}; use a model that is not quantized.")

    def check_tie(self) -> None:
        """Refuse a tied weight that is stored twice, with different values."""
        is_twice = self._architecture.tie_word_embeddings and {HEAD, EMBEDDING} <= self._paths.keys()
        if is_twice and not torch.equal(self.read(HEAD), self.read(EMBEDDING)):
            raise ConfigError(
                f"{HEAD} differs from {EMBEDDING}; set tie_word_embeddings to false in its {CONFIG}."
            )

    def read(self, name: str) -> torch.Tensor:
        name = name if name in self._paths else HEAD  # A tied weight may be stored under either name.
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name)


def read_json(path: Path) -> JsonObject:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path} ({error.strerror}).") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} is not a JSON object.")
    return value


def _read_origin(path: Path) -> StoredOrigin:
    return schemas.convert(read_json(path), StoredOrigin, path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise ConfigError(
            f"{path} is missing, cut short, or only a Git LFS pointer ({error}); fetch it again."
        ) from None


def _shards(folder: Path) -> list[str]:
    """Return the names of the weights' files. Transformers too prefers the single file to an index."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ConfigError(f"{folder / INDEX} has no weight_map.")
    return sorted(set(map(str, weight_map.values())))


def _download_small_files(name: str) -> Path:
    """An architecture that is not mapped is refused before anything but its config is fetched."""
    from huggingface_hub import snapshot_download

    with _from_the_hub():
        folder = Path(snapshot_download(name, allow_patterns=[CONFIG]))
    from_config(read_json(folder / CONFIG))
    with _from_the_hub():
        return Path(snapshot_download(name, allow_patterns=list(_SMALL_FILES)))


def _download_weights(source: PretrainedSource, into: Path | None) -> Path:
    """Download file by file, since a snapshot of a given commit asks the Hub even for what the cache has."""
    from huggingface_hub import hf_hub_download

    names = _shards(Path(source.folder))
    if names != [WEIGHTS]:
        names.append(INDEX)
    with _from_the_hub():
        for name in names:
            path = hf_hub_download(source.name, name, revision=source.revision, local_dir=into)
    return Path(path).parent


@contextlib.contextmanager
def _from_the_hub() -> Iterator[None]:
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        yield
    except Exception as error:  # The client lets those of its HTTP library through.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise ConfigError(f"it {_NO_WEIGHTS}") from None
        cause = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise ConfigError(
            f"it is not a folder in {os.getcwd()}, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, and for a gated model run `hf auth login`."
        ) from None


def _for_training(folder: Path, name: str) -> bytes:
    """Return a file's contents, changed so that TorchTitan's tokenizer gives transformers' ids."""
    if name == TOKENIZER:
        # A tokenizer saves how it was last called, and would cut or pad every document to that length.
        table = read_json(folder / name)
        return json.dumps(table | {"truncation": None, "padding": None}, ensure_ascii=False).encode()
    if name == TOKENIZER_CONFIG and (folder / SPECIAL_TOKENS).is_file():
        table = read_json(folder / name)
        special_tokens = read_json(folder / SPECIAL_TOKENS)
        for key in ("bos_token", "eos_token"):
            if key in special_tokens:
                table[key] = table.get(key) or special_tokens[key]
        return json.dumps(table, indent=2).encode()
    return (folder / name).read_bytes()


def _kept_folder(name: str, run_dir: str) -> Path:
    label = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.normpath(name)))[:8]
    return Path(os.path.abspath(run_dir), "pretrained", label)


def _replace(path: Path, data: bytes) -> None:
    if not path.exists() or path.read_bytes() != data:
        draft = path.with_name(f".partial-{secrets.token_hex(4)}")
        draft.write_bytes(data)
        draft.replace(path)
