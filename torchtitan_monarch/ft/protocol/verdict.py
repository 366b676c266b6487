"""From a quorum's ballots, who takes part and in what.

Every member gets the same ballots from the Lighthouse and runs the same pure function on them,
so they agree with no further message.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from torchtitan_monarch.ft.protocol import data_plan, outliers
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Ballot, Donor, MemberSet, Update
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import Spans, overlap

Action = Literal["reduce", "adopt", "close", "resume", "wait", "split"]
"""`adopt` completes a commit that was left in doubt. `close` ends the job. `resume` means that nobody
has a sound update, so all train on from the last commit. `wait` asks again. `split` means that the
shared state differs, with no majority."""

Exclusion = Literal["stale", "corrupt", "rejected"]

TOO_FEW = "more replicas: "
"""Begins the detail of a wait for `min_replica_size`, which the roster announces at once."""


class Verdict(Struct, frozen=True):
    action: Action
    parent: CommitIndex = NO_COMMIT
    members: tuple[Ballot, ...] = ()
    """Those whose state is right, by slot. Empty unless everyone who is awaited has come."""

    excluded: dict[Member, Exclusion] = {}
    adopted: str = ""
    detail: str = ""
    followers: tuple[Ballot, ...] = ()
    """They are in the reduce, with a weight of zero, and not in the commit."""

    @property
    def group_ballots(self) -> tuple[Ballot, ...]:
        """By slot, so that a follower keeps its place in the process group when it becomes a member."""
        return tuple(sorted(self.members + self.followers, key=lambda ballot: ballot.member))

    @property
    def updates(self) -> dict[Member, Update]:
        return {ballot.member: ballot.update for ballot in self.members if ballot.update is not None}

    @property
    def donors(self) -> tuple[Donor, ...]:
        return tuple(Donor(b.member, b.addresses.state) for b in self.members if b.has_seat)

    @property
    def writer(self) -> Member | None:
        """The one replica that writes a checkpoint of this verdict's state."""
        able = (b for b in self.members if (b.is_closing if self.action == "close" else b.update))
        return next((ballot.member for ballot in able), None)

    @property
    def wants_save(self) -> int:
        return max(ballot.wants_save for ballot in self.members)

    @property
    def ends_job(self) -> bool:
        """Whether the members want the job to stop. If they all leave on the roster's orders, they do not."""
        return any(b.wants_stop for b in self.members) or all(b.has_notice for b in self.members)

    @property
    def id(self) -> str:
        return hash_of(
            [self.parent, [(ballot.member, ballot.term) for ballot in self.members + self.followers]]
        )

    @property
    def member_set(self) -> MemberSet:
        return member_set_of(ballot.member for ballot in self.members + self.followers)

    @property
    def group(self) -> str:
        """Names the process group: the open one if exactly these members share it, else a new one."""
        membership, first, ballots = (
            self.member_set.check,
            self.members[0].group,
            self.members + self.followers,
        )
        is_shared = first and first.startswith(membership) and all(b.group == first for b in ballots)
        # A group in which only some have begun an all-reduce is out of step for good.
        begun = {ballot.update and ballot.update.overlap_divisor for ballot in ballots}
        return first if first and is_shared and begun in ({None}, {self.divisor}) else membership + self.id

    @property
    def divisor(self) -> int:
        """Stands in for the sum of the members' tokens, which is not known when gradients are sent."""
        return sum(update.full_tokens for update in self.updates.values()) or 1

    @property
    def keeps_overlapped_reduce(self) -> bool:
        first = self.members[0]
        return (
            first.group == self.group
            and first.update is not None
            and first.update.overlap_divisor is not None
        )

    def is_regrouping(self, parent: Commit) -> bool:
        return tuple(ballot.member for ballot in self.group_ballots) != parent.members

    @property
    def suspects(self) -> Spans:
        """Data that no member should risk."""
        return functools.reduce(overlap, (ballot.suspects for ballot in self.members))

    def weights(self, member: Member) -> list[float]:
        """The member's share of the average, for each fragment of the sync."""
        tokens = {sender: update.tokens for sender, update in self.updates.items()}
        totals = [sum(column) for column in zip(*tokens.values(), strict=True)]
        if member not in tokens:
            return [0.0] * len(totals)
        shares = zip(tokens[member], totals, strict=True)
        return [count / total if total else 1 / len(tokens) for count, total in shares]

    def scale_and_correction(self, member: Member) -> tuple[float, float]:
        """Two factors of its weight: one that it knows before the quorum, and one that all share."""
        updates = self.updates
        if not (total := sum(update.tokens[0] for update in updates.values())):
            return 0.0, 1.0
        return (updates[member].tokens[0] if member in updates else 0) / self.divisor, self.divisor / total

    def commit(self, parent: Commit, sync: Sync, rules: Rules) -> Commit:
        """What this verdict's reduce leads to. The digest is known only once it is applied."""
        by_slot = {member.slot: update for member, update in self.updates.items()}
        updates = list(by_slot.values())
        stops = any(b.wants_stop for b in self.members) or all(b.is_leaving for b in self.members)
        # What a member has learned in the other fragments would go with it, and its data counts as done.
        is_partial = len(sync.fragments) < rules.schedule.num_fragments and len(self.members) > 1
        is_winding_up = is_partial and (stops or any(ballot.is_leaving for ballot in self.members))
        commit = Commit(
            commit_index=CommitIndex(parent.commit_index.epoch, parent.commit_index.index + 1),
            id=self.id,
            step=sync.step,
            members=tuple(ballot.member for ballot in self.members),
            member_steps=tuple(b.update.num_steps if b.update else 0 for b in self.members),
            data_end_step=parent.data_end_step,
            is_winding_up=is_winding_up,
            stops=stops and not is_winding_up,
            assignment=parent.assignment,
            data_progress=parent.data_progress,
            total_tokens=parent.total_tokens + sum(update.new_tokens for update in updates),
            num_skipped=parent.num_skipped + sum(update.num_skipped for update in updates),
            reference_norms=outliers.next_reference_norms(parent.reference_norms, sync.fragments, updates),
            outer=rules.outer_for(parent, sync, len(updates)),
            has_fixed_outer_rule=parent.has_fixed_outer_rule,
            lighthouse=self.members[0].addresses.lighthouse,
        )
        return data_plan.advance(commit, sync, by_slot, rules, self.suspects)


