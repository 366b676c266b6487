"""What a replica's machine remembers, in groups by subject, and the facts that follow from it.

`machine.step` changes a copy of the state, made by `ReplicaState.copy_at`. The copy is one level deep, so
assign a field of the state or of a group, and never change a field's value (such as a dict) in place.

A field that some phase cannot do without is never None. Until it has a value it holds an empty one:
`UNASSIGNED`, `NO_COPY`, `NO_SYNC` or `NO_PROPOSAL`.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import (
    Addresses,
    Ballot,
    Donor,
    Ending,
    Failure,
    FetchReport,
    MemberSet,
    Orders,
    Phase,
    Prepared,
    Refusal,
    Rejection,
    Trouble,
    Unsaved,
    Update,
    Workers,
)
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.verdict import Verdict

ROSTER_AWAY_SECONDS = 6.0

COLLECTIVE_PHASES: tuple[Phase, ...] = ("reducing", "confirming")


class Proposal(Struct, frozen=True):
    """A verdict to reduce that this replica has acted on, and the commit that the verdict leads to."""

    verdict: Verdict
    commit: Commit
    is_prepared: bool = False
    """The all-reduce has completed here, so this replica could apply the commit."""


UNASSIGNED = Member(slot=-1, attempt=-1)
NO_COPY = Commit()
NO_SYNC = Sync(start=0, step=0, fragments=(), is_last=False)
NO_PROPOSAL = Proposal(Verdict("wait"), NO_COPY)


class RosterContact(Struct):
    """What the replica has heard from the roster, and what it has last told the roster."""

    orders: Orders = Orders()
    heard_at: float = 0.0
    was_replaced: bool = False
    """More than one roster has spoken. The new roster may lack facts that only the replicas remember."""

    given_up_at: float | None = None
    """When the replica concluded that the roster will not be back."""

    excused: dict[int, Member] = {}
    """For each slot, the latest member that any roster has excused."""

    epoch: int = 0
    """The newest epoch that a roster has spoken of."""

    tried_epoch: int = 0
    """The newest epoch that this replica was told to open. Each is tried once."""

    claimed_epoch: int = 0
    """The newest epoch that this replica has found claimed by another roster, in the run folder."""

    refusal: Refusal | None = None
    """The last epoch that this replica has failed to open."""

    reported: tuple[object, ...] = ()
    """The parts of the last status whose change the roster must hear of at once."""

    reported_at: float = 0.0


class LocalCopy(Struct):
    """What the replica's tensors hold, and what rights that gives the replica."""

    commit: Commit = NO_COPY
    """The commit that the tensors are a whole copy of."""

    followed: Commit | None = None
    """The commit that the tensors hold only a part of.

    When commits come faster than a joiner can read the state, the joiner takes part in each reduce with no
    weight and no seat. It applies each commit to the chunks that it has, and then reads some more.
    """

    is_used: bool = False
    """The tensors are no longer as the seed made them."""

    renounced: CommitIndex = NO_COMMIT
    """The replica will never again act as a member of this commit or of an earlier one.

    A quorum commits only once each member of the parent commit has come, is excused, or has renounced its
    seat. Others go on without the replica because of this promise, so the value never falls.
    """

    others_renounced: frozenset[Member] = frozenset()
    """The members of `commit` whose ballots have said that they renounce their seats in it."""

    checked_at: float = 0.0
    """When the tensors last passed a `Check` against their digest."""

    examined_digest: str | None = None
    """The digest that `Examine` gave for a commit that has none of its own."""

    is_disputed: bool = False
    """The replicas' copies differ, and no digest has a majority."""

    outvoted: CommitIndex = NO_COMMIT
    """The last commit at which a quorum found the tensors corrupt. The memory copies up to it are void."""

    @property
    def index(self) -> CommitIndex:
        return self.commit.commit_index

    @property
    def is_whole(self) -> bool:
        return self.commit.commit_index != NO_COMMIT

    @property
    def digest(self) -> str | None:
        if not self.is_whole:
            return None
        return self.commit.digest or self.examined_digest

    @property
    def base(self) -> Commit:
        """The commit that the next sync builds on, whether the tensors hold all of it or a part."""
        if self.is_whole or self.followed is None:
            return self.commit
        return self.followed

    def replace_with(self, commit: Commit) -> None:
        """Note that the tensors now hold another commit, in which nobody is known to have renounced."""
        self.commit = commit
        self.others_renounced = frozenset()


