"""`RosterState` holds all that the roster remembers."""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.memory import MemorySource
from torchtitan_monarch.ft.protocol.messages import Failure, Orders, Start, Status, Unsaved, View
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.memory_state import MemoryState
from torchtitan_monarch.ft.protocol.roster.requests import RollbackRequest
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Stall
from torchtitan_monarch.store import events

Effects = list[fx.RosterEffect]
DrainReason = Literal["drain", "slow"]

_FIRST_STATUS_PULSES = 4


# What the roster knows of one replica.


class SlotClaim(NamedTuple):
    """Under torchrun a process arrives with a slot and an attempt of its own, and can take no other."""

    member: Member
    was_admitted: bool
    """An earlier roster admitted the process, so it may hold the model."""


class DonorRecord(Struct, frozen=True):
    """The roster counts the fetches that a donor has failed since its last good one, to find a bad donor."""

    since: float
    num_failures: int = 0
    """The failed fetches of joiners that reached the donor."""

    cut_off: frozenset[str] = frozenset()
    """The hosts of joiners that did not reach the donor."""

    is_announced: bool = False


class HealthRecord(Struct, frozen=True, kw_only=True):
    """The roster collects evidence about each replica, for the rules that later judge the replica."""

    reached_at: float = 0.0
    """When the replica was last found to be no longer frozen or silent."""

    slow_since: float | None = None
    strikes: int = 0
    """Times that the replica was excused as the likely cause of failing syncs, since it last committed."""

    donor: DonorRecord | None = None
    has_injected_fault: bool = False
    """[chaos] has struck the replica, so its failure counts against neither its slot nor its host."""


class FailedReplica(Struct, frozen=True):
    """A replica will train no more. `failures.py` takes it through these steps before it is killed."""

    failure: Failure
    failed_at: float
    is_announced: bool = False
    examine_at: float | None = None
    """When the replica was ordered to come to rest and report its digest."""

    rescue_at: float | None = None
    """When the replica was ordered to save its copy."""


class Draining(NamedTuple):
    """A replica is to be replaced, and trains on until its replacement is ready."""

    reason: DrainReason
    began_at: float
    is_for_host: bool = False
    """Only the replica's drained hosts are to be replaced."""


class ReplicaEntry(Struct, frozen=True, kw_only=True):
    """The roster has one entry for each replica's processes. They are a standby until they have a member."""

    name: str
    location: events.ProcessFields
    """The hosts, process ids and log file, which events about this replica repeat."""

    arrived_at: float
    claim: SlotClaim | None = None

    member: Member | None = None
    is_excused: bool = False
    may_go_on: bool = False
    """The replica is excused, but no seated replica knows that yet. It may be training on alone."""

    status: Status | None = None
    """The replica's last report. None until the replica is built and compiled."""

    stall: Stall | None = None
    health: HealthRecord = HealthRecord()

    drain: Draining | None = None
    is_leaving: bool = False
    """The replica has orders to leave at its next commit."""

    must_save: bool = False
    """As in `Orders`."""

    failed: FailedReplica | None = None
    is_dying: bool = False
    """The processes are dead, or are being killed."""

    crash: Failure | None = None
    """As in `Died`."""

    @property
    def label(self) -> str:
        return f"replica {self.member.slot}" if self.member else "a standby"

    @property
    def hosts(self) -> list[str]:
        return self.location.get("hosts", [])

    @property
    def commit_index(self) -> CommitIndex:
        """Return the commit of which the replica holds a whole copy."""
        return self.status.commit_index if self.status and not self.is_dying else NO_COMMIT

    @property
    def digest(self) -> str | None:
        return self.status.digest if self.status else None

    @property
    def failure(self) -> Failure | None:
        return self.failed.failure if self.failed else None

    @property
    def is_admitted(self) -> bool:
        return self.member is not None and not self.is_excused

    @property
    def has_seat(self) -> bool:
        status = self.status
        return status is not None and status.has_seat and status.member == self.member and not self.is_excused

    @property
    def is_joiner(self) -> bool:
        """Say whether the replica is built, has a slot, and is on its way to a seat."""
        return self.status is not None and self.is_admitted and self.is_well and not self.has_seat

    @property
    def is_well(self) -> bool:
        return self.stall is None and self.failed is None

    @property
    def is_unreachable(self) -> bool:
        return self.stall is not None and self.stall.kind != "stuck"

    @property
    def is_used(self) -> bool:
        """Say whether the replica's tensors are no longer as the seed made them."""
        return self.status is not None and self.status.is_used

    @property
    def has_rescue_order(self) -> bool:
        return self.failed is not None and self.failed.rescue_at is not None

    @property
    def cannot_save(self) -> bool:
        """Say whether the replica's last try at saving its copy has failed."""
        unsaved = self.status.unsaved if self.status else None
        return unsaved is not None and unsaved.commit_index >= self.commit_index and self.has_rescue_order