def member_set_of(members: Iterable[Member]) -> MemberSet:
    ordered = sorted(members)
    return MemberSet(f"{sum(1 << member.slot for member in ordered):x}", hash_of(list(map(tuple, ordered))))


def slots_of(member_set: MemberSet) -> list[int]:
    bits = int(member_set.slots, 16)
    return [slot for slot in range(bits.bit_length()) if bits >> slot & 1]


def counted(ballots: Sequence[Ballot], job: str) -> list[Ballot]:
    """By slot, this job's ballots, less those of stays that are replaced or known to be excused."""
    ours = sorted((ballot for ballot in ballots if ballot.job == job), key=lambda b: (b.member, b.term))
    excused = {member.slot: member for member in sorted({m for ballot in ours for m in ballot.excused})}
    newest = {ballot.member.slot: ballot for ballot in ours}
    return [ballot for slot, ballot in newest.items() if slot not in excused or ballot.member > excused[slot]]


def find_majority(opinions: Sequence[tuple[str, bool]]) -> str | None:
    """Return the digest that most copies of one commit have, if there is one.

    Each opinion is a digest, and whether its holder made the commit itself. A copy of a donor's state is no
    second opinion, so it counts only in place of a donor that is gone.
    """
    votes = Counter(digest for digest, is_original_copy in opinions if is_original_copy)
    for digest, _ in opinions:
        votes.setdefault(digest, 1)
    return next((digest for digest, count in votes.items() if 2 * count > votes.total()), None)


