"""What all parts of saving and restoring work on, and how a replica's ranks fail together.

If one rank raised while the others went on to the next collective, the replica would hang. So work that can
fail runs through `on_each` or `on_first`, which make every rank raise the same `SaveError`.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from torchtitan_monarch.ft.checkpoint.interfaces import (
    CheckpointTrainer,
    JobAccess,
    KnownModel,
    ReplicaProgress,
)
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.events import RunEvent
from torchtitan_monarch.store.folders import SupersededError
from torchtitan_monarch.store.schemas import JobLayout
from torchtitan_monarch.store.settings import CheckpointSettings

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CheckpointContext:
    """One rank's parts and settings, as saving and restoring see them."""

    job: JobAccess
    trainer: CheckpointTrainer
    state: SharedState
    progress: ReplicaProgress
    config: CheckpointSettings
    layout: JobLayout
    rank: int
    model: KnownModel
    is_exempt: Callable[[int], bool] | None
    """The recipe's own rule for the steps whose checkpoints are never pruned."""

    @property
    def rules(self) -> Rules:
        return self.job.rules

    @property
    def ledger(self) -> Ledger:
        """The ledger, for a caller that knows the state to be a whole copy of some commit."""
        ledger = self.state.ledger
        assert ledger is not None
        return ledger

    def emit(self, event: RunEvent) -> None:
        """Record an event once for the replica, although every rank calls this."""
        if self.rank == 0:
            self.job.link.emit(event)


class SaveError(Exception):
    """A save has failed. Every rank raises this error together, so the ranks stay in step."""

    def __init__(self, problem: str, trace: str = "") -> None:
        super().__init__(problem)
        self.trace = trace
        """The traceback of the underlying error, on the rank where that was raised."""


class UnfitError(SaveError):
    """No later try can save this state, because the state is not sound or its epoch is over."""


class _RankFailure(NamedTuple):
    problem: str
    trace: str
    is_superseded: bool


def on_each(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do the work on every rank, and return this rank's result, unless the work has failed on any rank."""
    results: list[T] = []
    own_failure = None
    try:
        results.append(work())
    except (Exception, CheckpointException) as error:
        own_failure = _describe(cause_of(error))
    for failure in ranks.gather(own_failure):
        if failure is not None:
            kind = UnfitError if failure.is_superseded else SaveError
            raise kind(failure.problem, failure.trace)
    return results[0]


def on_first(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do the work on the first rank, and return its result to every rank."""
    results = on_each(ranks, lambda: [work()] if ranks.rank == 0 else [])
    return ranks.from_first(lambda: results[0])


def cause_of(error: BaseException) -> BaseException:
    """Return the first rank's own error, if DCP has wrapped the ranks' errors."""
    if isinstance(error, CheckpointException):
        cause, _ = next(iter(error.failures.values()))
        return cause
    return error


def _describe(cause: BaseException) -> _RankFailure:
    name = type(cause).__name__
    problem = str(cause) if isinstance(cause, OSError) else f"{name}: {cause}"
    trace = "".join(traceback.format_exception(cause))
    return _RankFailure(problem or name, trace, isinstance(cause, SupersededError))