class QuorumState(Struct):
    """The replica's requests to the Lighthouse."""

    lighthouse: str | None = None
    """The Lighthouse that gets the replica's heartbeats, and so keeps its quorums waiting for it."""

    lost_at: float | None = None
    """When the heartbeats began to fail, for as long as they do."""

    ballot: Ballot | None = None
    """The ballot that the Lighthouse has not answered yet."""

    last_awaited: MemberSet = MemberSet("0", "")
    """Whom the last ballot waited for. If that has changed, the next ballot is sent with no pause."""

    ask_again_at: float = 0.0
    term: int = 0
    """The highest term among the ballots that the replica has sent or seen.

    A request can be delivered late or twice. Each new ballot has a higher term than all that its sender
    knows of, so a quorum can tell a ballot that predates a try at a sync from one that follows the try.
    """

    withdrawn_term: int = 0
    """The term of the last ballot that the replica gave up on.

    The others may have got a quorum with that ballot in it. They learn through the roster that this
    replica will not enter their collective, and try again.
    """


class GroupState(Struct):
    """The process group between replicas, which stays open for as long as its members stay the same."""

    name: str | None = None
    workers_group: str | None = None
    """The name of the workers' group, in a job that syncs at every step."""

    trouble: Trouble | None = None
    unreachable_since: dict[int, float] = {}
    """For each slot that the last probe could not connect to, when the probes began to fail."""

    def forget_trouble(self) -> None:
        self.trouble = None
        self.unreachable_since = {}


class SyncInProgress(Struct):
    """One sync, over as many tries as it takes. `sync.become_training` begins the next one."""

    plan: Sync = NO_SYNC
    update: Update | None = None
    """What the replica has offered. A joiner offers nothing."""

    proposal: Proposal = NO_PROPOSAL
    """The last try that had a quorum.

    The proposal outlives a failed try. If the barrier failed here, another member may have passed it and
    applied the commit, so the next ballot says what this replica has prepared.
    """

    peers: tuple[Ballot, ...] = ()
    """The last ballots of all with whom the replica is in a step or a reduce, its own among them."""

    num_retries: int = 0
    reducing_since: float = 0.0
    """When the first try had its quorum."""

    probed_at: float = 0.0
    is_hurried: bool = False
    """The replica is late, and its trainer was told to cut the round short."""

    is_training_on: bool = False
    """The commit is late, and the trainer was told to take spare steps."""

    # The rest is for a job that syncs at every step. `shared_step.py` explains it.
    workers: Workers | None = None
    """Those with whom the replica has begun to compute the step."""

    skips: Spans = ()
    since_term: int = 0
    is_fast: bool = False
    awaits_counts: bool = False
    """The workers have yet to exchange their token counts, which they do before any pass."""

    is_void: bool = False
    """The replica has no gradients that a quorum could use. It may still hold a sum that it has prepared."""

    @property
    def is_standing(self) -> bool:
        """Whether the sync is on its way without the Lighthouse."""
        return self.is_fast and not self.is_void

    @property
    def is_alone(self) -> bool:
        return len(self.peers) == 1

    @property
    def has_proposal(self) -> bool:
        return self.proposal is not NO_PROPOSAL

    def abandon(self) -> None:
        """Drop the update and the proposal, so that no later ballot carries them."""
        self.update = None
        self.proposal = NO_PROPOSAL
        self.workers = None
        self.is_fast = False


class PastSyncs(Struct):
    """What the replica remembers from one sync to the next."""

    reduce_seconds: float | None = None
    """The time from the last sync's first quorum to its commit."""

    num_rejections: int = 0
    """How many of the replica's updates in a row were outliers."""

    rejection: Rejection | None = None
    """The last of those, in a job that syncs at every step."""

    rejected_at: float = 0.0
    last_norm: float = 0.0
    """The norm of the last fast step's sum of gradients."""

    progress_step: int = 0
    """The step of the last commit that has this replica's own work in it."""


