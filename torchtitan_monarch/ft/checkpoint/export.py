"""The final weights in the framework's own form. The export is complete or absent."""

import contextlib
import json
import os
from pathlib import Path

from torchtitan_monarch.ft.checkpoint.context import Context, SaveError, on_each
from torchtitan_monarch.ft.checkpoint.writer import Writer
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import files
from torchtitan_monarch.store.folders import Draft

# Marks an export as ours, and says what it is of.
_RECEIPT = ".exported.json"


def export(c: Context, writer: Writer, ranks: Ranks, commit: Commit) -> None:
    receipt = json.dumps(
        {"step": commit.step, "digest": commit.digest, "form": c.config.export_form}
    ).encode()
    name = f"step-{commit.step}"

    def prepare(draft: Draft) -> bool:
        parent = draft.folder.root / "export"
        if any(_receipt_in(parent / each) == receipt for each in files.names_in(parent)):
            return False
        draft.create()
        return True

    def publish(draft: Draft) -> tuple[Path, Path | None]:
        (parent := draft.folder.root / "export").mkdir(exist_ok=True)
        files.write(draft.contents / _RECEIPT, receipt)
        return draft.publish(parent / name, replaces=bool(_receipt_in(parent / name)))

    def write(draft: Draft) -> None:
        with c.state.global_weights():
            c.trainer.export(draft.path, commit.step)

    def flush(draft: Draft) -> None:
        for path in sorted(draft.contents.rglob("*"))[ranks.rank :: ranks.size]:
            with contextlib.suppress(IsADirectoryError), path.open("rb") as file:
                os.fsync(file.fileno())

    def attempt(draft: Draft) -> None:
        if not writer.on_first(ranks, draft.folder, lambda: prepare(draft)):
            return
        on_each(ranks, lambda: write(draft))
        on_each(ranks, lambda: flush(draft))
        path, aside = writer.on_first(ranks, draft.folder, lambda: publish(draft))
        c.emit("exported", step=commit.step, path=str(path))
        writer.announce(aside)
        with contextlib.suppress(SaveError):
            writer.on_first(
                ranks, draft.folder, lambda: draft.folder.discard_drafts(lambda d: d.epoch <= draft.epoch)
            )

    writer.in_a_draft(ranks, commit, attempt)


def _receipt_in(path: Path) -> bytes:
    try:
        return (path / _RECEIPT).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
