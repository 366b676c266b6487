"""What the world holds besides the machines. Fields are only assigned, so a shallow copy is a full one."""

from typing import Literal, NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.assignments import AssignedRanges, Piece
from torchtitan_monarch.ft.protocol.hashing import NOT_FINITE
from torchtitan_monarch.ft.protocol.hosts.state import HostsState
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy, SpillResult, StoreOrders
from torchtitan_monarch.ft.protocol.messages import Orders, Workers
from torchtitan_monarch.ft.protocol.replica.state import ReplicaState
from torchtitan_monarch.ft.protocol.roster.requests import Answer
from torchtitan_monarch.ft.protocol.roster.state import RosterState
from torchtitan_monarch.ft.protocol.spans import Spans

SEED_WEIGHTS = 0


class Copy(NamedTuple):
    """A copy is the shared state at one commit. A hash stands for the weights."""

    commit: Commit
    weights: int
    true_weights: int
    """What the weights would be if no bit had ever flipped."""

    done: Spans = ()
    """The data that has gone into the weights, or was skipped."""

    num_skipped: int = 0
    branch: int = 0
    """The number of rollbacks that had been carried out when its history last started from disk."""

    is_intact: bool = True
    """No bit has flipped since the commit was applied. The replica's own checks tell it of such a flip."""

    is_finite: bool = True

    @property
    def index(self):
        return self.commit.commit_index

    @property
    def digest(self):
        return f"{'' if self.is_finite else NOT_FINITE}{self.weights:x}"

    @property
    def is_sound(self):
        return self.weights == self.true_weights


class Part(NamedTuple):
    """A store holds this part of a memory copy, sealed."""

    identity: RankCopy
    copy: Copy
    sealed_at: float = 0.0
    is_rotten: bool = False
    """A bit has flipped in the buffer, so that it no longer matches its digest."""

    @property
    def index(self):
        return self.identity.name.commit_index


class Work(NamedTuple):
    """Work is the batches that a replica has trained on, and the weights that it started from."""

    slot: int
    parent: int
    parent_step: int
    data: Spans = ()
    missing: Spans = ()
    num_skipped: int = 0
    workers: tuple[int, ...] = ()
    """With a sync at every step, the slots by whose tokens the loss was divided."""

    pieces: tuple[Piece, ...] = ()
    """The rows that the replica has computed of a constant batch."""

    norm: float = 1.0


class Collective(NamedTuple):
    """A process is in this collective, on behalf of this effect."""

    kind: Literal["counts", "ballots", "reduce", "barrier"]
    effect: object

    @property
    def is_among_workers(self):
        return self.kind in ("counts", "ballots")


class Process(Struct):
    """A process stands for all the ranks of one replica: its real machine, and a model of its runtime."""

    name: str
    wanted: tuple[int, int] | None = None
    """The slot and attempt that torchrun has given the process."""

    slot: int | None = None
    hosts: tuple[str, ...] = ()
    """In the order of the ranks. A process that the controller has given up has none."""

    machine: ReplicaState | None = None
    """None until the model is built."""

    early_orders: Orders | None = None
    roster: str = ""
    """The name of the roster that the process is connected to."""

    is_doomed: bool = False
    """The protocol has decided to end the process, so its copy no longer counts."""

    # The tensors and the training thread
    held: Copy | None = None
    partial: tuple[str, int] | None = None
    """The id of the commit that the process holds a part of, and the slices that it has yet to read."""

    step: int = 0
    ranges: AssignedRanges | None = None
    """The data that the process trains on."""

    work: Work | None = None
    offer: Work | None = None
    """The part of `work` that the sync in progress has."""

    offered_weights: int | None = None
    skips: Spans = ()
    queued_effects: tuple = ()
    """The effects that wait for the training thread."""

    running_effect: object = None
    """The effect that the training thread is carrying out."""

    busy_since: float = 0.0
    idle_since: float | None = None
    idle_seconds: float = 0.0
    has_crashed: bool = False
    cancelled: int = 0
    hurried: int = 0
    tries: tuple = ()
    """The donors that the fetch under way has tried."""

    # The process group
    group: str | None = None
    members: tuple[str, ...] = ()
    num_collectives: int = 0
    workers: Workers | None = None
    """The workers whose group the process has open."""

    num_exchanges: int = 0
    """The collectives that the process has entered in the workers' group."""

    gradients: Literal["own", "sent", "summed"] = "own"
    """With a sync at every step: untouched, being summed in place or spoilt by that, or the whole sum."""

    sum_norm: float = 1.0
    late_digest: tuple[str, str] | None = None
    """A commit's id, and the digest of it that is to go with the next offer."""

    collective: Collective | None = None
    fast_sum: object = None
    """The last `ReduceAndConfirm`."""

    counted: int = 0
    """The last task whose workers have exchanged their counts."""

    answered: int = 0
    """The last task whose collectives have had their answer."""

    collective_at: float = 0.0
    prepared: tuple[str, tuple[Work, ...]] | None = None
    """The result of the last all-reduce: its verdict's id, and the work of each sender."""

    # The Lighthouse
    lighthouse: str | None = None
    num_sessions: int = 0
    heartbeat_id: str = ""
    beats_at: str | None = None
    """The name of the Lighthouse that the heartbeats really reach."""

    is_answered: bool = True
    unsent_ask: object = None
    num_delayed_asks: int = 0

    # Checkpoints
    staged: Copy | None = None
    is_writing: bool = False
    cannot_save_since: float | None = None

    # Memory copies
    last_copy: CopyName | None = None
    num_unsealed: int = 0
    keep: CommitIndex | None = None
    """The newest copy that has settled, which the next one must not overwrite."""

    # Faults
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
    """The epoch that a roster opened without this process, after the outage timeout."""

    impaired_at: float = float("-inf")
    """The last time that the process was stuck, paused or out of the roster's reach."""

    pending: frozenset[str] = frozenset()
    """The faults that strike at the process's next collective, update or commit."""

    @property
    def has_ended(self):
        return self.machine is not None and self.machine.phase == "ended"


