"""What replicas tell each other through the Lighthouse, and what they and the roster tell each other.

Each message holds its sender's whole position, so one that is lost or repeated does no harm.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.spans import Spans

VERSION = 2
"""Of every message. Processes with different versions refuse each other."""

Phase = Literal[
    "standby", "restoring", "announcing", "fetching", "joining", "training", "voting", "reducing",
    "confirming", "committing", "closing", "saving", "parked", "rescuing", "ended",
]  # fmt: skip
Ending = Literal["completed", "stopped", "failed"]
"""The value of an event's field."""


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    pass


class Addresses(Message, frozen=True):
    """Where a replica can be reached."""

    state: tuple[str, ...] = ()
    """One state server for each rank."""

    store: str = ""
    lighthouse: str | None = None


class Donor(NamedTuple):
    member: Member
    addresses: tuple[str, ...]


class Update(Message, frozen=True):
    """What a replica has learned since the last sync. The tuples have an entry for each fragment."""

    tokens: tuple[int, ...]
    norms: tuple[float, ...]
    lr_sums: tuple[float, ...]
    usual_norms: tuple[float, ...]
    """What earlier syncs suggest for this much effort. 0 is unknown."""

    new_tokens: int = 0
    num_steps: int = 0
    num_skipped: int = 0
    full_tokens: int = 0
    """Those of a step in which no label is masked."""

    overlap_divisor: int | None = None
    """If it has begun to reduce its gradients: the divisor of its tokens, or 0 if that came to nothing."""

    data_position_bytes: int = 0
    data: Spans = ()
    """What it has trained on or skipped."""

    missing: Spans = ()
    """What it has found to lie past the end of a shard."""

    wants_end: bool = False
    """The recipe has its own reason to end the job."""


class MemberSet(NamedTuple):
    """A set of members in a few bytes. Every ballot goes to every member, so a list would not scale."""

    slots: str
    """A bit for each, in hexadecimal."""

    check: str
    """A hash that tells these members from other stays in the same slots."""


class Prepared(NamedTuple):
    """A commit that a replica could apply, and that others may have applied."""

    id: str
    term: int
    """The highest among the ballots that led to it."""


class Ballot(Message, frozen=True):
    """What one replica tells the others when it asks for a quorum."""

    member: Member
    job: str
    term: int = 0
    """Above that of every ballot that it has sent or seen."""

    parent: CommitIndex = NO_COMMIT
    parent_id: str = ""
    digest: str | None = None
    has_seat: bool = False
    """It is a member of the parent, and has not renounced that."""

    renounced: CommitIndex = NO_COMMIT
    """It will never act as a member of this commit or an earlier one."""

    awaited: MemberSet = MemberSet("0", "")
    """The parent's members, less those that it knows to be excused or to have renounced."""

    excused: tuple[Member, ...] = ()
    """The last excused stay of each other slot. One that was cut off does not know it."""

    follows: str = ""
    """The commit that it has part of a copy of. It takes the next one's average, and gets no seat by that."""

    prepared: Prepared | None = None
    update: Update | None = None
    suspects: Spans = ()
    wants_stop: bool = False
    wants_save: int = 0
    """The number of a request for a checkpoint that no commit has met yet."""

    is_leaving: bool = False
    has_notice: bool = False
    """It leaves because its hosts are being taken away, and not just because the roster says so."""

    is_closing: bool = False
    is_complete: bool = False
    has_saved: bool = False

    group: str | None = None
    """The process group that it still has open."""

    addresses: Addresses = Addresses()


class Failure(Message, frozen=True):
    cause: str
    detail: str
    rank: int | None = None
    step: int | None = None
    batch: int | None = None
    """The first batch of the step that it was computing, counted as `data` is."""

    data: Spans = ()
    """What that step trains on."""

    @property
    def headline(self) -> str:
        """A traceback names its error last. Any other detail begins with it, and may end with stacks."""
        lines = self.detail.strip().splitlines() or [self.cause]
        return lines[-1] if self.cause == "exception" else lines[0]


class Trouble(Message, frozen=True):
    """Syncs among the same members that keep failing."""

    members: MemberSet
    tries: int = 0
    own_errors: int = 0
    """Tries in which its own collective raised, for a reason that does not point at a peer."""

    detail: str = ""
    unreachable: tuple[int, ...] = ()
    """Slots that it has failed to connect to for some time."""


class Unsaved(Message, frozen=True):
    """A commit whose save has failed."""

    commit_index: CommitIndex
    step: int
    detail: str
    is_storage: bool = True
    """Otherwise the state itself was unfit to save."""


class DonorTry(NamedTuple):
    """How a joiner fared with one donor."""

    donor: Member
    problem: str = ""
    is_reached: bool = True
    """The donor's host took or refused a connection, so the link is not cut."""


