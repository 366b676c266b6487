"""Decides from a quorum's ballots who takes part, and in what. Start at `decide`.

Every member gets the same ballots, from the Lighthouse or from a standing quorum, and runs the same pure
function on them. So they agree with no further message.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from torchtitan_monarch.ft.protocol import data_plan, outliers
from torchtitan_monarch.ft.protocol.hashing import NOT_FINITE, hash_of
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Ballot, Donor, MemberSet, Update, Workers
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import Spans, overlap

Action = Literal["reduce", "adopt", "close", "resume", "wait", "split"]
"""What a quorum does next.

reduce  Average the updates.
adopt   Complete a commit that was left in doubt.
close   Save and end the job.
resume  Train on from the last commit, because nobody has a sound update, or a step must be computed again.
wait    Vote again.
split   Stop, because the shared state differs and no digest has a majority.
"""

Exclusion = Literal["stale", "corrupt", "rejected"]
"""Why a replica is left out: it lacks the newest commit, is outvoted on its digest, or sent an outlier."""

TOO_FEW = "more replicas: "
"""Begins the detail of a wait for `min_replica_size`, which the roster announces at once."""


class Verdict(Struct, frozen=True, dict=True):
    """A verdict says what one quorum does, and with whom. Everyone in the quorum reaches the same verdict."""

    action: Action
    parent: CommitIndex = NO_COMMIT
    """The newest commit that any ballot builds on."""

    members: tuple[Ballot, ...] = ()
    """The ballots of those whose state is right, by slot. Empty unless everyone who is awaited has come."""

    excluded: dict[Member, Exclusion] = {}
    adopted: str = ""
    """The id of the commit to adopt."""

    detail: str = ""
    followers: tuple[Ballot, ...] = ()
    """Joiners that hold part of a copy. They are in the reduce with a weight of 0, and not in the commit."""

    @functools.cached_property
    def id(self) -> str:
        """This names one try at a commit, and becomes the id of the commit if the try succeeds."""
        terms = [(*ballot.member, ballot.term) for ballot in self.members + self.followers]
        return hash_of([self.parent, terms])

    @functools.cached_property
    def updates(self) -> dict[Member, Update]:
        return {ballot.member: ballot.update for ballot in self.members if ballot.update is not None}

    @property
    def has_joiners(self) -> bool:
        """Whether anyone in the quorum is healing or about to, and so sends no update that counts."""
        return bool(self.excluded) or any(ballot.update is None for ballot in self.members)

    @property
    def donors(self) -> tuple[Donor, ...]:
        seated = (ballot for ballot in self.members if ballot.has_seat)
        return tuple(Donor(ballot.member, ballot.addresses.state) for ballot in seated)

    @property
    def writer(self) -> Member | None:
        """The one replica that writes a checkpoint of this verdict's state."""
        if self.action == "close":
            able = [ballot.member for ballot in self.members if ballot.is_closing]
        else:
            able = list(self.updates)
        return able[0] if able else None

    @property
    def wants_save(self) -> int:
        """The number of the newest request for a checkpoint that this commit meets, or 0."""
        return max(ballot.wants_save for ballot in self.members)

    @property
    def is_copy_due(self) -> bool:
        """Whether the members take a memory copy. All copy the same commit, so that their stalls coincide."""
        readiness = {update.memory_copy for update in self.updates.values()}
        return "due" in readiness and "later" not in readiness

    @property
    def ends_job(self) -> bool:
        """Whether the members want the job to stop. If they all leave on the roster's orders, they do not."""
        return self.wants_stop or all(ballot.has_notice for ballot in self.members)

    @property
    def wants_stop(self) -> bool:
        return any(ballot.wants_stop for ballot in self.members)

    @property
    def suspects(self) -> Spans:
        """The data that no member should risk."""
        return functools.reduce(overlap, (ballot.suspects for ballot in self.members))

    @functools.cached_property
    def group_ballots(self) -> tuple[Ballot, ...]:
        """Everyone in the reduce, by slot, so that a follower keeps its rank when it becomes a member."""
        return tuple(sorted(self.members + self.followers, key=lambda ballot: ballot.member))

    @functools.cached_property
    def member_set(self) -> MemberSet:
        """Everyone in the reduce."""
        return member_set_of(ballot.member for ballot in self.members + self.followers)

    @functools.cached_property
    def group(self) -> str:
        """The process group to use: the open one if exactly these replicas share it, or else a new one."""
        ballots = self.members + self.followers
        return self._name_group(self.member_set.check, {ballot.group for ballot in ballots})

    def workers(self, ballots: Sequence[Ballot], *, may_reuse_group: bool) -> Workers:
        """Return the senders of these ballots as the workers of the step that follows this verdict."""
        members = tuple(ballot.member for ballot in ballots)
        open_groups = {ballot.workers_group for ballot in ballots} if may_reuse_group else set()
        group = self._name_group(f"workers-{member_set_of(members).check}", open_groups)
        return Workers(members, group, ballots[0].addresses.store)

    def _name_group(self, membership: str, open_groups: set[str | None]) -> str:
        if len(open_groups) == 1:
            [name] = open_groups
            if name is not None and name.startswith(membership):
                return name
        return membership + self.id

    def is_regrouping(self, parent: Commit) -> bool:
        """Return whether the reduce is among other replicas than those that made `parent`."""
        return tuple(ballot.member for ballot in self.group_ballots) != parent.members

    def weights(self, member: Member) -> list[float]:
        """Return the member's share of the average, for each fragment of the sync."""
        tokens = {sender: update.tokens for sender, update in self.updates.items()}
        totals = [sum(column) for column in zip(*tokens.values(), strict=True)]
        if member not in tokens:
            return [0.0] * len(totals)
        shares = zip(tokens[member], totals, strict=True)
        return [count / total if total else 1 / len(tokens) for count, total in shares]

    def commit(self, parent: Commit, sync: Sync, rules: Rules) -> Commit:
        """Return the commit that this verdict's reduce leads to. Its digest is known only once applied."""
        by_slot = {member.slot: update for member, update in self.updates.items()}
        updates = list(by_slot.values())
        num_skipped = sum(update.num_skipped for update in updates)
        if rules.is_per_step:
            parent = data_plan.share_among(parent, by_slot, rules)
            num_skipped = min(num_skipped, 1)  # One skip can fall in the rows of several workers.
        stops = self.wants_stop or all(ballot.is_leaving for ballot in self.members)
        # What a member has learned in the other fragments would go with it, and its data counts as done.
        is_partial = len(sync.fragments) < rules.schedule.num_fragments and len(self.members) > 1
        is_winding_up = is_partial and (stops or any(ballot.is_leaving for ballot in self.members))
        commit = Commit(
            commit_index=CommitIndex(parent.commit_index.epoch, parent.commit_index.index + 1),
            id=self.id,
            step=sync.step,
            members=tuple(ballot.member for ballot in self.members),
            member_steps=tuple(ballot.update.num_steps if ballot.update else 0 for ballot in self.members),
            data_end_step=parent.data_end_step,
            is_winding_up=is_winding_up,
            stops=stops and not is_winding_up,
            assignment=parent.assignment,
            data_progress=parent.data_progress,
            total_tokens=parent.total_tokens + sum(update.new_tokens for update in updates),
            num_skipped=parent.num_skipped + num_skipped,
            reference_norms=outliers.next_reference_norms(parent.reference_norms, sync.fragments, updates),
            outer=rules.outer_for(parent, sync, len(updates)),
            has_fixed_outer_rule=parent.has_fixed_outer_rule,
            has_short_outer_memory=parent.has_short_outer_memory,
            lighthouse=self.members[0].addresses.lighthouse,
        )
        return data_plan.advance(commit, sync, by_slot, rules, self.suspects)


