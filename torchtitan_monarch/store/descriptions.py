"""Descriptions of a run's model, which hold all that `export` needs besides the weights.

The `export` command has no config and builds no model. So a job writes its model's config and tokenizer to
`RUN_DIR/model-config/epoch-E`, which serves the checkpoints from that epoch on.
"""

import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
import xxhash
from msgspec import Struct

from torchtitan_monarch.store import files, schemas
from torchtitan_monarch.store.schemas import StoredNaming

FOLDER = "model-config"
NAMING = "naming.json"


class Naming(Struct, frozen=True, kw_only=True):
    """Says how a checkpoint's weights relate to those of the transformers model."""

    scheme: Literal["transformers", "torchtitan"] = "transformers"
    prefix: str = ""
    """What the checkpoint's keys have before the model's own."""

    is_interleaved: bool = False
    """RoPE turns neighbouring features, and not the two halves of a head."""

    refusal: str = ""
    """If the model has no Hugging Face form: why, and how else to get the model."""


def keep(run_dir: Path, epoch: int, describe: Callable[[Path], Naming]) -> None:
    """Store what `describe` writes into a folder, unless the present description is the same.

    Call this only once the run's state is loaded, so that a job that is refused changes nothing.
    """
    draft = run_dir / FOLDER / f".partial-{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        _write_naming(draft, _describe_or_refuse(describe, draft))
        present = find(run_dir, epoch)
        if present is None or digest(present) != digest(draft):
            path = draft.with_name(f"epoch-{epoch}")
            try:
                draft.rename(path)
            except OSError:
                if not path.is_dir():  # Else another replica has been quicker.
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def find(run_dir: Path, epoch: int) -> Path | None:
    """Return that epoch's description. The first also serves older epochs, from which its job resumed."""
    matches = (re.fullmatch(r"epoch-(\d+)", name) for name in files.names_in(run_dir / FOLDER))
    epochs = [int(match[1]) for match in matches if match]
    if not epochs:
        return None
    nearest = max((each for each in epochs if each <= epoch), default=min(epochs))
    return run_dir / FOLDER / f"epoch-{nearest}"


def naming_in(description: Path) -> Naming:
    path = description / NAMING
    stored = schemas.decode(path.read_bytes(), StoredNaming, path)
    return Naming(
        scheme=stored.scheme,
        prefix=stored.prefix,
        is_interleaved=stored.is_interleaved,
        refusal=stored.refusal,
    )


def digest(description: Path) -> str:
    """Return a hash of the description's files. The receipt of an export stores it."""
    paths = sorted(path for path in description.rglob("*") if path.is_file())
    checksums = [(str(path.relative_to(description)), files.checksum(path)) for path in paths]
    return xxhash.xxh3_64_hexdigest(repr(checksums).encode())


def _describe_or_refuse(describe: Callable[[Path], Naming], folder: Path) -> Naming:
    """A model of the user's may fail in any way here, and that must not keep it from training."""
    try:
        return describe(folder)
    except OSError:
        raise
    except Exception as error:
        return Naming(refusal=f"its model's config could not be saved ({type(error).__name__}: {error})")


def _write_naming(description: Path, naming: Naming) -> None:
    stored = StoredNaming(
        scheme=naming.scheme,
        prefix=naming.prefix,
        is_interleaved=naming.is_interleaved,
        refusal=naming.refusal,
    )
    files.write(description / NAMING, msgspec.json.encode(stored))
