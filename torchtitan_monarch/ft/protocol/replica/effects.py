"""What a replica's machine asks the runtime to do, in four groups by the thread that does it.

An effect with a `task` that starts some work is answered by one event, which names the same task.
"""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Ballot, Donor, Ending, Failure, Start, Status, Workers
from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.verdict import Verdict
from torchtitan_monarch.store.events import RunEvent


class ReportStatus(Struct, frozen=True):
    """Send the roster this status."""

    status: Status


class LogEvent(Struct, frozen=True):
    """Add this to the run's event log."""

    event: RunEvent


class SendHeartbeats(Struct, frozen=True):
    """Send heartbeats to this Lighthouse, whose quorums then wait for the replica. None stops them."""

    lighthouse: str | None


class RequestQuorum(Struct, frozen=True):
    """Send this ballot to the Lighthouse that gets the heartbeats. The answer is `QuorumAnswered`."""

    task: int
    ballot: Ballot
    delay_seconds: float


class Probe(Struct, frozen=True):
    """Try to connect to these peers. The answer is `Probed`."""

    peers: tuple[Donor, ...]


class Hurry(Struct, frozen=True):
    """Have this `Train` task offer its update now, and end. Rank 0 tells the others between two steps."""

    task: int


DriverEffect = ReportStatus | LogEvent | SendHeartbeats | RequestQuorum | Probe | Hurry
"""Rank 0 carries these out alone, without blocking the thread that runs the machine."""


class Cancel(Struct, frozen=True):
    """Stop this task as soon as possible: a collective, a fetch, or a commit that has not begun.

    A `Train` with workers and a `ReduceAndConfirm` must still be answered: the machine waits for that.
    """

    task: int


class PublishDecision(Struct, frozen=True):
    """Publish the checkpoint that is being written if a quorum has confirmed its digest, or discard it."""

    is_confirmed: bool


class Rescue(Struct, frozen=True):
    """Save the last commit unless another replica has, even if the trainer hangs. The answer is `Saved`."""

    task: int
    delay_seconds: float
    sets_aside: bool = False
    """Write the checkpoint where no resume will take it, because the job's history cannot have it."""


class Examine(Struct, frozen=True):
    """Take the digest of the copy of this commit, without the trainer's help. The answer is `Examined`."""

    task: int
    commit_index: CommitIndex


SignalEffect = Cancel | PublishDecision | Rescue | Examine
"""Every rank carries these out at once, whatever its other threads are doing."""


class Reduce(Struct, frozen=True):
    """Average the updates, and keep the result unapplied. The answer is `Reduced` or `CollectiveFailed`.

    Gradients are summed in place, so the machine never orders the same gradients to be reduced twice.
    """

    task: int
    verdict: Verdict
    member: Member
    sync: Sync
    outer: OuterSGD
    """The outer optimizer's settings in the commit that would follow."""


class Confirm(Struct, frozen=True):
    """Pass a barrier with the members that have reduced. The answer is `Confirmed` or `CollectiveFailed`."""

    task: int


class AbortGroup(Struct, frozen=True):
    """Abort the process group or the workers' group of this name, unless it has been replaced already."""

    group: str


CollectiveEffect = Reduce | Confirm | AbortGroup
"""Every rank carries these out in order, beside training or between two steps."""


class Train(Struct, frozen=True):
    """Train to the start of the sync, offer the update, and train on to the sync's end.

    The answer is `Offered` or `DataRanOut`. With `workers` it may also be `CollectiveFailed`, and
    `CountsExchanged` comes before `Offered`.
    """

    task: int
    sync: Sync
    is_joining: bool
    """Offer no update, and so do no training."""

    skips: Spans = ()
    """Data to leave out."""

    workers: Workers | None = None
    """With a sync at every step, those who share the step's rows. A joiner has none."""

    is_fast: bool = False
    """Sum the gradients in place on the open process group, during the backward pass, and offer no norms."""


