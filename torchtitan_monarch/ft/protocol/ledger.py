"""Commits: what names a commit, and what every member knows of it."""

from typing import NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.assignments import DataAssignment
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD


class Member(NamedTuple):
    """A member is a replica from its admission to its excusal. A later member of a slot compares greater."""

    slot: int
    attempt: int
    """Counts the times that the slot's processes were started."""

    turn: int = 0
    """Counts the times that these processes were excused and admitted again."""


class CommitIndex(NamedTuple):
    """This is a commit's place in the job's history. No two commits have the same place."""

    epoch: int
    """Rises each time that the roster starts the history again, from disk or from a copy."""

    index: int  # type: ignore[assignment]
    """The number of commits so far."""


NO_COMMIT = CommitIndex(0, -1)
"""Stands for no commit at all, and compares less than the index of any commit."""


class ReferenceNorm(NamedTuple):
    """The size of a healthy update, against which later updates are judged to be outliers or not."""

    norm: float
    lr_sum: float
    """The sum of the learning rates of the steps behind that update."""


class DataProgress(NamedTuple):
    """These figures let a commit foresee the step at which the job's tokens or data will run out."""

    step: int = 0
    """The step by which the committed data had been read. The steps after it ran during the sync."""

    tokens_per_unit: float = 0.0
    """The tokens in a batch or a sample of the last commit. 0 is unknown."""


class Commit(Struct, frozen=True, kw_only=True):
    """A commit is a sync's result, less the tensors. It is the same on every rank of every member."""

    commit_index: CommitIndex = NO_COMMIT
    id: str = ""
    """Tells this commit from other tries at the same index, of which only one is ever committed."""

    step: int = 0
    members: tuple[Member, ...] = ()
    member_steps: tuple[int, ...] = ()
    """For each member, the steps that it took since its last commit."""

    digest: str | None = None
    """The digest of the shared state. A job that syncs at every step takes it only for some commits."""

    data_end_step: int | None = None
    """The step at which the job ends, once the data has run out or the recipe wants to end."""

    bound_step: int | None = None
    """The step at which the job's tokens or its indexed data will run out, at the job's present size."""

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
    """For each fragment, the largest update that its last sync accepted."""

    outer: OuterSGD = AVERAGE
    """The outer optimizer's settings for applying this commit."""

    has_fixed_outer_rule: bool = False
    """The stored run began with the fixed outer rule, and keeps it where a new run would adapt."""

    has_short_outer_memory: bool = False
    """The stored run began when the adaptive rule had plain Nesterov momentum, and keeps that."""

    lighthouse: str | None = None
    """One member's own Lighthouse, where the members meet while the roster is away."""

    def end_step(self, total_steps: int) -> int:
        """Return the step at which the job ends, as far as this commit can tell."""
        return min(step for step in (total_steps, self.data_end_step, self.bound_step) if step is not None)
