"""Where one replica stands: its step, its learning rate, and its data since the last commit."""

import base64
from typing import Any

from torchtitan_monarch.adapters.titan.data import Cursor, Position, SlotDataLoader
from torchtitan_monarch.ft.protocol.ledger import Ledger
from torchtitan_monarch.ft.state.inner import InnerState


class Progress:
    def __init__(self, trainer: Any, inner: InnerState, num_fragments: int) -> None:
        self.slot = 0
        self._trainer = trainer
        self._inner = inner
        self._data: SlotDataLoader = trainer.dataloader
        self._initial_trainer_state = trainer.state_dict()
        self.committed = Position()
        self._synced_tokens = [0] * num_fragments

    @property
    def position(self) -> Position:
        return self._data.position

    def cursor(self) -> bytes:
        return Cursor(self.position, self._data.state_dict(), self._trainer.state_dict()).encode()

    def unsynced_tokens(self, fragment: int) -> int:
        return self.position.tokens - self._synced_tokens[fragment]

    def commit(self, position: Position, fragments: tuple[int, ...]) -> None:
        self.committed = position
        for fragment in fragments:
            self._synced_tokens[fragment] = position.tokens

    def jump_to(self, step: int) -> None:
        self._trainer.step = step
        self._inner.seek(step)

    def return_to(self, ledger: Ledger, saved: dict[str, Any] | None = None) -> None:
        """Go to the ledger's step and this slot's committed cursor, or on to where `to_json` was."""
        committed = ledger.cursors.get(self.slot)
        cursor = base64.b64decode(saved["cursor"]) if saved else committed
        self._data.seek(self.slot, cursor)
        # A stream can take long to reach its cursor, and that must not pass for a hung step.
        self._data.has(1)
        self._trainer.load_state_dict(
            Cursor.decode(cursor).trainer if cursor else self._initial_trainer_state
        )
        # Read from the loader, so that the next commit records where it really went on from.
        self.committed = self.position
        if saved:
            self.committed = Cursor.decode(committed).position if committed else Position()
        num_fragments = len(self._synced_tokens)
        self._synced_tokens = [self.committed.tokens] * num_fragments
        if saved and len(saved["synced_tokens"]) == num_fragments:
            self._synced_tokens = saved["synced_tokens"]
        self.jump_to(ledger.step)

    def to_json(self) -> dict[str, Any]:
        return {"cursor": base64.b64encode(self.cursor()).decode(), "synced_tokens": self._synced_tokens}