def decide(ballots: Sequence[Ballot], rules: Rules) -> Verdict:
    """Return the verdict on a quorum's ballots. Each check needs those before it to have passed."""
    present = counted(ballots, rules.job)
    parent = max((ballot.parent for ballot in present), default=NO_COMMIT)
    holders = [ballot for ballot in present if ballot.parent == parent and parent != NO_COMMIT]
    seated = [ballot for ballot in holders if ballot.has_seat]

    # Someone has prepared the commit that others have already applied.
    if holders and any(ballot.prepared and ballot.prepared.id == holders[0].parent_id for ballot in present):
        return Verdict("adopt", parent, adopted=holders[0].parent_id)

    # Everyone with a seat in the parent must be here, and must agree on what became of the last try.
    excluded: dict[Member, Exclusion] = {}
    for ballot in present:
        if ballot.parent != parent or parent == NO_COMMIT:
            excluded[ballot.member] = "stale"
    if not seated:
        return Verdict("wait", parent, excluded=excluded, detail="a member of the last commit")
    if missing := _missing(present, seated, parent):
        return Verdict("wait", parent, excluded=excluded, detail=missing)
    if verdict := _settle_doubt(seated, parent):
        return verdict

    # Their copies of the parent must be the same.
    if len({ballot.digest for ballot in holders} - {None}) > 1:
        majority = find_majority([(ballot.digest, ballot.has_seat) for ballot in holders if ballot.digest])
        if majority is None:
            found = ", ".join(f"replica {ballot.member.slot} has {ballot.digest}" for ballot in holders)
            return Verdict("split", parent, detail=f"the shared state differs and has no majority: {found}")
        for ballot in holders:
            if ballot.digest not in (majority, None):
                excluded[ballot.member] = "corrupt"
    if any(ballot.member in excluded for ballot in seated):
        return Verdict("wait", parent, excluded=excluded, detail="a corrupt replica to give up its seat")

    # Their updates must be healthy.
    sound = tuple(ballot for ballot in holders if ballot.member not in excluded)
    rejected = _rejections(sound, rules)
    if all(ballot.member in rejected for ballot in seated):
        return Verdict("resume", parent, sound, excluded | rejected)
    if rejected:
        # They renounce first, and vote again. Otherwise one that missed this answer would keep a seat
        # in a commit that the others have left behind.
        return Verdict("wait", parent, excluded=excluded | rejected, detail="an outlier to give up its seat")

    # The members are settled. What remains is whether they can commit.
    are_too_few = len(sound) < rules.min_replicas
    wants_to_go = any(ballot.wants_stop or ballot.is_leaving for ballot in sound)
    if any(ballot.is_closing for ballot in sound) or (are_too_few and wants_to_go):
        return Verdict("close", parent, sound, excluded)
    if rules.is_per_step and not _is_step_whole(seated):
        # A job that is to stop has no use for the step, and may be stopping because the step's data is bad.
        is_stopping = any(ballot.wants_stop for ballot in sound)
        return Verdict("close" if is_stopping else "resume", parent, sound, excluded)
    if all(ballot.update is None for ballot in sound):
        return Verdict("resume", parent, sound, excluded)
    if are_too_few:
        detail = f"{len(sound)} of the {rules.min_replicas} replicas that min_replica_size asks for are up"
        return Verdict("wait", parent, sound, excluded, detail=TOO_FEW + detail)
    parent_id = seated[0].parent_id
    followers = tuple(ballot for ballot in present if ballot.follows and ballot.follows == parent_id)
    return Verdict("reduce", parent, sound, excluded, followers=followers)


