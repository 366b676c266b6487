"""All that the roster remembers, and the small changes that its rules are made of."""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Failure, Orders, Start, Status, Unsaved, View
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.requests import RollbackRequest
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Stall
from torchtitan_monarch.store import events

Out = list[fx.RosterEffect]
DrainReason = Literal["drain", "slow"]

_FIRST_STATUS_PULSES = 4


class JobResult(NamedTuple):
    exit_status: int
    detail: str = ""


class RollingBack(NamedTuple):
    """The last rollback that the roster has accepted."""

    request: RollbackRequest
    accepted_at: float
    is_saving: bool = True
    """The old branch is still the job's, because its newest commit may not be on disk yet."""


class Dispute(NamedTuple):
    """Copies of a commit differ, with no majority. No state of that epoch can be trusted but a checkpoint."""

    commit_index: CommitIndex
    failure: Failure


class DonorRecord(Struct, frozen=True):
    """The fetches that a donor has failed since it last served one."""

    since: float
    num_failures: int = 0
    """Those of joiners that reached it."""

    cut_off: frozenset[str] = frozenset()
    """The hosts of joiners that did not."""

    is_named: bool = False


class ReplicaEntry(Struct, frozen=True, kw_only=True):
    """One replica's processes: a standby until it has a member."""

    name: str
    location: events.ProcessFields
    arrived_at: float
    wanted: Member | None = None
    was_admitted: bool = False
    member: Member | None = None
    is_excused: bool = False
    status: Status | None = None
    """None until it is built and compiled."""

    stall: Stall | None = None
    failure: Failure | None = None
    """It will train no more."""

    failed_at: float = 0.0
    is_failure_announced: bool = False
    may_go_on: bool = False
    """It is excused, but no seated replica knows that yet. Until it hears, it may be training on alone."""

    examine_at: float | None = None
    rescue_at: float | None = None
    reached_at: float = 0.0
    """When a time in which it was frozen or silent last ended."""

    is_dying: bool = False
    is_struck: bool = False
    strikes: int = 0
    """Times that it was excused as the likely cause of failing syncs, since it last committed work."""

    donor_record: DonorRecord | None = None
    drain: DrainReason | None = None
    """It is to be replaced."""

    drain_at: float = 0.0
    slow_since: float | None = None
    is_leaving: bool = False
    """It has orders to leave at its next commit."""

    @property
    def hosts(self) -> list[str]:
        return self.location.get("hosts", [])

    @property
    def commit_index(self) -> CommitIndex:
        return self.status.commit_index if self.status and not self.is_dying else NO_COMMIT

    @property
    def is_unreachable(self) -> bool:
        return self.stall is not None and self.stall.kind != "stuck"

    @property
    def cannot_save(self) -> bool:
        """Its last try at saving its copy has failed."""
        unsaved = self.status.unsaved if self.status else None
        return (
            unsaved is not None and unsaved.commit_index >= self.commit_index and self.rescue_at is not None
        )

    @property
    def is_admitted(self) -> bool:
        return self.member is not None and not self.is_excused

    @property
    def has_seat(self) -> bool:
        status = self.status
        return status is not None and status.has_seat and status.member == self.member and not self.is_excused

    @property
    def is_well(self) -> bool:
        return self.stall is None and self.failure is None

    @property
    def label(self) -> str:
        return f"replica {self.member.slot}" if self.member else "a standby"


class SlotState(Struct, frozen=True, kw_only=True):
    attempt: int = -1
    failures_in_a_row: int = 0
    step_to_pass: int = -1
    """Only new ground counts as progress. A job can redo the steps before a crash for ever."""

    not_before: float = 0.0
    failure: Failure | None = None
    """The one that a bad batch would repeat: the first with a batch since the slot last made progress."""

    num_swaps: int = 0
    """Of a slow replica for a standby."""

    swap_not_before: float = 0.0