# What the roster knows of the job.


class SlotState(Struct, frozen=True, kw_only=True):
    """A slot outlives its replicas, and keeps the count of their attempts and failures."""

    attempt: int = -1
    hosts: tuple[str, ...] = ()
    """The hosts of the last attempt."""

    failures_in_a_row: int = 0
    step_to_pass: int = -1
    """Only a step beyond this one counts as progress. A job can redo the steps before a crash for ever."""

    not_before: float = 0.0
    """The slot stays empty until then."""

    failure: Failure | None = None
    """The failure that a bad batch would repeat: the first with a batch since the slot last made progress."""

    num_swaps: int = 0
    """Times that a slow replica in this slot was swapped for a standby."""

    swap_not_before: float = 0.0


class Observations(NamedTuple):
    """The roster keeps the facts of the last tick, for requests between ticks too. See `RosterTick`."""

    absent: tuple[int, ...] = ()
    unreachable: tuple[int, ...] = ()
    step_seconds: float = 0.0
    silent_hosts: frozenset[str] = frozenset()
    leaving_hosts: frozenset[str] = frozenset()
    noticed_hosts: frozenset[str] = frozenset()


class LighthouseAddress(NamedTuple):
    """A new Lighthouse needs time to be found, so the roster keeps its start time beside its URL."""

    url: str
    since: float


class EpochState(Struct, frozen=True, kw_only=True):
    """The roster tracks the current epoch, and how far the job has come in opening the next."""

    current: int = 0
    """0 until the roster knows where the job stands."""

    highest_known: int = 0
    """The highest epoch that the run folder or a replica shows to have been opened."""

    start: Start | None = None
    """The order with which this roster last opened an epoch."""

    sources: dict[str, MemorySource] = {}
    """For a start from memory, the places that each founder reads, by its name. `start` lists none."""

    is_started: bool = False
    """A replica has reported a commit since the job last announced that it starts again."""

    announced_copy: CommitIndex | None = None
    """The memory copy that the job then said it starts from. None is the disk."""

    ready_at: float | None = None
    """Since when enough replicas have been ready for a start from memory or from disk."""


class Excusals(Struct, frozen=True, kw_only=True):
    """Every view lists the members that nobody need wait for. Both tables are by slot."""

    members: dict[int, Member] = {}
    """The latest member that a roster has excused. That covers the slot's earlier members too."""

    withdrawn: dict[int, tuple[Member, int]] = {}
    """The latest member that gave up on a ballot, and that ballot's term."""

    def cover(self, member: Member) -> bool:
        """Say whether this member, or a later member of its slot, has been excused."""
        return member <= self.members.get(member.slot, Member(member.slot, -1))


class JobProgress(Struct, frozen=True, kw_only=True):
    """The roster tracks how far training has come, and what holds training up."""

    was_ever_ready: bool = False
    """A replica has been built and compiled."""

    newest: Status = Status()
    """The report of the newest commit, from any replica, dead or alive."""

    committed_at: float = 0.0
    """When the roster last heard of a new commit, opened an epoch, or saw its first replica ready."""

    furthest_step: int = 0
    """The highest step of any epoch, so the job may be behind it."""

    overdue: CommitIndex = NO_COMMIT
    """The sync after this commit waits only for laggards."""

    troubled_at: float = 0.0
    """The last time that no seated replica was well."""

    waiting: str = ""
    """What the job last announced that it is waiting for, or empty."""


class SaveHazards(NamedTuple):
    """A save is lost with its writer, with its writer's seat, or behind another save that was under way.

    Each of those changes one of these values, and the roster then asks for the save again.
    """

    settled_serial: int
    discarded: CommitIndex
    saved: CommitIndex
    unsaved: Unsaved | None


class PendingSave(NamedTuple):
    """An operator is waiting for a checkpoint of a later commit than `after`."""

    after: CommitIndex
    hazards: SaveHazards
    """As they were when the roster last asked for the save."""


