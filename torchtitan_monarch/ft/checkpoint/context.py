"""What all parts of saving and restoring work on, and how a replica's ranks fail together."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from torchtitan_monarch.ft.checkpoint.dcp_form import cause_of
from torchtitan_monarch.ft.checkpoint.known_model import KnownModel
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.store.folders import SupersededError
from torchtitan_monarch.store.schemas import JobLayout
from torchtitan_monarch.store.settings import CheckpointSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    context: RankContext
    trainer: TrainerAdapter
    state: SharedState
    progress: Progress
    config: CheckpointSettings
    layout: JobLayout
    rank: int
    model: KnownModel
    is_exempt: Callable[[int], bool] | None
    """The recipe's own rule for the steps whose checkpoints are never pruned."""

    def emit(self, event: str, **fields: str | int | bool | None) -> None:
        if self.rank == 0:
            self.context.link.emit(event, **fields)


class SaveError(Exception):
    """Every rank raises it together, so they stay in step."""

    def __init__(self, problem: str, trace: str = "") -> None:
        super().__init__(problem)
        self.trace = trace
        """The traceback of the error behind it, on the rank where that was raised."""


class UnfitError(SaveError):
    """No later try can save this state: it is not sound, or its epoch is over."""


def on_each(ranks: Ranks, work: Callable[[], T]) -> T:
    """Returns this rank's result, unless the work has failed on any rank."""
    results, problem, trace, is_superseded = [], "", "", False
    try:
        results.append(work())
    except (Exception, CheckpointException) as error:
        cause = cause_of(error)
        problem = str(cause) if isinstance(cause, OSError) else f"{type(cause).__name__}: {cause}"
        problem, is_superseded = problem or type(cause).__name__, isinstance(cause, SupersededError)
        trace = "".join(traceback.format_exception(cause))
    for found, its_trace, is_final in ranks.gather((problem, trace, is_superseded)):
        if found:
            raise (UnfitError if is_final else SaveError)(found, its_trace)
    return results[0]


def on_first(ranks: Ranks, work: Callable[[], T]) -> T:
    """Returns the first rank's result to all."""
    results = on_each(ranks, lambda: [work()] if ranks.rank == 0 else [])
    return ranks.from_first(lambda: results[0])