class LeasedHost(Struct):
    """This is a host that the job's ranks can run on, with its copy store."""

    name: str
    rack: str
    process: str | None = None
    has_notice: bool = False
    is_dead: bool = False
    paused_until: float = 0.0
    heard_at: float = 0.0
    impaired_at: float = float("-inf")
    """The last time that its link to the roster was cut, or lost a message."""

    # Under the hosts' machine
    has_agent: bool = False
    is_unsound: bool = False
    is_unprobed: bool = False
    is_leaving: bool = False
    """Its replica has been drained."""

    is_taken_out: bool = False
    last_place: tuple[str, int] | None = None
    """The name of the last ranks that were spawned here, and this host's position among theirs."""

    group: int | None = None
    """The group of those ranks, for as long as the host stays in it."""

    spawned_at: float = 0.0

    # The copy store
    own: tuple[Part, ...] = ()
    for_partner: tuple[Part, ...] = ()
    keep: CommitIndex | None = None
    is_sending: bool = False
    orders: StoreOrders = StoreOrders()
    spill_result: SpillResult | None = None
    reported_at: float = 0.0
    is_report_due: bool = False


class Vacancy(NamedTuple):
    """Under torchrun a process has ended, and its slot's next can start on its hosts."""

    slot: int
    hosts: tuple[str, ...]


class Host(Struct):
    """The roster's host is the controller, or under torchrun the `lighthouse` command."""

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
    outvoted: frozenset[tuple[int, CommitIndex]] = frozenset()
    """Each slot that has told this roster that it was found corrupt, with the commit."""

    wait_began_at: float = 0.0
    answer: Answer | None = None
    """The roster's answer to the last request."""

    # The hosts' machine, with its driver and its scheduler
    fleet: HostsState | None = None
    fleet_events: tuple = ()
    is_fleet_tick_due: bool = False
    fleet_checked_at: float = 0.0
    fleet_was_right_at: float = 0.0
    requests: dict[str, int] = {}
    placed: dict[str, tuple[str, ...]] = {}
    """The hosts of each replica's ranks, from their spawn until they are forgotten."""

    barred: frozenset[str] = frozenset()


class Order(NamedTuple):
    """A rollback leaves this order in the run folder, for the next start from disk."""

    id: str
    step: int
    after_epoch: int = 0


class Storage(Struct):
    """This is the run folder, which all processes see alike and which outlives a job."""

    epoch: int = 0
    claimed_by: str = ""
    claims: tuple[tuple[int, str], ...] = ()
    """Each epoch that has been claimed, and for which roster."""

    draft: frozenset[tuple[int, int]] = frozenset()
    """The epoch and the rank of each part that a spill has written."""

    history: tuple[Copy, ...] = ()
    """The checkpoints that a resume or a rollback can take, oldest first."""

    aside: tuple[Copy, ...] = ()
    """The checkpoints that are set aside, where no resume takes them."""

    order: Order | None = None
    carried_out: Order | None = None
    branch: int = 0
    stalled_until: float = 0.0
    full_until: float = 0.0
    read_only_until: float = 0.0

    def claim(self, epoch, by):
        """Return whether the epoch is now, or was already, the newest and that roster's."""
        if epoch > self.epoch:
            self.epoch = epoch
            self.claimed_by = by
            self.claims += ((epoch, by),)
        return (epoch, by) == (self.epoch, self.claimed_by)

    def keep_only_first(self, count):
        """Set all later checkpoints aside."""
        self.aside += self.history[count:]
        self.history = self.history[:count]

    @property
    def checkpoint(self):
        return self.history[-1] if self.history else None

    @property
    def next_start(self):
        """The checkpoint that the next start from disk loads."""
        if self.order is None:
            return self.checkpoint
        return [copy for copy in self.history if copy.commit.step == self.order.step][-1]