def decide(ballots: Sequence[Ballot], rules: Rules) -> Verdict:
    present = counted(ballots, rules.job)
    parent = max((ballot.parent for ballot in present), default=NO_COMMIT)
    holders = [ballot for ballot in present if ballot.parent == parent != NO_COMMIT]
    seated = [ballot for ballot in holders if ballot.has_seat]

    if holders and any(b.prepared and b.prepared.id == holders[0].parent_id for b in present):
        return Verdict("adopt", parent, adopted=holders[0].parent_id)

    excluded: dict[Member, Exclusion] = {
        b.member: "stale" for b in present if not NO_COMMIT < b.parent == parent
    }
    if not seated:
        return Verdict("wait", parent, excluded=excluded, detail="a member of the last commit")
    if missing := _missing(present, seated, parent):
        return Verdict("wait", parent, excluded=excluded, detail=missing)
    if verdict := _settle_doubt(seated, parent):
        return verdict

    if len({ballot.digest for ballot in holders} - {None}) > 1:
        majority = find_majority([(b.digest, b.has_seat) for b in holders if b.digest])
        if majority is None:
            found = ", ".join(f"replica {ballot.member.slot} has {ballot.digest}" for ballot in holders)
            return Verdict("split", parent, detail=f"the shared state differs and has no majority: {found}")
        excluded |= {b.member: "corrupt" for b in holders if b.digest not in (majority, None)}

    sound = tuple(ballot for ballot in holders if ballot.member not in excluded)
    updates = {ballot.member: ballot.update for ballot in sound if ballot.update is not None}
    flags = outliers.find_outliers(list(updates.values()), rules.outlier_factor)
    rejected: dict[Member, Exclusion] = {
        m: "rejected" for m, flag in zip(updates, flags, strict=True) if flag
    }
    members = tuple(ballot for ballot in sound if ballot.member not in rejected)
    if any(ballot.member in excluded for ballot in seated):
        return Verdict("wait", parent, excluded=excluded, detail="a corrupt replica to give up its seat")
    if not any(ballot.has_seat for ballot in members):
        return Verdict("resume", parent, sound, excluded | rejected)
    if rejected:
        # They renounce first, and vote again. Otherwise one that missed this answer would keep a seat
        # in a commit that the others have left behind.
        return Verdict("wait", parent, excluded=excluded | rejected, detail="an outlier to give up its seat")

    too_few = len(members) < rules.min_replicas
    if any(ballot.is_closing or (too_few and (ballot.wants_stop or ballot.is_leaving)) for ballot in members):
        return Verdict("close", parent, members, excluded)
    if not updates:
        return Verdict("resume", parent, members, excluded)
    if too_few:
        detail = f"{len(members)} of the {rules.min_replicas} replicas that min_replica_size asks for are up"
        return Verdict("wait", parent, members, excluded, detail=TOO_FEW + detail)
    followers = tuple(
        ballot for ballot in present if ballot.follows and ballot.follows == seated[0].parent_id
    )
    return Verdict("reduce", parent, members, excluded, followers=followers)


def _missing(present: Sequence[Ballot], seated: Sequence[Ballot], parent: CommitIndex) -> str:
    """Who must still come. Each seated replica has to know for itself that the absent are excused."""
    settled = {
        ballot.member.slot: ballot.member
        for ballot in present
        if (ballot.has_seat and ballot.parent == parent) or ballot.renounced >= parent
    }
    for member_set in sorted({ballot.awaited for ballot in seated}):
        slots = slots_of(member_set)
        if absent := [slot for slot in slots if slot not in settled]:
            return "replica " + ", ".join(map(str, absent))
        if member_set_of(settled[slot] for slot in slots) != member_set:
            return "the roster's word on a replaced replica"
    return ""


def _settle_doubt(seated: Sequence[Ballot], parent: CommitIndex) -> Verdict | None:
    """Nobody applies a commit before all its members have prepared it.

    So if every seated replica has, one that is now excused may have applied it, and it must stand.
    If any has not, nobody has applied it, and nobody can.
    """
    prepared = {ballot.prepared for ballot in seated}
    newest = max((each.term for each in prepared if each), default=-1)
    if any(ballot.term <= newest for ballot in seated):
        # A request can be delivered late, and what it says of a later sync is no evidence.
        return Verdict("wait", parent, detail="newer ballots")
    if len(prepared) == 1 and (only := prepared.pop()):
        return Verdict("adopt", parent, adopted=only.id)
    return None
