"""All that a replica's machine remembers, and what follows from it."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import (
    Addresses,
    Ballot,
    Donor,
    Ending,
    Failure,
    FetchReport,
    Orders,
    Phase,
    Prepared,
    Status,
    Trouble,
    Unsaved,
    Update,
)
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.verdict import Verdict, member_set_of

ROSTER_AWAY_SECONDS = 6.0
_CHECK_AGAIN_SECONDS = 3.0
_HELD_UP_SECONDS = 2.0

ASKING: tuple[Phase, ...] = ("announcing", "voting", "closing")
COLLECTIVE: tuple[Phase, ...] = ("reducing", "confirming")
_ATTENDING: tuple[Phase, ...] = (
    *ASKING,
    *COLLECTIVE,
    "restoring",
    "joining",
    "training",
    "committing",
    "saving",
)
_WAITS: dict[Phase, str] = {
    "standby": "a donor",
    "restoring": "a checkpoint to load",
    "announcing": "a quorum",
    "fetching": "a donor's state",
    "voting": "a quorum",
    "reducing": "an all-reduce",
    "confirming": "an all-reduce",
    "closing": "a quorum",
    "saving": "the last checkpoint to be written",
    "rescuing": "the last copy to be written",
}


class Heal(Struct, frozen=True):
    """One way back into the job, over as many fetches as it takes."""

    reason: str = "restart"
    num_fetches: int = 0
    num_failures: int = 0
    donors: tuple[Donor, ...] = ()
    """Of the fetch under way."""

    last_fetch: FetchReport | None = None

    cancelled_at: float = 0.0


class Proposal(Struct, frozen=True):
    """A verdict that this replica has acted on."""

    verdict: Verdict
    commit: Commit
    is_prepared: bool = False


class ReplicaState(Struct, frozen=True, kw_only=True):
    rules: Rules
    addresses: Addresses
    phase: Phase = "standby"
    clock: Clock = Clock()
    task: int = 0
    """The last one given out. Only its result counts."""

    since: float = 0.0
    """When the present wait began."""

    not_before: float = 0.0
    waits_for: str = ""

    member: Member | None = None
    orders: Orders = Orders()
    told_at: float = 0.0
    has_new_roster: bool = False
    orphaned_at: float | None = None
    """When it gave the roster up."""

    epoch: int = 0
    """The newest that a roster has spoken of."""

    tried_epoch: int = 0
    last_epoch: int = 0
    excused: dict[int, Member] = {}

    head: Commit | None = None
    """The commit that its tensors are a whole copy of."""

    followed: Commit | None = None
    """With no head: the commit that it holds part of, and goes on from as a joiner would."""

    checked_at: float = 0.0
    is_used: bool = False
    renounced: CommitIndex = NO_COMMIT
    others_renounced: frozenset[Member] = frozenset()
    """Members of the head, as seen in ballots."""

    heal: Heal | None = Heal()

    sync: Sync | None = None
    update: Update | None = None
    is_hurried: bool = False
    is_training_on: bool = False
    reducing_since: float = 0.0
    """When this sync's first try had its quorum."""

    reduce_seconds: float | None = None
    """From there to the commit, in the last sync."""

    term: int = 0
    withdrawn: int = 0
    ballot: Ballot | None = None
    """The one that the Lighthouse has not answered yet."""

    proposal: Proposal | None = None
    group: str | None = None
    overlap_divisor: int | None = None
    """Set while the open group may hold all-reduces that no verdict has called for."""

    num_retries: int = 0
    num_rejections: int = 0
    trouble: Trouble | None = None
    probed_at: float = 0.0
    unreachable_since: dict[int, float] = {}

    attended: str | None = None
    lighthouse_lost_at: float | None = None
    ask_again_at: float = 0.0

    progress_step: int = 0
    snapshot: CommitIndex | None = None
    """Of the checkpoint that waits for a quorum to confirm its digest."""

    saved: CommitIndex = NO_COMMIT
    saved_step: int = 0
    unsaved: Unsaved | None = None
    discarded: CommitIndex = NO_COMMIT
    saves_met: int = 0
    """Of this roster's requests."""

    has_saved_last: bool = False
    helped: CommitIndex = NO_COMMIT
    """The commit of which it has written a share."""

    has_notice: bool = False
    failure: Failure | None = None
    ends_job: bool = False
    """A quorum that it was in has wanted the job to stop. The roster that asked for that may be gone."""

    is_examining: bool = False
    examined: str | None = None
    """The digest that `Examine` gave for a head that has none."""

    is_disputed: bool = False
    has_tried_rescue: bool = False
    sets_aside: bool = False
    """Its rescue goes beside the job's history, and not into it."""

    ending: Ending | None = None

    reported: tuple[object, ...] = ()
    reported_at: float = 0.0

    @property
    def now(self) -> float:
        return self.clock.seconds

    @property
    def commit_index(self) -> CommitIndex:
        return self.head.commit_index if self.head else NO_COMMIT

    @property
    def digest(self) -> str | None:
        return None if self.head is None else self.head.digest or self.examined

    @property
    def is_original_copy(self) -> bool:
        """Whether these processes were a member of the head, in this turn or an earlier one."""
        if self.head is None or self.member is None:
            return False
        return any(member[:2] == self.member[:2] for member in self.head.members)

    @property
    def base(self) -> Commit | None:
        """The parent of the sync that it is in."""
        return self.head or self.followed

    def is_excused(self, member: Member) -> bool:
        last = self.excused.get(member.slot)
        return last is not None and member <= last

    @property
    def is_admitted(self) -> bool:
        return self.member is not None and not self.is_excused(self.member)

    @property
    def has_seat(self) -> bool:
        """It may help to extend the history. A copy of a commit gives no such right."""
        head = self.head
        return (
            head is not None
            and head.commit_index > self.renounced
            and head.commit_index.epoch >= self.epoch
            and self.is_admitted
            and self.member in head.members
        )

    @property
    def awaited(self) -> list[Member]:
        members = self.head.members if self.head and self.has_seat else ()
        return [m for m in members if not self.is_excused(m) and m not in self.others_renounced]

    @property
    def is_roster_away(self) -> bool:
        return self.orphaned_at is not None or self.now - self.told_at > ROSTER_AWAY_SECONDS

    @property
    def wants_stop(self) -> bool:
        return self.orders.view.stop or self.orphaned_at is not None

    @property
    def is_leaving(self) -> bool:
        return self.has_notice or self.orders.leave

    @property
    def is_complete(self) -> bool:
        return self.head is not None and self.head.step >= self.head.end_step(self.rules.total_steps)

    @property
    def is_check_overdue(self) -> bool:
        """The roster counts on its copy, and would end others that have a sound one."""
        return self.head is not None and self.now - max(self.since, self.checked_at) > _CHECK_AGAIN_SECONDS

    @property
    def spare_steps(self) -> int:
        """While it waits for a commit. One that was hurried would only be late again."""
        if self.head is None or self.sync is None or self.update is None or self.is_hurried:
            return 0
        if self.wants_stop or self.is_leaving or self.update.wants_end:
            return 0
        return self.rules.spare_steps(self.head, self.sync)

    @property
    def holds_others(self) -> bool:
        """While it fetches. A joiner that the commits outrun stays in the quorum, and follows them."""
        return self.rules.is_per_step or (self.heal is not None and self.heal.num_fetches > 0)

    @property
    def lighthouse(self) -> str | None:
        """The one to attend now."""
        if self.phase not in _ATTENDING and not (self.phase == "fetching" and self.holds_others):
            return None
        if self.phase == "committing" and not self.is_admitted:
            return None  # Its trainer may be hung in the steps before the commit.
        if self.is_roster_away and self.head and self.head.lighthouse:
            return self.head.lighthouse
        return self.orders.view.lighthouse

    @property
    def prepared(self) -> Prepared | None:
        if self.proposal is None or not self.proposal.is_prepared or self.followed:
            return None
        return Prepared(self.proposal.commit.id, max(b.term for b in self.proposal.verdict.members))

    @property
    def doubt(self) -> str | None:
        return prepared.id if self.phase == "voting" and (prepared := self.prepared) else None

    def new_ballot(self) -> Ballot:
        assert self.member is not None
        head, awaited = None if self.phase == "announcing" else self.head, self.awaited
        slots = {member.slot for member in awaited}
        return Ballot(
            member=self.member,
            job=self.rules.job,
            term=self.term,
            parent=head.commit_index if head else NO_COMMIT,
            parent_id=head.id if head else "",
            digest=head.digest if head else None,
            has_seat=head is not None and self.has_seat,
            renounced=self.renounced,
            awaited=member_set_of(awaited),
            excused=tuple(member for slot, member in self.excused.items() if slot not in slots),
            follows=self.followed.id if self.followed else "",
            prepared=self.prepared,
            update=self.update if self.phase == "voting" else None,
            suspects=self.orders.suspects,
            wants_stop=self.wants_stop or (self.ends_job and self.phase == "closing"),
            wants_save=asked if (asked := self.orders.view.saves_asked) > self.saves_met else 0,
            is_leaving=self.is_leaving,
            has_notice=self.has_notice,
            is_closing=self.phase == "closing",
            is_complete=self.is_complete,
            has_saved=self.has_saved_last,
            group=self.group,
            addresses=self.addresses,
        )

    def status(self) -> Status:
        head, lost_at = self.head, self.lighthouse_lost_at
        waits_for = _WAITS.get(self.phase, "")
        is_held_up = self.has_new_roster and self.phase in ASKING and self.now - self.since > _HELD_UP_SECONDS
        return Status(
            phase=self.phase,
            member=self.member,
            roster=self.orders.roster,
            serial=self.orders.serial,
            sent_at=self.now,
            addresses=self.addresses,
            commit_index=self.commit_index,
            newest_seen=max(self.renounced, self.followed.commit_index if self.followed else NO_COMMIT),
            commit_id=head.id if head else "",
            digest=self.digest,
            is_original_copy=self.is_original_copy,
            is_disputed=self.is_disputed,
            step=head.step if head else 0,
            has_seat=self.has_seat,
            is_used=self.is_used,
            progress_step=self.progress_step,
            num_skipped=head.num_skipped if head else 0,
            doubt=self.doubt,
            withdrawn=self.withdrawn,
            saved=self.saved,
            saved_step=self.saved_step,
            discarded=self.discarded,
            unsaved=self.unsaved if self.unsaved and self.unsaved.commit_index > self.saved else None,
            last_epoch=max(self.last_epoch, self.epoch),
            waited_seconds=self.now - self.since if waits_for else 0.0,
            waits_for=waits_for and (self.waits_for or waits_for),
            spare_steps=self.sync.step - self.sync.start + self.spare_steps if self.sync else 0,
            lighthouse_lost_seconds=0.0 if lost_at is None else self.now - lost_at,
            failed_fetches=self.heal.num_failures if self.heal else 0,
            last_fetch=self.heal.last_fetch if self.heal else None,
            trouble=self.trouble,
            failure=self.failure,
            ending=self.ending,
            ends_job=self.ends_job,
            inherited=tuple(self.excused.values()) if self.has_new_roster else (),
            awaited=tuple(self.awaited) if is_held_up or not self.orders.view.epoch else (),
        )
