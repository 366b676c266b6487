"""What replicas tell each other through the Lighthouse, and what they and the roster tell each other.

Each message holds its sender's whole position, so one that is lost or repeated does no harm.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.memory import CopyReadiness, MemorySource
from torchtitan_monarch.ft.protocol.pacing import WorkReport
from torchtitan_monarch.ft.protocol.spans import Spans

VERSION = 3
"""The version of every message. Processes with different versions refuse each other."""

Phase = Literal[
    "standby", "restoring", "announcing", "fetching", "joining", "training", "voting", "reducing",
    "confirming", "committing", "closing", "saving", "parked", "rescuing", "ended",
]  # fmt: skip
Ending = Literal["completed", "stopped", "failed"]
"""The value of an event's field."""


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """This is the base of all that processes send each other. A message's tag is the name of its class."""


class Addresses(Message, frozen=True):
    """These say where a replica can be reached."""

    state: tuple[str, ...] = ()
    """One state server for each rank."""

    store: str = ""
    """The key-value store through which a new process group connects."""

    lighthouse: str | None = None
    """The replica's spare Lighthouse, for when the roster is away."""


class Donor(NamedTuple):
    """A donor is a replica that a joiner can read, at one address for each rank."""

    member: Member
    addresses: tuple[str, ...]


class Update(Message, frozen=True):
    """An update describes what a replica has learned since the last sync. The tensors stay with the replica.

    The first four tuples have an entry for each fragment of the sync.
    """

    tokens: tuple[int, ...]
    norms: tuple[float, ...]
    lr_sums: tuple[float, ...]
    """The sum of the learning rates of the steps behind the update."""

    usual_norms: tuple[float, ...]
    """The norm that earlier syncs suggest for that sum. 0 is unknown."""

    new_tokens: int = 0
    num_steps: int = 0
    num_skipped: int = 0
    workers: str = ""
    """With a sync at every step, the `MemberSet.check` of the workers among whom the step was shared."""

    data_position_bytes: int = 0
    """The size of the replica's encoded place in the data, which the members exchange after the reduce."""

    data: Spans = ()
    """The data that the replica has trained on or skipped."""

    missing: Spans = ()
    """Assigned data that has turned out to lie past the end of a shard."""

    wants_end: bool = False
    """The recipe has its own reason to end the job."""

    work_report: WorkReport = WorkReport()
    job_size: int = 0
    """As in the sender's `View`."""

    memory_copy: CopyReadiness = "unable"


class MemberSet(NamedTuple):
    """Every ballot goes to every member, so a list of members would not scale. This takes a few bytes."""

    slots: str
    """A bit for each slot, in hexadecimal."""

    check: str
    """A hash that tells these members from other members of the same slots."""


class Workers(NamedTuple):
    """The workers share the rows of one step, in a job that syncs at every step.

    They have a group of their own, on their hosts, which carries their token counts and often their ballots.
    """

    members: tuple[Member, ...]
    """By slot. A member's place here is its rank in the group."""

    group: str
    """The group's name. The group stays open from step to step for as long as the name stays."""

    store: str
    """The key-value store through which the group connects."""

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(member.slot for member in self.members)


class Prepared(NamedTuple):
    """This names a commit that a replica could apply, and that others may have applied."""

    id: str
    term: int
    """The highest term among the ballots that led to the commit."""


class Ballot(Message, frozen=True):
    """A ballot is what one replica tells the others when it asks for a quorum."""

    member: Member
    job: str
    term: int = 0
    """Higher than the term of every ballot that the sender has sent or seen."""

    parent: CommitIndex = NO_COMMIT
    """The commit that the sender has a whole copy of."""

    parent_id: str = ""
    digest: str | None = None
    has_seat: bool = False
    """The sender is a member of the parent, and has not renounced that."""

    renounced: CommitIndex = NO_COMMIT
    """The sender will never act as a member of this commit or an earlier one."""

    awaited: MemberSet = MemberSet("0", "")
    """The parent's members, less those that the sender knows to be excused or to have renounced."""

    excused: tuple[Member, ...] = ()
    """For each slot that is not awaited, the latest member that the roster has excused.

    A member that was partitioned learns of its excusal from this.
    """

    follows: str = ""
    """The id of the commit that the sender has a part of. It takes the next average, and gets no seat."""

    prepared: Prepared | None = None
    update: Update | None = None
    suspects: Spans = ()
    """As in the sender's `Orders`."""

    wants_stop: bool = False
    wants_save: int = 0
    """The number of a request for a checkpoint that no commit has met yet."""

    is_leaving: bool = False
    has_notice: bool = False
    """The sender leaves because its hosts are being taken away, and not just because the roster says so."""

    is_closing: bool = False
    is_complete: bool = False
    """The parent is the job's last commit."""

    has_saved: bool = False
    """The sender has written the job's last checkpoint."""

    group: str | None = None
    """The process group that the sender still has open."""

    workers_group: str | None = None
    """The workers' group that the sender still has open."""

    since_term: int = 0
    """The highest term in the quorum that began the sender's step, in a job that syncs at every step."""

    is_fast: bool = False
    """The gradients are being summed already. The update's norm is then that of an earlier step's sum."""

    sees_joiner: bool = False
    """The roster has told the sender of a joiner, so the next quorum should be the Lighthouse's."""

    addresses: Addresses = Addresses()