class SaveProgress(Struct, frozen=True, kw_only=True):
    """The roster tracks which commit is on disk, which save has failed, and which save is asked for."""

    saved: CommitIndex = NO_COMMIT
    saved_step: int | None = None
    """The step on disk. Until a replica reports a save, it is the step that the job resumes from."""

    unsaved: Unsaved | None = None
    """The newest save that has failed, until that commit or a later one is saved."""

    discarded: CommitIndex = NO_COMMIT
    """The newest checkpoint that its writer threw away, because no quorum confirmed it."""

    num_asked: int = 0
    """When this count rises, the replicas save their next commit."""

    pending: PendingSave | None = None


class ErrorSighting(NamedTuple):
    """The roster notes where and when each error was last raised, to tell whether several slots share it."""

    slot: int
    furthest_step: int


class SharedFailure(NamedTuple):
    """The roster notes where an error last took every replica, because the job gets only one retry there."""

    furthest_step: int
    epoch: int


class ErrorHistory(Struct, frozen=True, kw_only=True):
    """Earlier errors tell a bad host from a bad batch, and both from a bug."""

    recent: dict[str, ErrorSighting] = {}
    """By the error's last line, without its numbers."""

    shared_failure: SharedFailure | None = None
    skips: Spans = ()
    """Data that has crashed a replica twice, and that nobody trains on."""

    num_skips: int = 0
    unskipped: Spans = ()
    """Such data for which no skip was left, so that the job stops."""

    @property
    def bad_data(self) -> Spans:
        return self.skips + self.unskipped


class Dispute(NamedTuple):
    """Copies of a commit differ, with no majority. No state of that epoch can be trusted but a checkpoint."""

    commit_index: CommitIndex
    failure: Failure


class RollingBack(NamedTuple):
    """The roster keeps the last rollback that it accepted, because the command repeats its request."""

    request: RollbackRequest
    accepted_at: float
    is_saving: bool = True
    """The old branch is still the job's, because its newest commit may not be on disk yet."""


class JobResult(NamedTuple):
    """A job's result is its exit status, and the reason that the user is shown."""

    exit_status: int
    detail: str = ""


class Stopping(Struct, frozen=True):
    """The job has been asked to end, and does so once its newest commit is on disk."""

    result: JobResult
    requested_at: float
    num_signals: int = 0
    is_urgent: bool = False
    """A further signal has come, so the last commit is saved with no further sync."""

    is_by_command: bool = False
    """An operator has run `stop`, so no scheduler should start the job again."""


class WindDown(Struct, frozen=True):
    """The job's result is decided, and the seated replicas get a moment to close."""

    result: JobResult
    began_at: float
    is_over: bool = False


class Outbox(Struct, frozen=True, kw_only=True):
    """The roster keeps the orders that it has sent, so that it sends news at once and repeats the rest.

    A replica's status repeats the serial of the last orders that the replica has obeyed.
    """

    serial: int = 0
    """Rises with each tick that has news for a replica."""

    settled_serial: int = 0
    """Orders from this serial on hold every excusal and start so far."""

    view: View = View()
    view_without_start: View = View()
    sent: dict[str, Orders] = {}
    """The last orders, by the replica's name."""

    renewed_at: float = 0.0


