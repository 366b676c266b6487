"""A trial of the storage before a job starts, so that it does not learn of a fault at its first save."""

import contextlib
import shutil
from functools import partial

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import files
from torchtitan_monarch.ft.checkpoint.drafts import Draft
from torchtitan_monarch.ft.checkpoint.folder import Folder, folders_of
from torchtitan_monarch.ft.checkpoint.stalls import Storage
from torchtitan_monarch.ft.settings import Checkpointing

# More than a file system keeps inside an inode, or than is left of a full one's last block.
_CONTENTS = bytes(range(256)) * 256


def try_storage(config: Checkpointing) -> list[str]:
    """Returns warnings. Raises `ConfigError` if the job is to write checkpoints, and no folder takes one."""
    folders, problems = folders_of(config), []
    for folder in folders:
        try:
            Storage().call(partial(_try_folder, folder))
        except TimeoutError as error:  # An outage passes, and the job waits for it as it does later.
            return [f"A trial of a save in {folder.root} did not end: {error}."]
        except OSError as error:
            problems.append(f"A trial of a save in {folder.root} failed: {error}.")
    if config.saves and len(problems) == len(folders):
        raise ConfigError(
            f"{' '.join(problems)} Mend that storage, or choose another checkpoint.folder or dump_folder."
        )
    return problems


def _try_folder(folder: Folder) -> None:
    """Make, write, flush, rename, list, read and remove, as a save does. Nothing is left behind."""
    made = [path for path in (folder.root, *folder.root.parents) if not path.exists()]
    # No epoch ends this draft, because replicas that start together must not remove each other's.
    draft = Draft.name(folder, step=0, epoch=2**31, slot=0)
    try:
        checksum = files.write(draft.create() / "trial", _CONTENTS)
        files.sync_folder(draft.contents)
        renamed = draft.contents.rename(draft.path / "renamed")
        files.sync_folder(folder.root)
        if files.names_in(renamed) != ["trial"] or files.checksum(renamed / "trial") != checksum:
            raise OSError("a folder that was renamed does not hold what was written to it")
    finally:
        with contextlib.suppress(OSError):
            shutil.rmtree(draft.path)
            for path in made:
                path.rmdir()