class FetchReport(NamedTuple):
    """The donors that one fetch has tried, in order."""

    task: int
    tries: tuple[DonorTry, ...]


class Status(Message, frozen=True):
    """From a replica that is built and compiled."""

    phase: Phase = "standby"
    member: Member | None = None
    roster: str = ""
    serial: int = -1
    """With `roster`, the last orders that it has acted on."""

    sent_at: float = 0.0
    """By its own clock. A report that is repeated late must not pass for the newest."""

    addresses: Addresses = Addresses()
    commit_index: CommitIndex = NO_COMMIT
    """Of the commit that it holds a whole copy of."""

    newest_seen: CommitIndex = NO_COMMIT
    """Of the commits that it has only heard of, or holds part of."""

    commit_id: str = ""
    digest: str | None = None
    """Of its copy. None until one is taken, and empty if taking one has failed."""

    is_original_copy: bool = False
    """The replica helped to make that commit, so its digest is an opinion of its own."""

    is_disputed: bool = False
    """Copies of that commit differ, and no digest has a majority."""

    step: int = 0
    has_seat: bool = False
    is_used: bool = False
    """Its tensors are no longer as the seed made them."""

    progress_step: int = 0
    """Of the last commit with its own work in it."""

    num_skipped: int = 0
    doubt: str | None = None
    """The commit that it has prepared, if it is asking what became of it."""

    withdrawn: int = 0
    """The term of the last ballot that it gave up on. Nobody should wait for it in that sync."""

    saved: CommitIndex = NO_COMMIT
    saved_step: int = 0
    unsaved: Unsaved | None = None
    discarded: CommitIndex = NO_COMMIT
    """Of the last checkpoint that it began and then threw away, because no quorum confirmed it."""

    last_epoch: int = 0
    """The highest that it knows to have been opened."""

    waited_seconds: float = 0.0
    waits_for: str = ""
    spare_steps: int = 0
    """Those that it can take between its offer and the commit, before it has to stand still."""

    lighthouse_lost_seconds: float = 0.0
    failed_fetches: int = 0
    last_fetch: FetchReport | None = None
    trouble: Trouble | None = None
    failure: Failure | None = None
    ending: Ending | None = None
    ends_job: bool = False
    """Its ending is the job's. Otherwise the members have only saved to make way for others."""

    inherited: tuple[Member, ...] = ()
    """Whom earlier rosters excused."""

    awaited: tuple[Member, ...] = ()
    """Sent only to a roster that may not know them all, because it began in mid-job."""


class Start(Message, frozen=True):
    """Opens an epoch."""

    epoch: int
    members: tuple[Member, ...]
    copy: CommitIndex | None = None
    """The commit that the members hold and go on from. With None they load a checkpoint, or the seed."""

    readers: tuple[Donor, ...] = ()
    """If there are any, only they read a checkpoint or a model, and the other members take it from them."""

    @property
    def id(self) -> str:
        """Of the epoch's first commit."""
        return f"start of epoch {self.epoch}"


class View(Message, frozen=True):
    """The roster's word on the job, the same for all."""

    epoch: int = 0
    """0 until the roster knows where the job stands. Until then an excusal binds only the one excused."""

    start: Start | None = None
    lighthouse: str | None = None
    excused: dict[int, Member] = {}
    """For each slot, the last stay that nobody need wait for."""

    withdrawn: dict[int, tuple[Member, int]] = {}
    donors: tuple[Donor, ...] = ()
    """In a large job, only some of those that are seated."""

    overdue: CommitIndex = NO_COMMIT
    """The sync after this commit waits only for laggards. They offer now, and the others train on."""

    saves_asked: int = 0
    """When it rises, the next commit is saved."""

    stop: bool = False
    ending: Ending | None = None


class Orders(Message, frozen=True):
    roster: str = ""
    serial: int = -1
    is_renewal: bool = False
    """It only says that the roster is there. The replica has reported that it has these orders."""

    view: View = View()
    member: Member | None = None
    decided: str | None = None
    """The commit that this replica is in doubt about, if another has applied it."""

    skips: Spans = ()
    """Data to leave out."""

    suspects: Spans = ()
    """Data on which another slot has crashed, and which this replica should leave for later."""

    leave: bool = False
    """Give up the slot once the work in hand is committed."""

    examine: bool = False
    """Stop training and report a digest, so that the copies can be compared before one is saved."""

    rescue: bool = False
    """Save the last commit now, because the process is about to end."""

    is_disputed: bool = False
    """Nobody knows whether this replica's copy is sound, so a rescue must set it aside."""

    quit: Failure | None = None