class HealInProgress(Struct):
    """One way back into the job, over as many fetches as it takes. It lasts until the replica has a seat."""

    is_needed: bool = True
    reason: str = "restart"
    """Either "restart", or a verdict's `Exclusion`. The reason decides how much state the replica reads."""

    num_fetches: int = 0
    """The fetches that have succeeded. A replica that needs a second one has been outrun by the commits."""

    num_failures: int = 0
    """The fetches that have failed since the last one that succeeded."""

    donors: tuple[Donor, ...] = ()
    """The donors of the fetch under way. Empty once that fetch is cancelled."""

    cancelled_at: float = 0.0
    not_before: float = 0.0
    """The earliest time for the next fetch."""

    last_fetch: FetchReport | None = None
    is_from_disk: bool = False
    """The epoch that the replica is opening begins at a checkpoint, or at the seed."""


class KnownSaves(Struct):
    """The checkpoints that the replica has written, or knows to be on disk."""

    pending: CommitIndex | None = None
    """The commit whose checkpoint is being written, and waits for the next quorum to confirm its digest."""

    begun: CommitIndex = NO_COMMIT
    """The last commit whose checkpoint the replica has begun to write in the background."""

    saved: CommitIndex = NO_COMMIT
    saved_step: int = 0
    unsaved: Unsaved | None = None
    discarded: CommitIndex = NO_COMMIT
    tried_as_precaution: CommitIndex = NO_COMMIT
    """The last commit that the replica has tried to save before a step that might end its process."""

    requests_met: int = 0
    """The number of the last of this roster's requests for a save that a commit has met."""

    @property
    def may_be_writing(self) -> bool:
        failed = NO_COMMIT if self.unsaved is None else self.unsaved.commit_index
        return self.begun > max(self.saved, self.discarded, failed)

    def note_on_disk(self, commit: Commit) -> None:
        self.saved = commit.commit_index
        self.saved_step = commit.step


class ShutdownState(Struct):
    """Why the replica ends, and how far it has got with saving its copy first."""

    has_notice: bool = False
    """The replica's hosts will soon be taken away."""

    failure: Failure | None = None
    """The first reason that the replica had to park."""

    ends_job: bool = False
    """A quorum with this replica in it wanted the job to stop. The roster that asked for that may be gone."""

    hand_over: CommitIndex = NO_COMMIT
    """The commit that the replica, leaving as the last one, has put in a memory copy for its successor."""

    has_saved_last: bool = False
    """This replica has written the job's last checkpoint."""

    helped_save: CommitIndex = NO_COMMIT
    """The commit of whose last checkpoint this replica has written a share."""

    is_precaution: bool = False
    """The replica saves only to be safe, and then trains on."""

    is_examining: bool = False
    has_tried_rescue: bool = False
    sets_aside: bool = False
    """The rescue goes beside the job's history, where no resume takes it."""

    ending: Ending | None = None