def _is_step_whole(seated: Sequence[Ballot]) -> bool:
    """Return whether the step was shared among exactly these replicas, and each still has its gradients."""
    workers = member_set_of(ballot.member for ballot in seated).check
    return all(ballot.update is not None and ballot.update.workers == workers for ballot in seated)


def counted(ballots: Sequence[Ballot], job: str) -> list[Ballot]:
    """Return this job's ballots by slot, less those of members that are replaced or known to be excused."""
    ours = [ballot for ballot in ballots if ballot.job == job]
    ours.sort(key=lambda ballot: (ballot.member, ballot.term))
    newest = {ballot.member.slot: ballot for ballot in ours}
    all_excused = {member for ballot in ours for member in ballot.excused}
    excused = {member.slot: member for member in sorted(all_excused)}
    return [ballot for slot, ballot in newest.items() if slot not in excused or ballot.member > excused[slot]]


def _missing(present: Sequence[Ballot], seated: Sequence[Ballot], parent: CommitIndex) -> str:
    """Say who must still come. Each seated replica has to know for itself that the absent are excused."""
    settled = {
        ballot.member.slot: ballot.member
        for ballot in present
        if (ballot.has_seat and ballot.parent == parent) or ballot.renounced >= parent
    }
    for awaited in sorted({ballot.awaited for ballot in seated}):
        slots = slots_of(awaited)
        if absent := [slot for slot in slots if slot not in settled]:
            return "replica " + ", ".join(map(str, absent))
        if member_set_of(settled[slot] for slot in slots) != awaited:
            return "the roster's word on a replaced replica"
    return ""