class RosterState(Struct, frozen=True, kw_only=True):
    """The state holds all that the roster remembers. Each `with_` method returns a changed copy."""

    rules: Rules
    """Here `num_replicas` follows the `scale` command. In the replicas' rules it stays as configured."""

    id: str
    clock: Clock = Clock()
    observed: Observations = Observations()
    lighthouse: LighthouseAddress | None = None

    slots: tuple[SlotState, ...]
    """Slots that the job has shrunk away stay, so that their attempts go on counting if the job grows."""

    entries: dict[str, ReplicaEntry] = {}
    excusals: Excusals = Excusals()
    drained_hosts: frozenset[str] = frozenset()

    epochs: EpochState = EpochState()
    progress: JobProgress = JobProgress()
    saves: SaveProgress = SaveProgress()
    errors: ErrorHistory = ErrorHistory()
    memory: MemoryState = MemoryState()

    dispute: Dispute | None = None
    rollback: RollingBack | None = None
    stop: Stopping | None = None
    ending: WindDown | None = None

    outbox: Outbox = Outbox()

    @property
    def now(self) -> float:
        return self.clock.seconds

    @property
    def size(self) -> int:
        return self.rules.num_replicas

    @property
    def epoch(self) -> int:
        return self.epochs.current

    @property
    def newest(self) -> Status:
        return self.progress.newest

    @property
    def result(self) -> JobResult | None:
        """The result is set once the job is over, and its host may end."""
        return self.ending.result if self.ending and self.ending.is_over else None

    @property
    def is_urgent(self) -> bool:
        return self.stop is not None and self.stop.is_urgent

    @property
    def is_stopped_by_command(self) -> bool:
        return self.stop is not None and self.stop.is_by_command

    @property
    def knows_the_seats(self) -> bool:
        """Say whether it is known who has a seat. Under torchrun a new roster may have started in mid-job."""
        return self.epochs.current > 0 or self.rules.can_restart

    @property
    def seated(self) -> list[ReplicaEntry]:
        epoch = self.epochs.current
        return [
            entry for entry in self.entries.values() if entry.has_seat and entry.commit_index.epoch >= epoch
        ]

    @property
    def seated_and_well(self) -> list[ReplicaEntry]:
        return [entry for entry in self.seated if entry.is_well]

    @property
    def num_given_up(self) -> int:
        """Count the slots that are resting after their restarts were spent."""
        spent = (slot for slot in self.slots[: self.size] if slot.failures_in_a_row > self.rules.max_restarts)
        return len([slot for slot in spent if slot.not_before > self.now])

    @property
    def unheard(self) -> list[int]:
        """Under torchrun, list the slots whose process may hold state that this roster has not heard of."""
        recently = self.now - _FIRST_STATUS_PULSES * self.rules.pulse_seconds
        slots = list(self.observed.absent)
        for entry in self.entries.values():
            if entry.claim is None or entry.status is not None or entry.is_dying:
                continue
            # A process that has been here for a while, pulsing but with no status, is only being built.
            if entry.claim.was_admitted or entry.stall or entry.arrived_at > recently:
                slots.append(entry.claim.member.slot)
        return slots

    def is_disputed(self, entry: ReplicaEntry) -> bool:
        return self.dispute is not None and entry.commit_index.epoch == self.dispute.commit_index.epoch

    def is_up_to_date(self, entry: ReplicaEntry) -> bool:
        """Say whether the replica wrote its status in the knowledge of every excusal and start."""
        status = entry.status
        return status is not None and status.roster == self.id and status.serial >= self.outbox.settled_serial

    def with_entry(self, name: str, **fields: object) -> "RosterState":
        return replace(self, entries=self.entries | {name: replace(self.entries[name], **fields)})

    def with_health(self, name: str, **fields: object) -> "RosterState":
        return self.with_entry(name, health=replace(self.entries[name].health, **fields))

    def without_entry(self, name: str) -> "RosterState":
        return replace(self, entries={key: entry for key, entry in self.entries.items() if key != name})

    def with_slot(self, number: int, **fields: object) -> "RosterState":
        slots = list(self.slots)
        slots[number] = replace(slots[number], **fields)
        return replace(self, slots=tuple(slots))

    def with_at_least_slots(self, count: int) -> "RosterState":
        return replace(self, slots=self.slots + (SlotState(),) * (count - len(self.slots)))

    def with_epochs(self, **fields: object) -> "RosterState":
        return replace(self, epochs=replace(self.epochs, **fields))

    def with_progress(self, **fields: object) -> "RosterState":
        return replace(self, progress=replace(self.progress, **fields))

    def with_saves(self, **fields: object) -> "RosterState":
        return replace(self, saves=replace(self.saves, **fields))

    def with_errors(self, **fields: object) -> "RosterState":
        return replace(self, errors=replace(self.errors, **fields))

    def with_memory(self, **fields: object) -> "RosterState":
        return replace(self, memory=replace(self.memory, **fields))

    def with_trust(self, **fields: object) -> "RosterState":
        return self.with_memory(trust=replace(self.memory.trust, **fields))


def new_roster(rules: Rules, id: str, saved_step: int | None = None) -> RosterState:
    """Return the state of a roster that has heard from nobody. `id` must differ from earlier rosters'."""
    slots = (SlotState(),) * rules.num_replicas
    return RosterState(rules=rules, id=id, slots=slots, saves=SaveProgress(saved_step=saved_step))


def member_fields(member: Member) -> events.MemberFields:
    """Return the fields that name a member in an event."""
    return {"replica": member.slot, "attempt": member.attempt}
