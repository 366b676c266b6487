"""`RUN_DIR/model-config/epoch-E`: all that `export` needs but weights, from that epoch on."""

import re
import secrets
import shutil
from pathlib import Path

import msgspec

from torchtitan_monarch.ft.checkpoint import files
from torchtitan_monarch.ft.checkpoint.known_model import KnownModel, Naming
from torchtitan_monarch.ft.protocol.hashing import hash_of

FOLDER = "model-config"
NAMING = "naming.json"


def keep(run_dir: Path, epoch: int, model: KnownModel) -> None:
    """Call it once the run's state is loaded, so that a job that is refused changes nothing."""
    draft = run_dir / FOLDER / f".partial-{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        files.write(draft / NAMING, msgspec.json.encode(_described(model, draft)))
        present = find(run_dir, epoch)
        if present is None or digest(present) != digest(draft):
            try:
                draft.rename(path := draft.with_name(f"epoch-{epoch}"))
            except OSError:
                if not path.is_dir():  # Else another replica has been quicker.
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _described(model: KnownModel, folder: Path) -> Naming:
    """A model of the user's may fail in any way here, and that must not keep it from training."""
    try:
        return model.describe(folder)
    except OSError:
        raise
    except Exception as error:
        return Naming(refusal=f"its model's config could not be saved ({type(error).__name__}: {error})")


def find(run_dir: Path, epoch: int) -> Path | None:
    """The first one also serves older checkpoints, since its job has resumed from them."""
    matches = (re.fullmatch(r"epoch-(\d+)", name) for name in files.names_in(run_dir / FOLDER))
    if not (epochs := [int(match[1]) for match in matches if match]):
        return None
    return run_dir / FOLDER / f"epoch-{max((each for each in epochs if each <= epoch), default=min(epochs))}"


def naming_in(description: Path) -> Naming:
    return msgspec.json.decode((description / NAMING).read_bytes(), type=Naming)


def digest(description: Path) -> str:
    paths = sorted(path for path in description.rglob("*") if path.is_file())
    return hash_of([(str(path.relative_to(description)), files.checksum(path)) for path in paths])