def _settle_doubt(seated: Sequence[Ballot], parent: CommitIndex) -> Verdict | None:
    """Decide what became of an earlier try at this commit. Return None if a new try is safe.

    Nobody applies a commit before all its members have prepared it. So if every seated replica has prepared
    it, a replica that is now excused may have applied it, and it must stand. If any has not, nobody has
    applied it, and nobody can.
    """
    prepared = {ballot.prepared for ballot in seated}
    known_terms = [each.term for each in prepared if each]
    known_terms += [ballot.since_term for ballot in seated if ballot.since_term]
    newest_term = max(known_terms, default=-1)
    if any(ballot.term <= newest_term for ballot in seated):
        # A request can be delivered late, and what it says of a later sync is no evidence.
        return Verdict("wait", parent, detail="newer ballots")
    first = seated[0].prepared
    if first is not None and prepared == {first}:
        return Verdict("adopt", parent, adopted=first.id)
    return None


def find_majority(opinions: Sequence[tuple[str, bool]]) -> str | None:
    """Return the digest that most copies of one commit have, if there is one.

    Each opinion is a digest, and whether its holder made the commit itself. A copy of a donor's state is no
    second opinion, so it counts only in place of a donor that is gone. A copy that is not finite has no
    vote against one that is.
    """
    opinions = [each for each in opinions if not each[0].startswith(NOT_FINITE)] or opinions
    votes = Counter(digest for digest, is_original_copy in opinions if is_original_copy)
    for digest, _ in opinions:
        votes.setdefault(digest, 1)
    return next((digest for digest, count in votes.items() if 2 * count > votes.total()), None)


def _rejections(ballots: Sequence[Ballot], rules: Rules) -> dict[Member, Exclusion]:
    updates = {ballot.member: ballot.update for ballot in ballots if ballot.update and not ballot.is_fast}
    are_outliers = outliers.find_outliers(list(updates.values()), rules.outlier_factor)
    return {member: "rejected" for member, is_out in zip(updates, are_outliers, strict=True) if is_out}


def member_set_of(members: Iterable[Member]) -> MemberSet:
    return _member_set_of(tuple(members))


@functools.lru_cache(maxsize=16)  # Each step asks about the same members several times.
def _member_set_of(members: tuple[Member, ...]) -> MemberSet:
    ordered = sorted(members)
    bits = sum(1 << member.slot for member in ordered)
    return MemberSet(f"{bits:x}", hash_of([tuple(member) for member in ordered]))


def slots_of(member_set: MemberSet) -> list[int]:
    bits = int(member_set.slots, 16)
    return [slot for slot in range(bits.bit_length()) if bits >> slot & 1]