class ReplicaState(Struct, kw_only=True):
    """All that a replica's machine remembers. Rank 0 holds it, and only `machine.step` makes a new one.

    The machine sees digests, norms and token counts, and never a tensor. A state that `step` has returned
    never changes again, so any thread may read it.
    """

    rules: Rules
    addresses: Addresses
    member: Member = UNASSIGNED
    clock: Clock = Clock()
    phase: Phase = "standby"
    task: int = 0
    """The number of the last task that was given to the runtime.

    Tasks run on other threads, and may finish long after the replica has moved on. A result names its
    task, and only the last task's result counts. So raising this number abandons whatever is under way.
    """

    wait_began_at: float = 0.0
    waits_for: str = ""
    """What the replica waits for, if more is known than its phase says."""

    roster: RosterContact = field(default_factory=RosterContact)
    copy: LocalCopy = field(default_factory=LocalCopy)
    quorum: QuorumState = field(default_factory=QuorumState)
    group: GroupState = field(default_factory=GroupState)
    sync: SyncInProgress = field(default_factory=SyncInProgress)
    past_syncs: PastSyncs = field(default_factory=PastSyncs)
    heal: HealInProgress = field(default_factory=HealInProgress)
    save: KnownSaves = field(default_factory=KnownSaves)
    shutdown: ShutdownState = field(default_factory=ShutdownState)

    def copy_at(self, now: float) -> "ReplicaState":
        """Return a copy that one step may change, with its clock moved on. Every group must be named here."""
        return replace(
            self,
            clock=self.clock.at(now),
            roster=replace(self.roster),
            copy=replace(self.copy),
            quorum=replace(self.quorum),
            group=replace(self.group),
            sync=replace(self.sync),
            past_syncs=replace(self.past_syncs),
            heal=replace(self.heal),
            save=replace(self.save),
            shutdown=replace(self.shutdown),
        )

    @property
    def now(self) -> float:
        return self.clock.seconds

    @property
    def waited_seconds(self) -> float:
        return self.now - self.wait_began_at

    @property
    def orders(self) -> Orders:
        return self.roster.orders

    def is_excused(self, member: Member) -> bool:
        last = self.roster.excused.get(member.slot)
        return last is not None and member <= last

    @property
    def is_admitted(self) -> bool:
        """Whether the roster has given the replica a slot, and has not excused the replica since."""
        return self.member != UNASSIGNED and not self.is_excused(self.member)

    @property
    def has_seat(self) -> bool:
        """Whether the replica may help to extend the history. A copy of a commit gives no such right."""
        commit = self.copy.commit
        return (
            commit.commit_index > self.copy.renounced
            and commit.commit_index.epoch >= self.roster.epoch
            and self.is_admitted
            and self.member in commit.members
        )

    @property
    def awaited(self) -> list[Member]:
        """The members that the next commit must wait for, as far as this replica knows."""
        if not self.has_seat:
            return []
        renounced = self.copy.others_renounced
        members = self.copy.commit.members
        return [member for member in members if not self.is_excused(member) and member not in renounced]

    @property
    def is_worker(self) -> bool:
        """Whether the trainer is computing a step that it shares, in a job that syncs at every step."""
        return self.phase == "training" and self.sync.workers is not None

    @property
    def has_given_up_on_roster(self) -> bool:
        return self.roster.given_up_at is not None

    @property
    def is_roster_away(self) -> bool:
        return self.has_given_up_on_roster or self.now - self.roster.heard_at > ROSTER_AWAY_SECONDS

    @property
    def wants_stop(self) -> bool:
        return self.orders.view.stop or self.has_given_up_on_roster

    @property
    def is_leaving(self) -> bool:
        return self.shutdown.has_notice or self.orders.leave

    @property
    def offers_hand_over(self) -> bool:
        """Whether the replica's memory copy may spare it a last checkpoint. The roster decides that."""
        return self.phase == "closing" and self.shutdown.hand_over == self.copy.index and not self.wants_stop

    @property
    def is_complete(self) -> bool:
        """Whether the replica holds the job's last commit."""
        commit = self.copy.commit
        return self.copy.is_whole and commit.step >= commit.end_step(self.rules.total_steps)

    @property
    def fetches_in_quorum(self) -> bool:
        """Whether the replica stays in the quorum while it fetches, so that the donors' state stands still.

        That holds the others up, so it is only for a joiner that the commits would otherwise outrun.
        """
        return self.rules.is_per_step or self.heal.num_fetches > 0

    @property
    def prepared(self) -> Prepared | None:
        """The commit that this replica could apply, and that another member may have applied."""
        proposal = self.sync.proposal
        if not proposal.is_prepared or self.copy.followed is not None:
            return None
        return Prepared(proposal.commit.id, max(ballot.term for ballot in proposal.verdict.members))

    @property
    def commit_in_doubt(self) -> str | None:
        """The id of the prepared commit, while the replica votes again to learn what became of it."""
        if self.phase != "voting":
            return None
        prepared = self.prepared
        return None if prepared is None else prepared.id
