"""Where one replica stands: its data and its effort since each fragment was last committed."""

from msgspec import Struct

from torchtitan_monarch.ft.runtime.exchange import Exchange
from torchtitan_monarch.ft.runtime.trainer import Trainer
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger


class Uncommitted(Struct, frozen=True):
    """How far a replica is beyond its last commit. A checkpoint holds its writer's."""

    cursor: bytes
    synced_tokens: list[int]
    unsynced_efforts: list[float] = []
    num_steps: int = 0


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

    def return_to(self, ledger: Ledger, saved: Uncommitted | None = None) -> None:
        """Go to the ledger's step and this slot's committed cursor, or on to where `uncommitted` was."""
        committed = ledger.cursors.get(self.slot)
        self._trainer.seek(self.slot, saved.cursor if saved else committed)
        # Read from the loader, so that the next commit records where it really went on from.
        self.committed = self._trainer.position
        if saved:
            self.committed = Cursor.decode(committed).position if committed else Position()
        num_fragments = len(self._synced_tokens)
        self._synced_tokens = [self.committed.tokens] * num_fragments
        self._synced_efforts = [self._inner.effort] * num_fragments
        self.num_steps, self.skipped = saved.num_steps if saved else 0, []
        if saved and len(saved.synced_tokens) == num_fragments:
            self._synced_tokens = list(saved.synced_tokens)
            efforts = saved.unsynced_efforts or [0.0] * num_fragments
            self._synced_efforts = [self._inner.effort - effort for effort in efforts]
        self._trainer.go_to_step(ledger.commit.step)

    def uncommitted(self) -> Uncommitted:
        return Uncommitted(
            cursor=self._trainer.cursor().encode(),
            synced_tokens=list(self._synced_tokens),
            unsynced_efforts=[self.unsynced_effort(n) for n in range(len(self._synced_efforts))],
            num_steps=self.num_steps,
        )