class GatherBallots(Struct, frozen=True):
    """Exchange ballots over the workers' group. The answer is `QuorumAnswered` or `CollectiveFailed`."""

    task: int
    ballot: Ballot


class ReduceAndConfirm(Struct, frozen=True):
    """Complete a fast step's sum, take its norm, and pass a barrier that brings every member's norm.

    The answer is `Confirmed` or `CollectiveFailed`, even after a `Cancel`. The barrier does not wait for the
    machine, which learns only from the answer whether this replica holds the sum.
    """

    task: int
    verdict: Verdict
    member: Member
    sync: Sync


class TrainOn(Struct, frozen=True):
    """Train up to this step, but only for as long as no other effect waits for the training thread."""

    last_step: int


class RewindToCommit(Struct, frozen=True):
    """Drop all work since the last commit, and go back in the data."""

    clears_optimizer: bool = False


class OpenEpoch(Struct, frozen=True):
    """Claim the epoch in the run folder, and load a checkpoint unless the epoch begins at a copy.

    The answer is `EpochOpened`.
    """

    task: int
    start: Start
    roster: str


class BecomeMember(Struct, frozen=True):
    """From now on, act and report as this member."""

    member: Member


class FetchState(Struct, frozen=True):
    """Read the job's state from these donors into the replica's tensors. The answer is `Fetched`."""

    task: int
    donors: tuple[Donor, ...]
    reason: str
    follows: bool = False
    """The quorum waits for this replica, which keeps what it has of the donor's commit and reads on."""

    yields: bool = False
    """Read only until the donor has offered its next update."""


class Apply(Struct, frozen=True):
    """Apply the result of the last `Reduce` to the shared state. The answer is `Applied`."""

    task: int
    commit: Commit
    needs_digest: bool
    num_retries: int
    wants_digest: bool = False
    """A digest is due, and nothing waits for it. It may come with the next `Offered` instead."""


class Check(Struct, frozen=True):
    """Make sure that the state has digests, and still matches them. The answer is `Checked`."""

    task: int


class TakeCopy(Struct, frozen=True):
    """Begin a memory copy of the commit that was just applied. It has no answer: the stores report it."""

    commit: Commit
    is_urgent: bool = False
    """A checkpoint or a successor needs this very commit, so an unfinished earlier copy gives way."""


class Snapshot(Struct, frozen=True):
    """Begin a checkpoint in the background. After a `PublishDecision`, `Published` may follow."""

    commit: Commit


class SaveLast(Struct, frozen=True):
    """Write and publish the job's last checkpoint, if the job needs one. The answer is `Saved`."""

    task: int
    commit: Commit
    is_complete: bool
    delay_seconds: float = 0.0
    num_writers: int = 1


class HelpSave(Struct, frozen=True):
    """Write a share of the job's last checkpoint, if that is large. The writer can do without this help."""

    commit: Commit
    is_complete: bool
    place: int
    """This replica's number among the writers."""

    num_writers: int


class End(Struct, frozen=True):
    """End the replica. This is the last effect for the training thread."""

    ending: Ending
    failure: Failure | None = None
    is_alone: bool = False
    """The roster is away, and knows nothing of this end."""

    speaks_for_job: bool = False
    """This replica wrote the last checkpoint."""

    closes_epoch: int = 0
    """If the whole job has ended, its epoch. The next launch need not wait for that epoch's processes."""


TrainerEffect = (
    Train
    | GatherBallots
    | ReduceAndConfirm
    | TrainOn
    | RewindToCommit
    | OpenEpoch
    | BecomeMember
    | FetchState
    | Apply
    | Check
    | TakeCopy
    | Snapshot
    | SaveLast
    | HelpSave
    | End
)
"""Every rank's training thread carries these out in order, once it has reached the end of its sync."""

ReplicaEffect = DriverEffect | SignalEffect | CollectiveEffect | TrainerEffect
Effects = list[ReplicaEffect]