class Failure(Message, frozen=True):
    """A failure says why a replica has ended or has to end, and where it was in the data."""

    cause: str
    detail: str
    rank: int | None = None
    step: int | None = None
    batch: int | None = None
    """The first batch of the step that the replica was computing, counted as `data` is."""

    data: Spans = ()
    """The data that this step trains on."""

    @property
    def headline(self) -> str:
        """A traceback names its error last. Any other detail begins with it, and may end with stacks."""
        lines = self.detail.strip().splitlines() or [self.cause]
        return lines[-1] if self.cause == "exception" else lines[0]


class Trouble(Message, frozen=True):
    """A replica reports trouble while its tries at a sync with the same members keep failing."""

    members: MemberSet
    tries: int = 0
    own_errors: int = 0
    """The tries in which the replica's own collective raised, for a reason that does not point at a peer."""

    detail: str = ""
    unreachable: tuple[int, ...] = ()
    """The slots that the replica has failed to connect to for some time."""


class Rejection(Message, frozen=True):
    """A replica's gradients for this step were not finite or far too large, perhaps because of the data."""

    step: int
    data: Spans
    is_repeated: bool = False
    """That has happened twice, with no other replica to try the data."""


class Unsaved(Message, frozen=True):
    """This names a commit whose save has failed, and says why."""

    commit_index: CommitIndex
    step: int
    detail: str
    is_storage: bool = True
    """The storage failed. Otherwise the state itself was unfit to save."""


class DonorTry(NamedTuple):
    """This says how a joiner fared with one donor."""

    donor: Member
    problem: str = ""
    is_reached: bool = True
    """The donor's host took or refused a connection, so the link is not cut."""


class FetchReport(NamedTuple):
    """This lists the donors that one fetch has tried, in order, so that the roster can find a bad donor."""

    task: int
    tries: tuple[DonorTry, ...]


class Refusal(NamedTuple):
    """A founder could not open this epoch, because it was taken or because of a problem."""

    epoch: int
    claimed_epoch: int = 0
    """The newest epoch that was claimed in the run folder."""

    problem: str = ""
    """Why `Start.memory` could not be loaded."""


class Status(Message, frozen=True):
    """A replica repeats its whole status to the roster, from the time that it is built and compiled."""

    phase: Phase = "standby"
    member: Member | None = None
    roster: str = ""
    serial: int = -1
    """With `roster`, this names the last orders that the replica has acted on."""

    sent_at: float = 0.0
    """The time by the replica's own clock. A report that is repeated late must not pass for the newest."""

    addresses: Addresses = Addresses()
    commit_index: CommitIndex = NO_COMMIT
    """The commit that the replica holds a whole copy of."""

    newest_seen: CommitIndex = NO_COMMIT
    """The newest commit that the replica has renounced, or holds a part of."""

    commit_id: str = ""
    digest: str | None = None
    """The digest of the copy. None until one is taken, and empty if taking one has failed."""

    is_original_copy: bool = False
    """The replica helped to make that commit, so its digest is an opinion of its own."""

    is_disputed: bool = False
    """Copies of that commit differ, and no digest has a majority."""

    outvoted: CommitIndex = NO_COMMIT
    """The last commit at which a quorum found that the replica's digest was not the majority's."""

    step: int = 0
    has_seat: bool = False
    is_used: bool = False
    """The replica's tensors are no longer as the seed made them."""

    progress_step: int = 0
    """The step of the last commit that has the replica's own work in it."""

    num_skipped: int = 0
    doubt: str | None = None
    """The id of a commit that the replica has prepared, if it is asking what became of that commit."""

    withdrawn: int = 0
    """The term of the last ballot that the replica gave up on. Nobody should wait for it in that try."""

    saved: CommitIndex = NO_COMMIT
    """The newest commit that the replica knows to be on disk."""

    saved_step: int = 0
    unsaved: Unsaved | None = None
    discarded: CommitIndex = NO_COMMIT
    """The last commit whose checkpoint the replica began and threw away, as no quorum confirmed it."""

    last_epoch: int = 0
    """The highest epoch that the replica knows to have been opened."""

    refusal: Refusal | None = None
    offers_hand_over: bool = False
    """The replica leaves as the last one, and waits to hear whether its memory copy will do."""

    waited_seconds: float = 0.0
    waits_for: str = ""
    spare_steps: int = 0
    """The steps that the replica can take between its offer and the commit, before it has to stand still."""

    lighthouse_lost_seconds: float = 0.0
    failed_fetches: int = 0
    last_fetch: FetchReport | None = None
    trouble: Trouble | None = None
    rejection: Rejection | None = None
    failure: Failure | None = None
    ending: Ending | None = None
    ends_job: bool = False
    """The replica's ending is the job's. Otherwise the members have only saved to make way for others."""

    inherited: tuple[Member, ...] = ()
    """The members that earlier rosters excused."""

    awaited: tuple[Member, ...] = ()
    """The members that the replica waits for. Only a roster that began in mid-job needs to be told."""


