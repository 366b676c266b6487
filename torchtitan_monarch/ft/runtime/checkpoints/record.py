"""What a checkpoint holds for each rank besides tensors."""

import base64

import msgspec
from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, Mark
from torchtitan_monarch.ft.runtime.progress import Uncommitted
from torchtitan_monarch.ft.state.ledger import Ledger


class Record(Struct, frozen=True):
    ledger: Ledger
    progress: Uncommitted | None = None
    """The writer's own work beyond the commit, if that was saved."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class _Format1Ledger(Struct):
    index: int
    step: int
    data_end_step: int | None
    total_tokens: int
    cursors: dict[int, str]


class _Format1Record(Struct):
    ledger: _Format1Ledger
    progress: Uncommitted


def decode(text: str, format: int) -> Record:
    if format > 1:
        return msgspec.json.decode(text, type=Record)
    stored = msgspec.json.decode(text, type=_Format1Record)
    return Record(_ledger_of_format_1(stored.ledger), stored.progress)


def _ledger_of_format_1(stored: _Format1Ledger) -> Ledger:
    commit = Commit(
        mark=Mark(0, stored.index),
        step=stored.step,
        data_end_step=stored.data_end_step,
        total_tokens=stored.total_tokens,
        is_from_release_1=True,
    )
    return Ledger(commit, cursors={slot: base64.b64decode(text) for slot, text in stored.cursors.items()})
