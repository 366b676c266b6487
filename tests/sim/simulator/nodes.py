"""What the world holds besides the machines. Every field is immutable, so a shallow copy is a full one."""

from typing import NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Orders
from torchtitan_monarch.ft.protocol.replica.state import ReplicaState
from torchtitan_monarch.ft.protocol.roster.requests import Answer
from torchtitan_monarch.ft.protocol.roster.state import RosterState
from torchtitan_monarch.ft.protocol.spans import Spans

SEED_WEIGHTS = 0


class Copy(NamedTuple):
    """The shared state at one commit."""

    commit: Commit
    weights: int
    true_weights: int
    """What they would be if no bit had ever flipped."""

    done: Spans = ()
    """The data that has gone into the weights, or was skipped."""

    num_skipped: int = 0
    branch: int = 0
    """The number of rollbacks that had been carried out when its history last started from disk."""

    is_intact: bool = True
    """No bit has flipped since the commit was applied. The replica's own checks tell it of such a flip."""

    @property
    def digest(self):
        return f"{self.weights:x}"

    @property
    def is_sound(self):
        return self.weights == self.true_weights


class Work(NamedTuple):
    """The batches that a replica has trained on, and what it started from."""

    slot: int
    parent: int
    parent_step: int
    data: Spans = ()
    missing: Spans = ()
    num_skipped: int = 0


class Process(Struct):
    """All the ranks of one replica."""

    name: str
    wanted: tuple[int, int] | None = None
    """Under torchrun, its slot and attempt."""

    slot: int | None = None
    machine: ReplicaState | None = None
    early_orders: Orders | None = None
    roster: str = ""
    """The one that it is connected to."""

    is_doomed: bool = False

    held: Copy | None = None
    partial: tuple[str, int] | None = None
    """The commit that it holds part of, and the slices that it has yet to read."""

    step: int = 0
    work: Work | None = None
    offer: Work | None = None
    offered_weights: int | None = None
    skips: Spans = ()
    chores: tuple = ()
    chore: object = None
    busy_since: float = 0.0
    idle_since: float | None = None
    idle_seconds: float = 0.0
    has_crashed: bool = False
    cancelled: int = 0
    hurried: int = 0
    tries: tuple = ()
    """The donors that the fetch under way has tried."""

    group: str | None = None
    members: tuple[str, ...] = ()
    num_collectives: int = 0
    has_head_start: bool = False
    collective: object = None
    collective_at: float = 0.0
    prepared: tuple[str, tuple[Work, ...]] | None = None

    lighthouse: str | None = None
    heartbeat_id: str = ""
    beats_at: str | None = None
    is_answered: bool = True
    unsent_ask: object = None
    num_delayed_asks: int = 0

    staged: Copy | None = None
    is_writing: bool = False
    cannot_save_since: float | None = None

    paused_until: float = 0.0
    stuck_since: float = 0.0
    stuck_until: float = 0.0
    slow_since: float = 0.0
    slow_until: float = 0.0
    seeks_until: float = 0.0
    breaks_until: float = 0.0
    refuses_until: float = 0.0
    out_of_reach_since: float | None = None
    given_up_for: int = 0
    """The epoch that a roster opened without it, after the outage timeout."""

    impaired_at: float = float("-inf")
    """The last time that it was stuck, paused or out of the roster's reach."""

    pending: frozenset[str] = frozenset()
    """Faults that strike at its next collective, update or commit."""


class Host(Struct):
    """The controller, or the `lighthouse` command."""

    name: str
    machine: RosterState
    started_at: float
    url: str | None = None
    num_signals: int = 0
    paused_until: float = 0.0
    is_tick_due: bool = False
    newest_at_start: str = ""
    """The newest commit that the roster knew of when it last opened an epoch."""

    has_declared_loss: bool = False
    wait_began_at: float = 0.0
    answer: Answer | None = None
    """To the last request."""


class Order(NamedTuple):
    """A rollback's word to the next start from disk."""

    id: str
    step: int
    after_epoch: int = 0


class Storage(Struct):
    epoch: int = 0
    claimed_by: str = ""
    history: tuple[Copy, ...] = ()
    """The checkpoints that a resume or a rollback can take, oldest first."""

    aside: tuple[Copy, ...] = ()
    """On disk, where no resume takes them."""

    order: Order | None = None
    carried_out: Order | None = None
    branch: int = 0
    stalled_until: float = 0.0
    full_until: float = 0.0
    read_only_until: float = 0.0

    @property
    def checkpoint(self):
        return self.history[-1] if self.history else None

    @property
    def next_start(self):
        """The checkpoint that the next start from disk loads."""
        if self.order is None:
            return self.checkpoint
        return [copy for copy in self.history if copy.commit.step == self.order.step][-1]