class Start(Message, frozen=True):
    """With this order the roster opens an epoch, and names its first members."""

    epoch: int
    members: tuple[Member, ...]
    copy: CommitIndex | None = None
    """The commit that the members hold and go on from. With None they load a checkpoint, or the seed."""

    memory: MemorySource | None = None
    """With no `copy`, the members load this memory copy, and read no checkpoint. Each gets its own places."""

    readers: tuple[Donor, ...] = ()
    """If there are any, only they read a checkpoint or a model, and the other members take it from them."""

    @property
    def id(self) -> str:
        """The id of the epoch's first commit."""
        return f"start of epoch {self.epoch}"


class View(Message, frozen=True):
    """A view is the roster's word on the job, which is the same for all replicas."""

    epoch: int = 0
    """0 until the roster knows where the job stands. Until then an excusal binds only the one excused."""

    start: Start | None = None
    lighthouse: str | None = None
    excused: dict[int, Member] = {}
    """For each slot, the latest member that nobody need wait for."""

    withdrawn: dict[int, tuple[Member, int]] = {}
    """For each slot, the member and the term of the last ballot that was given up."""

    donors: tuple[Donor, ...] = ()
    """The seated replicas that a joiner may read. A large job lists only some."""

    overdue: CommitIndex = NO_COMMIT
    """The sync after this commit waits only for laggards. They offer now, and the others train on.

    With a sync at every step, all members have stalled in it. They abort their groups, in case they wait.
    """

    has_joiners: bool = False
    """With a sync at every step: a replica is ready and wants a seat, which only the Lighthouse can give."""

    deadly_step: int | None = None
    """This step has ended a replica's process. A replica that must compute it alone saves its copy first."""

    size: int = 0
    """The number of replicas that the job is meant to have, which `scale` changes. 0 is unknown."""

    saves_asked: int = 0
    """Counts the roster's requests for a checkpoint. When the number rises, the next commit is saved."""

    stop: bool = False
    ending: Ending | None = None


class Orders(Message, frozen=True):
    """Orders are all that the roster has to say to one replica: the view, and the replica's own part."""

    roster: str = ""
    serial: int = -1
    """Rises with each change, so that a replica can ignore orders that come late."""

    is_renewal: bool = False
    """The message only says that the roster is there. The replica has reported that it has these orders."""

    view: View = View()
    member: Member | None = None
    """The member that the replica is to be."""

    decided: str | None = None
    """The id of the commit that this replica is in doubt about, if another replica has applied it."""

    skips: Spans = ()
    """Data to leave out."""

    judged: Rejection | None = None
    """The replica's last rejection that the roster has heard of, and that `skips` takes into account."""

    suspects: Spans = ()
    """Data on which another slot has crashed, and which this replica should leave for later."""

    leave: bool = False
    """Give up the slot once the work under way is committed."""

    must_save: bool = False
    """The replica's offer to hand over in memory is refused, so it writes a checkpoint before it leaves."""

    examine: bool = False
    """Stop training and report a digest, so that the copies can be compared before one is saved."""

    rescue: bool = False
    """Save the last commit now, because the process is about to end."""

    is_disputed: bool = False
    """Nobody knows whether this replica's copy is sound, so a rescue must set it aside."""

    quit: Failure | None = None
    """End now, for this reason."""
