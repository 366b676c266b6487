"""The settings that the machines obey."""

from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import outer_rule
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD
from torchtitan_monarch.ft.protocol.schedule import Schedule, Sync

ROUND_STEPS_PER_SPARE_STEP = 4
"""While its commit is late, a replica may train on for up to a quarter of a round."""


class Rules(Struct, frozen=True, kw_only=True):
    """The rules are all that a replica and the roster know of the job's config and of its sync method."""

    job: str
    """The job's identity. A ballot of another job at the same Lighthouse does not count."""

    num_replicas: int
    min_replicas: int
    total_steps: int
    schedule: Schedule
    data_spec: DataSpec = DataSpec()
    """Only a replica knows this, once it has built its loader."""

    outer: OuterSGD = AVERAGE
    """The outer optimizer's settings wherever the rule is fixed."""

    may_adapt: bool = False
    """Rounds grow and the outer optimizer follows them, unless the stored run has a fixed rule."""

    is_per_step: bool = False
    """The shared state changes at every step, so a copy is out of date by the time that it arrives."""

    has_uneven_rounds: bool = False
    """A laggard may cut its round short, and the others may train on while their commit is late."""

    digest_steps: int = 1
    """A commit has a digest if its step is a multiple of this, or if anyone will need one."""

    outlier_factor: float = 10.0
    save_steps: int = 0
    """Steps between checkpoints. With 0, only the last copy is saved."""

    saves_first_commit: bool = False
    takes_memory_copies: bool = True
    """The settings allow them. The machines go by what the ranks and the stores report."""

    outage_seconds: float = 900.0
    pulse_seconds: float = 0.5
    hang_seconds: float | None = None
    """The time after which a step counts as hung. With None it is learned from the run."""

    can_restart: bool = True
    """The roster's host starts processes. Under torchrun it can only ask them to end."""

    max_restarts: int = 5
    backoff_seconds: float = 1.0
    max_skipped: int = 0

    def adapts_after(self, commit: Commit) -> bool:
        return self.may_adapt and not commit.has_fixed_outer_rule

    def sync_after(self, commit: Commit) -> Sync:
        """Return the sync that follows this commit."""
        if commit.is_winding_up and commit.step + 1 < commit.end_step(self.total_steps):
            return self.schedule.whole_sync(commit.step + 1)
        # A replica on its own has nobody to drift from, and long rounds let a joiner catch up.
        grows = self.adapts_after(commit) and len(commit.members) > 1
        return self.schedule.next_sync(commit.step, commit.end_step(self.total_steps), grows=grows)

    def spare_steps(self, parent: Commit, sync: Sync) -> int:
        """Return how far a replica may train past the end of `sync`, short of the next sync's start."""
        if not self.has_uneven_rounds or sync.is_last:
            return 0
        following = self.sync_after(replace(parent, step=sync.step))
        return min(sync.round_steps // ROUND_STEPS_PER_SPARE_STEP, following.start - sync.step - 1)

    def outer_for(self, parent: Commit, sync: Sync, num_senders: int) -> OuterSGD:
        """Return the outer optimizer's settings for the commit that `sync` makes."""
        if not self.adapts_after(parent):
            return self.outer
        end_step = parent.end_step(self.total_steps)
        if parent.has_short_outer_memory:
            return outer_rule.with_short_memory(num_senders, sync.round_steps, sync.step / end_step)
        return outer_rule.adaptive(num_senders, sync.round_steps, sync.step, end_step)
