"""How far one replica has trained beyond the last commit of each fragment."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.pacing import WorkReport
from torchtitan_monarch.ft.replica.feed import Reading
from torchtitan_monarch.ft.replica.interfaces import TrainerAdapter
from torchtitan_monarch.ft.state.cursor import Cursor, Position
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted


@dataclass(frozen=True)
class OfferedWork:
    """The replica may train on after an offer, so the training that the update stands for is recorded."""

    start: Position
    end: Position
    reading: Reading = field(default_factory=Reading)
    num_steps: int = 0
    lr_sum: float = 0.0
    """The sum of the learning rates of all the replica's steps until then."""


class Progress:
    """The progress counts the tokens, the steps and the learning rates that are in no commit yet.

    An update is weighted by its tokens, and its norm is judged by its learning rates. Fragments sync at
    different steps, so each has counts of its own. The training thread makes all calls, or a rescue does.
    """

    def __init__(
        self, trainer: TrainerAdapter, inner: InnerState, num_fragments: int, data_spec: DataSpec
    ) -> None:
        self.slot = 0
        self.work_report = WorkReport()
        """Describes the step before the one under way, since nobody waits for a GPU to time a step."""

        self._step_began_at = 0.0
        self._trainer = trainer
        self._feed = trainer.feed
        self._inner = inner
        self._data_spec = data_spec
        self._committed = Position()
        self._cursor_after_step: dict[bytes | None, bytes] = {}
        """For a ledger's cursor, the one that was saved after the same step, if the replica was restored.

        A ledger's is taken as the update is offered, and a script may draw numbers or validate after that.
        """

        self._num_uncommitted_steps = 0
        self._synced_tokens = [0] * num_fragments
        self._synced_lr_sums = [0.0] * num_fragments

    def time_last_step(self, pass_seconds: float) -> None:
        """Call this as a step begins, before its data is read. Only a shared step is reported."""
        if not self._data_spec.shares_steps:
            return
        now = time.monotonic()
        feed = self._feed
        self.work_report = WorkReport(feed.num_parts)
        if feed.work:
            self.work_report = WorkReport(feed.num_parts, feed.work, pass_seconds, now - self._step_began_at)
        self._step_began_at = now

    @property
    def load(self) -> float:
        """The work of the step under way, where a replica's step in a whole job has 1."""
        is_shared = self._data_spec.shares_steps and self._feed.work > 0
        return self._feed.work / self._data_spec.passes if is_shared else 1.0

    def count_step(self) -> None:
        self._num_uncommitted_steps += 1

    def unsynced_tokens(self, fragment: int) -> int:
        return self._feed.position.tokens - self._synced_tokens[fragment]

    def unsynced_lr_sum(self, fragment: int) -> float:
        return self._inner.lr_sum - self._synced_lr_sums[fragment]

    def follow_bound(self, commit: Commit, step: int) -> None:
        """In a job that is bounded by its data, set the learning rate for the step after this one."""
        if self._data_spec.is_bounded:
            last = data_plan.planned_steps(self._data_spec) - 1
            self._trainer.set_rate(min(data_plan.planned_step(commit, step, self._data_spec), last))

    def no_work(self) -> OfferedWork:
        """Return what a joiner offers."""
        return OfferedWork(self._committed, self._committed)

    def work_until(self, end: Position, reading: Reading) -> OfferedWork:
        """Return all work since the last commit, which has brought the replica to `end`."""
        return OfferedWork(self._committed, end, reading, self._num_uncommitted_steps, self._inner.lr_sum)

    def commit(self, work: OfferedWork, fragments: Sequence[int], ledger: Ledger) -> None:
        """Count the work as committed for these fragments."""
        self._feed.commit(work.reading, ledger)
        self._committed = work.end
        self._num_uncommitted_steps -= work.num_steps
        for fragment in fragments:
            self._synced_tokens[fragment] = work.end.tokens
            self._synced_lr_sums[fragment] = work.lr_sum

    def return_to(self, ledger: Ledger, saved: Uncommitted | None = None) -> None:
        """Go to the ledger's step and place in the data, or on to where a checkpoint's writer was."""
        encoded = ledger.cursors.get(self.slot)
        committed = Cursor.decode(encoded) if encoded else None
        self._committed = committed.position if committed else Position()
        if saved and not saved.num_steps and not saved.data:
            self._cursor_after_step = {encoded: saved.cursor}
        later = saved.cursor if saved else self._cursor_after_step.get(encoded)
        cursor = Cursor.decode(later) if later else committed
        self._trainer.return_to(cursor)
        position = cursor.position if cursor else Position()
        self._feed.return_to(ledger, self.slot, position, saved.data if saved else ())
        num_fragments = len(self._synced_tokens)
        self._synced_tokens = [self._committed.tokens] * num_fragments
        self._synced_lr_sums = [self._inner.lr_sum] * num_fragments
        self._num_uncommitted_steps = saved.num_steps if saved else 0
        if saved and len(saved.synced_tokens) == num_fragments:
            self._synced_tokens = list(saved.synced_tokens)
            self._synced_lr_sums = [self._inner.lr_sum - lr_sum for lr_sum in saved.unsynced_lr_sums]
        self._trainer.go_to_step(ledger.commit.step)
        self.follow_bound(ledger.commit, ledger.commit.step)

    def uncommitted(self) -> Uncommitted:
        """Return what a checkpoint needs, for this slot to go on exactly where it is."""
        return Uncommitted(
            cursor=self._trainer.cursor().encode(),
            synced_tokens=list(self._synced_tokens),
            unsynced_lr_sums=[self.unsynced_lr_sum(number) for number in range(len(self._synced_lr_sums))],
            num_steps=self._num_uncommitted_steps,
            data=self._feed.used,
        )