class RosterState(Struct, frozen=True, kw_only=True):
    rules: Rules
    """Its `num_replicas` follows the `scale` command. The replicas' stays as it was configured."""

    id: str
    slots: tuple[SlotState, ...]
    """Also those that the job has shrunk away, whose attempts must go on counting if it grows again."""

    clock: Clock = Clock()
    entries: dict[str, ReplicaEntry] = {}
    absent: tuple[int, ...] = ()
    unreachable: tuple[int, ...] = ()

    epoch: int = 0
    last_epoch: int = 0
    start: Start | None = None
    is_started: bool = False
    """A replica has reported a commit since the job last announced that it starts again from disk."""

    ready_at: float | None = None
    excused: dict[int, Member] = {}
    withdrawn: dict[int, tuple[Member, int]] = {}
    lighthouse: str | None = None
    lighthouse_at: float = 0.0

    newest: Status = Status()
    """The report with the highest mark, from any replica, dead or alive."""

    committed_at: float = 0.0
    furthest_step: int = 0
    dispute: Dispute | None = None
    saved: CommitIndex = NO_COMMIT
    saved_step: int | None = None
    unsaved: Unsaved | None = None
    """The newest save that has failed, until that commit or a later one is saved."""

    discarded: CommitIndex = NO_COMMIT
    overdue: CommitIndex = NO_COMMIT
    step_seconds: float = 0.0
    troubled_at: float = 0.0
    """The last time that no seated replica was well."""

    was_ever_ready: bool = False
    last_errors: dict[str, tuple[int, int]] = {}
    """For each recent error's last line: the slot that raised it, and the furthest step at the time."""

    shared_failure: tuple[int, int] | None = None
    """The furthest step and the epoch, when an error last took every replica."""

    num_skips: int = 0
    skips: Spans = ()
    """Data that has crashed a replica twice, and that nobody trains on."""

    waiting: str = ""

    drained_hosts: frozenset[str] = frozenset()
    saves_asked: int = 0
    save_after: CommitIndex | None = None
    """An operator is waiting for a checkpoint of a later commit than this."""

    save_asked_amid: tuple[object, ...] = ()
    """What could have cost the job that save, as it was when `saves_asked` last rose."""

    rollback: RollingBack | None = None
    is_stopped_by_command: bool = False
    stop: JobResult | None = None
    stop_at: float = 0.0
    num_signals: int = 0
    is_urgent: bool = False
    ending: JobResult | None = None
    ending_at: float = 0.0
    result: JobResult | None = None

    serial: int = 0
    settled_serial: int = 0
    """Orders from this one on hold every excusal and start so far."""

    views: tuple[View, View] = (View(), View())
    sent: dict[str, Orders] = {}
    renewed_at: float = 0.0

    @property
    def now(self) -> float:
        return self.clock.seconds

    @property
    def size(self) -> int:
        return self.rules.num_replicas

    @property
    def seated(self) -> list[ReplicaEntry]:
        return [e for e in self.entries.values() if e.has_seat and e.commit_index.epoch >= self.epoch]

    @property
    def num_given_up(self) -> int:
        """Slots that are resting after their restarts were spent."""
        spent = (slot for slot in self.slots[: self.size] if slot.failures_in_a_row > self.rules.max_restarts)
        return sum(slot.not_before > self.now for slot in spent)

    @property
    def unheard(self) -> list[int]:
        """Under torchrun: slots whose process may hold state that this roster has not been told of."""
        recent = self.now - _FIRST_STATUS_PULSES * self.rules.pulse_seconds
        mute = (e for e in self.entries.values() if e.status is None and not e.is_dying)
        due = [
            e.wanted.slot for e in mute if e.wanted and (e.was_admitted or e.stall or e.arrived_at > recent)
        ]
        return [*self.absent, *due]

    def is_disputed(self, entry: ReplicaEntry) -> bool:
        return self.dispute is not None and entry.commit_index.epoch == self.dispute.commit_index.epoch

    def is_up_to_date(self, entry: ReplicaEntry) -> bool:
        """Its status was written in the knowledge of every excusal and start."""
        status = entry.status
        return status is not None and status.roster == self.id and status.serial >= self.settled_serial


def new_roster(rules: Rules, id: str, saved_step: int | None = None) -> RosterState:
    return RosterState(rules=rules, id=id, slots=(SlotState(),) * rules.num_replicas, saved_step=saved_step)


def with_slots(s: RosterState, number: int) -> RosterState:
    """At least that many."""
    return replace(s, slots=s.slots + (SlotState(),) * (number - len(s.slots)))


def change(s: RosterState, name: str, **fields: object) -> RosterState:
    return replace(s, entries=s.entries | {name: replace(s.entries[name], **fields)})


def change_slot(s: RosterState, number: int, **fields: object) -> RosterState:
    return replace(s, slots=(*s.slots[:number], replace(s.slots[number], **fields), *s.slots[number + 1 :]))


def identity(entry: ReplicaEntry) -> events.MemberFields:
    assert entry.member is not None
    return {"replica": entry.member.slot, "attempt": entry.member.attempt}


def excuse(s: RosterState, name: str) -> RosterState:
    """Nobody need wait for this stay any more, and it can never commit with them again."""
    entry = s.entries[name]
    member = entry.member or (entry.status and entry.status.member)  # An earlier roster may have seated it.
    if not member or entry.is_excused:
        return s
    excused = s.excused | {member.slot: max(member, s.excused.get(member.slot, member))}
    s = change(s, name, is_excused=True, may_go_on=bool(s.seated))
    return replace(s, excused=excused, settled_serial=s.serial + 1)


def suspend(s: RosterState, name: str, detail: str, out: Out) -> RosterState:
    """Excuse a replica whose processes live on, and may be admitted again."""
    entry = s.entries[name]
    if entry.member is None:
        out.append(fx.RecordEvent(events.ReplicaExcusedEvent(name=name, detail=detail)))
    else:
        out.append(fx.RecordEvent(events.ReplicaExcusedEvent(**identity(entry), detail=detail)))
    return excuse(s, name)


def kill(s: RosterState, name: str, failure: Failure, out: Out) -> RosterState:
    if s.entries[name].is_dying:
        return s
    out.append(fx.Kill(name, failure))
    return change(excuse(s, name), name, is_dying=True, failure=failure)


def dismiss(s: RosterState, name: str, failure: Failure) -> RosterState:
    """It is killed once that loses nothing: when the others have made a later commit, or its own is saved."""
    return change(excuse(s, name), name, failure=failure, failed_at=s.now)


def stop(s: RosterState, result: JobResult, out: Out) -> RosterState:
    """End the job, once its newest commit is on disk."""
    if s.stop is not None:
        return s
    out.append(fx.RecordEvent(events.StopRequestedEvent(detail=result.detail)))
    return replace(s, stop=result, stop_at=s.now)
