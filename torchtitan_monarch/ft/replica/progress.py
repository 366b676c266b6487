"""Where one replica stands: its data and its effort since each fragment was last committed."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.replica.exchange import Exchange
from torchtitan_monarch.ft.replica.interfaces import TrainerAdapter
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger


class Uncommitted(Struct, frozen=True):
    """How far a replica is beyond its last commit. A checkpoint holds its writer's."""

    cursor: bytes
    synced_tokens: list[int]
    unsynced_efforts: list[float] = []
    num_steps: int = 0
    data: Spans = ()


class Progress:
    def __init__(
        self, trainer: TrainerAdapter, inner: InnerState, num_fragments: int, data_spec: DataSpec
    ) -> None:
        self.slot = 0
        self.committed = Position()
        self.num_steps = 0
        """Taken, and not yet committed."""

        self._trainer, self._feed, self._feeding = trainer, trainer.feed, data_spec
        self._inner = inner
        self._synced_tokens = [0] * num_fragments
        self._synced_efforts = [0.0] * num_fragments

    def unsynced_tokens(self, fragment: int) -> int:
        return self._feed.position.tokens - self._synced_tokens[fragment]

    def unsynced_effort(self, fragment: int) -> float:
        return self._inner.effort - self._synced_efforts[fragment]

    def follow_bound(self, commit: Commit, step: int) -> None:
        """In a job that is bounded by its data, set the learning rate for the step after this one."""
        if self._feeding.is_bounded:
            last = data_plan.planned_steps(self._feeding) - 1
            self._trainer.set_rate(min(data_plan.planned_step(commit, step, self._feeding), last))

    def commit(self, exchange: Exchange, ledger: Ledger) -> None:
        self._feed.commit(exchange.reading, ledger)
        self.committed = exchange.end
        self.num_steps -= exchange.num_steps
        for fragment in exchange.sync.fragments:
            self._synced_tokens[fragment] = exchange.end.tokens
            self._synced_efforts[fragment] = exchange.effort

    def return_to(self, ledger: Ledger, saved: Uncommitted | None = None) -> None:
        """Go to the ledger's step and place in the data, or on to where `uncommitted` was."""
        encoded = ledger.cursors.get(self.slot)
        committed = Cursor.decode(encoded) if encoded else None
        self.committed = committed.position if committed else Position()
        cursor = Cursor.decode(saved.cursor) if saved else committed
        self._trainer.return_to(cursor)
        self._feed.return_to(
            ledger, self.slot, cursor.position if cursor else Position(), saved.data if saved else ()
        )
        num_fragments = len(self._synced_tokens)
        self._synced_tokens = [self.committed.tokens] * num_fragments
        self._synced_efforts = [self._inner.effort] * num_fragments
        self.num_steps = saved.num_steps if saved else 0
        if saved and len(saved.synced_tokens) == num_fragments:
            self._synced_tokens = list(saved.synced_tokens)
            lr_sums = saved.unsynced_efforts or [0.0] * num_fragments
            self._synced_efforts = [self._inner.effort - effort for effort in lr_sums]
        self._trainer.go_to_step(ledger.commit.step)
        self.follow_bound(ledger.commit, ledger.commit.step)

    def uncommitted(self) -> Uncommitted:
        return Uncommitted(
            cursor=self._trainer.cursor().encode(),
            synced_tokens=list(self._synced_tokens),
            unsynced_efforts=[self.unsynced_effort(n) for n in range(len(self._synced_efforts))],
            num_steps=self.num_steps,
            data=self._feed.used,
        )
