"""Commits: what names one, and what every member knows of it."""

from typing import NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.assignments import DataAssignment
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD


class Member(NamedTuple):
    """One stay in a slot. A later stay compares greater."""

    slot: int
    attempt: int
    """Counts the slot's processes."""

    turn: int = 0
    """Counts the times that these processes were excused and admitted again."""


class CommitIndex(NamedTuple):
    """A place in the job's history. No two commits have the same."""

    epoch: int
    """Rises each time that the roster starts the history again, from disk or from a copy."""

    index: int  # type: ignore[assignment]
    """Commits so far."""


NO_COMMIT = CommitIndex(0, -1)


class ReferenceNorm(NamedTuple):
    """The size of an update."""

    norm: float
    lr_sum: float
    """The sum of the learning rates of the steps behind it."""


class DataProgress(NamedTuple):
    step: int = 0
    """The committed data was read by this step. The steps after it ran during the sync."""

    tokens_per_unit: float = 0.0
    """In a batch or a sample of the last commit. 0 is unknown."""


class Commit(Struct, frozen=True, kw_only=True):
    """The same on every rank of every member."""

    commit_index: CommitIndex = NO_COMMIT
    id: str = ""
    """Tells it from other tries at the same mark, of which only one is ever committed."""

    step: int = 0
    members: tuple[Member, ...] = ()
    member_steps: tuple[int, ...] = ()
    """For each member, the steps that it took since its last commit."""

    digest: str | None = None
    """None after an ordinary commit of a job that syncs at every step."""

    data_end_step: int | None = None
    """Set once the data has run out, or the recipe wants to end: the job ends at this step."""

    bound_step: int | None = None
    """Where the job's tokens or its indexed data will run out, at its present size."""

    is_winding_up: bool = False
    """A member is about to go, so the next sync comes at once and covers every fragment."""

    stops: bool = False
    """The members save this commit and end."""

    assignment: DataAssignment = DataAssignment()
    data_progress: DataProgress = DataProgress()
    total_tokens: int = 0
    num_skipped: int = 0
    """Steps' worth of data that were left out, over the whole run, because they crashed a replica."""

    reference_norms: dict[int, ReferenceNorm] = {}
    """The largest update accepted at each fragment's last sync."""

    outer: OuterSGD = AVERAGE
    """How it is applied."""

    has_fixed_outer_rule: bool = False
    """The run began there, and so keeps that release's outer optimizer."""

    lighthouse: str | None = None
    """One member's own Lighthouse, where the members meet while the roster is away."""

    def end_step(self, total_steps: int) -> int:
        return min(step for step in (total_steps, self.data_end_step, self.bound_step) if step is not None)
