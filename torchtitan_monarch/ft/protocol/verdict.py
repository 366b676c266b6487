"""The protocol's one decision: from a quorum's ballots, who takes part and in what.

Every member gets the same ballots from the Lighthouse and runs the same pure function on them,
so they agree with no further message.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

from torchtitan_monarch.supervision import Donor, Member

Action = Literal["reduce", "close", "resume", "wait", "split"]
"""`close` ends the job. `resume` means that nobody has an update, so all train on from the last
commit. `wait` asks again. `split` means that the shared state differs, with no majority."""

Exclusion = Literal["stale", "corrupt", "rejected"]

NO_STATE = -1


@dataclass(frozen=True)
class Ballot:
    """What one replica tells the others when it asks for a quorum."""

    member: Member
    job: str = ""

    index: int = NO_STATE
    """Commits behind its shared state."""

    digest: str | None = None
    is_intact: bool = True
    """Its shared state still has the digest that it had at the last commit."""

    is_witness: bool = True
    """It computed that state. A copy of a donor's is no second opinion."""

    tokens: tuple[int, ...] | None = None
    """Tokens behind its update, for each fragment of the sync. None for a joiner, which has no update."""

    new_tokens: int = 0
    norm: float = 0.0
    usual_norm: float = 0.0
    """The largest norm that these fragments' last sync accepted."""

    awaited: int = 0
    """A bit for each slot whose member of the last commit it has no reason to think dead. All ballots
    go to every member, so a list would make a large job's quorum too long for TorchFT."""

    written_off: tuple[Member, ...] = ()
    """Attempts that are over, in the other slots. One that was cut off does not know it."""

    wants_stop: bool = False
    is_leaving: bool = False
    is_out_of_data: bool = False
    is_closing: bool = False
    has_saved: bool = False

    group: str | None = None
    """The process group that it still has open."""

    nonce: str = ""
    store: str = ""
    addresses: tuple[str, ...] = ()
    cursor_bytes: int = 0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Ballot":
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
        values["member"] = Member(*data["member"])
        values["awaited"] = int(data["awaited"], 16)
        values["written_off"] = tuple(Member(*member) for member in data["written_off"])
        values["norm"] = float(data["norm"])
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "norm": repr(self.norm), "awaited": f"{self.awaited:x}"}  # JSON has no NaN


@dataclass(frozen=True)
class Verdict:
    action: Action
    members: tuple[Ballot, ...] = ()
    """Those whose state is right, by slot."""

    excluded: dict[Member, Exclusion] = field(default_factory=dict)
    detail: str = ""

    @property
    def senders(self) -> list[Ballot]:
        return [ballot for ballot in self.members if ballot.tokens is not None]

    @property
    def donors(self) -> list[Donor]:
        return [Donor(b.member, b.addresses) for b in self.members if b.tokens is not None or b.is_closing]

    @property
    def stops(self) -> bool:
        """The last replicas to leave save first."""
        return any(b.wants_stop for b in self.members) or all(b.is_leaving for b in self.members)

    @property
    def writer(self) -> Member | None:
        """The one replica that may write a checkpoint of this verdict's state."""
        able = [b for b in self.members if b.is_closing] if self.action == "close" else self.senders
        return able[0].member if able else None

    @property
    def group(self) -> str:
        """Names the process group: the open one if exactly these members share it, else a new one."""
        membership = _hash([ballot.member for ballot in self.members])
        first = self.members[0].group
        if first and first.startswith(membership) and all(b.group == first for b in self.members):
            return first
        return membership + _hash([ballot.nonce for ballot in self.members])

    def weights(self, member: Member) -> list[float]:
        """The member's share of the average, for each fragment of the sync."""
        tokens = {ballot.member: ballot.tokens or () for ballot in self.senders}
        totals = [sum(column) for column in zip(*tokens.values(), strict=True)]
        if member not in tokens:
            return [0.0] * len(totals)
        shares = zip(tokens[member], totals, strict=True)
        return [count / total if total else 1 / len(tokens) for count, total in shares]


def slot_bits(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in set(slots))


def current_attempts(ballots: Sequence[Ballot], job: str) -> list[Ballot]:
    """By slot, this job's ballots, less those of attempts that are replaced or known to be over."""
    ours = [ballot for ballot in ballots if ballot.job == job]
    last_over = dict(sorted({member for ballot in ours for member in ballot.written_off}))
    newest = {ballot.member.slot: ballot for ballot in sorted(ours, key=lambda ballot: ballot.member)}
    return [ballot for slot, ballot in newest.items() if ballot.member.attempt > last_over.get(slot, -1)]


def decide(ballots: Sequence[Ballot], *, job: str, min_replicas: int, outlier_factor: float) -> Verdict:
    present = current_attempts(ballots, job)

    # Heartbeats lapse on a busy host, and a new Lighthouse knows nobody. Going on without a live
    # member would cost it its round, and could fork the job.
    came = slot_bits(ballot.member.slot for ballot in present)
    if any(ballot.awaited & ~came for ballot in present):
        return Verdict("wait")

    excluded: dict[Member, Exclusion] = {b.member: "corrupt" for b in present if not b.is_intact}
    holders = [ballot for ballot in present if ballot.is_intact and ballot.index != NO_STATE]
    latest = max((ballot.index for ballot in holders), default=NO_STATE)
    current = [ballot for ballot in holders if ballot.index == latest]
    excluded |= {b.member: "stale" for b in present if b.is_intact and b not in current}

    digests = {ballot.digest for ballot in current} - {None}
    if len(digests) > 1:
        votes = Counter(ballot.digest for ballot in current if ballot.is_witness and ballot.digest)
        majority = [digest for digest, count in votes.items() if 2 * count > votes.total()]
        if not majority:
            found = ", ".join(f"replica {ballot.member.slot} has {ballot.digest}" for ballot in current)
            return Verdict("split", detail=f"the shared state differs and has no majority: {found}")
        excluded |= {b.member: "corrupt" for b in current if b.digest not in (majority[0], None)}

    senders = [b for b in current if b.member not in excluded and b.tokens is not None]
    excluded |= {b.member: "rejected" for b in senders if _is_outlier(b, senders, outlier_factor)}

    members = tuple(ballot for ballot in current if ballot.member not in excluded)
    too_few = len(members) < min_replicas
    if any(ballot.is_closing or (too_few and ballot.wants_stop) for ballot in members):
        return Verdict("close", members, excluded)
    if all(ballot.tokens is None for ballot in members):
        return Verdict("resume", members, excluded)
    if too_few:
        detail = f"{len(members)} of the {min_replicas} replicas that min_replica_size asks for are up"
        return Verdict("wait", members, excluded, detail)
    return Verdict("reduce", members, excluded)


def _is_outlier(ballot: Ballot, senders: Sequence[Ballot], factor: float) -> bool:
    if not math.isfinite(ballot.norm):
        return True
    others = [other.norm for other in senders if other is not ballot and math.isfinite(other.norm)]
    # A replica that has only just rejoined has few steps behind its update, so its norm is no
    # yardstick. The last round's is.
    reference = max(statistics.median_low(others) if others else 0.0, ballot.usual_norm)
    return factor > 0 and reference > 0 and ballot.norm > factor * reference


def _hash(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
