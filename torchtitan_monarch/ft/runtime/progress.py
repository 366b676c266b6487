"""Where one replica stands: its data and its effort since each fragment was last committed."""

import base64
from typing import Any

from torchtitan_monarch.ft.runtime.exchange import Exchange
from torchtitan_monarch.ft.runtime.trainer import Trainer
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger


class Progress:
    def __init__(self, trainer: Trainer, inner: InnerState, num_fragments: int) -> None:
        self.slot = 0
        self.committed = Position()
        self.num_steps = 0
        """Taken, and not yet committed."""

        self.skipped: list[tuple[int, int]] = []
        """Ranges of batches that were left out, and are not yet committed."""

        self._trainer = trainer
        self._inner = inner
        self._synced_tokens = [0] * num_fragments
        self._synced_efforts = [0.0] * num_fragments

    def unsynced_tokens(self, fragment: int) -> int:
        return self._trainer.position.tokens - self._synced_tokens[fragment]

    def unsynced_effort(self, fragment: int) -> float:
        return self._inner.effort - self._synced_efforts[fragment]

    def skip_step(self) -> None:
        first = self._trainer.position.batches
        self._trainer.skip_step()
        self.skipped.append((first, self._trainer.position.batches))

    def commit(self, exchange: Exchange) -> list[tuple[int, int]]:
        """Returns the skipped ranges that the commit covers."""
        self.committed = exchange.end
        self.num_steps -= exchange.num_steps
        for fragment in exchange.sync.fragments:
            self._synced_tokens[fragment] = exchange.end.tokens
            self._synced_efforts[fragment] = exchange.effort
        covered = [span for span in self.skipped if span[1] <= exchange.end.batches]
        del self.skipped[: len(covered)]
        return covered

    def return_to(self, ledger: Ledger, saved: dict[str, Any] | None = None) -> None:
        """Go to the ledger's step and this slot's committed cursor, or on to where `to_json` was."""
        committed = ledger.cursors.get(self.slot)
        self._trainer.seek(self.slot, base64.b64decode(saved["cursor"]) if saved else committed)
        # Read from the loader, so that the next commit records where it really went on from.
        self.committed = self._trainer.position
        if saved:
            self.committed = Cursor.decode(committed).position if committed else Position()
        num_fragments = len(self._synced_tokens)
        self._synced_tokens = [self.committed.tokens] * num_fragments
        self._synced_efforts = [self._inner.effort] * num_fragments
        self.num_steps, self.skipped = saved.get("num_steps", 0) if saved else 0, []
        if saved and len(saved["synced_tokens"]) == num_fragments:
            self._synced_tokens = saved["synced_tokens"]
            efforts = saved.get("unsynced_efforts", [0.0] * num_fragments)
            self._synced_efforts = [self._inner.effort - effort for effort in efforts]
        self._trainer.go_to_step(ledger.commit.step)

    def to_json(self) -> dict[str, Any]:
        return {
            "cursor": base64.b64encode(self._trainer.cursor().encode()).decode(),
            "synced_tokens": self._synced_tokens,
            "unsynced_efforts": [self.unsynced_effort(n) for n in range(len(self._synced_efforts))],
            "num_steps": self.num_steps,
        }
