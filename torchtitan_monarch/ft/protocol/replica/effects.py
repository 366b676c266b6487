"""What a replica's machine asks for. An effect with a task is answered by the event that it names."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Ballot, Donor, Ending, Failure, Start, Status
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.verdict import Verdict
from torchtitan_monarch.store import events


class ReplicaEffect(Struct, frozen=True):
    pass


class ReportStatus(ReplicaEffect, frozen=True):
    status: Status


class LogEvent(ReplicaEffect, frozen=True):
    event: events.RunEvent


class SendHeartbeats(ReplicaEffect, frozen=True):
    """Send heartbeats to this Lighthouse, which then keeps its quorums waiting for us. None stops them."""

    lighthouse: str | None


class RequestQuorum(ReplicaEffect, frozen=True):
    """Ask the Lighthouse that we attend for a quorum. `Answered`."""

    task: int
    ballot: Ballot
    delay_seconds: float


class Probe(ReplicaEffect, frozen=True):
    """Try to connect to these peers. `Probed`."""

    peers: tuple[Donor, ...]


class Hurry(ReplicaEffect, frozen=True):
    """For rank 0, which tells the others between two steps: this `Train` offers now, and then ends."""

    task: int


class SignalEffect(ReplicaEffect, frozen=True):
    """For every rank, at once, whatever its other threads are doing."""


class Cancel(SignalEffect, frozen=True):
    task: int


class PublishDecision(SignalEffect, frozen=True):
    """Publish the checkpoint that is being written, or discard it."""

    is_confirmed: bool


class Rescue(SignalEffect, frozen=True):
    """Save the last commit, with or without the trainer's help, unless another replica has. `Saved`."""

    task: int
    delay_seconds: float
    sets_aside: bool = False
    """Write it where no resume will take it, because the job's history cannot have it."""


class Examine(SignalEffect, frozen=True):
    """Take the digest of this commit's copy, without the trainer's help. `Examined`."""

    task: int
    commit_index: CommitIndex


class CollectiveEffect(ReplicaEffect, frozen=True):
    """For every rank, in order: beside training, or between two steps."""


class Reduce(CollectiveEffect, frozen=True):
    """Average the updates, and keep the result without applying it. `Reduced` or `Broke`."""

    task: int
    verdict: Verdict
    member: Member
    sync: Sync


class Confirm(CollectiveEffect, frozen=True):
    """A barrier that only members who have reduced enter. `Confirmed` or `Broke`."""

    task: int


class AbortGroup(CollectiveEffect, frozen=True):
    """Abort this process group, unless a later `Reduce` has done so already."""

    group: str


class TrainerEffect(ReplicaEffect, frozen=True):
    """For every rank's training thread, in order, once that has reached the end of its sync."""


class Train(TrainerEffect, frozen=True):
    """Train to the start of the sync, offer the update, and train on to its end. `Offered` or `RanOut`."""

    task: int
    sync: Sync
    is_joining: bool
    """Offer no update, and so do no training."""

    skips: Spans = ()
    overlap_divisor: int | None = None
    """Reduce the gradients on the open group as they come, scaled by its tokens over this."""


class TrainOn(TrainerEffect, frozen=True):
    """Train up to this step, but only for as long as no other chore is waiting."""

    last_step: int


class RewindToCommit(TrainerEffect, frozen=True):
    """Drop all work since the last commit, and go back in the data."""

    clears_optimizer: bool = False


class OpenEpoch(TrainerEffect, frozen=True):
    """Claim the epoch in the run folder, and load a checkpoint unless it begins at our copy. `Started`."""

    task: int
    start: Start
    roster: str


class BecomeMember(TrainerEffect, frozen=True):
    """From now on, act and report as this member."""

    member: Member


class FetchState(TrainerEffect, frozen=True):
    """`Fetched`."""

    task: int
    donors: tuple[Donor, ...]
    reason: str
    follows: bool = False
    """The quorum waits for it. So it keeps what it has of the donor's commit, and reads on from there."""

    yields: bool = False
    """It reads only until the donor has offered its next update."""


class Apply(TrainerEffect, frozen=True):
    """`Applied`."""

    task: int
    commit: Commit
    needs_digest: bool
    num_retries: int


class Check(TrainerEffect, frozen=True):
    """Make sure that the state has digests, and still matches them. `Checked`."""

    task: int


class Snapshot(TrainerEffect, frozen=True):
    """Begin a checkpoint in the background. After `PublishDecision`, `Published` may follow."""

    commit: Commit


class SaveLast(TrainerEffect, frozen=True):
    """Write and publish the job's last checkpoint, if it needs one. `Saved`."""

    task: int
    commit: Commit
    is_complete: bool
    delay_seconds: float = 0.0
    num_writers: int = 1


class HelpSave(TrainerEffect, frozen=True):
    """Write a share of the job's last checkpoint, if it is large. The writer can do without it."""

    commit: Commit
    is_complete: bool
    place: int
    num_writers: int


class End(TrainerEffect, frozen=True):
    ending: Ending
    failure: Failure | None = None
    is_alone: bool = False
    """No roster knows of it."""

    speaks_for_job: bool = False
    """This replica wrote the last checkpoint."""

    closes_epoch: int = 0
    """If the whole job has ended, its epoch. The next launch need not wait for that epoch's processes."""
